"""Publishes to MLflow."""

import contextlib
import getpass
import json
import math
import os
import re
import sys
import threading
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopilot.core.config.trackers import MlflowSettings
from autopilot.core.records import Start
from autopilot.core.redact import redact
from autopilot.trackers import mlflow_store
from autopilot.trackers.feed import Batch, legal
from autopilot.trackers.mlflow_store import quietly
from autopilot.trackers.sink import REPORT, Retry, snapshot
from autopilot.trackers.sync_state import SyncCursor, prefix
from autopilot.trackers.tracker_summary import COLUMNS, TOTAL, TrackerSummary

if TYPE_CHECKING:
    from mlflow import MlflowClient

_TABLE = "interventions.json"
_DESCRIPTION = "mlflow.note.content"
_TABLES = "mlflow.loggedArtifacts"
_TAG_LENGTH = 8000
_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # else the UI assumes GenAI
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
    is_transient = staticmethod(mlflow_store.is_transient)

    def __init__(self, settings: MlflowSettings, uri: str, place: SyncCursor, name: str) -> None:
        mlflow_store.load()
        self.place = place
        self.thin = settings.thin
        self._settings = settings
        self._uri = uri
        self._name = settings.run_name or name
        self._experiment = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = None if settings.experiment else _active_experiment_id(uri)
        self._refused: set[str] = set()
        self._attached: set[str] = set()
        self._client: MlflowClient

    @property
    def destination(self) -> str:
        run = "" if self.place.owned else f" (your run {self._run[:8]})"
        file, address = mlflow_store.sqlite_file(self._uri), self.place.address
        with contextlib.suppress(ValueError, OSError):
            address = f"sqlite:///{file.relative_to(Path.cwd())}" if file else address
        return f"MLflow at {address}{run}"

    @property
    def _run(self) -> str:
        assert self.place.run_id is not None
        return self.place.run_id

    def _tag(self, name: str, slot: int | None = None) -> str:
        return prefix(slot or self.place.slot).replace("/", ".") + name

    def prepare(self) -> None:
        if mlflow_store.sqlite_file(self._uri):
            mlflow_store.connect(self._uri)
        elif not self._uri.startswith(("http", "databricks")):
            import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

    @quietly()
    def open(self, start: Start, retry: Retry) -> None:
        from mlflow.entities import Param, RunTag

        client = self._client = retry(mlflow_store.connect, self._uri)
        if self.place.owned and self.place.run_id and retry(self._is_gone):
            self.place.forget_run()
        if self.place.run_id is None:
            experiment = self._experiment_id or retry(self._find_experiment)
            self.place.run_id = retry(self._find_run, experiment, start)
        with _tag_locks[self._run]:
            run = retry(client.get_run, self._run)
            self._experiment_id = run.info.experiment_id
            self.place.slot = next(
                slot
                for slot in count(1)
                if run.data.tags.get(self._tag("run_id", slot), start.run_id) == start.run_id
            )
            tags = {legal(name): value for name, value in self._settings.tags.items()}
            tags |= {self._tag("run_id"): start.run_id, self._tag("version"): start.version}
            params = {self._tag(legal(name)): value for name, value in start.setup.items()}
            retry(
                client.log_batch,
                self._run,
                tags=[RunTag(name, redact(value)) for name, value in tags.items()],
                params=[
                    Param(name, str(value)[:500])
                    for name, value in params.items()
                    if value is not None and name not in run.data.params  # they cannot change
                ],
                synchronous=True,
            )
        if self.place.owned and run.info.status != "RUNNING":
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
        from mlflow.exceptions import MlflowException

        name = self._experiment or "autopilot"
        if (found := self._client.get_experiment_by_name(name)) is None:
            file = mlflow_store.sqlite_file(self._uri)
            # MLflow would put the files under whatever the working directory is by now.
            location = (file.parent / "mlruns" / legal(name)).as_uri() if file else None
            try:
                return str(self._client.create_experiment(name, location, _TRAINING))
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            found = self._client.get_experiment_by_name(name)
            assert found is not None
        return str(found.experiment_id)

    def _find_run(self, experiment: str, start: Start) -> str:
        """Searches first, because a request that seemed to fail may have created the run."""
        tags = {"autopilot.run_id": start.run_id, "autopilot.owned": "true"}
        query = " and ".join(f"tags.`{name}` = '{value}'" for name, value in tags.items())
        if found := self._client.search_runs([experiment], query, max_results=1):
            return str(found[0].info.run_id)
        with contextlib.suppress(KeyError, OSError):
            tags["mlflow.user"] = getpass.getuser()
        # Without a name, MLflow draws one from the global generator.
        run = self._client.create_run(experiment, int(start.time * 1000), tags, self._name)
        return str(run.info.run_id)

    @quietly()
    def log(self, batch: Batch, retry: Retry) -> list[str]:
        from mlflow.entities import Metric

        by_name = defaultdict(list)
        for name, step, value, time in batch.points:
            if name not in self._refused:
                # MLflow stores an infinity as 1.8e308, which flattens the rest of the chart.
                value = float(value) if math.isfinite(value) else math.nan
                by_name[name].append(Metric(self.place.prefix + name, value, int(time * 1e3), step))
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

    @quietly()
    def describe(self, story: TrackerSummary, retry: Retry) -> None:
        from mlflow.entities import RunTag

        tags = {self._tag("status"): story.status, self._tag(TOTAL): str(story.counts[TOTAL])}
        table = {"path": self.place.prefix + _TABLE, "type": "table"}
        refusal = None
        if rows := story.table():
            text = json.dumps({"columns": COLUMNS, "data": rows})
            try:
                retry(self._client.log_text, self._run, text, table["path"])
                self._attached.add(_TABLE)
            except Exception as error:  # the description matters more
                refusal = error
        with _tag_locks[self._run]:
            present = retry(self._client.get_run, self._run).data.tags
            tables = json.loads(present.get(_TABLES, "[]"))
            if _TABLE in self._attached and table not in tables:
                tags[_TABLES] = json.dumps([*tables, table])
            tags[_DESCRIPTION] = self._description(story, present.get(_DESCRIPTION, ""))
            changed = [RunTag(k, v) for k, v in tags.items() if present.get(k, "") != v]
            retry(self._client.log_batch, self._run, tags=changed, synchronous=True)
        if refusal:
            raise refusal

    def _description(self, story: TrackerSummary, present: str) -> str:
        """Replaces the text between two markers, so that the user's own stays."""
        opening, closing = f"<!-- {self._tag('begin')} -->", f"<!-- {self._tag('end')} -->"
        ours = re.search(f"{re.escape(opening)}.*?{re.escape(closing)}", present, re.DOTALL)
        before, after = (
            (present[: ours.start()], present[ours.end() :])
            if ours
            else (present + "\n\n" * bool(present), "")
        )
        files = f"#/experiments/{self._experiment_id}/runs/{self._run}/artifacts/"
        links = {
            label: files + self.place.prefix + name
            for label, name in (("Report", REPORT), ("Table", _TABLE))
            if name in self._attached
        }
        room = min(_TAG_LENGTH - len(before) - len(after) - 100, 3500)
        text = f"{before}{opening}\n\n{story.markdown(links, room)}\n\n{closing}{after}"
        return text if len(text) <= _TAG_LENGTH else present

    @quietly()
    def attach(self, file: Path, retry: Retry) -> None:
        with snapshot(file) as copy:
            retry(self._client.log_artifact, self._run, str(copy), self.place.prefix.rstrip("/"))
        self._attached.add(file.name)

    @quietly()
    def finish(self, story: TrackerSummary, retry: Retry) -> None:
        if self.place.owned:
            ended = int(story.end.time * 1000) if story.end else None
            status = _STATUS.get(story.status, "KILLED")
            retry(self._client.set_terminated, self._run, status, ended)


def _active_experiment_id(uri: str) -> str | None:
    from mlflow.tracking import fluent

    if not mlflow_store.same(uri, mlflow_store.resolve(None)):  # an id holds in one store only
        return None
    return getattr(fluent, "_active_experiment_id", None) or os.environ.get("MLFLOW_EXPERIMENT_ID")
