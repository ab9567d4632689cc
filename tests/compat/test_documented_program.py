"""A user's program that follows the docs of release 0.2.0, and uses nothing that they do not show.

It passes on that release too. Change it only with a step in CHANGELOG.md that asks users to.
"""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autopilot
from autopilot import diagnostics

QUIET = {"tracker": "none", "progress": "off", "report": False}
POLICIES = """
tracker: none
progress: off
clip_norm: 1.0
checkpoint: {every_steps: 10}
policies:
  - when: nan
    if: {damaged: false, streak: {below: 10}}
    do: skip_step
  - when: nan
    do: [rollback, scale_lr: {factor: 0.5, min: 1e-6}]
    limit: 3
    cooldown: 20
  - when: stall
    do: [scale_clip_norm: 2]
    trial: 100
  - when: overfitting
    do: [restore_best, stop]
  - when: oom
    do: [halve_batch]
"""
REFERENCE = """
tracker: {mlflow: {uri: "sqlite:///a.db", experiment: e, steer: true}, wandb: {project: p}}
notify: [http://127.0.0.1:9/hook]
clip_norm: auto
defaults: cautious
dry_run: true
renew_after: 77
snapshots: {every_steps: 7, keep: 3, trust_after: 2, memory_mb: 64, disk_mb: 64}
checkpoint: {every_steps: 9, every_minutes: 5, keep: 2, on_sigterm: false}
progress: plain
perplexity: true
report: false
close_seconds: 3
detectors:
  dead_neurons: {share: 0.7, every_steps: 100}
  divergence: {ratio: 4, patience: 5, share: 0.3, blocks: 3}
  gradient_explosion: {ratio: 20, patience: 4, above: 100}
  gradient_vanishing: {ratio: 0.001, below: 1e-7}
  hang: {seconds: 60, factor: 5, min_seconds: 100}
  loss_spike: {sigmas: 8, share: 0.3, patience: 5, long_steps: 50, ratio: 2}
  memory_growth: {min_megabytes: 10, hours: 2}
  nan: {patience: 3, overflow_floor: 0.01}
  no_updates: {batches: 50}
  oscillation: {blocks: 3, ratio: 4}
  overfitting: {monitor: f1, mode: max, patience: 2, patience_share: 0.2, tolerance: 0.1, gap: 0.5}
  scale_collapse: {ratio: 100, floor: 0.1}
  slow_convergence: {after_steps: 500, min_gain: 0.1, warmup_share: 0.5}
  slowdown: {ratio: 3, min_seconds: 1}
  stall: {patience: 100, clip_ratio: 5, plateau_steps: 500, min_progress: 0.02}
policies:
  - when: {metric: loss, above: 1, at_most: 9, after_step: 5, after_warmup: true, patience: 2,
           name: high}
    if: [{step: {at_least: 2, below: 9}, learned: true, relapses: 0, mistake: false, lr_jump: 1},
         {metric: accuracy, equals: 0.5}]
    do:
      - alert: {message: words}
      - cap_lr: {factor: 0.5}
      - reset_scaler: {scale: 1024}
      - rollback: {rewind_schedule: true}
      - scale_clip_norm: {factor: 2, min: 0.1, max: grad_norm}
      - scale_dropout: {factor: 2, at_least: 0.1}
      - scale_lr: {factor: 0.5, min: 0.001, max: 1, give_back: 9, to_proven: true}
      - scale_weight_decay: {factor: 2}
      - undo_lr_jump
      - diagnose
  - {when: hang, do: [checkpoint, restart: {exit_code: 9}]}
"""
TESTED = "cause lasting unprovoked overdriven lr_rise moved level height"
MISTAKES = (
    "loss_misuse lost_updates repeated_data replica_drift scaler_misuse schedule_misuse "
    "stale_gradients untrained_parameters wrong_mode"
)
EVIDENCE = dict.fromkeys(MISTAKES.split(), "kind") | {
    "dead_neurons": "share layer",
    "divergence": TESTED,
    "gradient_explosion": f"peak streak absurd {TESTED}",
    "gradient_vanishing": "peak",
    "hang": "where seconds",
    "loss_spike": TESTED,
    "memory_growth": "where seconds_left bytes_per_step",
    "nan": "what damaged streak lasting unprovoked overdriven lr_rise moved",
    "no_updates": "batches",
    "oom": "rows phase can_split",
    "oscillation": "level spread",
    "overfitting": "value best best_step improved",
    "scale_collapse": "working_scale",
    "slow_convergence": "kind gain",
    "slowdown": "usual ratio",
    "stall": "kind level clipped_by",
}
PLUGIN = """
import autopilot

@autopilot.register
class Wave(autopilot.Action):
    name = "wave"
"""

