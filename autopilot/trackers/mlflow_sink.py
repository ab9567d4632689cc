"""Writes a run's metrics, verdict and files to MLflow."""

import contextlib
import getpass
import json
import math
import os
import shlex
import sys
import tempfile
import threading
import time
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopilot.core.config.trackers import MlflowSettings
from autopilot.core.records import Start
from autopilot.core.redact import redact
from autopilot.trackers import mlflow_artifacts, mlflow_private, mlflow_store
from autopilot.trackers.batch_reader import Batch
from autopilot.trackers.metric_names import safe_name
from autopilot.trackers.mlflow_description import merge_description
from autopilot.trackers.mlflow_private import DESCRIPTION_TAG, TABLES_TAG, own_settings
from autopilot.trackers.sink import REPORT, Link, Retry, frozen_copy
from autopilot.trackers.sync_state import SyncCursor, prefix
from autopilot.trackers.tracker_summary import COLUMNS, FINAL, TOTAL, TrackerSummary

if TYPE_CHECKING:
    from mlflow import MlflowClient

_TABLE = "interventions.json"
_LOCAL_UI = "http://127.0.0.1:5000"  # where `mlflow ui` listens by default
_TRAINING_VIEW = "?workflowType=machine_learning"  # else a fresh browser gets the GenAI pages
_STATUS = {"finished": "FINISHED", "stopped": "FINISHED", "gave_up": "FAILED", "failed": "FAILED"}

# Pilots that share a run read and rewrite the same tags.
_tag_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def open_run() -> tuple[str | None, str] | None:
    """The URI and id of the user's run. MLflow knows it only on the thread that opened it."""
    mlflow = sys.modules.get("mlflow")
    run = mlflow.active_run() if mlflow else None
    run_id = run.info.run_id if run else os.environ.get("MLFLOW_RUN_ID")
    return (None, run_id) if run_id else None


