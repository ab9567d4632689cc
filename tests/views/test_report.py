import pickle

from autopilot.records import End, Observation, Outcome
from autopilot.views.curves import FIRST
from autopilot.views.report import RunReport
from tests.views.records import (
    EPOCH,
    decision,
    evaluation,
    hostile_run,
    rescued_run,
    start,
    step,
    steps,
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
    assert RunReport().verdict().headline == "Not ended after 0 steps, with no intervention"


def test_summary_in_a_notebook_is_escaped():
    page = summary_of(hostile_run()).summary()._repr_html_()
    assert "&lt;img" in page and "<img" not in page and "hunter2" not in page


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


def test_an_observation_for_the_engine_alone_is_not_charted():
    run = summary_of([*steps(1, 5), Observation("novel", 9, 0, {"loss": 7.0, "score": 1.0})])
    assert (run.steps, run.summary().final_loss, run.summary().metrics) == (5, 2.0, {})


def test_an_interrupted_update_is_not_a_step():
    assert summary_of([*steps(1, 5), Observation("oom", 6, 0, {})]).steps == 5
