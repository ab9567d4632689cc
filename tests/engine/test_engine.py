import json
import math
import random
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

import autopilot
from autopilot.engine.commands import RestoreSnapshot, SaveSnapshot, SkipUpdate, Warn, records_in
from autopilot.engine.registry import DETECTORS
from autopilot.records import Decision, Observation, Outcome, from_plain, to_plain
from tests.engine.synthetic import blaming, curve, engine_for, feed, step_of


def nans(bad, steps=None):
    healthy = curve()
    for step in range(1, (steps or max(bad)) + 1):
        yield step_of(step, {"loss": math.nan if step in bad else healthy(step), "lr": 0.1})


def acts(decisions):
    return [(decision.step, *decision.actions) for decision in decisions]


def test_the_ladder_honours_guards_limits_and_cooldowns():
    engine = engine_for(
        policies=[
            {"when": "nan", "if": {"step": {"below": 5}}, "do": "alert"},
            {"when": "nan", "do": "rollback", "limit": 2, "cooldown": 10},
            {"when": "nan", "do": {"scale_lr": 0.5}, "limit": 1},
        ]
    )
    assert acts(feed(engine, nans({2, 20, 25, 30, 50, 60, 70}))) == [
        (2, "alert"),
        (20, "rollback"),
        (25, "skip_step"),  # while the rung cools, NaN is still not applied
        (30, "rollback"),
        (50, "scale_lr"),
        (60, "rollback", "stop"),
    ]
    assert engine.gave_up


def test_a_guard_reads_the_latest_value_of_any_metric():
    guard = {"metric": "accuracy", "at_least": 0.9}
    engine = engine_for(policies=[{"when": "nan", "if": guard, "do": "stop"}])
    good = Observation("eval", 1, 0.0, {"accuracy": 0.95})
    first, second = nans({1, 2})
    assert acts(feed(engine, [first, good, second])) == [(1, "skip_step"), (2, "stop")]


def test_limits_renew_after_a_long_healthy_stretch():
    policy = {"when": "nan", "do": "skip_step", "limit": 1}
    engine = engine_for(policies=policy, renew_after=100)
    decisions = feed(engine, nans({10, 150, 300, 350}))
    assert [d.actions[-1] for d in decisions] == ["skip_step"] * 3 + ["stop"]


def test_policies_replace_only_their_own_detectors_defaults():
    policies = engine_for(policies={"when": "nan", "do": "stop"}).config.policies
    assert [len(p.do) for p in policies if "nan" in p.when] == [1]
    assert any("divergence" in policy.when for policy in policies)
    assert len(engine_for(defaults=False).config.policies) == 0


def test_scaling_stops_at_its_bounds():
    cuts = [
        {"scale_lr": {"factor": 0.1, "min": 0.004}},
        {"scale_clip_norm": {"factor": 3, "max": 5}},
    ]
    engine = engine_for(clip_norm=1, policies={"when": "nan", "do": cuts})
    feed(engine, nans({1, 2, 3, 4}))
    assert math.isclose(engine.overrides.lr_factor, 0.04) and engine.overrides.clip_norm == 5


def test_each_verdict_is_reached():
    def verdict(after):
        healthy = curve()
        rule = {"metric": "alarm", "above": 0}
        engine = engine_for(defaults=False, policies={"when": rule, "do": "skip_step"})
        for step in range(1, 460):
            loss = healthy(step) if step < 400 else 2.0 if step == 400 else after or 1.0
            alarm = step == 400 or (step == 410 and after is None)
            seen = step_of(step, {"loss": loss, "alarm": float(alarm)})
            for record in records_in(engine.observe(seen)):
                if isinstance(record, Outcome):
                    return record.verdict
        return None

    verdicts = [verdict(after) for after in (1.0, None, 2.0, 5.0)]
    assert verdicts == ["recovered", "recurred", "no_effect", "worse"]


