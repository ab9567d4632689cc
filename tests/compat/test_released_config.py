"""Every YAML key of release 0.1.0, as literal lists. They must keep loading: never adapt this."""

import json
from pathlib import Path

import pytest

EVERY_KEY = """
tracker:
  auto: false
  mlflow:
    {uri: "sqlite:///a.db", experiment: e, run_name: r, tags: {seed: 3}, join: false, thin: false}
  wandb:
    {project: p, entity: e, name: n, group: g, tags: [a], mode: offline, dir: d, alerts: false,
     commit: true, join: false, thin: false}
clip_norm: 2.5
defaults: false
dry_run: true
renew_after: 77
snapshots: {every_steps: 7, keep: 3, trust_after: 2, memory_mb: 64}
checkpoint: {every_steps: 9, every_minutes: 5, keep: 2, on_sigterm: false}
progress: plain
perplexity: true
report: false
close_seconds: 3
policies:
  - when:
      - nan
      - {metric: loss, above: 1, at_least: 1, below: 9, at_most: 9, after_step: 5,
         after_warmup: true, patience: 2, name: high}
      - {metric: val_perplexity, equals: 3}
    if: [{step: {above: 1, at_least: 2, below: 9, at_most: 8}}, {metric: accuracy, below: 0.5}]
    do: skip_step
    limit: 3
    cooldown: 4
    trial: {steps: 5}
"""
SHORT_FORMS = [
    *(f"tracker: {name}" for name in ("auto", "mlflow", "wandb", "none", "[mlflow, wandb]")),
    *("tracker: false", "tracker: {mlflow: true, wandb: false}", "tracker: [{wandb: {name: n}}]"),
    *(f"clip_norm: {value}" for value in ("auto", "null", "off", "1e-3")),
    *(f"progress: {value}" for value in ("auto", "off", "false", "true")),
    *("checkpoint: false", "checkpoint: true", "checkpoint: {every_minutes: null}"),
    *(f"policies: {{when: stall, do: {{scale_lr: 2}}, trial: {t}}}" for t in ("true", "false", 9)),
    "policies: {when: [NaN, loss-spike], do: [rollback, scale_lr: 0.5, alert: words]}",
    "policies: {when: hang, do: [alert, checkpoint, restart: 9, stop]}",
]
DETECTOR_SETTINGS = {
    "dead_neurons": {"share": 0.7, "every_steps": 100},
    "divergence": {"ratio": 4, "patience": 5, "share": 0.3, "blocks": 3},
    "gradient_explosion": {"ratio": 20, "patience": 4, "above": 100},
    "gradient_vanishing": {"ratio": 0.001, "below": 1e-7},
    "hang": {"seconds": 60, "factor": 5, "min_seconds": 100},
    "loss_spike": {"sigmas": 8, "share": 0.3, "patience": 5, "long_steps": 50, "ratio": 2},
    "memory_growth": {"min_megabytes": 10, "hours": 2},
    "nan": {"patience": 3, "overflow_floor": 0.01},
    "no_updates": {"batches": 50},
    "oom": {},
    "oscillation": {"blocks": 3, "ratio": 4},
    "overfitting": {
        **{"monitor": "val_f1", "mode": "max", "patience": 2},
        **{"patience_share": 0.2, "tolerance": 0.1, "gap": 0.5},
    },
    "scale_collapse": {"ratio": 100, "floor": 0.1},
    "slow_convergence": {"after_steps": 500, "min_gain": 0.1, "warmup_share": 0.5},
    "slowdown": {"ratio": 3, "min_seconds": 1},
    "stall": {"patience": 100, "clip_ratio": 5, "plateau_steps": 500, "min_progress": 0.02},
}
EVIDENCE = {
    "dead_neurons": "share layer overdriven",
    "divergence": "level height lasting unprovoked",
    "gradient_explosion": "peak streak lasting",
    "gradient_vanishing": "peak",
    "hang": "where seconds",
    "loss_spike": "level height lasting unprovoked",
    "memory_growth": "where seconds_left bytes_per_step",
    "nan": "what damaged streak lasting",
    "no_updates": "batches",
    "oom": "rows phase can_split",
    "oscillation": "level spread",
    "overfitting": "value best best_step",
    "scale_collapse": "working_scale",
    "slow_convergence": "kind gain",
    "slowdown": "usual ratio",
    "stall": "kind level clipped_by",
}
GUARD_KEYS = (
    "step learned relapses lr_jump loss val_loss grad_norm lr scheduled_lr clip_norm loss_scale "
    "step_time throughput host_memory device_memory dead_fraction"
)
ACTION_SETTINGS = {
    "alert": {"message": "words"},
    "checkpoint": {},
    "diagnose": {},
    "halve_batch": {},
    "reset_scaler": {"scale": 1024},
    "restart": {"exit_code": 9},
    "restore_best": {},
    "rollback": {"rewind_schedule": True},
    "scale_clip_norm": {"factor": 2, "min": 0.1, "max": "grad_norm"},
    "scale_dropout": {"factor": 2, "at_least": 0.1},
    "scale_lr": {"factor": 0.5, "min": 0.001, "max": 1, "give_back": 9, "to_proven": True},
    "scale_weight_decay": {"factor": 2},
    "skip_step": {},
    "stop": {},
    "undo_lr_jump": {},
}


