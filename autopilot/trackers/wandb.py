"""Writes a run's metrics, verdict and files to W&B, whose own service queues and retries them."""

import atexit
import hashlib
import html
import math
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from itertools import count, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from autopilot import journal
from autopilot.config.trackers import WandbSettings
from autopilot.errors import AutopilotError
from autopilot.records import NON_FINITE, Decision, Start
from autopilot.redact import redact
from autopilot.trackers import wandb_private
from autopilot.trackers.base import REPORT, Link, Retry, Rows, Sink, once
from autopilot.trackers.points import Batch, Point, safe_name
from autopilot.trackers.summary import COLUMNS, FINAL, TOTAL, TrackerSummary, action
from autopilot.trackers.sync_state import SyncCursor, SyncState, prefix
from autopilot.views import wording

_PEAKS = ("loss", "grad_norm")
_CURVES = ("loss", "val_loss", "grad_norm", "lr", "interventions")
_CURVE_POINTS = 2000
_FINISH_SECONDS = 20.0
_RECEIVED = "journal_bytes"  # in the summary, so that the server can say how much has arrived

_opening = threading.Lock()  # pilots that share a run pick their slots in turn


def _address(run: Any) -> str:
    return "/".join(part for part in (run.entity, run.project) if part)


def _config_key(slot: int) -> str:
    return prefix(slot).rstrip("/").replace("/", "_")