class MlflowSink:
    """One MLflow run. Until `open`, it has not imported MLflow and can be pickled."""

    is_transient = staticmethod(mlflow_store.is_transient)

    def __init__(self, settings: MlflowSettings, uri: str, cursor: SyncCursor, name: str) -> None:
        self.cursor = cursor
        self.thin = settings.thin
        self._settings = settings
        self._uri = uri
        self._name = redact(settings.run_name or name)
        self._experiment = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = None if settings.experiment else _active_experiment_id(uri)
        self._refused: set[str] = set()
        self._attached: dict[str, str] = {}  # each file's path among the artifacts, by name
        self._sent_table = ""
        self._client: MlflowClient

    @property
    def destination(self) -> str:
        run = "" if self.cursor.owned else f" (your run {self._run[:8]})"
        file, address = mlflow_store.sqlite_file(self._uri), self.cursor.address
        with contextlib.suppress(ValueError, OSError):
            address = f"sqlite:///{file.relative_to(Path.cwd())}" if file else address
        return f"MLflow at {address}{run}"

    @property
    def _run(self) -> str:
        assert self.cursor.run_id is not None
        return self.cursor.run_id

    def _tag(self, name: str, slot: int | None = None) -> str:
        return prefix(slot or self.cursor.slot).replace("/", ".") + name

    def load(self) -> None:
        """Imports MLflow and creates a local store, without waiting for any server."""
        mlflow_store.load(self._uri)

    def connect(self) -> "MlflowClient":
        """A new client of the store, for use on another thread."""
        return mlflow_store.connect(self._uri)

    def link(self) -> Link | None:
        page = f"/#/experiments/{self._experiment_id}/runs/{self._run}{_TRAINING_VIEW}"
        address = self.cursor.address  # it holds no credentials
        if address.startswith(("http://", "https://")):
            return Link(address.partition("?")[0].rstrip("/") + page)
        if address.startswith("databricks"):
            return None
        return Link(_LOCAL_UI + page, f"mlflow ui --backend-store-uri {shlex.quote(address)}")

    @own_settings()
    def open(self, start: Start, retry: Retry) -> None:
        from mlflow.entities import Param, RunTag

        client = self._client = retry(mlflow_store.connect, self._uri)
        if self.cursor.owned and self.cursor.run_id and retry(self._is_gone):
            self.cursor.forget_run()
        if self.cursor.run_id is None:
            experiment = self._experiment_id or retry(self._find_experiment)
            self.cursor.run_id = retry(self._find_or_create_run, experiment, start)
        with _tag_locks[self._run]:
            run = retry(client.get_run, self._run)
            self._experiment_id = run.info.experiment_id
            self.cursor.slot = next(
                slot
                for slot in count(1)
                if run.data.tags.get(self._tag("run_id", slot), start.run_id) == start.run_id
            )
            tags = {safe_name(name): value for name, value in self._settings.tags.items()}
            tags |= {self._tag("run_id"): start.run_id, self._tag("version"): start.version}
            params = {self._tag(safe_name(name)): value for name, value in start.setup.items()}
            retry(
                client.log_batch,
                self._run,
                tags=[RunTag(name, redact(value)) for name, value in tags.items()],
                params=[
                    Param(name, redact(str(value))[:500])
                    for name, value in params.items()
                    if value is not None and name not in run.data.params  # they cannot change
                ],
                synchronous=True,
            )
        if self.cursor.owned and run.info.status != "RUNNING":
            retry(client.update_run, self._run, status="RUNNING")

    def _is_gone(self) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return bool(self._client.get_run(self._run).info.lifecycle_stage == "deleted")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return True

    def _find_experiment(self) -> str:
        """Finds or creates the experiment. A deleted one keeps its name, so NAME-2 follows it."""
        default = "/Shared/autopilot" if self._uri.startswith("databricks") else "autopilot"
        name = redact(self._experiment or default)  # Databricks takes only absolute names
        found, number = self._get_or_create_experiment(name), 1
        while found.lifecycle_stage == "deleted":
            number += 1
            found = self._get_or_create_experiment(f"{name}-{number}")
        return str(found.experiment_id)

    def _get_or_create_experiment(self, name: str) -> Any:
        from mlflow.exceptions import MlflowException

        if found := self._client.get_experiment_by_name(name):
            return found
        file = mlflow_store.sqlite_file(self._uri)
        # MLflow would put the files under whatever the working directory is by now.
        location = (file.parent / "mlruns" / safe_name(name)).as_uri() if file else None
        try:
            self._client.create_experiment(name, location, mlflow_private.TRAINING_EXPERIMENT_TAGS)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self._client.get_experiment_by_name(name)

    def _find_or_create_run(self, experiment: str, start: Start) -> str:
        """Finds or creates autopilot's run. A request that seemed to fail may have created it."""
        tags = {"autopilot.run_id": start.run_id, "autopilot.owned": "true"}
        query = " and ".join(f"tags.`{name}` = '{value}'" for name, value in tags.items())
        if found := self._client.search_runs([experiment], query, max_results=1):
            return str(found[0].info.run_id)
        with contextlib.suppress(KeyError, OSError):
            tags["mlflow.user"] = getpass.getuser()
        # Without a name, MLflow draws one from the global generator.
        run = self._client.create_run(experiment, int(start.time * 1000), tags, self._name)
        return str(run.info.run_id)

    @own_settings()
    def log(self, batch: Batch, retry: Retry) -> list[str]:
        from mlflow.entities import Metric

        by_name = defaultdict(list)
        for name, step, value, seconds in batch.points:
            if name not in self._refused:
                value = _chartable(value)
                by_name[name].append(
                    Metric(self.cursor.prefix + name, value, int(seconds * 1e3), step)
                )
        if self._accepts([metric for metrics in by_name.values() for metric in metrics], retry):
            return []
        # One bad metric fails a whole request. So does a deleted run, and that must raise.
        retry(self._client.set_tag, self._run, self._tag("status"), "running", synchronous=True)
        refused = [name for name, metrics in by_name.items() if not self._accepts(metrics, retry)]
        self._refused.update(refused)
        return refused

    def _accepts(self, metrics: list[Any], retry: Retry) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            if metrics:
                retry(self._client.log_batch, self._run, metrics, synchronous=True)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            return False
        return True

    @own_settings()
    def describe(self, summary: TrackerSummary, retry: Retry) -> None:
        from mlflow.entities import RunTag

        tags = {
            self._tag("status"): summary.status,
            self._tag("verdict"): summary.verdict().label,
            self._tag(TOTAL): str(summary.counts[TOTAL]),
        }
        refusal = None
        try:
            self._attach_table(summary, retry)
        except Exception as error:  # the description matters more
            refusal = error
        with _tag_locks[self._run]:
            data = retry(self._client.get_run, self._run).data
            tables = json.loads(data.tags.get(TABLES_TAG, "[]"))
            table = {"path": self._attached.get(_TABLE), "type": "table"}
            if table["path"] and table not in tables:
                tags[TABLES_TAG] = json.dumps([*tables, table])
            tags[DESCRIPTION_TAG] = merge_description(
                data.tags.get(DESCRIPTION_TAG, ""),
                self.cursor.slot,
                lambda limit: summary.markdown(self._file_links(), limit),
            )
            changed = [RunTag(k, v) for k, v in tags.items() if data.tags.get(k, "") != v]
            retry(self._client.log_batch, self._run, tags=changed, synchronous=True)
        if summary.closing:
            self._accepts(self._final_metrics(summary, data.metrics), retry)
        if refusal:
            raise refusal

    def _final_metrics(self, summary: TrackerSummary, present: dict[str, float]) -> list[Any]:
        from mlflow.entities import Metric

        facts, ours = summary.facts, self.cursor.prefix + FINAL
        # MLflow cannot delete those of an earlier end, which a resume has made untrue.
        values = {name: math.nan for name in present if name.startswith(ours)}
        values |= {ours + safe_name(k): _chartable(v) for k, v in summary.final_metrics().items()}
        # MLflow shows the value with the highest step, and a resumed run may end at a lower one.
        step = max([facts.steps, *self.cursor.newest.values()])
        changed = {k: v for k, v in values.items() if repr(present.get(k)) != repr(v)}
        return [Metric(name, v, int(time.time() * 1000), step) for name, v in changed.items()]

    def _file_links(self) -> dict[str, str]:
        files = f"#/experiments/{self._experiment_id}/runs/{self._run}/artifacts/"
        labels = {REPORT: "Report", _TABLE: "Table"}
        attached = {label: self._attached.get(name) for name, label in labels.items()}
        return {label: files + path + _TRAINING_VIEW for label, path in attached.items() if path}

    def _attach_table(self, summary: TrackerSummary, retry: Retry) -> None:
        rows = summary.table()
        text = json.dumps({"columns": COLUMNS, "data": rows})
        # A store that refuses overwrites would collect a copy for each decision.
        piling_up = self._attached.get(_TABLE) not in (None, self.cursor.prefix + _TABLE)
        if not rows or text == self._sent_table or (piling_up and not summary.closing):
            return
        with tempfile.TemporaryDirectory(prefix="autopilot-") as folder:
            (file := Path(folder, _TABLE)).write_text(text, "utf-8")
            self.attach(file, retry)
        self._sent_table = text

    @own_settings()
    def attach(self, file: Path, retry: Retry) -> None:
        with frozen_copy(file) as copy:
            folder = self.cursor.prefix.rstrip("/")
            path = mlflow_artifacts.upload(self._client, self._run, copy, folder, retry)
        self._attached[file.name] = path

    @own_settings()
    def set_end_status(self, summary: TrackerSummary, retry: Retry) -> None:
        if self.cursor.owned:
            ended = int(summary.facts.end.time * 1000) if summary.facts.end else None
            status = _STATUS.get(summary.status, "KILLED")
            retry(self._client.set_terminated, self._run, status, ended)

    def finish(self, summary: TrackerSummary, retry: Retry) -> None:
        self.set_end_status(summary, retry)


def _chartable(value: float) -> float:
    """Turns an infinity into NaN. MLflow would store 1.8e308, which flattens the chart."""
    return float(value) if math.isfinite(value) else math.nan


def _active_experiment_id(uri: str) -> str | None:
    if not mlflow_store.same(uri, mlflow_store.resolve(None)):  # an id holds in one store only
        return None
    return mlflow_private.active_experiment_id() or os.environ.get("MLFLOW_EXPERIMENT_ID")
