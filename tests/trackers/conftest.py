import pytest

from autopilot.trackers import follower, publisher
from tests.trackers.support import PATIENCE, new_store


@pytest.fixture(autouse=True)
def brisk_but_patient(monkeypatch):
    monkeypatch.setattr(follower, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(follower, "_SLOWEST_POLL_SECONDS", 0.05)
    monkeypatch.setattr(follower, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(follower, "_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(publisher, "_FLUSH_SECONDS", PATIENCE)


@pytest.fixture
def client(tmp_path):
    """A client of the default store in the working directory."""
    import mlflow

    return mlflow.MlflowClient(new_store(tmp_path / "mlflow.db"))


@pytest.fixture
def users_run(client, tmp_path):
    import mlflow

    experiment = client.create_experiment("mine", str(tmp_path / "mine"))
    with mlflow.start_run(experiment_id=experiment, description="My *notes*.") as run:
        yield run.info.run_id
