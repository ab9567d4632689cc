"""Uploads a run's files to MLflow and finds them again, also in stores that refuse overwrites.

Such a store, like Azure ML's, keeps the first file at a path. Later versions then go into the
folders `upload-2`, `upload-3` and so on, and the highest number holds the newest.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from autopilot.trackers import mlflow_store
from autopilot.trackers.sink import Retry

if TYPE_CHECKING:
    from mlflow import MlflowClient

_LATER_UPLOAD = re.compile(r".*/upload-(\d+)")


def upload(client: "MlflowClient", run_id: str, file: Path, folder: str, retry: Retry) -> str:
    """Puts `file` into the artifact folder `folder`, and returns its path among the artifacts."""
    try:
        retry(client.log_artifact, run_id, str(file), folder)
    except Exception as error:
        if mlflow_store.is_transient(error) and "already exists" not in str(error):
            raise
        if f"{folder}/{file.name}" not in _paths(client, run_id, folder):
            raise
        folder += f"/upload-{max(_later_uploads(client, run_id, folder), default=1) + 1}"
        retry(client.log_artifact, run_id, str(file), folder)
    return f"{folder}/{file.name}"


def newest(client: "MlflowClient", run_id: str, folder: str, name: str) -> str | None:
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