class WandbSink(Sink[WandbSettings]):
    """One W&B run: the user's, or one that autopilot starts."""

    name = "wandb"
    title = "W&B"
    settings_class = WandbSettings
    run_form = "ENTITY/PROJECT/ID"

    def __init__(
        self, settings: WandbSettings, cursor: SyncCursor, run_dir: Path, run: Any = None
    ) -> None:
        """`run` is the user's, or None to start one."""
        import wandb

        if run is None:  # not on the thread, where a loader's fork would inherit the import locks
            wandb_private.import_for_init()
        super().__init__(settings, cursor, run_dir)
        self._run = run
        self._name = redact(settings.name or run_dir.name)
        self._defined: set[str] = set()  # the metrics that have been given autopilot's step axis
        self._shared_logger: _SharedRunLogger | None = None
        self._on_finish: Callable[[], None] | None = None
        # Starts the service now, so that its exit hook runs after those registered from here on.
        self._defaults = wandb.setup().settings if run is None else run.settings
        self._dir = Path(settings.dir or self._defaults.root_dir).expanduser().absolute()
        self._mode: Any = (settings.mode if run is None else None) or self._defaults.mode
        self._project = settings.project or self._defaults.project or "autopilot"

    @staticmethod
    def users_run() -> Any:
        return getattr(sys.modules.get("wandb"), "run", None)

    @classmethod
    def for_training(
        cls, settings: WandbSettings, run: Any, state: SyncState, run_dir: Path
    ) -> Self:
        if run is not None:
            cursor = SyncCursor(tracker=cls.name, address=_address(run), run_id=run.id, owned=False)
            return cls(settings, state.use(cursor), run_dir, run)
        known = state.latest(cls.name)
        cursor = known if known and known.owned else SyncCursor(tracker=cls.name)
        sink = cls(settings, state.use(cursor), run_dir)
        if not settings.join and wandb_private.is_in_sweep(sink._defaults):
            with wandb_private.outside_sweep():  # only the caller's thread is safe in a sweep
                sink._start_run(journal.read_start(run_dir), once)
        return sink

    @classmethod
    def for_sync(
        cls, settings: WandbSettings, uri: str | None, state: SyncState, run_dir: Path
    ) -> Self:
        cursor, size = state.latest(cls.name), (run_dir / journal.FILE_NAME).stat().st_size
        if cursor is None or not (cursor.owned or cursor.complete == size):
            # Reopening the user's run would mean ending it too.
            cursor = state.use(SyncCursor(tracker=cls.name))
        return cls(settings.model_copy(update={"alerts": False}), cursor, run_dir)

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.cursor.address}/{self.cursor.run_id}"

    def left_to_do(self) -> str | None:
        if not self.cursor.owned:
            return "W&B uploads that with your own run. If it was cut off, run `wandb sync`."
        offline = self._mode == "offline"
        return "An offline run reaches W&B through `wandb sync`." if offline else None

    @property
    def destination(self) -> str:
        cursor = self.cursor
        where = f"project {self._project}" if cursor.owned else f"your run {cursor.run_id}"
        return f"W&B ({where}{'' if self._mode == 'online' else f', {self._mode}'})"

    def before_finish(self, callback: Callable[[], None]) -> None:
        self._on_finish = callback
        atexit.register(callback)
        if not self.cursor.owned:
            wandb_private.call_before_finish(self._run, callback)

    def is_transient(self, error: BaseException) -> bool:
        import wandb

        refused = wandb.errors.AuthenticationError
        return isinstance(error, wandb.errors.CommError) and not isinstance(error, refused)

    def link(self) -> Link | None:
        url = self._run.url if self._mode in ("online", "shared") else None
        return Link(redact(url)) if url else None

    def open(self, start: Start, retry: Retry) -> None:
        cursor = self.cursor
        if self._run is None:
            self._start_run(start, retry)
        with _opening:
            config = self._run.config
            cursor.slot = next(
                slot
                for slot in count(1)
                if (taken := config.get(_config_key(slot))) is None
                or (isinstance(taken, dict) and taken.get("run_id") == start.run_id)
            )
            about = {"run_id": start.run_id, "version": start.version, "owned": cursor.owned}
            config.update({_config_key(cursor.slot): start.setup | about}, allow_val_change=True)
        if cursor.owned and self._mode == "online":
            self._go_back_to_what_arrived()
        self._run.define_metric(f"{cursor.prefix}step", hidden=True)
        self._defined = {"step"}
        if not cursor.owned and not self.settings.commit:
            self._shared_logger = _SharedRunLogger(self._run, cursor.prefix)

    def _start_run(self, start: Start, retry: Retry) -> None:
        cursor = self.cursor
        # The id is derived, so that a second attempt meets the run that the first may have created.
        cursor.run_id = cursor.run_id or hashlib.sha256(start.run_id.encode()).hexdigest()[:12]
        self._run = retry(self._init)
        cursor.address = _address(self._run)
        if self._mode != "disabled":
            cursor.run_id = self._run.id  # as a sweep's trial, it gets the trial's

    def _go_back_to_what_arrived(self) -> None:
        """W&B's client only queues, and an outage or a kill loses that queue. The server knows."""
        arrived = self._run.summary.get(self.cursor.prefix + _RECEIVED, 0)
        if arrived < self.cursor.offset:
            self.cursor.offset, self.cursor.newest = int(arrived), {}

    def _define(self, names: set[str]) -> None:
        """Sets each metric's axis by name: a pattern would compete with the trainers' `*`."""
        for name in sorted(names - self._defined):
            self._run.define_metric(self.cursor.prefix + name, f"{self.cursor.prefix}step")
        self._defined |= names

    def _init(self) -> Any:
        import wandb

        settings = self.settings
        if self._mode == "online" and not wandb_private.has_api_key(self._defaults):
            # `init` would prompt for one, from this thread and without a time limit.
            raise AutopilotError("no API key; run `wandb login`, or set WANDB_MODE=offline")
        entity, _, project = self.cursor.address.rpartition("/")
        self._dir.mkdir(parents=True, exist_ok=True)
        options = wandb_private.finish_time_limit(_FINISH_SECONDS)
        options |= wandb_private.without_secret_arguments()
        return wandb.init(
            id=self.cursor.run_id,
            resume="allow" if self._mode == "online" else None,
            reinit="create_new",  # leaves `wandb.run` alone
            entity=entity or settings.entity,
            project=project or self._project,
            name=self._name,
            group=settings.group and redact(settings.group),
            tags=[redact(tag) for tag in settings.tags] or None,
            mode=self._mode,
            dir=self._dir,
            settings=wandb.Settings(console="off", silent=True, **options),
        )

    def log(self, batch: Batch, retry: Retry) -> list[str]:
        self._define({point.name for point in batch.points})
        if self._shared_logger:
            self._define({f"peak/{name}" for name in _PEAKS})
            self._shared_logger.log(batch.points)
        else:
            rows: dict[int, dict[str, float]] = defaultdict(dict)
            for name, step, value, _ in batch.points:
                rows[step][self.cursor.prefix + name] = value
            for step in sorted(rows):
                self._run.log({f"{self.cursor.prefix}step": step, **rows[step]})
            if self.cursor.owned and batch.offset != self.cursor.offset:
                self._run.summary[self.cursor.prefix + _RECEIVED] = batch.offset
        if self.settings.alerts:
            for decision in {d.detector: d for d in batch.decisions}.values():
                self._alert(decision)
        return []

    def _alert(self, decision: Decision) -> None:
        # W&B holds back an alert whose title it has just seen, so the step is not part of it.
        title = f"autopilot: {'gave up on ' if decision.gave_up else ''}{decision.detector}"
        finding = wording.clean(f"Step {decision.step:,}: {decision.message}")
        lines = [finding, wording.cause(decision), action(decision)]
        text = "\n".join(filter(None, lines))[:2000]
        level = "ERROR" if decision.gave_up else "WARN" if decision.intervention else "INFO"
        # Slack reads <...> as links and mentions.
        self._run.alert(
            html.escape(wording.clean(title), False)[:63], html.escape(text, False), level
        )

    def describe(self, summary: TrackerSummary, retry: Retry) -> None:
        import wandb

        verdict = summary.verdict()
        values: dict[str, Any] = {
            "weights": verdict.weights,
            "verdict": f"{verdict.label}. {verdict.reason}",
            "headline": verdict.headline,
            "what_happened": "\n".join(verdict.happened),
            "advice": "\n".join(verdict.advice),
            "status": summary.published_status,
            TOTAL: summary.counts[TOTAL],
        }
        if rows := summary.table():
            values["intervention_table"] = wandb.Table(columns=list(COLUMNS), data=rows)
        if summary.closing and summary.resumes:  # those of an earlier end no longer hold
            known = [str(name).removeprefix(self.cursor.prefix) for name in dict(self._run.summary)]
            values |= {name: math.nan for name in known if name.startswith(FINAL)}
        values |= {FINAL + safe_name(name): v for name, v in summary.final_metrics().items()}
        self._run.summary.update({self.cursor.prefix + k: v for k, v in values.items()})

    def attach(self, file: Path, retry: Retry) -> None:
        import wandb

        if self._mode == "disabled":
            return
        copy = Path(self._run.dir) / self.cursor.prefix / file.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy.with_suffix(".tmp")).replace(copy)
        self._run.save(str(copy), base_path=self._run.dir, policy="now")
        if file.name == REPORT:
            page = wandb.Html(file.read_text("utf-8"), inject=False)
            self._run.summary[f"{self.cursor.prefix}report"] = page

    def finish(self, summary: TrackerSummary, retry: Retry) -> None:
        if self._on_finish:
            atexit.unregister(self._on_finish)
        if self._shared_logger:
            self._shared_logger.draw_curves()
        if self.cursor.owned:
            self._run.finish(0 if summary.has_succeeded else 1)  # it raises unless all has arrived

    @classmethod
    def download(cls, run: str, name: str, folder: Path) -> Path | None:
        files = [file for file in _stored_run(run).files(names=[name]) if file.size]
        if not files:
            return None
        files[0].download(root=str(folder), replace=True).close()
        return folder / name

    @classmethod
    def read_metrics(cls, run: str) -> Rows:
        found = _stored_run(run)
        about = found.config.get("autopilot")
        axis = "autopilot/step" if isinstance(about, dict) and about.get("owned") else "_step"
        rows: Rows = defaultdict(dict)
        for row in found.scan_history():
            numbers = {
                name: float(value)
                for name, value in row.items()
                if name[:1] != "_" and (type(value) in (int, float) or str(value) in NON_FINITE)
            }
            if numbers and row.get(axis) is not None:
                rows[int(row[axis])].update(numbers)
        return rows


