"""Writes a run's metrics, verdict and files to MLflow, and reads them back."""

import contextlib
import getpass
import json
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
import threading
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from autopilot.config.trackers import MlflowSettings
from autopilot.errors import AutopilotError
from autopilot.records import Start
from autopilot.redact import redact
from autopilot.trackers import mlflow_private, mlflow_store
from autopilot.trackers.base import REPORT, Link, Retry, Rows, Sink, error_text
from autopilot.trackers.mlflow_private import DESCRIPTION_TAG, TABLES_TAG, own_settings
from autopilot.trackers.points import Batch, chartable, safe_name
from autopilot.trackers.summary import COLUMNS, FINAL, TOTAL, TrackerSummary
from autopilot.trackers.sync_state import SyncCursor, SyncState, prefix

if TYPE_CHECKING:
    from mlflow import MlflowClient

MlflowRun = tuple[str | None, str]  # its tracking URI, where that is known, and its id

_TABLE = "interventions.json"
_LOCAL_UI = "http://127.0.0.1:5000"  # where `mlflow ui` listens by default
_TRAINING_VIEW = "?workflowType=machine_learning"  # else a fresh browser gets the GenAI pages
_IN_TROUBLE = "&searchFilter=" + quote("tags.`autopilot.level` != 'good'")
_MAX_TAG_LENGTH = 8000
_MAX_OWN_LENGTH = 3500  # of the description; leaves room for a second pilot's
# System metrics count samples rather than updates, and the final metrics repeat a validation.
_NOT_CURVES = re.compile(rf"system/|autopilot/(\d+/)?{FINAL}")