def wild_run(seed, steps=400):
    """A curve with every kind of trouble, and values that no arithmetic should trip over."""
    rng, healthy = random.Random(seed), curve(seed)
    odd = [math.nan, math.inf, -math.inf, 0.0, -1.0, 1e308, -1e308, 5e-324, 1e6]
    rate, level, trouble = 0.1, 1.0, rng.choice([0.002, 0.02, 0.3])
    for step in range(1, steps):
        if rng.random() < 0.01:
            rate, level = rng.choice([0.0, 0.01, 0.1, 10.0]), rng.choice([1.0, 1.0, 2.0, 100.0])
        metrics = {"loss": level * healthy(step), "grad_norm": level, "lr": rate, "clip_norm": 0.01}
        metrics |= {"loss_scale": 1024.0, "step_time": 0.1, "host_memory": 1e7 * step}
        for name in list(metrics):
            if rng.random() < trouble:
                metrics[name] = rng.choice(odd)
            elif rng.random() < trouble:
                del metrics[name]
        facts = {"damaged": "a weight"} if rng.random() < 0.003 else {"sampled": True}
        yield step_of(step, metrics, **facts)
        if step % 15 == 0:
            value = rng.choice(odd) if rng.random() < trouble else healthy(step)
            yield Observation("eval", step, 0.0, {"val_loss": value}, {"damaged": False})


def records(engine, observations):
    return [to_plain(asdict(r)) for seen in observations for r in records_in(engine.observe(seen))]


configs = st.fixed_dictionaries(
    {"clip_norm": st.sampled_from([None, 1.0, "auto"]), "dry_run": st.booleans()}
)


@given(seed=st.integers(0, 10**6), cut=st.integers(0, 400), config=configs)
def test_an_engine_restored_from_json_decides_as_the_original(seed, cut, config):
    run = list(wild_run(seed))
    original, restored = engine_for(**config), engine_for(**config)
    records(original, run[:cut])
    stored = json.dumps(to_plain(original.state_dict()), allow_nan=False)
    restored.load_state_dict(from_plain(json.loads(stored)))
    assert records(restored, run[cut:]) == records(original, run[cut:])


@given(seed=st.integers(0, 10**6))
def test_whatever_comes_no_nan_is_applied_and_rollbacks_go_to_held_snapshots(seed):
    engine = engine_for(clip_norm=1.0)
    for seen in wild_run(seed):
        held, stopped = engine.snapshot_steps, engine.stop_reason
        commands = engine.observe(seen)
        assert not any(isinstance(command, Warn) for command in commands)
        assert not (stopped and commands) and len(engine.snapshot_steps) <= 4
        if not stopped and not math.isfinite(seen.metrics.get("grad_norm", 0.0)):
            assert "overflow" in seen.facts or SkipUpdate() in commands
        for record in records_in(commands):
            if isinstance(record, Decision) and "rollback" in record.actions:
                assert record.restored_step in held and record.restored_step < seen.step


def test_the_state_does_not_grow_with_the_run():
    engine, healthy, sizes = engine_for(), curve(), []
    for step in range(1, 20_001):
        engine.observe(step_of(step, {"loss": healthy(step), "grad_norm": 1.0, "lr": 0.1}))
        if step in (2000, 20_000):
            sizes.append(len(json.dumps(engine.state_dict())))
    assert sizes[1] < 1.1 * sizes[0]