def _stored_run(path: str) -> Any:
    import wandb

    return wandb.Api(timeout=60).run(path)


class _SharedRunLogger:
    """Adds autopilot's values to the user's current row, and collects curves for the end.

    A run has a single step, and W&B drops whatever is logged behind it, so a row of autopilot's own
    would cost the user their `log(step=...)` calls. In their open row newer values replace older.
    Peaks, and whole curves at the end, keep what that would lose.
    """

    def __init__(self, run: Any, prefix: str) -> None:
        self._run = run
        self._prefix = prefix
        self._row_number: int | None = None
        self._peaks: dict[str, float] = {}
        self._curves: dict[str, list[tuple[int, float]]] = {name: [] for name in _CURVES}

    def log(self, points: list[Point]) -> None:
        if not points:
            return
        number = None if self._run.settings.mode == "shared" else self._run.step
        if number is None or number != self._row_number:
            self._row_number, self._peaks = number, {}
        row: dict[str, float] = {"step": max(point.step for point in points)}
        for name, step, value, _ in points:
            row[name] = value
            if name in _PEAKS and math.isfinite(value):
                self._peaks[name] = max(value, self._peaks.get(name, value))
            if name in _CURVES and math.isfinite(value):
                self._curves[name].append((step, value))
                if len(self._curves[name]) > _CURVE_POINTS:
                    self._curves[name] = _thinned(self._curves[name])
        row |= {f"peak/{name}": value for name, value in self._peaks.items()}
        self._run.log({self._prefix + name: value for name, value in row.items()}, commit=False)

    def draw_curves(self) -> None:
        import wandb

        charts = {}
        for name, curve in self._curves.items():
            if curve:
                table = wandb.Table(columns=["step", name], data=[list(point) for point in curve])
                charts[f"{self._prefix}curve/{name}"] = wandb.plot.line(
                    table, "step", name, title=self._prefix + name
                )
        self._run.log(charts, commit=False)


def _thinned(curve: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Half of `_CURVE_POINTS`: the lowest and the highest of each stretch of steps."""
    width = (curve[-1][0] - curve[0][0]) * 4 // _CURVE_POINTS + 1
    stretches = [list(points) for _, points in groupby(curve, lambda point: point[0] // width)]
    return sorted({pick(one, key=itemgetter(1)) for one in stretches for pick in (min, max)})
