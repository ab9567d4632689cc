"""Asks the policies what to do about a loader's failure, and has that journalled.

A fetch needs its answer at once, but the engine can be told only on the training thread, in an open
run, and on all ranks together. Where that is not so, a copy of the engine answers, and the
engine itself hears of it with the next update.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import nn

from autopilot.config.model import Config
from autopilot.engine.commands import records_in
from autopilot.engine.detectors.data import MENDING_ACTIONS, dataset_key, is_mended
from autopilot.engine.engine import Engine
from autopilot.loop.hangs import Heartbeat, hang_timeout
from autopilot.loop.loaders.hooks import LOADERS
from autopilot.loop.loaders.loader import Loader
from autopilot.loop.loaders.reading import Key, Patience
from autopilot.loop.oom.rows import Call
from autopilot.records import DataFault, Decision, Facts, Observation
from autopilot.redact import redact_within
from autopilot.signals import Sigterm
from autopilot.state.live_objects import live_instances
from autopilot.views.stderr_writer import StderrWriter
from autopilot.views.wording import clean

if TYPE_CHECKING:
    from autopilot.loop.controller import Controller

_BEFORE_THE_ALERT = 0.75  # of the time after which `hang` would report, workers are replaced
_MAX_ERROR = 500  # characters


class DataErrors:
    """Answers for the loaders before a run is open. That run then takes over what has happened.

    `config` returns the resolved config, and is called at the first fetch.
    """

    is_open_run = False
    _has_journal = False  # which gets what is still `waiting` when the run closes

    def __init__(self, config: Callable[[], Config]) -> None:
        self._load_config = config
        self.waiting: list[Facts] = []  # answered, and not yet journalled
        self._untold: list[str] = []  # in words, what was done about those
        self.trained_on: set[Any] = set()  # the `likeness` of each loader that has fed updates
        self._copy: Engine | None = None  # it answers for the engine, and has heard `waiting`
        self._left_out: dict[str, dict[Key, DataFault]] = {}  # by `dataset_key`
        self._refused: set[tuple[Any, ...]] = set()
        self._lock = threading.RLock()
        weakref.finalize(self, _tell, self._untold, os.getpid())
        LOADERS.runs.add(self)

    def close(self) -> None:
        LOADERS.runs.remove(self)

    @property
    def step(self) -> int:
        return 0

    @property
    def thread(self) -> int | None:
        return None

    @cached_property
    def _config(self) -> Config:
        return self._load_config()

    def is_on(self) -> bool:
        return self._config.guards("data_error")

    @cached_property
    def patience(self) -> Patience:
        config = self._config
        settings = config.settings_for("data_error")
        mends = not config.dry_run and any(map(config.uses, MENDING_ACTIONS))
        seconds = min(settings.outage_seconds, self.hang_seconds(0.0) / 2)
        return Patience(mends, settings.retries, seconds)

    @property
    def has_fixed_timeout(self) -> bool:
        """Whether the user has said how long a silence is a hang."""
        return self._config.settings_for("hang").seconds is not None

    def hang_seconds(self, longest_wait: float) -> float:
        return _BEFORE_THE_ALERT * hang_timeout(self._config.settings_for("hang"), longest_wait)

    def model_is_training(self) -> bool:
        modules = (one for one in live_instances(nn.Module) if vars(one).get("training"))
        return any(p.requires_grad for one in modules for p in one.parameters(recurse=False))

    def is_ending(self) -> bool:
        return False

    def warn(self, message: str) -> None:
        """Does nothing: before a run is open, only a worker's first batches can differ."""

    def left_out_of(self, loader: Loader) -> dict[Key, DataFault]:
        return self._left_out.get(loader.key, {})

    def has_refused(self, loader: Loader, kind: DataFault) -> bool:
        return any(refused[:2] == (loader.key, kind) for refused in self._refused)

    def answer(
        self, facts: Facts, error: Exception | None = None, after_update: bool = False
    ) -> bool:
        """Returns whether the fault is mended. Otherwise `error` is about to be raised."""
        facts = redact_within(facts)
        facts["error"] = facts["error"][:_MAX_ERROR]
        same = (dataset_key(facts), facts["fault"], *facts["indices"], facts.get("training"))
        with self._lock:
            if same in self._refused and "times" not in facts:  # it has been named
                return False
            decision = self._decide(facts, error, after_update)
            if decision is None or not is_mended(decision):
                self._refused.add(same)
                return False
            if decision.evidence["can_leave_out"]:
                left_out = self._left_out.setdefault(dataset_key(facts), {})
                left_out[facts["indices"][0]] = facts["fault"]
            return True

    def would_mend(self, facts: Facts) -> bool:
        """As `answer`, but it leaves no record."""
        decision = self._ask(self._copy_of_engine(), facts)
        return decision is not None and is_mended(decision)

    def _ask(self, engine: Engine, facts: Facts) -> Decision | None:
        commands = engine.observe(Observation("data", self.step + 1, time.time(), {}, facts))
        return next((one for one in records_in(commands) if isinstance(one, Decision)), None)

    def _decide(self, facts: Facts, error: Exception | None, after_update: bool) -> Decision | None:
        if self._copy is None or not self.waiting:
            self._copy = self._copy_of_engine()
        self.waiting.append(facts)
        decision = self._ask(self._copy, facts)
        if decision is not None and is_mended(decision):
            self._untold.append(f"{decision.message}; {' and '.join(decision.changes)}")
        elif decision is not None and error is not None and not self._has_journal:
            error.add_note(f"autopilot: {decision.message}")
        return decision

    def _copy_of_engine(self) -> Engine:
        return Engine(self._config, {})


