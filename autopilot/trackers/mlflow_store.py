"""Reaches an MLflow store without changing how MLflow behaves for the user."""

import contextlib
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from autopilot.core.redact import redact

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SQLITE = "sqlite:///"

# MLflow has these only as process-wide settings. Its retries block for minutes, and both they and
# its telemetry draw from Python's global generator, which would change the user's run.
_OVERRIDES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0,
    "MLFLOW_HTTP_REQUEST_TIMEOUT": 30,
    "MLFLOW_DISABLE_TELEMETRY": True,
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True,
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": False,
}
_thread = threading.local()
_creating = threading.Lock()


def _is_ours() -> bool:
    return getattr(_thread, "ours", False)


@cache
def load() -> None:
    """Imports MLflow and lets `quietly` override its settings for one thread."""
    from mlflow import environment_variables

    for name, value in _OVERRIDES.items():
        variable = getattr(environment_variables, name, None)
        if variable is not None:

            def get(usual: Any = variable.get, name: str = name, value: Any = value) -> Any:
                chosen = name.endswith("TIMEOUT") and name in os.environ
                return value if _is_ours() and not chosen else usual()

            variable.get = get
    logging.getLogger("mlflow.store.db.utils").addFilter(lambda _: not _is_ours())


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    load()
    before, _thread.ours = _is_ours(), True
    try:
        yield
    finally:
        _thread.ours = before


def resolve(uri: str | None) -> str:
    """`uri`, or the one in force, in a form that a later `chdir` cannot change."""
    import mlflow

    uri = uri or mlflow.get_tracking_uri()
    if (file := sqlite_file(uri)) is not None:
        query = uri.partition("?")[2]
        return f"{_uri_of(file)}{'?' if query else ''}{query}"
    if ":" not in uri and not uri.startswith("databricks"):
        return str(Path(uri).expanduser().absolute())
    return uri


def same(uri: str, other: str) -> bool:
    """Whether two resolved URIs name one store, with whatever credentials."""
    return redact(uri).rstrip("/") == redact(other).rstrip("/")


def _uri_of(file: Path) -> str:
    return _SQLITE + file.as_posix().replace("%", "%25").replace("?", "%3F")


def sqlite_file(uri: str) -> Path | None:
    name = uri.removeprefix(_SQLITE).partition("?")[0]
    if not uri.startswith(_SQLITE) or name.startswith((":memory:", "file:")):
        return None
    return Path(unquote(name)).expanduser().absolute()


def connect(uri: str) -> "MlflowClient":
    from mlflow import MlflowClient

    with quietly():
        if (file := sqlite_file(uri)) is not None:
            with _creating:
                if not file.exists():
                    _create(file)
        return MlflowClient(uri)


def _create(file: Path) -> None:
    """Built aside: a kill or a second process in mid-migration leaves a store nothing can open."""
    from mlflow import MlflowClient

    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = Path(folder) / "mlflow.db"
        MlflowClient(_uri_of(built))
        draft = file.with_name(f".{file.name}.{Path(folder).name}")
        shutil.copyfile(built, draft)
        try:
            os.link(draft, file)  # unlike a rename, never replaces what another process made
        except OSError:
            if not file.exists():  # a file system without links
                draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def is_transient(error: BaseException) -> bool:
    import requests
    from mlflow.exceptions import MlflowException

    if isinstance(error, MlflowException):
        status = error.get_http_status_code()
    elif isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
    else:
        return isinstance(error, requests.RequestException | ConnectionError | TimeoutError)
    return status in (408, 429, 500, 502, 503, 504)
