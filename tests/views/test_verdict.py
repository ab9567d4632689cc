import math
from dataclasses import replace

import pytest

from autopilot.records import End, Note, Observation, Outcome
from tests.views.records import decision, evaluation, start, step, steps, streak, summary_of

NAN_STEP = step(6, loss=math.nan)
RECOVERED = Outcome(1, 5, "recovered", "")


def judged(events, status="finished", live=None, message=""):
    end = [End(6, 0, status, message)] if status else []
    run = summary_of([start(), *steps(1, 5), *events, *end])
    run.live = live
    return run.verdict()


def alert(detector, number=1, **rest):
    return decision(number, 5, detector, ["alert"], intervention=False, **rest)


@pytest.mark.parametrize(
    ("events", "status", "label", "reason"),
    [
        ([], "finished", "No fault found", "No detector found a fault."),
        ([], "interrupted", "Unfinished", "The run was interrupted."),
        ([], None, "Unfinished", "still going, or was killed"),
        ([decision(1, 5), RECOVERED], "finished", "Recovered", "found (nan)"),
        (
            [decision(1, 5, actions=["scale_lr"]), Outcome(1, 5, "worse", "")],
            "finished",
            "Worth a look",
            "after nan",
        ),
        ([alert("wrong_mode")], "finished", "Worth a look", "reported wrong mode"),
        ([decision(1, 5, dry_run=True)], "finished", "Worth a look", "reported nan, and did not"),
        ([alert("divergence", evidence={"cause": "data"})], "finished", "No fault found", "No det"),
        ([alert("operator")], "finished", "No fault found", "No detector"),
        ([decision(1, 5, "operator", ["scale_lr"])], "finished", "No fault found", "an operator"),
        ([decision(1, 5, "operator", ["stop"])], "stopped", "Stopped by operator", "An operator"),
        ([decision(1, 5, "overfitting", ["stop"])], "stopped", "Stopped by policy", "overfitting"),
        ([decision(1, 5, gave_up=True)], "gave_up", "Needs attention", "could not repair"),
        ([NAN_STEP], "finished", "Needs attention", "last update was not finite"),
        ([replace(NAN_STEP, facts={"overflow": True})], "finished", "No fault found", "No det"),
        ([NAN_STEP, decision(1, 6)], "finished", "Needs attention", "ended on a fault"),
        ([decision(1, 5), NAN_STEP, decision(2, 6)], "finished", "Needs attention", "last 2 upd"),
        ([evaluation(4, 0.5), evaluation(5, math.nan)], "finished", "Needs attention", "val_loss"),
        ([evaluation(4, math.nan), evaluation(5, 0.5)], "finished", "No fault found", "No det"),
        ([Observation("novel", 9, 0, {"x": 1.0})], "finished", "No fault found", "No detector"),
    ],
)
def test_every_label_comes_with_its_reason(events, status, label, reason):
    verdict = judged(events, status)
    assert verdict.label == label and reason in verdict.reason


@pytest.mark.parametrize(
    ("loss_after", "label"),
    [
        (lambda n: 0.1 + 20 / n, "Recovered"),  # slowly, so that the outcome came too early
        (lambda n: 1.0, "Worth a look"),  # it never gets back to its best
    ],
)
def test_the_rest_of_the_run_overrules_an_outcome_of_no_effect(loss_after, label):
    before = [step(n, loss=max(2 - n / 50, 0.4)) for n in range(1, 121)]
    rollback = decision(1, 120, "divergence", ["rollback"], restored_step=110)
    after = [step(n, loss=loss_after(n - 100)) for n in range(121, 601)]
    run = summary_of([start(), *before, rollback, Outcome(1, 180, "no_effect", ""), *after])
    assert run.verdict(("finished", "")).label == label


@pytest.mark.parametrize(("objectives", "level"), [(1, "warn"), (2, "good")])
def test_a_rescue_after_which_the_loss_goes_back_to_its_start_is_no_recovery(objectives, level):
    curve = [step(n, loss=0.5 if 20 < n < 150 else 1.0) for n in range(1, 301)]
    rollback = decision(1, 90, "divergence", ["rollback"], restored_step=80)
    run = summary_of(
        [start(), *curve[:90], rollback, Outcome(1, 140, "recovered", ""), *curve[90:]]
    )
    run.measure_task = lambda: (math.nan, objectives)
    assert run.verdict(("finished", "")).level == level


def test_damage_that_came_back_under_another_name_and_was_then_cured_counts_as_recovered():
    spike = [decision(1, 2, "loss_spike", ["rollback"]), Outcome(1, 4, "recurred", "")]
    cure = [decision(2, 4, "divergence", ["rollback"]), Outcome(2, 5, "recovered", "")]
    assert judged([*spike, *cure]).label == "Recovered"


