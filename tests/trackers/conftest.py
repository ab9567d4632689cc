import shutil

import pytest

from autopilot.trackers import channel, mlflow_store


@pytest.fixture(autouse=True)
def brisk_and_isolated(monkeypatch):
    monkeypatch.setattr(channel, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(channel, "_SLOWEST_POLL_SECONDS", 0.05)
    monkeypatch.setattr(channel, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(channel, "_BACKOFF_SECONDS", 0.01)
    for name in ("TRACKING_URI", "RUN_ID", "EXPERIMENT_ID", "EXPERIMENT_NAME"):
        monkeypatch.delenv(f"MLFLOW_{name}", raising=False)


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
