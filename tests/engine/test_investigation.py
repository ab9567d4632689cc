"""Suspect, test, then act: the same curve leads to different decisions by what the tests find."""

import itertools
import json
import math
import random

import pytest

from autopilot.engine.commands import Inform, RunTest, SkipUpdate, records_in
from autopilot.engine.detectors.damage import ChangeDetector
from autopilot.records import Observation, from_plain, to_plain
from tests.engine.synthetic import blaming, commands_for, curve, engine_for, feed, findings, step_of

JUMPED = blaming("weights", moved=100.0)


def rising(height=1.5, start=400, end=10**9, steps=600, **metrics):
    healthy = curve()
    for step in range(1, steps):
        yield step_of(
            step, {"loss": healthy(step) + height * (start <= step < end), "lr": 0.1} | metrics
        )


def acted(decisions):
    return [(d.step, d.actions[0], d.restored_step) for d in decisions if d.intervention]


def answering(slopes, moved, gains=()):
    """Answers the tests in turn, and repeats the last of each list. Slopes are in rises."""
    calls = itertools.count()

    def answer(rise):
        call = next(calls)
        slope, far = (each[min(call, len(each) - 1)] for each in (slopes, moved))
        facts = {"slope": slope * rise, "distance": far, "reference_distance": 1.0}
        paired = {"can_pair": True, "paired_gain": gains[call % len(gains)]} if gains else {}
        return facts | paired

    return answer


def causes(answer, run=None):
    engine = engine_for(defaults=False, policies={"when": "loss_spike", "do": "alert"})
    found = feed(engine, run or rising(steps=460), answer)
    return [one.evidence["cause"] for one in found if "cause" in one.evidence]


@pytest.mark.parametrize(
    ("slopes", "moved", "cause"),
    [
        ([0.6], [1], "weights"),
        ([0.4], [1], "unknown"),
        ([0.2], [1], "data"),
        ([0.0], [4], "data"),
        ([0.0], [6], "weights"),  # a dead network has no gradient
        ([-3, 9, -8, 2, -1, 7, -6, 3], [200], "weights"),  # and a wrecked one's is noise
        ([-0.8], [6, 20], "data"),  # the run sets off after new data
        ([0.0, 2.0], [1, 2, 30], "data"),  # and may overshoot
        ([0.0, 2.0], [1, 60], "weights"),  # but not so far
    ],
)
def test_the_cause_follows_from_slope_and_distance(slopes, moved, cause):
    assert causes(answering(slopes, moved)) == [cause]


@pytest.mark.parametrize(
    ("gains", "cause"),
    [
        ([1, 2, 900, 1], "weights"),
        ([0, 3, 0, 3], "weights"),  # damage that only some batches meet
        ([-0.1, 900, -0.1, 0.1], "data"),  # one huge batch decides nothing
        ([0.3], "unknown"),
    ],
)
def test_the_loss_function_overrules_the_gradient(gains, cause):
    assert causes(answering([2.0], [1], gains)) == [cause]


def test_a_measurement_overrules_a_rise_that_seemed_to_come_before_any_harm():
    assert causes(answering([0.0, 2.0], [1])) == ["data"]
    assert causes(answering([0.0, 2.0], [1], gains=[1.5])) == ["weights"]


@pytest.mark.parametrize(("height", "found"), [(0.05, []), (0.25, ["weights"])])
def test_a_small_rise_is_no_matter_however_far_the_weights_went(height, found):
    flat = curve(noise=0)
    run = (step_of(s, {"loss": flat(s) + height * (s >= 600)}) for s in range(1, 660))
    assert causes(JUMPED, run) == found


