"""Contract tests: each fails if Lightning renames a private name, or changes what it means."""

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from mlflow import MlflowClient
from torch.utils.data import DataLoader

import autopilot
from autopilot.integrations import lightning_private as private
from autopilot.integrations.lightning import AutopilotCallback
from tests.integrations import kit

SILENT = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
SILENT |= {"enable_checkpointing": False, "accelerator": "cpu", "num_sanity_val_steps": 0}


@pytest.fixture(params=[lightning.pytorch, pytorch_lightning], ids=lambda p: p.__name__)
def package(request):
    return request.param


def module_of(package):
    class Module(package.LightningModule):
        """Its loss has the gradient 1, and its rate is 0."""

        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, batch_idx):
            self.log("trained", 1.0)
            return self.weight * 1

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 2.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    return Module()


def fit(package, trainer):
    module = module_of(package)
    trainer.fit(module, DataLoader(torch.ones(3, 1)), DataLoader(torch.ones(1, 1)))
    return module


def test_closures_can_be_scaled_and_made_to_accumulate(package):
    def make_closure(kwargs, optimizer, batch_idx):
        closure = original(kwargs, optimizer, batch_idx)
        assert "batch" in kwargs and type(closure) is private.closure_classes(trainer)[0]
        private.skip_zero_grad(closure)
        private.scale_backward(closure, 0.5)
        return closure

    gradients = []
    record = package.callbacks.LambdaCallback(
        on_after_backward=lambda _, module: gradients.append(float(module.weight.grad))
    )
    trainer = package.Trainer(max_epochs=1, callbacks=[record], **SILENT)
    loop = private.optimization_loop(trainer)
    original = getattr(loop, private.MAKE_CLOSURE)
    setattr(loop, private.MAKE_CLOSURE, make_closure)
    fit(package, trainer)
    assert gradients == [0.5, 1.0, 1.5]


def test_each_stage_has_metrics_of_its_own(package):
    seen = []

    def record(trainer, *_):
        seen.append(set(private.metrics_of_this_stage(trainer)))

    hooks = package.callbacks.LambdaCallback(on_after_backward=record, on_validation_end=record)
    fit(package, package.Trainer(max_epochs=1, callbacks=[hooks], **SILENT))
    assert seen == [{"trained"}] * 3 + [{"val_loss"}]


def test_swa_averages_into_the_module_that_we_restore(package):
    swa = package.callbacks.StochasticWeightAveraging(1e-9, swa_epoch_start=1)
    mark = package.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: private.swa_average(swa).weight.data.fill_(7.0)
    )
    module = fit(package, package.Trainer(max_epochs=1, callbacks=[swa, mark], **SILENT))
    assert (float(module.weight.detach()), int(swa.n_averaged)) == (7.0, 1)


def test_the_standalone_packages_strategies_and_loggers_are_recognised(tmp_path):
    trainer = pytorch_lightning.Trainer(**SILENT)
    trainer._accelerator_connector.strategy = pytorch_lightning.strategies.FSDPStrategy()
    with pytest.raises(autopilot.AutopilotError, match="cannot serve FSDPStrategy"):
        AutopilotCallback().setup(trainer, None, "fit")

    uri = f"sqlite:///{tmp_path}/logged.db"
    logger = pytorch_lightning.loggers.MLFlowLogger(tracking_uri=uri)
    assert private.tracking_uri(logger) == uri
    callback = AutopilotCallback({"tracker": "mlflow", "report": False})
    settings = SILENT | {"logger": logger, "gradient_clip_val": 0.5}
    fit(
        pytorch_lightning, pytorch_lightning.Trainer(max_epochs=1, callbacks=[callback], **settings)
    )
    assert kit.series(callback.pilot, "clip_norm") == [0.5] * 3
    assert "autopilot/loss" in MlflowClient(uri).get_run(logger.run_id).data.metrics
