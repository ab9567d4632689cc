"""Episodes, and the decisions and steps that restores and resumes take back."""

import pytest

from autopilot.records import End, Outcome
from autopilot.views.report import RunReport
from tests.views.records import decision, start, streak, summary_of


def test_a_fault_that_outlasts_its_first_cures_is_one_episode():
    later = [decision(4, 300), Outcome(4, 320, "recurred", ""), *streak(5, 320, 3, rollback=False)]
    summary = summary_of([*streak(1, 100, 2), *later, End(400, 0, "finished")]).summary()
    assert summary.verdict.headline.endswith("400 steps, with 7 interventions in 3 episodes")
    assert [
        (e.actions, e.first_step, e.last_step, e.after, e.outcomes) for e in summary.episodes
    ] == [
        (["rollback"], 100, 102, {"skip_step": 2}, {"recovered": 1}),
        (["skip_step"], 300, 322, {"skip_step": 2}, {"recurred": 1, "recovered": 1}),
    ]
    assert [(one.count, one.outcomes) for one in summary.interventions] == [
        (6, {"recurred": 5, "recovered": 1}),
        (1, {"recovered": 1}),
    ]


def test_a_resume_inside_an_episode_counts_each_decision_once():
    whole = streak(1, 100, 2)
    resumed = summary_of([*whole, start(100, decisions=1), *whole[1:]]).summary()
    assert resumed.episodes == summary_of(whole).summary().episodes
    (cut_short,) = summary_of([*whole, start(100, decisions=1)]).summary().episodes
    assert (cut_short.actions, cut_short.outcomes) == (["skip_step"], {})


def test_episodes_that_are_not_kept_are_still_counted():
    records = [record for n in range(500) for record in streak(3 * n + 1, 100 * n + 10, 2)]
    (total,) = summary_of(records).summary().episodes
    assert (total.count, total.after) == (500, {"skip_step": 1000})
    assert (total.first_step, total.last_step, total.outcomes) == (10, 49_912, {"recovered": 500})


def test_a_flood_of_decisions_is_counted_but_not_kept():
    run = RunReport()
    run.add(decision(1, 1, detector="stall"))
    for number in range(2, 1002):
        run.add(decision(number, number))
        run.add(Outcome(number, number, "recovered", ""))
    stall, nan = run.summary().interventions
    assert (stall.count, nan.count, nan.outcomes) == (1, 1000, {"recovered": 1000})
    assert len(run.timeline.in_order()) == 201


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