# Pilots that share a run read and rewrite the same tags.
_tag_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class MlflowSink(Sink[MlflowSettings]):
    """One MLflow run. Until `load`, it has not imported MLflow and can be pickled."""

    name = "mlflow"
    title = "MLflow"
    settings_class = MlflowSettings
    takes_uri = reopens_users_run = True

    def __init__(
        self, settings: MlflowSettings, cursor: SyncCursor, run_dir: Path, uri: str
    ) -> None:
        super().__init__(settings, cursor, run_dir)
        self._uri = uri
        self._name = redact(settings.run_name or run_dir.name)
        self._experiment = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = None if settings.experiment else _active_experiment_id(uri)
        self._refused: set[str] = set()
        self._attached: dict[str, str] = {}  # each file's path among the artifacts, by name
        self._sent_table = ""
        self._client: MlflowClient

    @staticmethod
    def users_run() -> MlflowRun | None:
        """MLflow knows the user's run only on the thread that opened it."""
        mlflow = sys.modules.get("mlflow")
        run = mlflow.active_run() if mlflow else None
        run_id = run.info.run_id if run else os.environ.get("MLFLOW_RUN_ID")
        return (None, run_id) if run_id else None

    @classmethod
    def can_share(cls, settings: MlflowSettings, run: MlflowRun) -> bool:
        store = mlflow_store.resolve(run[0])
        return settings.join and mlflow_store.same(
            store, mlflow_store.resolve(settings.uri or store)
        )

    @classmethod
    def for_training(
        cls, settings: MlflowSettings, run: MlflowRun | None, state: SyncState, run_dir: Path
    ) -> Self:
        known = state.latest(cls.name)
        if known and not (known.owned or settings.join):
            known = None
        uri = mlflow_store.resolve(settings.uri or (run[0] if run else None))
        cursor = SyncCursor(tracker=cls.name, address=redact(uri))
        if run:
            cursor.run_id, cursor.owned = run[1], False
        elif known and mlflow_store.same(known.address, uri):
            cursor = known
        elif known and not settings.uri and not mlflow_store.is_uri_set():
            cursor, uri = known, known.address  # resumed from another working directory
        return cls(settings, state.use(cursor), run_dir, uri)

    @classmethod
    def for_sync(
        cls, settings: MlflowSettings, uri: str | None, state: SyncState, run_dir: Path
    ) -> Self:
        known, environment = state.latest(cls.name), os.environ.get("MLFLOW_TRACKING_URI")
        if uri is None and known:
            undecided = known.run_id is None and settings.uri is None
            fits = environment and (undecided or mlflow_store.same(environment, known.address))
            uri = environment if fits else known.address
        uri = mlflow_store.resolve(uri)
        if known is None or not mlflow_store.same(known.address, uri):
            known = state.use(SyncCursor(tracker=cls.name, address=redact(uri)))
        return cls(settings, known, run_dir, uri)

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

    def needs_helper(self) -> bool:
        # A Databricks notebook's credentials exist only in this process. For `steer` a thread here
        # reads the tag, so MLflow is imported here anyway.
        stays_here = self._uri.startswith("databricks") or self.settings.steer
        return not (stays_here or mlflow_store.is_started(self._uri))

    def load(self) -> None:
        mlflow_store.load(self._uri)

    def is_transient(self, error: BaseException) -> bool:
        return mlflow_store.is_transient(error)

    def connection(self) -> tuple["MlflowClient", str] | None:
        return (mlflow_store.connect(self._uri), self._run) if self.cursor.run_id else None

    def link(self) -> Link | None:
        address, command = self.cursor.address, ""  # it holds no credentials
        if address.startswith("databricks"):
            return None
        if not address.startswith(("http://", "https://")):
            address, command = _LOCAL_UI, f"mlflow ui --backend-store-uri {shlex.quote(address)}"
        runs = f"{address.partition('?')[0].rstrip('/')}/{self._runs_page}"
        troubled = runs + _TRAINING_VIEW + _IN_TROUBLE
        return Link(f"{runs}/{self._run}{_TRAINING_VIEW}", command, troubled)

    @property
    def _runs_page(self) -> str:
        return f"#/experiments/{self._experiment_id}/runs"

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
            tags = {safe_name(name): value for name, value in self.settings.tags.items()}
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
        with _suppress("RESOURCE_DOES_NOT_EXIST"):
            return bool(self._client.get_run(self._run).info.lifecycle_stage == "deleted")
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
        if found := self._client.get_experiment_by_name(name):
            return found
        file = mlflow_store.sqlite_file(self._uri)
        # MLflow would put the files under whatever the working directory is by now.
        location = (file.parent / "mlruns" / safe_name(name)).as_uri() if file else None
        with _suppress("RESOURCE_ALREADY_EXISTS"):
            self._client.create_experiment(name, location, mlflow_private.TRAINING_EXPERIMENT_TAGS)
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
                metric = Metric(self.cursor.prefix + name, value, int(seconds * 1e3), step)
                by_name[name].append(metric)
        if self._accepts([metric for metrics in by_name.values() for metric in metrics], retry):
            return []
        # One bad metric fails a whole request. So does a deleted run, and that must raise.
        retry(self._client.set_tag, self._run, self._tag("status"), "running", synchronous=True)
        refused = [name for name, metrics in by_name.items() if not self._accepts(metrics, retry)]
        self._refused.update(refused)
        return refused

    def _accepts(self, metrics: list[Any], retry: Retry) -> bool:
        with _suppress("INVALID_PARAMETER_VALUE"):
            if metrics:
                retry(self._client.log_batch, self._run, metrics, synchronous=True)
            return True
        return False

    @own_settings()
    def describe(self, summary: TrackerSummary, retry: Retry) -> None:
        from mlflow.entities import RunTag

        verdict = summary.verdict()
        tags = {
            self._tag("status"): summary.published_status,
            self._tag("verdict"): verdict.label,
            self._tag("level"): verdict.level,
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
                lambda limit: summary.markdown(self._links(), limit, self.cursor.prefix),
            )
            changed = [RunTag(k, v) for k, v in tags.items() if data.tags.get(k, "") != v]
            retry(self._client.log_batch, self._run, tags=changed, synchronous=True)
        if summary.closing:
            self._accepts(self._final_metrics(summary, data.metrics), retry)
        if refusal:
            raise refusal

    def _final_metrics(self, summary: TrackerSummary, present: dict[str, float]) -> list[Any]:
        from mlflow.entities import Metric

        ours = self.cursor.prefix + FINAL
        # MLflow cannot delete those of an earlier end, which a resume has made untrue.
        values = {name: math.nan for name in present if name.startswith(ours)}
        values |= {ours + safe_name(k): chartable(v) for k, v in summary.final_metrics().items()}
        # MLflow shows the value with the highest step, and a resumed run may end at a lower one.
        step = max([summary.steps, *self.cursor.newest.values()])
        changed = {k: v for k, v in values.items() if repr(present.get(k)) != repr(v)}
        return [Metric(name, v, int(time.time() * 1000), step) for name, v in changed.items()]

    def _links(self) -> dict[str, str]:
        files = f"{self._runs_page}/{self._run}/artifacts/"
        labels = {REPORT: "Report", _TABLE: "Table"}
        attached = {label: self._attached.get(name) for name, label in labels.items()}
        links = {label: files + path + _TRAINING_VIEW for label, path in attached.items() if path}
        return links | {"Runs in trouble": self._runs_page + _TRAINING_VIEW + _IN_TROUBLE}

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
        """Uploads a copy, since a file that grows breaks the request."""
        with tempfile.TemporaryDirectory(prefix="autopilot-") as scratch:
            copy = shutil.copyfile(file, Path(scratch, file.name))
            folder = self.cursor.prefix.rstrip("/")
            path = mlflow_store.upload_artifact(self._client, self._run, copy, folder, retry)
        self._attached[file.name] = path

    @own_settings()
    def set_end_status(self, summary: TrackerSummary, retry: Retry) -> None:
        if self.cursor.owned:
            ended = int(summary.end.time * 1000) if summary.end else None
            cut_off = summary.end is None or summary.status == "interrupted"
            status = "KILLED" if cut_off else "FINISHED" if summary.has_succeeded else "FAILED"
            retry(self._client.set_terminated, self._run, status, ended)

    @classmethod
    def download(cls, run: str, name: str, folder: Path) -> Path | None:
        inside, _, file = name.rpartition("/")
        with _opened(run) as (client, _):
            found = mlflow_store.newest_artifact(client, run, inside, file)
            return Path(client.download_artifacts(run, found, str(folder))) if found else None

    @classmethod
    def read_metrics(cls, run: str) -> Rows:
        with _opened(run) as (client, found):
            histories = [
                sorted(client.get_metric_history(run, name), key=lambda point: point.timestamp)
                for name in found.data.metrics
                if not _NOT_CURVES.match(name)
            ]
        stepless = not any(point.step for history in histories for point in history)
        clock = [point.timestamp for point in max(histories, key=len, default=[])]
        rows: Rows = defaultdict(dict)
        for history in histories:
            for index, point in enumerate(history):
                step = point.step
                if stepless:  # logged without `step=`, so the most frequent metric counts them
                    in_step = len(history) == len(clock)
                    step = index if in_step else max(bisect_right(clock, point.timestamp) - 1, 0)
                clamped = abs(point.value) == sys.float_info.max  # how MLflow stores an infinity
                rows[step][point.key] = point.value * math.inf if clamped else point.value
        return rows


