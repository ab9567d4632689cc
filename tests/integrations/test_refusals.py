"""Set-ups that need hardware or libraries that the tests lack, so stand-ins describe them."""

from types import SimpleNamespace

import lightning
import pytest
from accelerate.utils import DistributedType
from lightning.pytorch import strategies
from transformers.training_args import OptimizerNames

import autopilot
from autopilot.integrations import transformers as for_transformers
from tests.integrations import kit


@pytest.mark.parametrize(
    "strategy", [strategies.DeepSpeedStrategy, strategies.XLAStrategy, strategies.FSDPStrategy]
)
def test_lightnings_unserved_strategies(strategy):
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer._accelerator_connector.strategy = strategy.__new__(strategy)
    with pytest.raises(autopilot.AutopilotError, match=f"cannot serve {strategy.__name__}"):
        kit.Lightning.Callback().setup(trainer, None, "fit")


@pytest.mark.parametrize(
    ("kind", "optimizer", "named"),
    [
        (DistributedType.MEGATRON_LM, OptimizerNames.SGD, "MEGATRON_LM"),
        (DistributedType.XLA, OptimizerNames.SGD, "XLA"),
        (DistributedType.FSDP, OptimizerNames.SGD, "FSDP version 1"),
        (DistributedType.NO, OptimizerNames.ADALOMO, "optim=adalomo"),
        (DistributedType.NO, OptimizerNames.GALORE_ADAMW_LAYERWISE, "optim=galore_adamw_layerwise"),
    ],
)
def test_the_trainers_unserved_backends_and_optimizers(kind, optimizer, named, monkeypatch):
    trainer = object.__new__(for_transformers.Trainer)
    trainer.accelerator = SimpleNamespace(distributed_type=kind, is_fsdp2=False)
    trainer.args = SimpleNamespace(optim=optimizer)
    monkeypatch.setattr(for_transformers, "_calling_trainer", lambda: (trainer, None))
    with pytest.raises(autopilot.AutopilotError, match=f"cannot serve {named}"):
        kit.Transformers.Callback().on_train_begin(trainer.args, None, None)
