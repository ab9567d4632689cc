import os
from pathlib import Path

import mlflow
import pytest
import wandb
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from transformers.integrations import MLflowCallback

from tests.integrations import kit
from tests.integrations.kit import Job
from tests.trackers.support import new_store

CONFIG = {"report": False}


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return new_store(tmp_path_factory.mktemp("store") / "mlflow.db")


@pytest.fixture
def client(uri):
    os.environ.update(MLFLOW_TRACKING_URI=uri)
    yield mlflow.MlflowClient(uri)
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


def test_the_trainers_mlflow_run_is_joined_and_is_whole_when_the_trainer_ends_it(
    trainer, client, uri, monkeypatch
):
    endings = []
    terminate = mlflow.MlflowClient.set_terminated

    def spy(self, run_id, *args, **kwargs):
        steps = [point.step for point in client.get_metric_history(run_id, "autopilot/loss")]
        endings.append((run_id, max(steps, default=None)))
        terminate(self, run_id, *args, **kwargs)

    monkeypatch.setattr(mlflow.MlflowClient, "set_terminated", spy)
    if isinstance(trainer, kit.Lightning):
        settings = {"logger": MLFlowLogger("lightning", tracking_uri=uri)}
    else:
        settings = {"report_to": "mlflow"}
    job = Job(validate_every=6, after_step=kit.ruin_at(5), settings=settings)
    callback = trainer.Callback(CONFIG)
    trainer.train(job, callback)

    ((run_id, last_step),) = endings
    assert last_step == 12
    run = client.get_run(run_id)
    assert run.info.status == "FINISHED"
    assert {"epoch", "autopilot/val_loss"} <= run.data.metrics.keys()
    assert run.data.metrics["autopilot/interventions"] == 1
    assert kit.warnings(callback.pilot) == ""


def test_the_trainers_wandb_run_is_joined_and_left_open(trainer):
    os.environ.update(WANDB_DIR=str(Path.cwd()), WANDB_SILENT="true")
    if isinstance(trainer, kit.Lightning):
        settings = {"logger": WandbLogger(offline=True)}
    else:
        settings = {"report_to": "wandb"}
    callback = trainer.Callback(CONFIG)
    try:
        trainer.train(Job(settings=settings), callback)
        wandb.run.log({"after": 1})
        assert wandb.run.summary["autopilot/step"] == 12
    finally:
        wandb.finish()
        wandb.teardown()
    assert len(list(Path("wandb").glob("offline-run-*"))) == 1
    assert not Path("mlflow.db").exists()
    assert kit.warnings(callback.pilot) == ""


def test_the_mlflow_run_of_accelerates_tracker_is_joined(client):
    class Tracked(kit.Accelerate):
        def prepare(self, job):
            prepared = super().prepare(job)
            self.accelerator.init_trackers("accelerate")
            return prepared

    framework, callback = Tracked(), Tracked.Callback(CONFIG)
    framework.train(Job(3, settings={"log_with": "mlflow"}), callback)
    framework.accelerator.log({"after": 1})
    run_id = mlflow.active_run().info.run_id
    framework.accelerator.end_training()
    assert {"after", "autopilot/loss"} <= client.get_run(run_id).data.metrics.keys()


def test_a_tracker_callback_listed_later_is_joined_too(client):
    callback = kit.Transformers.Callback(CONFIG)
    before = len(client.search_runs(["0"]))
    kit.Transformers().train(Job(3), callback, MLflowCallback())
    newest, *others = client.search_runs(["0"])
    assert len(others) == before
    assert {"epoch", "autopilot/loss"} <= newest.data.metrics.keys()
