"""Contracts with MLflow's private APIs. A failure here means that MLflow has changed one."""

import sys
import threading
from pathlib import Path

import mlflow
import pytest
from mlflow import environment_variables
from mlflow.utils import mlflow_tags

from autopilot.trackers import mlflow_private, mlflow_store


@pytest.mark.parametrize("name", mlflow_private.OVERRIDES)
def test_an_override_holds_on_its_own_thread_only(name, monkeypatch):
    monkeypatch.delenv(name, raising=False)
    variable, elsewhere = getattr(environment_variables, name), []
    with mlflow_private.own_settings():
        assert variable.get() == mlflow_private.OVERRIDES[name] != variable.default
        thread = threading.Thread(target=lambda: elsewhere.append(variable.get()))
        thread.start()
        thread.join()
    assert elsewhere == [variable.default] == [variable.get()]


def test_the_tags_that_the_ui_reads():
    assert mlflow_private.DESCRIPTION_TAG == mlflow_tags.MLFLOW_RUN_NOTE
    assert mlflow_private.TABLES_TAG == mlflow_tags.MLFLOW_LOGGED_ARTIFACTS


def test_the_active_experiment_is_found(client):
    assert mlflow_private.active_experiment_id() is None
    chosen = mlflow.set_experiment("mine")
    assert mlflow_private.active_experiment_id() == chosen.experiment_id


def test_an_opened_database_counts_as_started(client):
    from mlflow.store.db import utils

    assert mlflow_private.is_sql_store_loaded() and mlflow_store.is_started(client.tracking_uri)
    assert utils._logger.name == mlflow_private._MIGRATION_LOGGER


@pytest.mark.parametrize("situation", ["nothing", "variable", "old file store"])
def test_the_default_uri_is_worked_out_as_mlflow_does(situation, monkeypatch):
    if situation == "variable":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")
    elif situation == "old file store":
        Path("mlruns/0").mkdir(parents=True)
        Path("mlruns/0/meta.yaml").touch()
    theirs = mlflow_store.resolve(None), mlflow_store.is_uri_set()
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "mlflow")
        assert (mlflow_store.resolve(None), mlflow_store.is_uri_set()) == theirs
