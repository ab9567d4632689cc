"""A user's program written against release 0.1.0. It must keep working, so never adapt it."""

import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopilot
from autopilot import diagnostics
from tests.compat.jobs import QUIET, batch, logged, network

# Each function's parameters in order. Those after "*" are passed by keyword.
SIGNATURES = {
    "wrap": "model optimizer scheduler * scaler config run_dir state resume total_steps",
    "preflight": "model optimizer loss_fn batch * scheduler config total_steps",
    "Pilot.step": "self loss_fn batch * weight",
    "Pilot.batches": "self iterable",
    "diagnostics.gradient_stats": "model optimizer * grad_scale",
    "diagnostics.activation_stats": "model forward batch",
    "diagnostics.dead_neurons": "model forward * threshold",
    "diagnostics.batch_summary": "batch",
    "diagnostics.memory_report": "model optimizer",
}
DECISION_FIELDS = (
    "id step detector actions message evidence advice changes time intervention dry_run "
    "restored_step gave_up outcome"
)
SUMMARY_FIELDS = (
    "steps status message seconds best_val_loss best_step final_loss mean_step_time "
    "tokens_per_second discarded_steps restored_step resumes interventions episodes alerts "
    "warnings metrics metric_steps"
)


def parts():
    model = network()
    return model, torch.optim.Adam(model.parameters(), 0.01), loss_of(model)


def loss_of(model):
    return lambda part: F.cross_entropy(model(part[0]), part[1])


def assert_accepts(function, signature):
    positional, _, keywords = (part.split() for part in signature.partition("*"))
    found = inspect.signature(function)
    assert list(found.parameters)[: len(positional)] == positional
    found.bind(*positional, **dict.fromkeys(keywords))


def test_the_exported_names():
    names = "Action AutopilotError Config ConfigError Decision Detector Pilot Policy"
    for name in [*names.split(), "TrainingStopped", "preflight", "register", "wrap"]:
        assert name in autopilot.__all__ and getattr(autopilot, name).__name__ == name
    views = {"activation_stats", "batch_summary", "dead_neurons", "gradient_stats", "memory_report"}
    assert views <= set(autopilot.diagnostics.__all__)
    assert issubclass(autopilot.ConfigError, autopilot.AutopilotError)
    assert isinstance(autopilot.__version__, str)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_arguments_keep_their_names_and_order(name):
    function = autopilot
    for part in name.split("."):
        function = getattr(function, part)
    assert_accepts(function, SIGNATURES[name])


def test_the_callbacks():
    from autopilot.integrations import lightning, transformers

    assert_accepts(lightning.AutopilotCallback, "config run_dir * weight")
    assert_accepts(transformers.AutopilotCallback, "config run_dir")
    assert lightning.AutopilotCallback().pilot is transformers.AutopilotCallback().pilot is None


def test_a_loop_of_ones_own_with_every_argument_and_member():
    Path("policies.yaml").write_text(
        "tracker: none\nprogress: off\nclip_norm: 1.0\ncheckpoint: {every_steps: 10}\n"
    )

    def train(epochs):
        model, optimizer, loss_fn = parts()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        scaler, ema = torch.amp.GradScaler("cpu"), torch.optim.swa_utils.AveragedModel(model)
        loader = [batch(step) for step in range(10)]
        pilot = autopilot.wrap(
            model,
            optimizer,
            scheduler,
            scaler=scaler,
            config="policies.yaml",
            run_dir=Path("run"),
            state={"ema": ema},
            resume=True,
            total_steps=30,
        )
        for _ in range(pilot.epoch, epochs):
            for x, y in pilot.batches(loader):
                optimizer.zero_grad()
                loss = loss_fn((x * torch.nan if pilot.steps == 4 else x, y))
                pilot.observe(loss=loss, tokens=32)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                ema.update_parameters(model)
            with pilot.long_phase(), torch.no_grad():
                pilot.observe(val_loss=loss_fn(batch(99)), val_accuracy=0.5)
        pilot.close()
        return pilot, int(ema.n_averaged)

    train(2)
    pilot, averaged = train(3)
    assert isinstance(pilot, autopilot.Pilot) and pilot.run_dir == Path("run").resolve()
    assert (pilot.steps, pilot.epoch, pilot.should_stop, averaged) == (30, 3, False, 30)
    (decision,) = pilot.decisions
    assert isinstance(decision, autopilot.Decision) and decision.acted
    assert [name for name in DECISION_FIELDS.split() if not hasattr(decision, name)] == []
    assert (decision.step, decision.detector, decision.actions) == (5, "nan", ["skip_step"])
    assert {"summary", "advice"} <= set(decision.evidence["diagnosis"])
    summary = pilot.summary()
    assert [name for name in SUMMARY_FIELDS.split() if not hasattr(summary, name)] == []
    assert (summary.steps, summary.status, summary.resumes) == (30, "finished", 1)
    assert summary.best_step == 30 and summary.metrics["val_accuracy"] == 0.5
    tally = summary.interventions[0]
    assert (tally.detector, tally.actions, tally.count) == ("nan", ["skip_step"], 1)
    for name in ("loss", "grad_norm", "lr", "clip_norm", "loss_scale", "step_time", "throughput"):
        assert logged("run", name)[-1] > 0, name
    network().load_state_dict(torch.load("run/best.pt", weights_only=True))
    assert Path("run/report.html").is_file()
    with pytest.raises(autopilot.AutopilotError):
        pilot.observe(loss=1.0)


