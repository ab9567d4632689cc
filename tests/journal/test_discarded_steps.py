import pytest

from autopilot.core.records import Outcome
from tests.reports.records import (
    decision,
    start,
    summary_of,
)


def undo(number, at, restored):
    return Outcome(number, at, "no_effect", "", restored_step=restored)


@pytest.mark.parametrize(
    ("later", "discarded"),
    [
        ([decision(2, 130, restored_step=80)], [(80, 130)]),
        ([decision(2, 130, restored_step=120)], [(100, 130)]),
        ([decision(2, 130, restored_step=125)], [(100, 120), (125, 130)]),
        ([decision(2, 130, restored_step=10, dry_run=True)], [(100, 120)]),
        ([decision(2, 130, actions=["restore_best"], restored_step=110)], [(110, 130)]),
        ([undo(1, 170, 119)], [(119, 170)]),
        ([undo(1, 170, 120)], [(120, 170)]),
        ([decision(2, 130, restored_step=80), undo(2, 140, 129)], [(100, 120), (129, 140)]),
        ([decision(2, 130, restored_step=80), start(125, decisions=1)], [(100, 120)]),
        ([undo(1, 170, 119), start(125, decisions=1)], [(100, 120)]),
    ],
)
def test_only_steps_that_the_model_lost_are_discarded(later, discarded):
    assert summary_of([decision(1, 120, restored_step=100), *later]).discarded == discarded