def _tell(untold: list[str], pid: int) -> None:
    """Prints the repairs that no journal has got, as where no run was ever opened."""
    for line in untold if os.getpid() == pid else ():
        StderrWriter().say(clean(line), tone="warn")


class RunDataErrors(DataErrors):
    """Answers for the loaders while a run is open."""

    is_open_run = True

    def __init__(self, controller: "Controller", heartbeat: Heartbeat, sigterm: Sigterm):
        self._controller, self._heartbeat, self._sigterm = controller, heartbeat, sigterm
        self._ranks, self._has_journal = controller.ranks, controller.ranks.rank == 0
        self.last_batch: dict[str, Any] = {}  # after `close`: its `samples` and `shapes`
        early = [run for run in LOADERS.runs if not run.is_open_run]
        super().__init__(lambda: controller.engine.config)
        for other in early:
            self.waiting += other.waiting
            self._left_out |= other._left_out
            self._refused |= other._refused
            other.waiting, other._untold[:], other._left_out, other._refused = [], [], {}, set()
        self.follow_engine()
        if not self.is_on():
            LOADERS.runs.remove(self)

    def close(self) -> None:
        recorder = self._controller.recorder
        if not recorder.closed:  # in a forked child it is closed
            with recorder.guarded("recording the loader's state"), contextlib.suppress(SystemExit):
                self.last_batch = LOADERS.latest.in_hand(self.step) if LOADERS.latest else {}
                if self._has_journal:
                    self.record(self.take_waiting(), self.step + 1)
        super().close()

    @property
    def step(self) -> int:
        return self._controller.steps

    @property
    def thread(self) -> int | None:
        return self._heartbeat.thread

    def hang_seconds(self, longest_wait: float) -> float:
        return math.inf if self._heartbeat.long_phases else super().hang_seconds(longest_wait)

    def model_is_training(self) -> bool:
        return self._controller.objects.model.training

    def is_ending(self) -> bool:
        """A SIGTERM to the whole job ends the workers too."""
        return self._sigterm.received

    def warn(self, message: str) -> None:
        self._controller.recorder.warn(message)

    def remark(self, message: str) -> None:
        self._controller.recorder.note("info", message)

    def follow_engine(self) -> None:
        """Takes in the samples that other ranks, or the run before a resume, have left out."""
        for dataset, samples in self._controller.engine.left_out.items():
            self._left_out[dataset] = self._left_out.get(dataset, {}) | samples

    def blame_samples(self, call: tuple[Any, ...] | None) -> None:
        """After an update that was skipped as not finite. `call` has the fields of a `Call`."""
        with self._controller.recorder.guarded("the search for the sample behind a NaN"):
            for loader in LOADERS.loaders():
                is_current = loader.step >= self.step - 1
                if is_current and (loader.feeds_updates or loader is LOADERS.latest):
                    loader.blame_samples(self, Call(*call) if call else None)

    def take_waiting(self) -> list[Facts]:
        """For all ranks to `record` together."""
        with self._lock:
            waiting, self.waiting, self._untold[:] = self.waiting, [], []
        rank = Facts(rank=self._ranks.rank) if self._ranks.size > 1 else Facts()
        return [facts | rank for facts in waiting]

    def record(self, events: list[Facts], step: int) -> None:
        for facts in events:
            self._controller.decide(Observation("data", step, time.time(), {}, facts))
        if events:
            self.follow_engine()

    def _decide(self, facts: Facts, error: Exception | None, after_update: bool) -> Decision | None:
        if self._ranks.size > 1 or threading.get_ident() != self.thread:
            return super()._decide(facts, error, after_update)
        step, decisions = self.step + (not after_update), self._controller.recorder.decisions
        self.record(self.take_waiting(), step)
        known = len(decisions)
        self.record([facts], step)
        return decisions[known] if decisions[known:] else None

    def _copy_of_engine(self) -> Engine:
        engine = self._controller.engine
        copy = Engine(engine.config, engine.stats.setup)
        copy.load_state_dict(self._controller.engine_state())
        return copy
