from pathlib import Path

import pytest

from autopilot.history.readers import open_history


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
