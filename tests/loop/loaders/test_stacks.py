"""The loader's seam under the trainers and under `autopilot run`."""

from math import inf

import pytest

from tests import toy
from tests.integrations import kit
from tests.integrations.script import launch
from tests.loop.loaders.rows import Rows, found


class Records(Rows):
    def __getitem__(self, index):
        x, y, _ = super().__getitem__(index)
        return {"x": x, "labels": y % 2}


@pytest.mark.parametrize("framework", [kit.Lightning, kit.Transformers, kit.Accelerate])
def test_under_a_framework_each_bad_sample_is_named_once(framework):
    faults = {0: ("raise", inf), 30: ("raise", 1), 121: ("nan", inf)}
    callback = framework.Callback(kit.QUIET)
    framework().train(kit.Job(steps=28, accumulate=2, data=Records(faults, 208)), callback)
    decisions = callback.pilot.decisions
    assert sorted(found(decisions)) == [
        ("not_finite", [121], "leave_out"),
        ("passing", [30], "retry"),
        ("unreadable", [0], "leave_out"),
    ]
    assert sum(decision.detector == "nan" for decision in decisions) == 1
    assert toy.verified(callback.pilot)


SCRIPT = """
from math import inf
from tests.loop.loaders import rows

rows.bare(rows.Rows({0: ("raise", inf), 3: ("kill", 1)}), workers=1, shuffle=False)
"""


def test_under_autopilot_run_a_failure_before_the_first_update_is_journalled():
    done = launch.forked_python(SCRIPT, protected=True)
    assert done.returncode == 0, done.stderr
    (run,) = launch.journals(".")
    assert [action for *_, action in found(run.decisions)] == ["replace_workers", "leave_out"]
    assert len(run.steps) == 13
