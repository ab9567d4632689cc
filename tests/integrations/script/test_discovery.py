"""Finding an optimizer's model, reading a script's metrics, and the launcher's defaults."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from autopilot.config.loading import load_config
from autopilot.integrations.script.discovery import find_model_and_scheduler
from autopilot.integrations.script.metrics import ScriptMetrics
from autopilot.integrations.script.runs import FirstUpdate, launch_config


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
