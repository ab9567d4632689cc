import pytest

from benchmarks.faults import cache


@pytest.fixture(autouse=True)
def scratch_cache(tmp_path_factory, monkeypatch):
    """The tests share a cache of their own, and leave the user's alone."""
    folder = tmp_path_factory.getbasetemp() / "benchmark-cache"
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(folder))