@pytest.mark.parametrize(("changes", "cause"), [(1, "weights"), (2, "data")])
def test_where_the_data_keeps_changing_a_better_snapshot_is_not_enough(changes, cause):
    healthy = curve()
    engine = engine_for(defaults=False, policies={"when": "loss_spike", "do": "alert"})

    def steps(first, last):
        loss = lambda step: healthy(step) * 3 ** (step // 200)  # noqa: E731
        return (step_of(step, {"loss": loss(step)}) for step in range(first, last))

    feed(engine, steps(1, 200 * changes + 150), blaming("data"))
    found = feed(engine, steps(200 * changes + 150, 200 * changes + 260), answering([2], [1]))
    assert [one.evidence["cause"] for one in found if "cause" in one.evidence] == [cause]


@pytest.mark.parametrize(("height", "rollbacks"), [(1.0, 0), (1.8, 1)])
def test_a_warm_restart_may_undo_much_of_the_gain_but_not_all(height, rollbacks):
    run = list(rising(height=height, end=408, steps=420))
    for seen in run:
        seen.metrics["lr"] = 0.1 * (1 - seen.step % 400 / 400)
    assert len(acted(feed(engine_for(), run, JUMPED))) == rollbacks


@pytest.mark.parametrize(("noise", "height"), [(0.03, 20), (0.1, 0.6), (0.3, 1.3), (0.5, 1.5)])
def test_a_data_verdict_changes_nothing_and_is_said_once(noise, height):
    rng, healthy = random.Random(0), curve(noise=0)
    losses = ((s, healthy(s) + rng.gauss(0, noise) + height * (s > 500)) for s in range(1, 1500))
    run = (step_of(step, {"loss": loss}) for step, loss in losses)
    commands = list(commands_for(engine_for(), run, blaming("data")))
    assert records_in(commands) == [] and SkipUpdate() not in commands
    notes = [
        c.message for c in commands if isinstance(c, Inform) and "data has changed" in c.message
    ]
    assert len(notes) == 1 if height == 20 else len(notes) <= 1


def test_a_gradient_with_the_wrong_sign_does_not_acquit_the_weights():
    healthy = curve()
    climb = (
        step_of(step, {"loss": healthy(step) + 0.1 * max(step - 400, 0), "lr": 0.1})
        for step in range(1, 440)
    )
    assert causes(answering([-2.0], [1], gains=[2.0]), climb) == ["weights"]


def test_weights_that_jumped_are_rolled_back_as_soon_as_the_tests_are_in():
    (decision,) = feed(engine_for(), rising(end=408), JUMPED)
    assert acted([decision]) == [(407, "rollback", 375)]
    assert decision.evidence["cause"] == "weights" and decision.evidence["tested_snapshot"] == 375
    assert "times as far" in decision.message


@pytest.mark.parametrize(("end", "expected"), [(420, []), (430, [(429, "rollback", 375)])])
def test_without_a_second_witness_the_rise_must_last(end, expected):
    assert acted(feed(engine_for(), rising(end=end), blaming("weights"))) == expected


def test_a_test_that_cannot_be_run_alerts_and_changes_nothing():
    (decision,) = feed(engine_for(), rising(), lambda rise: {})
    assert decision.actions == ["alert"] and "no snapshot could be tested" in decision.message


def test_a_users_policy_acts_whatever_the_cause():
    engine = engine_for(policies={"when": "loss_spike", "if": {"cause": "data"}, "do": "stop"})
    assert acted(feed(engine, rising(), blaming("data"))) == [(407, "stop", None)]


def test_a_smooth_healthy_run_is_tested_at_most_once():
    commands = commands_for(engine_for(), rising(height=0, steps=3000), blaming("data"))
    assert sum(isinstance(command, RunTest) for command in commands) <= 1


def test_a_rate_that_creeps_up_is_capped():
    engine, healthy = engine_for(), curve()

    def run():
        for step in range(1, 900):
            rate = 0.01 * 1.02 ** max(step - 400, 0)
            used = rate * engine.lr_factor(rate)
            loss = healthy(step) + 5 * max(used - 0.02, 0)
            yield step_of(step, {"loss": loss, "lr": used, "scheduled_lr": rate})

    (decision,) = feed(engine, run(), blaming("weights"))
    assert decision.effects["lr_cap"] and decision.restored_step <= 450
    assert 0.005 <= 100 * engine.lr_factor(100) <= 0.02


def test_a_cap_holds_once_a_brief_cut_has_eased_out():
    brief = {"scale_lr": {"factor": 0.5, "give_back": 5}}
    policy = {"when": "nan", "do": ["rollback", brief, "cap_lr"]}
    engine, healthy = engine_for(defaults=False, policies=policy), curve()
    run = (step_of(s, {"loss": healthy(s), "lr": 0.1}, damaged=s == 200) for s in range(1, 250))
    feed(engine, run)
    assert 0.1 * engine.lr_factor(0.1) == pytest.approx(0.05)


def test_a_rise_counts_from_the_level_of_the_last_few_dozen_steps():
    change = ChangeDetector(warm_up=5)
    losses = [2.0] * 200 + [1.0] * 60 + [1.5] * 3
    alarms = [change.add(step, loss, least_rise=0.1) for step, loss in enumerate(losses)]
    assert alarms[-1] and not any(alarms[:260])


@pytest.mark.parametrize(("times", "becomes_normal"), [(700, True), (1500, False)])
def test_a_huge_gradient_that_keeps_returning_is_a_rare_class_unless_absurd(times, becomes_normal):
    healthy = curve()
    norms = {step: 1.0 if step % 50 else times for step in range(1, 601)}
    run = (step_of(s, {"loss": healthy(s), "grad_norm": norm}) for s, norm in norms.items())
    skipped = [step for step, *_ in acted(feed(engine_for(), run, blaming("data")))]
    assert 50 in skipped and (600 not in skipped) == becomes_normal


def test_with_no_loss_the_gradient_norm_raises_the_suspicion():
    growth = lambda step: {"grad_norm": 2.0 ** max(step - 100, 0)}  # noqa: E731
    found = findings("gradient_explosion", growth, 112, answer=JUMPED)
    assert found[0].evidence["lasting"] and found[0].step < 110


def test_no_rollback_crosses_a_deliberate_change_and_the_best_starts_again():
    engine = engine_for()
    run = list(rising(start=410, steps=430))
    change = Observation("change", 405, 0.0, {}, {"reason": "a new task", "snapshot": True})
    best = Observation("eval", 300, 0.0, {"val_loss": 0.1})
    damaged = step_of(430, {"loss": math.nan}, damaged="a weight")
    decisions = feed(engine, [*run[:300], best, *run[300:405], change, damaged], blaming("data"))
    assert acted(decisions) == [(430, "rollback", 405)] and engine.best is None


def test_giving_up_leaves_the_best_sound_weights():
    healthy, engine = curve(), engine_for()
    run = (step_of(s, {"loss": healthy(s)}, damaged=s > 300 and not s % 12) for s in range(1, 900))
    decisions = feed(engine, run)
    assert engine.gave_up and decisions[-1].restored_step >= 225


def test_cautious_defaults_repair_only_what_is_not_finite():
    engine = engine_for(defaults="cautious")
    run = [*rising(end=408, steps=500), step_of(500, {"loss": math.nan}, damaged="a weight")]
    validations = [Observation("eval", 500, 0.0, {"val_loss": v}) for v in (3, 2, 1, 2, 3, 4, 5)]
    decisions = feed(engine, [*run, *validations], JUMPED)
    assert [(d.detector, d.actions[0]) for d in decisions] == [
        ("loss_spike", "alert"),
        ("nan", "rollback"),
        ("overfitting", "alert"),
    ]


@pytest.mark.parametrize("cut", range(399, 412))
def test_an_open_investigation_survives_a_resume(cut):
    run, first, second = list(rising(end=408)), engine_for(), engine_for()
    feed(first, run[:cut], JUMPED)
    assert second.load_state_dict(from_plain(json.loads(json.dumps(to_plain(first.state_dict())))))
    assert acted(feed(second, run[cut:], JUMPED)) == acted(feed(first, run[cut:], JUMPED))


def test_overfitting_on_new_data_does_not_restore_the_best_of_the_old():
    engine = engine_for(defaults="bold")
    values = {100: 0.5, 200: 0.2, 450: 2.0, 500: 1.4, 550: 1.1, 600: 1.0}
    values |= {650: 1.3, 700: 1.6, 750: 1.9, 800: 2.2, 850: 2.5}
    decisions = []
    for seen in rising(steps=900):
        decisions += feed(engine, [seen], blaming("data"))
        if seen.step in values:
            decisions += feed(
                engine, [Observation("eval", seen.step, 0, {"val_loss": values[seen.step]})]
            )
    assert [(d.detector, d.actions) for d in decisions] == [("overfitting", ["alert"])]


@pytest.mark.parametrize(("norm", "cause"), [(0.2, "unknown"), (0.4, "data")])
def test_a_rise_with_a_vanishing_gradient_is_not_put_down_to_the_data(norm, cause):
    healthy = curve()

    def metrics(step):
        late = step >= 400
        return {"loss": healthy(step) + 2 * late, "grad_norm": norm if late else 1.0}

    found = findings("loss_spike", metrics, answer=blaming("data"))
    assert [one.evidence["cause"] for one in found if "cause" in one.evidence] == [cause]


def test_a_network_that_dies_after_a_cut_goes_back_to_when_it_was_alive():
    healthy, engine = curve(), engine_for()
    feed(engine, rising(end=409, steps=480, grad_norm=1.0), JUMPED)
    dead = (step_of(s, {"loss": healthy(s) + 2, "grad_norm": 0.05}) for s in range(480, 490))
    ((_, action, restored),) = acted(feed(engine, dead, blaming("data")))
    assert action == "rollback" and restored < 460


@pytest.mark.parametrize(
    ("steps", "slopes", "cuts"),
    [
        ((30, 32), [2, 0, 2, 0], [0.1]),
        ((30,), [2], [0.1]),  # the ordinary batches point back as well
        ((30,), [2, 0], []),  # an outlier
        ((30, 32), [0], []),
    ],
)
def test_a_blow_up_of_the_first_weights_is_damage_if_other_batches_agree(steps, slopes, cuts):
    healthy = curve()
    run = (step_of(s, {"loss": 50.0 if s in steps else healthy(s)}) for s in range(1, 39))
    found = feed(engine_for(), run, answering(slopes, [1]))
    assert [one.effects["lr_factor"] for one in found if one.intervention] == cuts


@pytest.mark.parametrize(("level", "restored"), [(3.0, [0]), (0.3, [])])
def test_blow_ups_in_a_run_that_has_learned_nothing_are_damage_whichever_detector_saw_them(
    level, restored
):
    """The loss may even vanish: a wrecked YOLO matches no object to any of its boxes."""
    losses = [3.0] + [level + 0.01 * (step % 3) for step in range(28)] + [8.0, 8.0] + [0.01] * 8
    run = (step_of(step, {"loss": loss}) for step, loss in enumerate(losses, 1))
    found = feed(engine_for(), run, blaming("weights"))
    assert [one.restored_step for one in found if one.restored_step is not None] == restored


@pytest.mark.parametrize(
    ("loss", "slope", "travel", "wrecked"),
    [
        (3.0, 0.0, 5.0, True),  # no better, and far
        (3.0, 0.0, 3.0, False),
        (3.0, 1.0, 3.0, True),  # the gradient points back as well
        (3.3, 0.0, 3.0, True),  # the loss is higher than at first
        (3.0, -1.0, 9.0, False),  # a model that began tiny
        (2.0, 0.0, 30.0, False),
    ],
)
def test_the_first_weights_are_tested_if_the_loss_has_not_halved(loss, slope, travel, wrecked):
    run = (step_of(s, {"loss": 3.0 if s == 1 else loss, "lr": 1.0}) for s in range(1, 60))
    facts = {"slope": slope, "distance": 1.0, "relative_distance": travel}
    found = [one for one in feed(engine_for(), run, lambda rise: facts) if one.intervention]
    assert [(one.step, one.restored_step) for one in found] == [(45, 0)] * wrecked
    assert all(one.evidence["overdriven"] for one in found)
    cut = min(0.4 / travel, 0.1)
    assert all(one.effects["lr_factor"] == pytest.approx(cut) for one in found)


@pytest.mark.parametrize(
    ("travel", "warm_up", "cut"), [(0.5, 1, 0.1), (4.0, 1, 0.05), (100.0, 1, 0.03), (0.5, 50, 0.03)]
)
def test_a_rate_that_blows_up_the_first_weights_is_cut_by_how_far_they_went(travel, warm_up, cut):
    rates = {step: min(step / warm_up, 1.0) for step in range(1, 25)}
    run = (step_of(s, {"loss": 1.0 if s == 1 else 30.0, "lr": rates[s]}) for s in rates)
    facts = {"slope": 60.0, "distance": 1.0, "relative_distance": travel}
    first, *_ = (one for one in feed(engine_for(), run, lambda rise: facts) if one.intervention)
    assert first.effects["lr_factor"] == pytest.approx(cut)


def test_a_fine_tune_that_is_wrecked_at_once_is_rolled_back_however_noisy_its_loss():
    losses = itertools.chain([0.4, 0.4], itertools.cycle([1.5, 1.6, 6.0, 1.3, 1.3, 3.7]))
    run = (step_of(s, {"loss": next(losses), "lr": 1.0}) for s in range(1, 30))
    assert acted(feed(engine_for(), run, blaming("weights")))[0][1:] == ("rollback", 0)


@pytest.mark.parametrize(("gain", "restored"), [(1.0, [0]), (0.0, [])], ids=["dead", "lucky"])
def test_a_loss_that_has_settled_above_the_first_is_measured(gain, restored):
    run = (step_of(s, {"loss": 1.0 if s < 3 else 2.0, "lr": 1.0}) for s in range(1, 70))
    found = feed(engine_for(), run, answering([0.0], [0.1], [gain]))
    assert [one.restored_step for one in found if one.detector == "divergence"] == restored


@pytest.mark.parametrize(
    ("damaged", "height", "rollbacks"), [(False, 3.0, 0), (True, 1.5, 1), (True, 3.0, 2)]
)
def test_after_a_rollback_one_blown_up_batch_is_a_relapse(damaged, height, rollbacks):
    run = list(rising(height, start=500, end=501, steps=520))
    run[399].facts["damaged"] = damaged
    assert len(acted(feed(engine_for(), run, blaming("weights")))) == rollbacks


def factors_after_nans(*steps):
    """The factor on the rate after each rollback, and at the end."""
    healthy, engine = curve(), engine_for()
    run = (step_of(s, {"loss": healthy(s), "lr": 0.1}, damaged=s in steps) for s in range(1, 900))
    return [one.effects["lr_factor"] for one in feed(engine, run)] + [engine.lr_factor(0.1)]


def test_the_back_off_is_brief_twice_and_then_lasts():
    assert factors_after_nans(200, 215) == pytest.approx([0.5, 0.25, 1])
    assert factors_after_nans(200, 250, 500, 600) == pytest.approx([0.5, 0.5, 0.3, 0.09, 0.09])
    assert factors_after_nans(100, 150, 500) == pytest.approx([0.5, 0.5, 0.5, 1])


def test_damage_that_comes_back_with_the_rate_gets_a_lasting_cut():
    engine = engine_for()
    feed(engine, rising(end=408, steps=500), JUMPED)
    later = (seen for seen in rising(start=520, end=528) if seen.step >= 500)
    feed(engine, later, JUMPED)
    assert engine.lr_factor(0.1) == pytest.approx(0.3)


def test_damage_that_a_low_rate_does_not_slow_is_not_put_down_to_the_rate():
    engine, healthy = engine_for(), curve()

    def run():
        for step in range(1, 700):
            metrics = {"loss": healthy(step) + 1.5 * (400 <= step < 500), "scheduled_lr": 0.1}
            yield step_of(step, metrics | {"lr": 0.1 * engine.lr_factor(0.1)})

    rollbacks = [one for one in feed(engine, run(), JUMPED) if one.intervention]
    assert len(rollbacks) > 10 and rollbacks[-1].evidence["unprovoked"]
    assert not engine.gave_up and engine.lr_factor(0.1) == 1


def test_a_jump_in_the_rate_is_divided_out_so_that_the_decay_goes_on():
    engine = engine_for()
    run = list(rising(end=408, steps=420))
    for seen in run[398:]:
        seen.metrics["lr"] = 10.0
    feed(engine, run, JUMPED)
    assert engine.lr_factor(10.0) == engine.lr_factor(5.0) == pytest.approx(0.01)