X = torch.randn(360, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
BATCH, HELD_OUT = (X[:32], Y[:32]), (X[320:], Y[320:])


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, lambda batch: F.cross_entropy(model(batch[0]), batch[1])


def train(epochs):
    """Ten steps to an epoch, with a bad batch at step 5 and a ruined weight at step 15."""
    Path("policies.yaml").write_text(POLICIES)
    model, optimizer, loss_fn = parts()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    scaler, ema = torch.amp.GradScaler("cpu"), torch.optim.swa_utils.AveragedModel(model)
    loader = DataLoader(TensorDataset(X[:320], Y[:320]), batch_size=32, shuffle=True)
    with autopilot.wrap(
        model,
        optimizer,
        scheduler,
        scaler=scaler,
        config="policies.yaml",
        run_dir="my-run",
        state={"ema": ema},
        resume=True,
        total_steps=30,
    ) as pilot:
        for _ in range(pilot.epoch, epochs):
            for x, y in pilot.batches(loader):
                if pilot.steps == 14:
                    model[2].weight.data[0, 0] = float("nan")
                optimizer.zero_grad()
                loss = loss_fn((x * torch.nan if pilot.steps == 4 else x, y))
                pilot.observe(loss=loss, tokens=32)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                ema.update_parameters(model)
            with pilot.long_phase(), torch.no_grad():
                pilot.observe(val_loss=loss_fn(HELD_OUT), val_accuracy=0.5)
    return pilot


@pytest.fixture
def as_json(cli):
    def run(*args):
        result = cli(*args, "--json")
        assert result.status == 0
        return json.loads(result.out)

    return run


def test_a_loop_that_is_rescued_and_resumed():
    train(2)
    pilot = train(3)
    assert (pilot.steps, pilot.epoch, pilot.should_stop, pilot.gave_up) == (30, 3, False, False)
    skip, rollback = pilot.decisions
    assert (skip.step, skip.detector, skip.actions) == (5, "nan", ["skip_step"])
    assert (rollback.step, rollback.actions) == (15, ["rollback", "scale_lr"])
    assert rollback.evidence["damaged"] and rollback.message and rollback.changes
    assert skip.outcome == "recurred" and skip.evidence["diagnosis"]["summary"]
    parts()[0].load_state_dict(pilot.best_state_dict())
    assert Path(pilot.run_dir, "report.html").is_file()

    summary = pilot.summary()
    assert (summary.steps, summary.status, summary.resumes) == (30, "finished", 1)
    assert summary.best_step in (10, 20, 30) and not summary.restored_step and not summary.message
    assert min(summary.best_val_loss, summary.final_loss, summary.discarded_steps) > 0
    assert min(summary.seconds, summary.mean_step_time, summary.tokens_per_second) > 0
    assert (summary.metrics["val_accuracy"], summary.metric_steps["val_accuracy"]) == (0.5, 30)
    counts = [(each.count, each.first_step, each.last_step) for each in summary.interventions]
    assert sorted(counts) == [(1, 5, 5), (1, 15, 15)] and summary.interventions[0].outcomes
    assert len(summary.episodes) == 2 and not summary.episodes[0].after
    assert not summary.alerts and not summary.warnings
    verdict = summary.verdict
    assert verdict.label in str(summary) and verdict.weights and verdict.happened
    assert verdict.final.step == 30 and verdict.final.metrics["val_accuracy"] == 0.5
    assert verdict.reason is not None and verdict.advice is not None


def test_the_commands_on_that_run(cli, as_json):
    train(2)
    replayed = as_json("replay", "my-run")
    assert (replayed["verified"], replayed["steps"], replayed["status"]) == (True, 20, "finished")
    assert replayed["difference"] is replayed["problem"] is None and replayed["superseded"] == []
    assert all(check["name"] and check["result"] == "passed" for check in replayed["checks"])
    assert replayed["decisions"][0]["evidence"]["loss"] == "NaN"
    assert cli("replay", "my-run").status == cli("replay", "my-run", "--follow").status == 0

    Path("plugin.py").write_text(PLUGIN)
    Path("other.yaml").write_text("policies: [{when: nan, do: [skip_step, wave]}]")
    other = as_json("replay", "my-run", "--config", "other.yaml", "--import", "plugin.py")
    assert other["decisions"][0]["actions"] == ["skip_step", "wave"] and other["caveat"]
    assert other["recorded"][0]["actions"] == ["skip_step"] and other["parting"]

    assert cli("report", "my-run", "-o", "page.html").status == 0 and Path("page.html").is_file()
    (listed,) = as_json("runs", ".")["runs"]
    assert (listed["name"], listed["status"]) == ("my-run", "finished")
    assert cli("steer", "my-run", "scale_lr: 0.5", "--timeout", "0.1").status == 2  # it has ended
    assert cli("replay", "no-such-run").status == 2

    journal = Path("my-run/decisions.jsonl")
    journal.write_text(journal.read_text().replace('["skip_step"]', '["alert"]'))
    assert cli("replay", "my-run").status == 1


def test_scanning_a_past_run(as_json):
    rows = (f"{step},{'nan' if step == 30 else 1 + 1 / step}" for step in range(1, 60))
    Path("metrics.csv").write_text("\n".join(["step,train/ce", *rows]))
    Path("policies.yaml").write_text(POLICIES)
    found = as_json("scan", "metrics.csv", "--column", "loss=train/ce", "--config", "policies.yaml")
    assert {"format", "notes", "findings", "caveat", "runs", "unreadable"} <= set(found)
    assert (found["rows"], found["columns"]["loss"]) == (59, "train/ce")
    assert (found["decisions"][0]["step"], found["decisions"][0]["detector"]) == (30, "nan")


def test_every_key_of_the_reference(cli, as_json):
    Path("every.yaml").write_text(REFERENCE)
    assert as_json("validate", "every.yaml")["config"]["renew_after"] == 77
    for detector, keys in EVIDENCE.items():
        guards = dict.fromkeys(keys.split(), 1)
        autopilot.Config(policies=[{"when": detector, "if": guards, "do": "alert"}])
    assert cli("init").status == 0 and as_json("validate", "policies.yaml")["valid"]
    assert "policies" in json.loads(cli("schema").out)["properties"]
    with pytest.raises(autopilot.ConfigError):
        autopilot.wrap(*parts()[:2], config={"polices": []})


def test_a_stop_and_giving_up():
    model, optimizer, loss_fn = parts()
    stop = {"when": {"metric": "loss", "above": 0, "after_step": 2}, "do": "stop"}
    with autopilot.wrap(model, optimizer, config=QUIET | {"policies": [stop]}) as pilot:
        for _ in range(9):  # `with` swallows the error of an early stop
            loss = pilot.step(loss_fn, BATCH, weight=lambda part: len(part[0]))
    assert not loss.requires_grad and pilot.should_stop and pilot.summary().status == "stopped"
    assert Path(pilot.run_dir, "last.pt").is_file() and Path("autopilot-runs").is_dir()

    config = QUIET | {"policies": [{"when": "nan", "do": "skip_step", "limit": 1}]}
    pilot = autopilot.wrap(model, optimizer, config=config)
    with pytest.raises(autopilot.TrainingStopped), pilot:
        for _ in range(9):
            pilot.step(lambda batch: loss_fn(batch) * torch.nan, BATCH)
    assert pilot.gave_up and pilot.summary().status == "gave_up"


def test_a_checkpoint_of_ones_own_with_two_optimizers():
    model, _, loss_fn = parts()
    optimizers = [torch.optim.SGD(model[layer].parameters(), 0.1) for layer in (0, 2)]
    pilot = autopilot.wrap(model, optimizers, config=QUIET)
    for _ in range(3):
        pilot.step(loss_fn, BATCH)
    pilot.expect_change("harder data")
    torch.save({"autopilot": pilot.state_dict()}, "checkpoint.pt")
    pilot.close()
    with autopilot.wrap(model, optimizers, config=QUIET) as pilot:
        pilot.load_state_dict(torch.load("checkpoint.pt", weights_only=True)["autopilot"])
        pilot.step(loss_fn, BATCH)
    assert pilot.steps == 4


def test_a_detector_and_an_action_of_ones_own():
    @autopilot.register
    class Drift(autopilot.Detector):
        class Settings(autopilot.Detector.Settings):
            above: float = 1.0

        name = "drift"
        sees = ("step", "eval")
        evidence = ("kind", "looks")

        def reset(self):
            self.looks = 0

        def watches(self):
            return ("drift",)

        def check(self, seen):
            self.looks += 1
            if seen.metrics.get("drift", 0.0) > self.settings.above:
                return self.found(
                    seen, f"at {seen.step}", "Look.", kind=seen.kind, looks=self.looks
                )
            return None

    @autopilot.register
    class Freeze(autopilot.Action):
        name = "freeze"
        layer: str

        def apply(self, run, decision):
            assert (run.optimizer, run.scheduler) == (optimizer, None)
            run.model.get_submodule(self.layer).requires_grad_(False)

    model, optimizer, loss_fn = parts()
    policy = {"when": "drift", "if": {"kind": "eval"}, "do": {"freeze": "0"}, "limit": 1}
    config = autopilot.Config(**QUIET, policies=[policy], detectors={"drift": {"above": 2.5}})
    with autopilot.wrap(model, optimizer, config=config) as pilot:
        for step in range(1, 6):
            pilot.step(loss_fn, BATCH)
            pilot.observe(drift=step)
    (decision,) = pilot.decisions
    assert (decision.message, decision.evidence["looks"]) == ("at 3", 6)
    assert not model[0].weight.requires_grad


def test_preflight():
    model, optimizer, loss_fn = parts()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    options = {"scheduler": scheduler, "config": {"clip_norm": 1.0}, "total_steps": 100}
    report = autopilot.preflight(model, optimizer, loss_fn, BATCH, **options)
    assert report.ok and {"forward", "loss", "schedule"} <= {check.name for check in report.checks}
    report = autopilot.preflight(model, torch.optim.Adam(model[0].parameters()), loss_fn, BATCH)
    failure = report.failures[0]
    assert not report.ok and failure.name == "parameters" and failure.status and failure.fix
    assert "2.weight" in failure.message and "2.weight" in str(report)
    assert "clipping" in [check.name for check in report.warnings]


def test_the_functions_for_a_notebook():
    model, optimizer, loss_fn = parts()
    model[0].weight.data[0], model[0].bias.data[0] = 0.0, -1.0
    loss_fn(BATCH).backward()
    table = diagnostics.gradient_stats(model, optimizer, grad_scale=2.0)
    assert table["2.bias"]["max"] == pytest.approx(model[2].bias.grad.max().item() / 2)
    assert {"parameter", "mean", "std", "min", "non_finite", "update_ratio"} <= set(table.rows[0])
    assert len(list(table)) == 4 and "0.weight" in str(table)
    assert diagnostics.activation_stats(model, loss_fn, BATCH)["1"]["zeros"] > 0
    assert diagnostics.dead_neurons(model, threshold=1e-3)["0"]["dead"] == 1
    assert diagnostics.dead_neurons(model, loss_fn, BATCH, HELD_OUT)["1"]["dead"] == 1
    assert len(diagnostics.batch_summary(BATCH).rows) == 2
    assert diagnostics.memory_report(model, optimizer).rows


def test_the_callbacks():
    from autopilot.integrations import lightning, transformers

    for module in (lightning, transformers):
        assert module.AutopilotCallback(config=QUIET, run_dir="my-run", state={}).pilot is None
    assert transformers.AutopilotCallback(split_batches=True).pilot is None
    assert lightning.AutopilotCallback(weight=len).pilot is None
