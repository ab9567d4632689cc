"""Publishes to Weights & Biases. Its own service process queues and retries the uploads."""

import atexit
import hashlib
import html
import math
import os
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from autopilot.core.config.trackers import WandbSettings
from autopilot.core.errors import AutopilotError
from autopilot.core.records import Decision, Start
from autopilot.trackers.feed import Batch
from autopilot.trackers.sink import REPORT, Retry
from autopilot.trackers.sync_state import SyncCursor, prefix
from autopilot.trackers.tracker_summary import COLUMNS, TOTAL, TrackerSummary, action, cause
from autopilot.trackers.wandb_shared_run import SharedRunLogger

_opening = threading.Lock()  # pilots that share a run pick their slots in turn


def open_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def address(run: Any) -> str:
    return "/".join(part for part in (run.entity, run.project) if part)


def config_key(slot: int) -> str:
    return prefix(slot).rstrip("/").replace("/", "_")


class WandbSink:
    def __init__(self, settings: WandbSettings, run: Any, place: SyncCursor, name: str) -> None:
        """`run` is the user's, or None to start one."""
        import wandb

        self.place = place
        self.thin = settings.thin
        self._settings = settings
        self._run = run
        self._name = settings.name or name
        self._guest: SharedRunLogger | None = None
        self._on_finish: Callable[[], None] | None = None
        # Starts the service now, so that its exit hook runs after those registered from here on.
        self._defaults = wandb.setup().settings if run is None else run.settings
        self._dir = Path(settings.dir or self._defaults.root_dir).expanduser().absolute()
        self._mode: Any = (settings.mode if run is None else None) or self._defaults.mode
        self._project = settings.project or self._defaults.project or "autopilot"

    @property
    def destination(self) -> str:
        where = f"project {self._project}" if self.place.owned else f"your run {self.place.run_id}"
        return f"W&B ({where}{'' if self._mode == 'online' else f', {self._mode}'})"

    def before_finish(self, callback: Callable[[], None]) -> None:
        """Calls back just before someone else finishes the run, which then takes nothing more."""
        from wandb.sdk import wandb_run

        self._on_finish = callback
        atexit.register(callback)
        if hasattr(self._run, "_teardown_hooks"):  # W&B has no public hook
            hook = wandb_run.TeardownHook(callback, wandb_run.TeardownStage.EARLY)
            self._run._teardown_hooks.insert(0, hook)

    def is_transient(self, error: BaseException) -> bool:
        import wandb

        refused = wandb.errors.AuthenticationError
        return isinstance(error, wandb.errors.CommError) and not isinstance(error, refused)

    def prepare(self) -> None:
        import wandb.plot  # noqa: F401

    def open(self, start: Start, retry: Retry) -> None:
        place = self.place
        if self._run is None:
            # Derived, so that a second attempt meets the run that the first may have created.
            place.run_id = place.run_id or hashlib.sha256(start.run_id.encode()).hexdigest()[:12]
            self._run = retry(self._init)
            place.address = address(self._run)
        with _opening:
            config = self._run.config
            place.slot = next(
                slot
                for slot in count(1)
                if (taken := config.get(config_key(slot))) is None
                or (isinstance(taken, dict) and taken.get("run_id") == start.run_id)
            )
            about = {"run_id": start.run_id, "version": start.version, "owned": place.owned}
            config.update({config_key(place.slot): start.setup | about}, allow_val_change=True)
        self._run.define_metric(f"{place.prefix}step", hidden=True)
        self._run.define_metric(f"{place.prefix}*", step_metric=f"{place.prefix}step")
        if not place.owned and not self._settings.commit:
            self._guest = SharedRunLogger(self._run, place.prefix)

    def _init(self) -> Any:
        import wandb

        settings = self._settings
        if self._mode == "online" and not _has_key(self._defaults):
            # `init` would prompt for one, from this thread and without a time limit.
            raise AutopilotError("no API key; run `wandb login`, or set WANDB_MODE=offline")
        entity, _, project = self.place.address.rpartition("/")
        self._dir.mkdir(parents=True, exist_ok=True)
        limit = {"finish_timeout": 20.0} if "finish_timeout" in wandb.Settings.model_fields else {}
        options: dict[str, Any] = {"console": "off", "silent": True, **limit}
        return wandb.init(
            id=self.place.run_id,
            resume="allow" if self._mode == "online" else None,
            reinit="create_new",  # leaves `wandb.run` alone
            entity=entity or settings.entity,
            project=project or self._project,
            name=self._name,
            group=settings.group,
            tags=settings.tags or None,
            mode=self._mode,
            dir=self._dir,
            settings=wandb.Settings(**options),
        )

    def log(self, batch: Batch, retry: Retry) -> list[str]:
        if self._guest:
            self._guest.log(batch.points)
        else:
            rows: dict[int, dict[str, float]] = defaultdict(dict)
            for name, step, value, _ in batch.points:
                rows[step][self.place.prefix + name] = value if math.isfinite(value) else math.nan
            for step in sorted(rows):
                self._run.log({f"{self.place.prefix}step": step, **rows[step]})
        if self._settings.alerts:
            for decision in {d.detector: d for d in batch.decisions}.values():
                self._alert(decision)
        return []

    def _alert(self, decision: Decision) -> None:
        # W&B holds back an alert whose title it has just seen, so the step is not part of it.
        title = f"autopilot: {'gave up on ' if decision.gave_up else ''}{decision.detector}"
        lines = [f"Step {decision.step:,}: {decision.message}", cause(decision), action(decision)]
        text = "\n".join(filter(None, lines))[:2000]
        level = "ERROR" if decision.gave_up else "WARN" if decision.intervention else "INFO"
        # Slack reads <...> as links and mentions.
        self._run.alert(html.escape(title, False)[:63], html.escape(text, False), level)

    def describe(self, story: TrackerSummary, retry: Retry) -> None:
        import wandb

        summary: dict[str, Any] = {
            "headline": story.headline(),
            "status": story.status,
            TOTAL: story.counts[TOTAL],
        }
        if rows := story.table():
            summary["intervention_table"] = wandb.Table(columns=list(COLUMNS), data=rows)
        self._run.summary.update({self.place.prefix + k: v for k, v in summary.items()})

    def attach(self, file: Path, retry: Retry) -> None:
        import wandb

        if self._mode == "disabled":
            return
        copy = Path(self._run.dir) / self.place.prefix / file.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy.with_suffix(".tmp")).replace(copy)
        self._run.save(str(copy), base_path=self._run.dir, policy="now")
        if file.name == REPORT:
            page = wandb.Html(file.read_text("utf-8"), inject=False)
            self._run.summary[f"{self.place.prefix}report"] = page

    def finish(self, story: TrackerSummary, retry: Retry) -> None:
        if self._on_finish:
            atexit.unregister(self._on_finish)
        if self._guest:
            self._guest.draw_curves()
        if self.place.owned:
            self._run.finish(0 if story.status in ("finished", "stopped") else 1)


def _has_key(settings: Any) -> bool:
    from requests.utils import get_netrc_auth

    given = settings.api_key or settings.identity_token_file or os.environ.get("WANDB_API_KEY")
    return bool(given or get_netrc_auth(settings.base_url))
