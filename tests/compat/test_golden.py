"""The engine decides today as it did when the current rules revision was recorded.

A failure here means that honest journals of this revision would no longer verify. If the change is
meant, raise `RULES_REVISION` and run `python -m tests.compat.record_golden`.
"""

import gzip
from pathlib import Path

import pytest

from autopilot import journal
from autopilot.journal.verify import replay
from tests.compat import traces
from tests.compat.engine_adapter import RULES_REVISION

CURRENT = traces.GOLDEN / f"rules-{RULES_REVISION}"
EXPECTED = traces.expected_in(CURRENT) if CURRENT.exists() else {}


def close_to(value):
    return pytest.approx(value, rel=1e-9, nan_ok=True) if isinstance(value, float) else value


def test_every_revision_has_its_traces():
    recorded = {folder.name for folder in traces.GOLDEN.iterdir()}
    assert recorded == {f"rules-{number}" for number in range(1, RULES_REVISION + 1)}, __doc__


@pytest.mark.parametrize("name", EXPECTED)
def test_decisions_change_only_with_the_rules_revision(name):
    derived = traces.derive(traces.lines_of(CURRENT / (name + traces.SUFFIX)))
    for now, then in zip(derived, EXPECTED[name], strict=False):
        assert now == {key: close_to(value) for key, value in then.items()}, __doc__
    assert len(derived) == len(EXPECTED[name]), __doc__


@pytest.mark.parametrize("folder", sorted(traces.GOLDEN.iterdir()), ids=lambda path: path.name)
def test_the_traces_of_every_revision_verify(folder):
    failures = {}
    for trace in sorted(folder.glob("*" + traces.SUFFIX)):
        Path(journal.FILE_NAME).write_bytes(gzip.decompress(trace.read_bytes()))
        result = replay(journal.read(journal.FILE_NAME))
        if not result.verified:
            failures[trace.name] = result.problem or result.difference
    assert failures == {}
