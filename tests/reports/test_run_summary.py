import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autopilot.core.records import End, Observation, Outcome
from autopilot.reports.run_summary import RunSummary
from autopilot.reports.series import BAD, COUNT, FIRST, HIGH, LAST, LOW, Series
from tests.reports.records import (
    EPOCH,
    decision,
    evaluation,
    hostile_run,
    rescued_run,
    start,
    step,
    steps,
    streak,
    summary_of,
)


def test_summary_of_a_rescued_run():
    summary = summary_of(rescued_run()).summary()
    assert (summary.steps, summary.status, summary.seconds) == (200, "finished", 200)
    assert (summary.best_val_loss, summary.best_step) == (0.25, 150)
    assert (summary.final_loss, summary.mean_step_time) == (0.05, 0.5)
    assert summary.discarded_steps == 30
    assert summary.warnings == ["the disk is nearly full"]
    assert summary.metrics == {"accuracy": 0.875}
    assert str(summary).splitlines()[:6] == [
        "Finished after 200 steps, with 1 intervention",
        "  weights         The model holds the weights of step 200, with val_loss 0.3.",
        "  verdict         Recovered. Autopilot repaired what it found (nan).",
        "  what happened   Step 80, nan: loss is NaN. fc1.weight holds NaN. Autopilot rolled back "
        "to step 50 and rate x0.5. The run recovered.",
        "  next time       check the init",
        "                  lower the rate",
    ]
    assert "87.5%" in str(summary)
    assert pickle.loads(pickle.dumps(summary)) == summary


def test_summary_of_nothing():
    assert RunSummary().summary().headline() == "Not ended after 0 steps, with no intervention"


def test_summary_in_a_notebook_is_escaped():
    page = summary_of(hostile_run()).summary()._repr_html_()
    assert "&lt;img" in page and "<img" not in page and "hunter2" not in page


@settings(max_examples=25)
@given(st.integers(1, 60_000), st.integers(1, 5000), st.integers(1, 1000), st.integers(0, 99))
def test_thinning_keeps_extremes_mean_and_every_nan(length, block, stride, seed):
    random = np.random.default_rng(seed)
    values = random.standard_cauchy(length)
    values[1:][random.random(length - 1) < 0.001] = math.nan
    at = np.arange(length, dtype=float) * stride
    series, block = Series(), max(block, length // 200)
    for first in range(0, length, block):
        series.extend(at[first : first + block], values[first : first + block])
    buckets = series.buckets()
    assert len(series) <= 8192
    assert np.nanmax(buckets[HIGH]) == np.nanmax(values)
    assert np.nanmin(buckets[LOW]) == np.nanmin(values)
    assert buckets[BAD].sum() == np.isnan(values).sum()
    assert series.mean() == pytest.approx(np.nanmean(values))
    assert (buckets[FIRST, 1:] > buckets[LAST, :-1]).all()


def test_steps_around_a_decision_are_not_thinned():
    run = summary_of([*steps(1, 9000), decision(1, 9000), *steps(9001, 40_000)])
    buckets = run.series()["loss"].buckets()
    assert buckets[COUNT].max() > 1
    assert set(range(8960, 9041)) <= set(buckets[FIRST, buckets[COUNT] == 1])


def test_readings_that_share_a_step_stay_bounded():
    asides = (Observation("aside", 5, 0, {"x": float(n)}) for n in range(20_000))
    series = summary_of([decision(1, 5), *asides]).series()["x"]
    assert len(series) <= 8192 and series.last == 19_999


def test_names_with_a_counter_do_not_crowd_out_the_measured_ones():
    run = summary_of([*(step(n, **{f"a{n}": 1.0}) for n in range(1, 600)), evaluation(600, 1.0)])
    assert len(run.series()) == 101 and run.best == (1.0, 600)


def test_a_resume_supersedes_what_followed_its_checkpoint():
    before = [start(), *steps(1, 50), evaluation(50, 0.5), decision(1, 50), *steps(51, 90)]
    lost = [
        Outcome(1, 90, "recurred", ""),
        step(91, loss=1e9),
        evaluation(91, 0.1),
        decision(2, 91, actions=["rollback"], restored_step=70),
        End(91, EPOCH + 91, "interrupted"),
    ]
    after = [
        start(60, decisions=1),
        *steps(61, 70),
        decision(2, 70),
        Outcome(2, 70, "recovered", ""),
    ]
    run = summary_of([*before, *lost, *after])
    summary = run.summary()
    assert (summary.steps, summary.status, summary.resumes) == (70, "running", 1)
    assert (summary.best_val_loss, summary.discarded_steps, summary.seconds) == (0.5, 0, 101)
    assert [(one.count, one.outcomes) for one in summary.interventions] == [(2, {"recovered": 1})]
    assert run.series()["loss"].buckets()[FIRST].tolist() == list(range(1, 71))


def test_a_decision_on_the_step_of_a_checkpoint_counts_once():
    cut = decision(1, 40, actions=["rollback"], restored_step=30)
    summary = summary_of([start(), cut, start(40), cut]).summary()
    assert (summary.interventions[0].count, summary.discarded_steps) == (1, 10)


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


def test_after_restore_best_the_metrics_are_the_restored_models():
    records = [start(), *steps(1, 40), evaluation(40, 0.5, accuracy=0.9), step(41, f1=0.8)]
    records += [*steps(42, 80), evaluation(80, 2.0, accuracy=0.3, recall=0.2)]
    records += [decision(1, 80, "overfitting", ["restore_best", "stop"], restored_step=40)]
    summary = summary_of([*records, Observation("aside", 80, 0, {"f1": 0.1})]).summary()
    assert summary.metrics == {"accuracy": 0.9, "f1": 0.8, "recall": 0.2}
    assert {
        ("final loss", "0.125 (before the restore)"),
        ("discarded", "40 steps (back to step 40)"),
        ("accuracy", "90.0% (at step 40)"),
        ("recall", "0.2 (at step 80)"),
    } <= set(summary.rows())
    trained_on = summary_of([*records, step(81, loss=1.0)]).summary()
    assert trained_on.restored_step is None and trained_on.metrics["accuracy"] == 0.3


def test_a_fault_that_outlasts_its_first_cures_is_one_episode():
    later = [decision(4, 300), Outcome(4, 320, "recurred", ""), *streak(5, 320, 3, rollback=False)]
    summary = summary_of([*streak(1, 100, 2), *later, End(400, 0, "finished")]).summary()
    assert summary.headline() == "Finished after 400 steps, with 7 interventions in 3 episodes"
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
    run = RunSummary()
    run.add(decision(1, 1, detector="stall"))
    for number in range(2, 1002):
        run.add(decision(number, number))
        run.add(Outcome(number, number, "recovered", ""))
    stall, nan = run.summary().interventions
    assert (stall.count, nan.count, nan.outcomes) == (1, 1000, {"recovered": 1000})
    assert len(run.timeline.in_order()) == 201


def test_an_interrupted_update_is_not_a_step():
    assert summary_of([*steps(1, 5), Observation("oom", 6, 0, {})]).steps == 5
