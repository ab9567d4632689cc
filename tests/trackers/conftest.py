import os
import shutil

import pytest

from autopilot.trackers import follower, mlflow_store, publisher
from tests.trackers.support import PATIENCE

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY", "WANDB_MODE", "WANDB_ERROR_REPORTING"}


@pytest.fixture(autouse=True)
def brisk_but_patient(monkeypatch):
    monkeypatch.setattr(follower, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(follower, "_SLOWEST_POLL_SECONDS", 0.05)
    monkeypatch.setattr(follower, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(follower, "_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(publisher, "_FLUSH_SECONDS", PATIENCE)


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    """Trainers' loggers leave their store, experiment and run in globals and the environment."""
    from mlflow.tracking import fluent
    from mlflow.tracking._tracking_service import utils

    for name in os.environ.keys() - OFFLINE:
        if name.startswith(("MLFLOW_", "WANDB_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(utils, "_tracking_uri", None)
    monkeypatch.setattr(fluent, "_active_experiment_id", None)
    fluent._active_run_stack.set([])


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """Migrating a new database takes seconds; copying one does not."""
    file = tmp_path_factory.mktemp("template") / "mlflow.db"
    mlflow_store.connect(f"sqlite:///{file}")
    return file


@pytest.fixture
def client(template, tmp_path):
    """A client of the default store in the working directory."""
    import mlflow

    shutil.copyfile(template, tmp_path / "mlflow.db")
    return mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")


@pytest.fixture
def users_run(client, tmp_path):
    import mlflow

    experiment = client.create_experiment("mine", str(tmp_path / "mine"))
    with mlflow.start_run(experiment_id=experiment, description="My *notes*.") as run:
        yield run.info.run_id
