"""Finding an optimizer's model, reading a script's metrics, and the launcher's defaults."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.fsdp import fully_shard

import autopilot
from autopilot.config.loading import load_config
from autopilot.integrations.script.discovery import find_model_and_scheduler
from autopilot.integrations.script.metrics import ScriptMetrics
from autopilot.integrations.script.optimizer_watch import OptimizerWatch
from autopilot.integrations.script.process import LaunchSettings, Notices
from autopilot.integrations.script.runs import FirstUpdate, launch_config
from tests import toy


def test_separate_models_of_one_optimizer_are_gathered_and_a_dropped_scheduler_is_not_found():
    encoder, decoder, unrelated = nn.Linear(2, 3), nn.Linear(3, 2), nn.Linear(1, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.1)
    dropped = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    dropped.cycle = [[dropped]]
    del dropped
    other = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(unrelated.parameters(), lr=0.1), 1)
    model, scheduler = find_model_and_scheduler(optimizer)
    assert set(model.children()) == {encoder, decoder}
    assert scheduler is None and other.optimizer is not optimizer


@pytest.mark.parametrize(
    ("logged", "selected"),
    [
        ({"val_loss": 1, "loss": 2, "lr": 3, "epoch": 4}, {"val_loss": 1}),
        (
            {"Loss/valid": torch.tensor(1.0), "Acc/valid": np.float32(2)},
            {"val_loss": 1, "val_Acc": 2},
        ),
        ({"eval": {"loss": 1, "runtime": 2, "text": "a"}}, {"val_loss": 1}),
        ({"val/kl_loss": 1, "val/batch_loss": 2}, {"val/kl_loss": 1}),
        ({"test_loss": 1, "val_maps": torch.ones(2, 2)}, {"test_loss": 1}),
        ({"bleu": 1, "autopilot/val_loss": 2}, {"bleu": 1}),
    ],
)
def test_validation_metrics_are_picked_by_name(logged, selected):
    assert ScriptMetrics(watched={"bleu", "loss"}).select(logged, step=1) == selected


def test_a_result_that_is_logged_again_is_no_new_validation():
    metrics = ScriptMetrics(watched=())
    calls = [(1, 0.5), (1, 0.7), (2, 0.5), (3, 0.4)]
    selected = [metrics.select({"val_loss": value}, step) for step, value in calls]
    assert selected == [{"val_loss": 0.5}, {}, {}, {"val_loss": 0.4}]


def test_what_a_config_spells_out_holds():
    def overfitting(config):
        policies = load_config(config).policies
        return [action.name for p in policies if "overfitting" in p.when for action in p.do]

    default = launch_config(None).config
    assert overfitting(default) == overfitting(None) and not default.tracker.auto
    assert not default.checkpoint.on_sigterm and default.checkpoint.every_minutes is None
    Path("own.yaml").write_text(
        "tracker: mlflow\ncheckpoint: {every_steps: 5}\nclip_norm:\n"
        "policies: [{when: overfitting, do: [restore_best, stop]}]"
    )
    own = launch_config("own.yaml").config
    assert overfitting(own) == ["restore_best", "stop"]
    assert own.tracker.mlflow and own.checkpoint.every_steps == 5


@pytest.mark.parametrize(("reduces", "loss"), [(True, 2.0), (False, None)])
def test_the_first_loss_is_whole_or_unknown_where_fsdp2_accumulates(reduces, loss):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters())
        first = FirstUpdate(optimizer, may_recover=lambda: False)
        for sync in (reduces, True):
            model.set_requires_gradient_sync(sync)
            (0 * model(torch.ones(2)).sum() + 1).backward()
        assert first.take() == loss
        first.stop()
    finally:
        dist.destroy_process_group()


def test_a_model_is_found_after_the_collector_was_frozen_and_stays_frozen():
    model = nn.Sequential(nn.Linear(2, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    gc.freeze()
    later = [model]
    assert find_model_and_scheduler(optimizer) == (model, scheduler)
    listed = set(map(id, gc.get_objects()))
    assert id(later) in listed and id(model) not in listed


def test_an_estimate_of_memory_on_fake_tensors_gets_no_run(capsys, monkeypatch):
    notices = Notices(LaunchSettings(None, None, "marker", 0))
    monkeypatch.setattr("autopilot.integrations.script.optimizer_watch.notices", lambda: notices)
    monkeypatch.setattr("autopilot.integrations.script.optimizer_watch.DataErrors", lambda _: None)
    with FakeTensorMode():
        model = nn.Linear(2, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        assert not OptimizerWatch().before_update(optimizer)
        with pytest.raises(autopilot.AutopilotError, match="fake tensors"):
            toy.wrap(model, optimizer)
    assert not capsys.readouterr().err and not Path("autopilot-runs").exists()


def test_a_lazy_layer_that_is_first_called_late_is_guarded_like_the_others():
    body, late = toy.network(), nn.LazyLinear(3)
    model = nn.ModuleList([body, late])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        for step in range(1, 91):
            x, y = toy.batch(step)
            if step == 70:
                late.weight.data[0, 0] = float("nan")
            optimizer.zero_grad()
            output = body(x) + (0.01 * late(x) if step > 55 else 0)
            nn.functional.cross_entropy(output, y).backward()
            optimizer.step()
    assert toy.warnings(pilot) == [] and late.weight.isfinite().all()
    assert [decision.actions[0] for decision in pilot.decisions if decision.acted] == ["rollback"]