@pytest.fixture
def load(cli):
    def resolved(config):
        Path("config.yaml").write_text(config if isinstance(config, str) else json.dumps(config))
        result = cli("validate", "config.yaml", "--json")
        assert result.status == 0
        return json.loads(result.out)["config"]

    return resolved


def test_every_key_is_kept(load):
    config = load(EVERY_KEY)
    plain = {"clip_norm": 2.5, "dry_run": True, "renew_after": 77, "progress": "plain"}
    plain |= {"perplexity": True, "report": False, "close_seconds": 3}
    assert config.items() >= plain.items()
    snapshots = {"every_steps": 7, "keep": 3, "trust_after": 2, "memory_mb": 64}
    checkpoint = {"every_steps": 9, "every_minutes": 5, "keep": 2, "on_sigterm": False}
    assert config["snapshots"].items() >= snapshots.items()
    assert config["checkpoint"].items() >= checkpoint.items()
    assert config["tracker"]["mlflow"]["tags"] == {"seed": "3"}
    assert config["tracker"]["wandb"]["commit"] is True
    (policy,) = config["policies"]
    assert (policy["limit"], policy["cooldown"], policy["trial"]["steps"]) == (3, 4, 5)
    assert len(policy["when"]) == 3 and len(policy["if"]) == 2


@pytest.mark.parametrize("text", SHORT_FORMS)
def test_a_short_form_loads(text, load):
    assert load(text)["policies"]


@pytest.mark.parametrize("name", DETECTOR_SETTINGS)
def test_a_detectors_settings_and_guard_keys_load(name, load):
    guards = dict.fromkeys(f"{EVIDENCE[name]} {GUARD_KEYS}".split(), 1)
    policy = {"when": name, "if": guards, "do": "alert"}
    config = {"defaults": False, "policies": policy, "detectors": {name: DETECTOR_SETTINGS[name]}}
    (loaded,) = load(config)["policies"]
    assert sum(map(len, loaded["if"])) == len(guards)


@pytest.mark.parametrize("name", ACTION_SETTINGS)
def test_an_actions_settings_load_and_its_first_has_a_short_form(name, load):
    def loaded(settings):
        policy = {"when": "oom", "do": [{name: settings}]}
        (action,) = load({"defaults": False, "clip_norm": 1, "policies": policy})["policies"][0][
            "do"
        ]
        return {} if action == name else action[name]

    settings = ACTION_SETTINGS[name]
    assert loaded(settings).items() >= settings.items()
    for first, value in list(settings.items())[:1]:
        assert loaded(value)[first] == value