def test_a_resume_takes_back_the_remarks_on_the_steps_that_it_repeats():
    kept, cut = Note("info", 2, 0, "kept"), Note("info", 5, 0, "the rate was cut")
    verdict = judged([kept, cut, End(5, 0, "interrupted"), start(3), *steps(4, 6)])
    assert len(verdict.happened) == 1 and "kept" in verdict.happened[0]


def test_a_run_that_crashed_or_died_also_names_its_earlier_faults():
    left_out = [decision(1, 2, "data_error", ["leave_out"])]
    assert judged(left_out, "failed", message="KeyError: 3").cause == "KeyError: 3; data error"
    assert judged(left_out, None, live=False).cause == "data error, no end recorded"


def test_a_run_that_died_names_its_last_checkpoint():
    verdict = judged([evaluation(3, 0.5), Note("checkpoint", 4, 0, "")], None, live=False)
    assert (verdict.status, verdict.level) == ("died", "bad")
    assert verdict.weights == (
        "The model held the weights of step 5. They were not validated; those of step 3 had "
        "val_loss 0.5. The last checkpoint is from step 4."
    )


def test_a_fault_that_came_back_and_was_then_cured_counts_as_recovered():
    first = [decision(1, 10, actions=["rollback", "scale_lr"]), Outcome(1, 90, "recurred", "")]
    verdict = summary_of([*first, *streak(2, 90, 2), End(200, 0, "finished")]).verdict()
    assert verdict.label == "Recovered"
    assert verdict.happened == [
        "Step 10, nan: loss is NaN. Autopilot applied rollback and scale lr. The fault came back "
        "at step 90.",
        "Steps 90-92, nan: NaN number 4. After 2 skipped updates, autopilot applied rollback. The "
        "run recovered.",
    ]


def test_what_is_unsettled_comes_first_in_the_account_and_the_advice():
    repaired = [decision(1, 2, advice=["Look at the batch."]), RECOVERED]
    noted = alert("loss_spike", 2, evidence={"cause": "data"}, advice=["Not needed."])
    verdict = judged([*repaired, noted, alert("stale_gradients", 3, advice=["Call zero_grad."])])
    assert [line.split(":")[0] for line in verdict.happened] == [
        "Step 5, stale gradients",
        "Step 2, nan",
        "Step 5, loss spike",
    ]
    assert verdict.advice == ["Call zero_grad.", "Look at the batch."]
    assert verdict.cause == "stale gradients"


def test_repeated_episodes_are_told_from_the_users_own_setting_to_the_last():
    raised = [
        decision(
            n,
            n,
            "stall",
            ["scale_clip_norm"],
            f"clipped {10 ** (4 - n)}-fold",
            changes=[f"raised the clip from {10.0 ** (n - 4)} to {10.0 ** (n - 3)}"],
        )
        for n in (1, 2, 3)
    ]
    (story,) = judged(raised).happened
    assert all(words in story for words in ("1000-fold", "from 0.001", "to 1.0"))


@pytest.mark.parametrize(("source", "told"), [(None, False), ("input", True)])
def test_a_later_episodes_cause_is_told_after_the_firsts_and_only_if_it_is_surer(source, told):
    found = [{"summary": "EARLY"}, {"summary": "LATE", "source": source}]
    both = [decision(n, 2 * n, evidence={"diagnosis": one}) for n, one in enumerate(found, 1)]
    (story,) = judged([both[0], Outcome(1, 3, "recovered", ""), both[1]]).happened
    assert ("LATE" in story.split("EARLY")[1]) == told


def test_each_death_is_told_with_its_cause_and_the_advice_of_an_earlier_one_stands():
    killed = decision(1, 2, "job_died", ["restart"], "SIGKILL", advice=["Add memory."])
    deaths = [killed, decision(2, 4, "job_died", ["restart"], "KeyError")]
    verdict = judged(deaths, "failed", message="OSError")
    assert all(cause in verdict.happened[0] for cause in ("SIGKILL", "KeyError"))
    assert (verdict.advice, verdict.cause) == (killed.advice, "OSError")


def test_the_rate_that_has_worked_replaces_the_guesses_about_a_rate_that_was_too_high():
    cut = decision(1, 5, "divergence", ["rollback"], evidence={"overdriven": True}, advice=["Hm."])
    (advice,) = judged([cut, RECOVERED, step(6, loss=1.0, lr=0.03, scheduled_lr=1.0)]).advice
    assert "0.03" in advice


def test_a_later_estimate_of_the_rate_replaces_the_one_that_it_was_cut_to():
    cut = decision(1, 5, "divergence", ["rollback"], evidence={"overdriven": True}, advice=["Hm."])
    too_low = alert("learning_rate", 2, advice=["Try 0.3."])
    events = [cut, RECOVERED, too_low, step(6, loss=1.0, lr=0.03, scheduled_lr=1.0)]
    assert judged(events).advice == ["Try 0.3."]
