"""The stored state: its keys, its migrations, and users' own detectors."""

import json
import math
import threading
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest

import autopilot
from autopilot.engine.commands import Warn
from autopilot.engine.registry import DETECTORS
from autopilot.engine.state import STATE_FORMAT, StateError, migrate, read_state
from autopilot.records import from_plain, to_plain
from tests.engine.synthetic import curve, engine_for, feed, step_of

SAMPLES = Path(__file__).parents[1] / "samples"


def through_json(state):
    return from_plain(json.loads(json.dumps(to_plain(state), allow_nan=False)))


def stored_in(number):
    manifest = SAMPLES / f"format-{number}/checkpoints/step-000000090/manifest.json"
    return from_plain(json.loads(manifest.read_text())["checkpoint"]["engine"])


def cut_engine():
    healthy = curve()
    engine = engine_for(policies={"when": "nan", "do": {"scale_lr": 0.25}, "limit": 1})
    losses = (math.nan if step == 150 else healthy(step) for step in range(1, 200))
    feed(engine, (step_of(s, {"loss": loss, "lr": 0.1}) for s, loss in enumerate(losses, start=1)))
    return engine


@pytest.fixture
def registered(monkeypatch):
    def register(cls):
        monkeypatch.setitem(DETECTORS, cls.name, cls)
        return cls

    return register


def test_format_1_keeps_its_cut_its_baseline_and_its_snapshots():
    engine = engine_for(clip_norm=1.0)
    assert not engine.load_state_dict(stored_in(1))
    assert engine.overrides.lr_factor == 0.5 and engine.stats.loss_stats.learned
    assert engine.snapshot_steps == [entry[0] for entry in stored_in(1)["ledger"]]
    assert engine.best[0] == stored_in(1)["standing"]["best_step"]


def test_format_2_keeps_its_lasting_changes_to_the_parameter_groups():
    state = stored_in(2)
    state["overrides"] |= {"lr_scale": 0.1, "weight_decay_scale": 3.0}
    engine = engine_for(clip_norm=1.0)
    assert not engine.load_state_dict(state)
    assert engine.overrides.lr_factor == 0.1 * 0.5  # with the sample's temporary cut
    assert engine.overrides.scale_of("weight_decay") == 3 and engine.stats.loss_stats.learned
    assert engine.snapshot_steps == [entry["step"] for entry in state["snapshots"]]


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize(("detector", "goes_on"), [("operator", True), ("overfitting", False)])
def test_of_the_stops_in_an_old_state_only_an_operators_is_lifted(number, detector, goes_on):
    state = stored_in(number)
    state["standing" if number == 1 else "progress"]["stop_reason"] = f"{detector} at step 90: why"
    engine = engine_for()
    engine.load_state_dict(state)
    engine.resume([])
    assert (engine.stop_reason is None) == goes_on


def test_an_operators_policies_of_format_2_load_without_the_evidence_that_is_gone():
    guard = [{"overdriven": {"equals": True}}]
    policies = [
        {"when": ["dead_neurons"], "if": guard, "do": ["rollback"]},
        {"when": ["dead_neurons", "divergence"], "if": guard, "do": ["stop"]},
        {"when": ["dead_neurons"], "if": [], "do": ["alert"]},
    ]
    loaded = {"loaded": {"policies": policies}, "replaces": "the defaults of 0.2"}
    engine = engine_for()
    engine.load_state_dict(stored_in(2) | {"operator_policies": loaded})
    in_force = [(policy.when, policy.do[0].name) for policy in engine.config.policies]
    assert in_force == [(("divergence",), "stop"), (("dead_neurons",), "alert")]


def test_a_new_format_is_needed_to_change_the_keys():
    """The live dataclasses are the format, so a renamed field would refuse every stored run."""
    stored = stored_in(STATE_FORMAT)
    assert to_plain(migrate(stored)) | {"cache": None} == to_plain(stored) | {"cache": None}


@pytest.mark.parametrize("change", ["another revision", "a renamed attribute"])
def test_only_the_cache_is_dropped_when_it_does_not_fit(change):
    state = through_json(cut_engine().state_dict())
    if change == "another revision":
        state["rules"] += 1
    else:
        attributes = state["detectors"]["cache"]["nan"]
        attributes["run_length"] = attributes.pop("streak")
    engine = engine_for(policies={"when": "nan", "do": {"scale_lr": 0.25}, "limit": 1})
    assert not engine.load_state_dict(state)
    assert engine.overrides.lr_factor == 0.25 and engine.stats.loss_stats.learned
    (decision,) = feed(engine, [step_of(200, {"loss": math.nan})])
    assert (decision.id, decision.actions) == (2, ["rollback", "stop"])  # its limit is still spent


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: state["overrides"].pop("groups"), "overrides: it has no 'groups'"),
        (lambda state: state["progress"].update(mood=1), "progress.mood: unexpected"),
        (lambda state: state.update(snapshots=3), "snapshots: input should be a valid list"),
        (lambda state: state.update(format=99), "upgrade torch-autopilot"),
        (lambda state: state.pop("format"), "it has no 'panel'"),
    ],
)
def test_a_damaged_state_is_refused_with_its_cause(damage, cause):
    state = cut_engine().state_dict()
    damage(state)
    with pytest.raises(StateError, match=cause):
        read_state(state)


def test_a_users_detector_gets_its_attributes_back_or_a_warning(registered):
    values = {
        "by_step": {3: 0.5, (1, 2): [4]},
        "mean": np.float32(0.25),
        "recent": deque([1.0, 2.0], maxlen=3),
        "counts": Counter(a=2),
        "nested": {"pair": (1, {2})},
    }
    seen_by = []

    @registered
    class Keeper(autopilot.Detector):
        name = "keeper"

        def reset(self):
            self.groups = defaultdict(list)

        def check(self, seen):
            self.groups[seen.step].append(1)
            if seen.step == 1:
                vars(self).update(values, array=np.zeros(2))
            seen_by.append(dict(vars(self)))

    first, second = (engine_for(policies={"when": "keeper", "do": "alert"}) for _ in range(2))
    first.observe(step_of(1, {}))
    state = through_json(first.state_dict())
    (warning,) = (c.message for c in first.observe(step_of(2, {})) if isinstance(c, Warn))
    assert "keeper" in warning and "'array'" in warning
    second.load_state_dict(state | {"rules": 0})
    second.observe(step_of(2, {}))
    assert {name: seen_by[-1][name] for name in values} == values
    assert seen_by[-1]["recent"].maxlen == 3 and seen_by[-1]["groups"] == {1: [1], 2: [1]}


def test_an_attribute_that_cannot_be_copied_costs_only_itself(registered):
    @registered
    class Locking(autopilot.Detector):
        name = "locking"

        def reset(self):
            self.lock, self.count = threading.Lock(), 0

        def check(self, seen):
            self.count += 1

    engine = engine_for(policies={"when": "locking", "do": "alert"})
    feed(engine, (step_of(step, {}) for step in range(1, 60)))
    assert engine.state_dict()["detectors"]["custom"] == {"locking": {"count": 59}}
