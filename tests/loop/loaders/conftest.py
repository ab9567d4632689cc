import pytest

from autopilot.loop.loaders import reading


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(reading, "_FIRST_WAIT", 0.001)