def test_a_leap_in_the_rate_is_cancelled_only_if_it_is_to_blame_and_until_the_next_stair():
    def factors(bad):
        healthy, engine, seen = curve(), engine_for(), {}
        for step in range(1, 700):
            metrics = {"loss": healthy(step), "lr": 1e-4 if step < 200 else 0.1 * (step // 200)}
            engine.observe(step_of(step, metrics, **({"damaged": "w"} if step in bad else {})))
            seen[step] = engine.overrides.lr_factor
        return seen[250], seen[699]

    def target(bad):
        healthy = curve()
        run = (
            step_of(s, {"loss": healthy(s), "lr": 1e-4 if s < 210 else 0.1}, damaged=s in bad)
            for s in range(1, max(bad) + 1)
        )
        return feed(engine_for(), run)[-1].restored_step

    assert (target({270}), target({245, 270})) == (250, 200)
    assert factors({230}) == (0.5, 1.0)
    assert factors({205}) == (1 / 1000, 1.0)
    assert factors({230, 235}) == (0.5 / 1000, 1.0)


def test_a_slow_relapse_goes_one_snapshot_further_back_and_no_more():
    healthy, engine = curve(), engine_for()

    def loss(step):
        return healthy(step) + (5 if 410 <= step < 412 else 0.6 * (414 < step < 425))

    run = [
        step_of(s, {"loss": loss(s)}, **({"damaged": "w"} if s == 412 else {}))
        for s in range(1, 440)
    ]
    feed(engine, run[:411])
    held = engine.snapshot_steps
    targets = [d.restored_step for d in feed(engine, run[411:]) if "rollback" in d.actions]
    assert targets == [held[-2], held[-3]]


def test_a_stair_of_the_schedule_does_not_end_a_cancelled_leap():
    engine, healthy = engine_for(), curve()
    for step in range(1, 600):
        rate = 1e-3 * (1000 if step >= 300 else 1) * (0.1 if step >= 400 else 1)
        used = rate * engine.lr_factor(rate)
        loss = healthy(step) * (50 if used > 0.01 else 1)
        seen = step_of(step, {"loss": loss, "lr": used, "scheduled_lr": rate})
        feed(engine, [seen], blaming("weights", moved=100.0))
        assert step < 308 or used == pytest.approx(1e-3 if step < 400 else 1e-4)


def test_an_alert_for_one_detector_does_not_disarm_another():
    healthy, engine = curve(), engine_for(policies={"when": "loss_spike", "do": "alert"})
    run = (step_of(s, {"loss": healthy(s) + 1.5 * (s >= 400), "lr": 0.1}) for s in range(1, 500))
    decisions = feed(engine, run)
    assert decisions[0].detector == "loss_spike"
    assert any(d.detector == "divergence" and "rollback" in d.actions for d in decisions)


def test_a_rollback_after_restore_best_does_not_bring_the_discarded_weights_back():
    rule = {"metric": "val_loss", "above": 5}
    healthy, engine = curve(), engine_for(policies={"when": rule, "do": "restore_best"})
    commands = []
    for step in range(1, 206):
        facts = {"damaged": "a weight"} if step == 205 else {}
        commands += engine.observe(step_of(step, {"loss": healthy(step)}, **facts))
        if step in (100, 200):
            commands += engine.observe(Observation("eval", step, 0.0, {"val_loss": step / 25}))
    order = [(type(c), c.key) for c in commands if isinstance(c, SaveSnapshot | RestoreSnapshot)]
    assert order[-3:] == [(RestoreSnapshot, "best"), (SaveSnapshot, 200), (RestoreSnapshot, 200)]


def test_a_users_evidence_is_kept_and_has_no_meaning_for_the_engine(monkeypatch):
    evidence = {"level": 0.001, "height": 9.0, "lasting": False, "onset": "soon", "rank": "high"}

    class Once(autopilot.Detector):
        name = "once"

        def check(self, seen):
            return self.found(seen, "now", **evidence) if seen.step == 300 else None

    monkeypatch.setitem(DETECTORS, "once", Once)
    healthy, engine = curve(), engine_for(policies={"when": "once", "do": "rollback"})
    run = (step_of(s, {"loss": healthy(s)}, rank=1) for s in range(1, 450))
    decision, outcome = (record for seen in run for record in records_in(engine.observe(seen)))
    assert decision.evidence == evidence and outcome.verdict == "recovered"
