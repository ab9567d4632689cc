"""Every use of MLflow's private or undocumented APIs.

tests/trackers/test_mlflow_private.py fails if a release of MLflow changes one of them.
"""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from autopilot._torch.patching import Patch

# Tags that MLflow's UI reads.
DESCRIPTION_TAG = "mlflow.note.content"
TABLES_TAG = "mlflow.loggedArtifacts"
TRAINING_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}

# MLflow has these only as process-wide settings. Its retries block for minutes, and both they and
# its telemetry draw from Python's global generator, which would change the user's run.
OVERRIDES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0,
    "MLFLOW_HTTP_REQUEST_TIMEOUT": 30,
    "MLFLOW_DISABLE_TELEMETRY": True,
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True,
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": False,
}
_SQL_STORE_MODULE = "mlflow.store.tracking.sqlalchemy_store"
_MIGRATION_LOGGER = "mlflow.store.db.utils"

_thread = threading.local()
_importing = threading.Lock()


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Applies `OVERRIDES` to the calling thread only, so the user's MLflow calls are as before."""
    with _importing:  # two threads that import MLflow at once can each see half of it
        _install_overrides()
    before, _thread.overriding = _is_overriding(), True
    try:
        yield
    finally:
        _thread.overriding = before


def active_experiment_id() -> str | None:
    """The experiment chosen with `mlflow.set_experiment`. This does not import MLflow."""
    return getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_experiment_id", None)


def is_sql_store_loaded() -> bool:
    """Whether MLflow has imported its database code, which it does on first opening a database."""
    return _SQL_STORE_MODULE in sys.modules


def _is_overriding() -> bool:
    return getattr(_thread, "overriding", False)


@cache
def _install_overrides() -> None:
    from mlflow import environment_variables

    for name, value in OVERRIDES.items():
        if (variable := getattr(environment_variables, name, None)) is not None:
            Patch(variable, "get", partial(_overridden, name, value)).apply()
    logging.getLogger(_MIGRATION_LOGGER).addFilter(lambda _: not _is_overriding())


def _overridden(name: str, value: Any, usual: Callable[[], Any]) -> Callable[[], Any]:
    def get() -> Any:
        chosen_by_user = name.endswith("TIMEOUT") and name in os.environ
        return value if _is_overriding() and not chosen_by_user else usual()

    return get
