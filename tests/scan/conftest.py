from pathlib import Path

import pytest

from autopilot.scan.history import Histories
from tests.scan.kit import open_history


@pytest.fixture
def read():
    """Saves text or bytes and opens them as a history; keywords are `--column` choices."""

    def read(content, /, **columns):
        Path("history").write_bytes(content.encode() if isinstance(content, str) else content)
        return open_history("history", columns)

    return read


@pytest.fixture
def series(read):
    """One metric of a history, or of text, as {step: value}."""

    def series(history, metric="loss"):
        history = read(history) if isinstance(history, str | bytes) else history
        return {step: values[metric] for step, values in history.rows() if metric in values}

    return series


@pytest.fixture
def runs(series):
    """One metric of each run in a file or folder, as {run: {step: value}}."""

    def runs(source, metric="loss", **columns):
        if "\n" in source:
            Path("history").write_text(source)
            source = "history"
        return {history.name: series(history, metric) for history in Histories(source, columns)}

    return runs