def test_a_stop_and_giving_up():
    model, optimizer, loss_fn = parts()
    stop = autopilot.Policy(when={"metric": "loss", "above": 0, "after_step": 2}, do="stop")
    config = autopilot.Config(**QUIET, policies=[stop])
    with autopilot.wrap(model, optimizer, config=config) as pilot:  # `with` swallows an early stop
        for step in range(9):
            loss = pilot.step(loss_fn, batch(step), weight=lambda part: len(part[0]))
    assert not loss.requires_grad and pilot.should_stop and pilot.summary().status == "stopped"
    assert pilot.run_dir.parent.name == "autopilot-runs"

    config = QUIET | {"policies": {"when": "nan", "do": "skip_step", "limit": 1}}
    with (
        pytest.raises(autopilot.TrainingStopped) as stopped,
        autopilot.wrap(model, optimizer, config=config) as pilot,
    ):
        for step in range(9):
            pilot.step(lambda part: loss_fn(part) * torch.nan, batch(step))
    assert stopped.value.gave_up and pilot.summary().status == "gave_up"
    with pytest.raises(autopilot.ConfigError, match="polices"):
        autopilot.wrap(model, optimizer, config={"polices": []})


def test_a_detector_and_an_action_of_ones_own():
    applied = []

    @autopilot.register
    class Drift(autopilot.Detector):
        class Settings(autopilot.Detector.Settings):
            above: float = 1.0

        name = "my_drift"
        sees = ("step", "eval")
        evidence = ("kind", "looks")

        def reset(self):
            self.looks = 0

        def watches(self):
            return ("drift",)

        def check(self, seen):
            self.looks += 1
            if seen.metrics.get("drift", 0.0) > self.settings.above:
                message = f"drift at {seen.step}"
                return self.found(seen, message, "Look.", kind=seen.kind, looks=self.looks)
            return None

    @autopilot.register
    class Freeze(autopilot.Action):
        name = "my_freeze"
        layer: str

        def apply(self, run, decision):
            run.model.get_submodule(self.layer).requires_grad_(False)
            applied.append((run.optimizer, run.scheduler, decision.step))

    model, optimizer, loss_fn = parts()
    policy = {"when": "my_drift", "if": {"kind": "eval"}, "do": {"my_freeze": "0"}, "limit": 1}
    config = QUIET | {"policies": [policy], "detectors": {"my_drift": {"above": 2.5}}}
    with autopilot.wrap(model, optimizer, config=config) as pilot:
        for step in range(1, 6):
            pilot.step(loss_fn, batch(step))
            pilot.observe(drift=step)
    (decision,) = pilot.decisions
    assert (decision.message, decision.advice) == ("drift at 3", ["Look."])
    assert (decision.evidence["kind"], decision.evidence["looks"]) == ("eval", 6)
    assert applied == [(optimizer, None, 3)] and not model[0].weight.requires_grad


def test_preflight():
    model, optimizer, loss_fn = parts()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    options = {"scheduler": scheduler, "config": {"clip_norm": 1.0}, "total_steps": 100}
    report = autopilot.preflight(model, optimizer, loss_fn, batch(1), **options)
    names = "data,forward,loss,parameters,gradients,rate,weight decay,clipping,schedule,overfit"
    assert report.ok and set(names.split(",")) <= {check.name for check in report.checks}
    partial = torch.optim.Adam(model[0].parameters(), 0.01)
    report = autopilot.preflight(model, partial, loss_fn, batch(1))
    failure = report.failures[0]
    assert not report.ok and (failure.name, failure.status) == ("parameters", "failed")
    assert "2.weight" in failure.message and failure.fix and "2.weight" in str(report)
    assert "clipping" in [check.name for check in report.warnings]


def test_the_views_for_a_notebook():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 3))
    model[0].weight.data[0], model[0].bias.data[0] = 0.0, -1.0
    optimizer, loss_fn = torch.optim.SGD(model.parameters(), 0.1), loss_of(model)
    loss_fn(batch(1)).backward()
    numbers = {"mean", "min", "max", "non_finite"}
    table = diagnostics.gradient_stats(model, optimizer, grad_scale=2.0)
    assert table["2.bias"]["max"] == pytest.approx(model[2].bias.grad.max().item() / 2)
    assert set(table.rows[0]) >= numbers | {"parameter", "std", "update_ratio"}
    assert len(table) == len(list(table)) == 4 and "0.weight" in str(table)
    row = diagnostics.activation_stats(model, loss_fn, batch(1))[0]
    assert set(row) >= numbers | {"layer", "std", "zeros"}
    dead = {"layer": "0", "units": 4, "dead": 1, "share": 0.25}
    assert diagnostics.dead_neurons(model, threshold=1e-3)["0"].items() >= dead.items()
    assert diagnostics.dead_neurons(model, loss_fn, batch(1, 64), batch(2, 64))["1"]["dead"] == 1
    assert set(diagnostics.batch_summary(batch(1))[0]) >= numbers | {"tensor", "shape", "type"}
    assert diagnostics.memory_report(model, optimizer)["this process"]["MiB"] > 0
