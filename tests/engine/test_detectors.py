"""Each detector finds its fault, and lets its look-alike pass."""

import math
import random

import pytest

from autopilot.records import Observation
from tests.engine.synthetic import curve, engine_for, evals, feed, findings, step_of


def with_loss(change, noise=0.03, **constant):
    healthy = curve(noise=noise)
    return lambda step: {"loss": change(step, healthy(step)), **constant}


HEALTHY = {
    "plain": lambda step, loss: loss,
    "negative": lambda step, loss: loss - 5,
    "through zero": lambda step, loss: loss - 1.2,
    "to exactly zero": lambda step, loss: max(loss - 1.2, 0.0),
    "tiny": lambda step, loss: loss * 1e-9,
    "huge": lambda step, loss: loss * 1e12,
    "overshoots first": lambda step, loss: loss * {2: 2.8, 3: 2.2, 4: 1.6}.get(step, 1),
    "drops each epoch": lambda step, loss: loss * 0.4 ** (step // 300),
    "plateau that ends": lambda step, loss: loss + (step < 1200) * 0.8,
}


@pytest.mark.parametrize("shape", HEALTHY)
@pytest.mark.parametrize("noise", [0.0, 0.03, 0.2])
def test_healthy_shapes_are_not_touched(shape, noise):
    for seed in range(4):
        rng, healthy = random.Random(seed), curve(seed, noise)
        steps = (
            step_of(
                s, {"loss": HEALTHY[shape](s, healthy(s)), "grad_norm": rng.lognormvariate(0, 0.7)}
            )
            for s in range(1, 2000)
        )
        assert not [d for d in feed(engine_for(), steps) if d.intervention]


def test_a_warm_restart_may_raise_the_loss():
    def run(restarts):
        healthy = curve()
        for step in range(1, 1200):
            rate = 0.5 + 0.5 * math.cos(math.pi * (step % 400) / 400)
            yield step_of(step, {"loss": healthy(step) * (1 + rate), "lr": rate if restarts else 1})

    assert feed(engine_for(), run(True)) == []
    assert "rollback" in [d.actions[0] for d in feed(engine_for(), run(False))]


@pytest.mark.parametrize(("length", "lasting"), [(1, [False]), (4, [False]), (50, [False, True])])
def test_a_spike_is_lasting_only_if_it_lasts(length, lasting):
    found = findings(
        "loss_spike", with_loss(lambda s, loss: loss + 1.5 * (400 <= s < 400 + length))
    )
    assert [d.evidence["lasting"] for d in found] == lasting and found[0].step == 400


def test_the_textbook_rules_are_settings():
    doubled = with_loss(lambda step, loss: loss * (2.5 if step == 3 else 1))
    assert findings("loss_spike", doubled) == []
    assert [d.step for d in findings("loss_spike", doubled, settings={"ratio": 2})] == [3]
    large = lambda step: {"grad_norm": 101.0 if step == 50 else 90.0}  # noqa: E731
    assert findings("gradient_explosion", large) == []
    assert [d.step for d in findings("gradient_explosion", large, settings={"above": 100})] == [50]
    small = with_loss(lambda step, loss: loss, grad_norm=1e-8)
    assert findings("gradient_vanishing", small) == []
    assert len(findings("gradient_vanishing", small, settings={"below": 1e-7})) == 1
    run = [step_of(1, {"loss": 0.1}), *evals([0.9, 0.8, 0.7])]
    assert feed(engine_for(), run) == []
    assert feed(engine_for(detectors={"overfitting": {"gap": 0.5}}), run)[0].step == 30


def test_divergence_needs_no_baseline():
    assert findings("divergence", lambda step: {"loss": 10.0**step}, steps=8)[0].step == 7


def test_a_slow_climb_is_divergence():
    found = findings("divergence", with_loss(lambda s, loss: loss + max(0, s - 300) / 200))
    assert 400 < found[0].step < 500


def test_an_explosion_does_not_blind_its_detector():
    found = findings(
        "gradient_explosion", lambda s: {"grad_norm": {100: 1e6, 110: 50.0}.get(s, 1.0)}
    )
    assert [d.step for d in found] == [100, 110]


def test_larger_gradients_under_an_unchanged_loss_become_normal():
    healthy = curve()
    metrics = lambda s: {"loss": healthy(s), "grad_norm": 100.0 if s >= 200 else 1.0}  # noqa: E731
    found = findings("gradient_explosion", metrics)
    assert [(d.step, d.evidence["lasting"]) for d in found] == [(200, False)]


@pytest.mark.parametrize(("floor", "count"), [(2.8, 1), (0.001, 0)], ids=["stuck", "converged"])
def test_vanishing_gradients_matter_only_before_convergence(floor, count):
    metrics = lambda s: {"loss": max(3 - s / 20, floor), "grad_norm": 0.9**s}  # noqa: E731
    assert len(findings("gradient_vanishing", metrics)) == count


@pytest.mark.parametrize(
    ("kind", "metrics"),
    [
        ("never_learned", {"lr": 0.1, "grad_norm": 1.0}),
        ("frozen", {"lr": 0.0, "grad_norm": 1.0}),
        ("frozen", {"lr": 0.1, "grad_norm": 0.0}),
        ("clip_bound", {"lr": 0.1, "grad_norm": 1.0, "clip_norm": 0.05}),
    ],
)
def test_a_stall_says_its_kind_and_a_converged_run_is_none(kind, metrics):
    rng = random.Random(0)
    flat = findings("stall", lambda step: {"loss": rng.gauss(2.3, 0.05), **metrics})
    assert flat[0].evidence["kind"] == kind
    converged = with_loss(lambda step, loss: loss, **{**metrics, "lr": 0.1, "grad_norm": 1.0})
    assert findings("stall", converged, steps=3000) == []


def test_a_plateau_is_a_stall_on_request():
    found = findings("stall", with_loss(lambda s, loss: loss), 2000, {"plateau_steps": 500})
    assert found[0].evidence["kind"] == "plateau" and found[0].step > 800


def test_slow_convergence_and_a_long_warm_up():
    crawl = lambda step: {"loss": 3 - step / 10_000, "lr": 0.1}  # noqa: E731
    assert [d.evidence["kind"] for d in findings("slow_convergence", crawl, 1500)] == ["slow"]
    for warm_up, kinds in ((900, ["warmup"]), (300, [])):
        healthy = curve()
        metrics = lambda s: {"loss": healthy(s), "lr": min(s / warm_up, 1)}  # noqa: E731, B023
        found = findings("slow_convergence", metrics, 1000, setup={"total_steps": 1000})
        assert [d.evidence["kind"] for d in found] == kinds


@pytest.mark.parametrize(("fall", "found_at"), [(1e-3, []), (1e-4, [2200])])
def test_slow_convergence_counts_its_steps_from_a_deliberate_change(fall, found_at):
    policy = {"when": "slow_convergence", "do": "alert"}
    engine, healthy = engine_for({"trainable": 1}, defaults=False, policies=policy), curve()
    before = [step_of(step, {"loss": healthy(step)}) for step in range(1, 1201)]
    change = Observation("change", 1200, 0.0, {}, {"reason": "another task"})
    after = [step_of(1200 + step, {"loss": 3 - fall * step}) for step in range(1, 1201)]
    assert [decision.step for decision in feed(engine, [*before, change, *after])] == found_at


def test_a_saw_and_sudden_swings_are_oscillation_and_noise_is_not():
    assert findings("oscillation", with_loss(lambda s, loss: loss + 0.6 * (s % 2) * (s > 400)))
    swings = with_loss(lambda s, loss: loss + (s > 400) * (1 + math.sin(s / 2)))
    assert findings("oscillation", swings)
    assert findings("oscillation", with_loss(lambda s, loss: loss, noise=0.3), 3000) == []


@pytest.mark.parametrize(
    ("scale_at", "count"),
    [
        (lambda step: 65536 / 2 ** min(step // 10, 6), 0),
        (lambda step: 1.0 if step < 300 else 0.06, 0),
        (lambda step: 65536 if step < 300 else 8.0, 1),
        (lambda step: 2.0 ** (4 - step // 40), 1),
    ],
)
def test_the_scale_may_fall_but_not_collapse(scale_at, count):
    assert len(findings("scale_collapse", lambda step: {"loss_scale": scale_at(step)})) == count


@pytest.mark.parametrize(("scale", "count"), [(1024.0, 0), (1e-4, 1)])
def test_an_overflow_is_not_nan_until_the_scale_is_exhausted(scale, count):
    metrics = lambda step: {"loss": 1.0, "grad_norm": math.inf, "loss_scale": scale}  # noqa: E731
    assert len(findings("nan", metrics, 1, facts_at=lambda step: {"overflow": True})) == count


@pytest.mark.parametrize("where", ["host", "device"])
def test_a_leak_is_found_with_the_time_left_and_one_allocation_is_none(where):
    def run(used):
        return findings(
            "memory_growth",
            lambda step: {f"{where}_memory": used(step)},
            facts_at=lambda step: {"sampled": True, f"{where}_free": 1e10},
        )

    (leak,) = run(lambda step: 1e9 + 1e7 * step)
    assert leak.evidence["seconds_left"] == pytest.approx(1000) and leak.evidence["where"] == where
    assert run(lambda step: 1e9 + step + 2e9 * (step > 8)) == []


def test_a_lasting_slowdown_is_found_once_and_pauses_are_not():
    assert len(findings("slowdown", lambda step: {"step_time": 0.1 if step < 300 else 0.5})) == 1
    assert findings("slowdown", lambda step: {"step_time": 0.1 if step % 10 else 60.0}) == []


def test_dead_units_are_reported_once():
    metrics = lambda step: {"dead_fraction": 0.3 if step < 5 else 0.95}  # noqa: E731
    facts = lambda step: {"sampled": True, "dead_layer": "relu"}  # noqa: E731
    assert [d.step for d in findings("dead_neurons", metrics, 9, facts_at=facts)] == [5]


@pytest.mark.parametrize(("climb", "kinds"), [(0.01, []), (0.0, ["never_learned"])])
def test_a_loss_that_keeps_climbing_has_a_moving_objective_and_one_jump_does_not(climb, kinds):
    rng = random.Random(0)
    metrics = lambda s: {"loss": rng.gauss(2 + (s > 40) + climb * min(s, 150), 0.1)}  # noqa: E731
    assert [d.evidence["kind"] for d in findings("stall", metrics, steps=300)] == kinds


FALL = [2.0, 1.4, 1.1, 1.0]


@pytest.mark.parametrize(
    ("values", "found"),
    [
        ([*FALL, 1.1, 1.2, 1.3, 1.4], True),
        ([*FALL, 1.1, 1.2, 1.3, 1.0, 0.9], False),
        ([*FALL, 1.03, 1.03, 1.04, 1.04], False),
        ([*FALL, 1.5, 1.4, 0.99, 0.98], False),
        ([*FALL, 1.1, 0.98, 1.08, 0.92, 1.07, 0.99, 1.1, *[1.02] * 40], False),
        ([*FALL, 0.85, 1.0, 1.01, 1.01, 1.01], False),
        ([*FALL, math.nan, 1.0, 1.0], False),
        ([1 + 0.1 * random.Random(seed).gauss(0, 1) for seed in range(500)], False),
    ],
)
def test_overfitting_is_a_clear_and_lasting_rise(values, found):
    decisions = feed(engine_for(), evals(values))
    assert any(decision.detector == "overfitting" for decision in decisions) == found


def test_the_direction_of_a_metric_follows_from_its_name():
    engine = engine_for(defaults="bold", detectors={"overfitting": {"monitor": "val_accuracy"}})
    (decision,) = feed(engine, evals([0.5, 0.8, 0.9, 0.85, 0.8, 0.7, 0.6], "val_accuracy"))
    assert decision.restored_step == 30


def test_perplexity_after_warm_up():
    rule = {"metric": "perplexity", "above": 100, "after_warmup": True}
    engine = engine_for(defaults=False, policies={"when": rule, "do": "alert"})
    run = (step_of(step, {"loss": 5.0, "lr": min(step, 100)}) for step in range(1, 250))
    assert [d.step for d in feed(engine, run)] == [110, 210]


@pytest.mark.parametrize(("size", "count"), [(300.0, 3), (1e6, 12)], ids=["meant", "absurd"])
def test_large_gradients_that_keep_coming_are_accepted_unless_absurd(size, count):
    metrics = lambda step: {"grad_norm": 1.0 if step % 50 else size}  # noqa: E731
    assert len(findings("gradient_explosion", metrics)) == count


@pytest.mark.parametrize(
    ("name", "sign"),
    [("val_mcc", -1), ("eval/top1", -1), ("mAP", -1), ("val_heatmap_mse", 1), ("top5_error", 1)],
)
def test_names_are_read_as_whole_words_and_an_unknown_one_needs_a_mode(name, sign):
    tuned = lambda name: engine_for(detectors={"overfitting": {"monitor": name}})  # noqa: E731
    assert tuned(name).config.settings_for("overfitting").sign == sign
    with pytest.raises(ValueError, match="Set mode"):
        tuned("val_goodness")


def interventions(metrics_at, steps=900, **setup):
    run = (step_of(step, metrics_at(step)) for step in range(1, steps + 1))
    return [decision for decision in feed(engine_for(setup), run) if decision.intervention]


def test_a_warm_restart_does_not_excuse_losing_all_that_was_learned():
    healthy = curve()

    def metrics(step):
        rate = 0.5 + 0.5 * math.cos(math.pi * (step % 400) / 400)
        return {"loss": healthy(step) + 2 * (step > 410), "lr": rate}

    assert interventions(metrics)[0].step < 420


def test_a_rise_that_hides_in_the_noise_of_single_values_is_found():
    rng = random.Random(0)

    def metrics(step):
        return {"loss": 2 + 2 * math.exp(-step / 80) + 1.2 * (step > 500) + rng.gauss(0, 0.5)}

    first = interventions(metrics)[0]
    assert 500 < first.step < 600 and first.restored_step <= 500


def test_a_lucky_first_batch_does_not_hide_a_clip_that_allows_no_learning():
    rng = random.Random(0)
    constant = {"lr": 0.01, "grad_norm": 2.0, "clip_norm": 1e-4}
    metrics = lambda step: {"loss": rng.gauss(1, 0.2) + 3 * (step == 1), **constant}  # noqa: E731
    assert findings("stall", metrics)[0].evidence["kind"] == "clip_bound"


def test_an_outlier_among_the_first_batches_is_found():
    metrics = lambda step: {"loss": 1.0, "lr": 1e-3, "grad_norm": 1e3 if step == 5 else 1.0}  # noqa: E731
    assert [d.step for d in findings("gradient_explosion", metrics, setup={"trainable": 9})] == [5]


def test_a_validation_loss_that_swings_with_the_training_loss_is_no_overfitting():
    """As under momentum on a full batch, validated at every step."""
    swing = lambda step: 8 * math.exp(-step / 12) * math.cos(step / 4) ** 2 + 0.01  # noqa: E731
    engine = engine_for({"trainable": 9})
    for step in range(1, 100):
        validation = Observation("eval", step, 0.0, {"val_loss": swing(step)})
        assert feed(engine, [step_of(step, {"loss": swing(step - 1)}), validation]) == []


def test_a_validation_loss_that_is_mending_is_no_overfitting():
    assert feed(engine_for(), evals([*FALL, 30, 14, 7, 3.5, 1.8, 1.0, 0.9])) == []


@pytest.mark.parametrize("rises", [[0.55, 0.6, 0.7, 0.8, 0.9], [0.5 + i / 50 for i in range(1, 9)]])
def test_a_plain_v_is_overfitting_however_high_the_training_loss_began(rises):
    run = [step_of(1, {"loss": 50.0}), *evals([1.0, 0.8, 0.6, 0.5, *rises])]
    (decision,) = feed(engine_for(defaults="bold"), run)
    assert (decision.step, decision.restored_step) == (80, 40)
    noisy = [step_of(1, {"loss": 50.0}), *evals([1.0, 0.6, 0.8, 0.5, *rises])]
    assert feed(engine_for(), noisy) == []


def test_an_opening_blip_that_mends_itself_is_left_alone_and_hides_no_learning():
    engine, healthy = engine_for({"trainable": 900, "adaptive": True}), curve(noise=0.2)
    loss_at = lambda step: {2: 500.0, 3: 40.0}.get(step) or healthy(step)  # noqa: E731
    run = (step_of(s, {"loss": loss_at(s), "grad_norm": 20.0, "lr": 0.1}) for s in range(1, 200))
    assert feed(engine, run) == [] and engine.stats.loss_stats.learned