@contextlib.contextmanager
def _opened(run_id: str) -> Iterator[tuple[Any, Any]]:
    """A client of the current store, and that run in it. It creates no store."""
    uri = mlflow_store.resolve(None)
    hint = "set MLFLOW_TRACKING_URI to the store that holds the run"
    if (file := mlflow_store.sqlite_file(uri)) and not file.exists():
        raise AutopilotError(f"there is no MLflow store at {file}; {hint}")
    with own_settings():
        client = mlflow_store.connect(uri)
        try:
            run = client.get_run(run_id)
        except Exception as error:
            raise AutopilotError(
                f"cannot read run {run_id} from {redact(uri)}: {error_text(error)}; {hint}"
            ) from None
        yield client, run


def merge_description(present: str, slot: int, text_within: Callable[[int], str]) -> str:
    """Replaces this pilot's part of a run's description, and keeps the user's own text.

    `text_within` gives the part, for a limit on its length. It opens with visible words rather
    than a comment, which the list of runs would show.
    """
    name = "autopilot" if slot == 1 else f"autopilot.{slot}"
    opening, closing = f"{name}: ", f"<!-- {name}.end -->"
    before, found, after = present.partition(closing)
    if not found:
        before += "\n\n" * bool(before)
    elif (old_opening := f"<!-- {name}.begin -->") in before:  # as release 0.1 wrote it
        before = before.partition(old_opening)[0]
    elif (start := f"\n{before}".rfind(f"\n{opening}")) >= 0:
        before = before[:start]
    room = min(_MAX_TAG_LENGTH - len(before) - len(after) - 100, _MAX_OWN_LENGTH)
    text = f"{before}{opening}{text_within(room)}\n\n{closing}{after}"
    return text if len(text) <= _MAX_TAG_LENGTH else present


@contextlib.contextmanager
def _suppress(code: str) -> Iterator[None]:
    """Suppresses the MLflow errors that have this code."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


def _active_experiment_id(uri: str) -> str | None:
    if not mlflow_store.same(uri, mlflow_store.resolve(None)):  # an id holds in one store only
        return None
    return mlflow_private.active_experiment_id() or os.environ.get("MLFLOW_EXPERIMENT_ID")
