"""Finds and opens an MLflow store and its artifacts, and leaves the user's own MLflow as it is."""

import os
import re
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from autopilot.redact import redact
from autopilot.trackers.base import Retry
from autopilot.trackers.mlflow_private import is_sql_store_loaded, own_settings

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SQLITE = "sqlite:///"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_LATER_UPLOAD = re.compile(r".*/upload-(\d+)")

_creating = threading.Lock()


def is_uri_set() -> bool:
    """Whether the user has chosen a store. This does not import MLflow."""
    mlflow = sys.modules.get("mlflow")
    return bool(mlflow.is_tracking_uri_set() if mlflow else os.environ.get("MLFLOW_TRACKING_URI"))


def is_started(uri: str) -> bool:
    """Whether this process could use the store at once, with nothing slow to import or create."""
    if not uri.startswith(_DATABASES):
        return "mlflow" in sys.modules
    file = sqlite_file(uri)
    return is_sql_store_loaded() and (file is None or file.exists())


def load(uri: str) -> None:
    """Imports what the store needs, and creates a SQLite file. It waits for no server."""
    with own_settings():
        if sqlite_file(uri) and not is_started(uri):
            connect(uri)


def _uri_in_force() -> str:
    """What `mlflow.get_tracking_uri` returns, without importing MLflow for it."""
    if mlflow := sys.modules.get("mlflow"):
        return str(mlflow.get_tracking_uri())
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if any(file.parent.name.isdigit() for file in Path("mlruns").glob("*/meta.yaml")):
        return Path("mlruns").absolute().as_uri()  # an old file store
    return f"{_SQLITE}mlflow.db"


def resolve(uri: str | None) -> str:
    """`uri`, or the one in force, in a form that a later `chdir` cannot change."""
    uri = uri or _uri_in_force()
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
    """A client of the store. A SQLite file that does not exist is created."""
    with own_settings():
        from mlflow import MlflowClient

        if (file := sqlite_file(uri)) is not None:
            with _creating:
                if not file.exists():
                    _create(file)
        return MlflowClient(uri)


def _create(file: Path) -> None:
    """Builds the database elsewhere and then links it in.

    A kill or a second process during MLflow's migrations would leave a store that nothing can open.
    """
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


def upload_artifact(
    client: "MlflowClient", run_id: str, file: Path, folder: str, retry: Retry
) -> str:
    """Puts `file` into the artifact folder `folder`, and returns its path among the artifacts.

    A store that refuses overwrites, like Azure ML's, keeps the first file at a path. Later versions
    then go into the folders `upload-2`, `upload-3` and so on, the highest of which is the newest.
    """
    try:
        retry(client.log_artifact, run_id, str(file), folder)
    except Exception as error:
        if is_transient(error) and "already exists" not in str(error):
            raise
        if f"{folder}/{file.name}" not in _paths(client, run_id, folder):
            raise
        folder += f"/upload-{max(_later_uploads(client, run_id, folder), default=1) + 1}"
        retry(client.log_artifact, run_id, str(file), folder)
    return f"{folder}/{file.name}"


def newest_artifact(client: "MlflowClient", run_id: str, folder: str, name: str) -> str | None:
    """The path of the newest version of the file `name`, if there is any."""
    later = sorted(_later_uploads(client, run_id, folder), reverse=True)
    for inside in [*(f"{folder}/upload-{number}" for number in later), folder]:
        if f"{inside}/{name}" in _paths(client, run_id, inside):
            return f"{inside}/{name}"
    return None


def _paths(client: "MlflowClient", run_id: str, folder: str) -> list[str]:
    return [file.path for file in client.list_artifacts(run_id, folder)]


def _later_uploads(client: "MlflowClient", run_id: str, folder: str) -> list[int]:
    matches = map(_LATER_UPLOAD.fullmatch, _paths(client, run_id, folder))
    return [int(match[1]) for match in matches if match]
