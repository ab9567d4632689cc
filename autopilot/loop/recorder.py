"""Sends each record of a run to the journal first, and then to the views of it."""

import contextlib
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from autopilot import journal, trackers
from autopilot.attempts import Job
from autopilot.config.model import Config
from autopilot.config.trackers import Trackers
from autopilot.loop import exit_status
from autopilot.loop.chance_loss import ChanceLoss
from autopilot.loop.restarts import starting_over
from autopilot.records import (
    Decision,
    End,
    Note,
    Observation,
    Record,
    Start,
    Status,
    Unprotected,
    keep_decisions,
)
from autopilot.redact import redact, remember_secrets
from autopilot.state.objects import TrainingObjects
from autopilot.state.run_folder import DEFAULT_PARENT
from autopilot.views import notify
from autopilot.views.console import ConsoleReporter
from autopilot.views.overview import save_overview
from autopilot.views.report import RunReport, Summary
from autopilot.views.wording import plural

_SHOW_SECONDS = 0.05  # well within the time between two redraws of the progress line
_PRIVATE_RUN = (
    "This run is differentially private, so the default policies only watch it. Its journal, "
    "report and checkpoints hold un-noised values, and nothing of them goes to a tracker."
)


class Recorder:
    """Writes the journal, and feeds the console, the trackers, the notifications and the report.

    Only rank 0 writes or prints. A fault in one of these views never reaches the caller.
    """

    def __init__(self, run_dir: Path, config: Config, rank: int, in_trial: bool) -> None:
        remember_secrets((address.get_secret_value() for address in config.notify), os.environ)
        self.run_dir = run_dir
        self.step = 0
        self.closed = False
        self.protection = ""  # what the banner says about snapshots, where that matters
        self.checkpoint_step = 0  # of the newest checkpoint that an earlier journal records
        self.resumes_own_checkpoint = False
        self.has_crashed = False  # an earlier attempt did
        self.weights_finite: bool | None = None  # these two are for the end record
        self.left_on_nan = False
        self._summary = RunReport()
        self._summary.live = True
        self._latest: Observation | None = None  # of a step
        self._unshown: deque[Observation] = deque()  # steps that the views have yet to see
        self._shown_at = 0.0
        self._chance_loss: ChanceLoss | None = None
        name = _RunName(run_dir, in_trial)
        self.decisions: list[Decision] = []
        mode = "off" if rank else config.progress
        self._console = ConsoleReporter(self._summary, run_dir, mode, config.perplexity, name.shown)
        self.lock = threading.RLock()
        self._config = config
        self._rank = rank
        self._writer: journal.Writer | None = None
        self._publisher: trackers.Publisher | None = None
        self._notifier: notify.Notifier | None = None
        self._early: list[Record] | None = []  # held until the start record is written
        self._deferred: tuple[Start, dict[str, Any]] | None = None  # the arguments of `open`
        self._warned: set[str] = set()
        self._status: tuple[Status, str] | None = None  # known before the close, after a stop
        self._rates = _ChangedRates()
        self._private = (run_dir / trackers.PRIVATE).exists()
        self._prints_values = True
        self._thread = threading.current_thread()  # that made the latest update

    @property
    def is_open(self) -> bool:
        """Whether the start record is written, and the end record is not."""
        return self._early is None and not self.closed

    @property
    def was_stopped(self) -> bool:
        return self._status is not None

    def read_earlier(self) -> Start | None:
        """Takes in the journal of the run that is being resumed, and returns its first record."""
        first = None
        path = self.run_dir / journal.FILE_NAME
        if path.exists():
            for record in journal.Tail(path).records(on_damage=self.warn):
                first = first or (record if isinstance(record, Start) else None)
                self.has_crashed |= isinstance(record, Note) and bool(record.crash)
                self._remember(record)
        self.checkpoint_step = self._summary.checkpoint_step or 0
        return first

    def open(self, start: Start, tracker_runs: dict[str, Any]) -> None:
        """Writes the start record, starts the trackers and prints the banner."""
        early, self._early = self._early or [], None
        self.step = start.step
        job = Job.current()
        if self._rank == 0:  # whoever restarts a job needs the very step at which it was killed
            self._writer = journal.Writer(self.run_dir / journal.FILE_NAME, self.warn, not job)
        for record in (start, *early):
            self.write(record)
        if self._writer is not None and not self._private:
            with self.guarded("the trackers"):
                self._publisher = trackers.Publisher(
                    self._config.tracker,
                    self.run_dir,
                    self.warn,
                    flush=self.flush,
                    inform=self._console.inform,
                    **tracker_runs,
                )
        if self._writer is not None:
            self._open_notifier()
        destinations = self._publisher.destinations if self._publisher else []
        with self.guarded("the display"):
            self._console.banner(start, destinations)
            if self.protection:
                self._console.inform(self.protection)
        if job and self._rank == 0:
            earlier = job.join(self.run_dir, self.resumes_own_checkpoint)
            is_new = earlier != self.run_dir and not start.step
            if earlier and is_new and (words := starting_over(earlier)):
                self.warn(words)

    def reopen(self) -> None:
        """Opens the journal of a run that has ended, to add how the script then failed."""
        self.read_earlier()
        self._early, self.step = None, self._summary.end.step if self._summary.end else 0
        self._writer = journal.Writer(self.run_dir / journal.FILE_NAME, self.warn)
        self._open_notifier()

    def _open_notifier(self) -> None:
        with self.guarded("the notifications"):
            addresses = [address.get_secret_value() for address in self._config.notify]
            self._notifier = notify.Notifier(
                addresses, self.run_dir, self._summary, self._url, self.warn
            )

    def open_when_needed(self, start: Start, tracker_runs: dict[str, Any]) -> None:
        """As `open`, but not before there is more than a note to record.

        A start at step 0 supersedes all that an earlier journal holds, and the script may be about
        to load a state from which that run goes on.
        """
        self._deferred = (start, tracker_runs)

    def withdraw(self) -> None:
        """Leaves a run that has recorded nothing yet without any record, since another follows."""
        self.closed = self._deferred is not None
        self._deferred = None

    def restart(self, start: Start) -> None:
        """Records that the run goes on from a state that the script has loaded."""
        self._status, self.step, self._rates = None, start.step, _ChangedRates()
        if self._deferred is not None:
            self._deferred = (start, self._deferred[1])
            self._open_deferred()
        else:
            self.write(start)

    def keep_private(self) -> None:
        """From here on, no value that depends on the data leaves this machine."""
        self._private = True
        self._prints_values = "wandb" not in sys.modules  # which uploads what is printed
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            self.flush()
            with self.guarded("the trackers"):
                publisher.close(self._config.close_seconds)
        if self._rank == 0:
            with self.guarded("marking the run as private"):
                (self.run_dir / trackers.PRIVATE).write_text(f"{_PRIVATE_RUN}\n")
        self.announce(_PRIVATE_RUN)

    @property
    def objective_moves(self) -> bool:
        """Whether the first losses were those of a GAN or of reinforcement learning."""
        return self._chance_loss is not None and self._chance_loss.objective_moves

    def measure_chance_loss(self, objects: TrainingObjects) -> None:
        """Has the next updates show what a guess would score, which the verdict compares with."""
        self._chance_loss = ChanceLoss(objects, lambda: self._latest)
        self._summary.measure_task = self._chance_loss.result

    def set_status(self, status: Status, message: str) -> None:
        """Sets how the run has ended, before it is closed."""
        self._status = (status, redact(message))

    def use_open_runs(self, settings: Trackers, mlflow_run: tuple[str | None, str] | None) -> bool:
        """Also publishes to runs that the user has opened since. Returns whether one is new."""
        publisher = self._publisher
        found = publisher.use_open_runs(settings, mlflow_run=mlflow_run) if publisher else []
        for destination in found:
            self._console.inform(f"logging to {destination}")
        return bool(found)

    def summary(self) -> Summary:
        self._show_steps()
        return self._summary.summary(self._status)

    def begin_progress(self, batches: int | None) -> None:
        """Shows the progress of a pass over the data."""
        self._open_deferred()
        self._show_steps()
        self._console.begin(batches)

    def end_progress(self) -> None:
        self._show_steps()
        self._console.end()

    def write_step(self, seen: Observation) -> None:
        if self._deferred is not None:
            self._open_deferred()
        self.step, self._latest, self._thread = seen.step, seen, threading.current_thread()
        if "scheduled_lr" in seen.metrics:
            self._rates.add(seen.metrics)
        if self._writer is not None:
            self._writer.write(seen)
        self._unshown.append(seen)
        if abs(seen.time - self._shown_at) >= _SHOW_SECONDS:  # the clock may be set back
            self._show_steps()

    def _show_steps(self) -> None:
        """Brings the views up to date. Short steps reach them a few at a time, which costs less."""
        self._shown_at = time.time()
        with self.lock, self.guarded("the progress display"):
            while self._unshown:
                self._summary.add(seen := self._unshown.popleft())
                if self._prints_values and not self._unshown:
                    self._console.tick(seen)

    def write(self, record: Record) -> None:
        with self.lock:
            self._show_steps()
            if not isinstance(record, Note):
                self._open_deferred()
            if self._early is not None:
                self._early.append(record)
                return
            if self._writer is not None:
                self._writer.write(record)
            shown = self._rank == 0 and (self._prints_values or _is_free_of_data(record))
            with self.guarded("the display"):
                self._remember(record)
                if shown:
                    self._console.tell(record)
            if shown:
                with self.guarded("logging"):
                    notify.log_record(record, self.run_dir.name)
            if self._private and isinstance(record, End):  # its cause may quote a value
                record = replace(record, message="")
            if self._notifier is not None and (
                not self._private or isinstance(record, End) or _is_free_of_data(record)
            ):
                with self.guarded("the notifications"):
                    self._notifier.add(record)

    def write_unjudged(self, step: int, metrics: dict[str, float]) -> None:
        """Records metrics that the engine does not see, if there are any."""
        if metrics:
            self.write(Observation("aside", step, time.time(), metrics))

    def note(self, topic: Any, message: str, step: int | None = None) -> None:
        self.write(Note(topic, self.step if step is None else step, time.time(), redact(message)))

    def announce(self, message: str, weights_file: str | None = None) -> None:
        """Records a note that is printed even where progress is off."""
        self._announce(Note("info", self.step, time.time(), redact(message), None, weights_file))

    def _announce(self, note: Note) -> None:
        self.write(note)
        if self._rank == 0 and self._config.progress == "off":
            self._console.announce(note.message)

    def note_crash(self, crash: dict[str, Any]) -> None:
        """Records an uncaught error, once. `crash` is as in `Note`, with any `weights_file`."""
        crash = dict(crash)
        path = crash.pop("weights_file", None)
        if (crash, path) == (self._summary.crash, self._summary.weights_file):
            return
        message = f"the last sound weights are in {path}" if path else "no weights were saved"
        self._announce(Note("info", self.step, time.time(), redact(message), None, path, crash))

    def warn(self, message: str, unprotected: Unprotected | None = None) -> None:
        """Records a warning, unless the same one has been given already."""
        if message in self._warned or len(self._warned) > 1000:
            return
        self._warned.add(message)
        if self.closed:  # nothing may follow the end record
            self._console.warn(message)
        else:
            self.write(Note("warning", self.step, time.time(), redact(message), unprotected))

    @contextlib.contextmanager
    def guarded(self, what: str) -> Iterator[None]:
        """Turns an error in the block into a warning that `what` failed."""
        try:
            yield
        except Exception as error:
            self._report_failure(what, error)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self, status: Status, message: str, seconds: float) -> None:
        """Writes the end record and the report, and gives the trackers `seconds` to finish.

        A status that was set before stands in the place of `status`.
        """
        began = time.monotonic()
        with self.lock:
            if self.closed:
                return
            if status == "finished" and (cause := exit_status.thread_error(self._thread)):
                status, message = "failed", cause
            self._show_steps()
            if words := self._rates.in_words():
                resumed = (start := self._summary.start) and start.step
                self.announce(f"since step {resumed:,}, {words}" if resumed else words)
            self.write(self._end_record(*(self._status or (status, redact(message)))))
            self.closed = True
            writer, self._writer = self._writer, None
        if writer is None:
            return
        writer.close()
        with self.guarded("the overview"):
            save_overview(self.run_dir, verdict := self._summary.verdict())
            if verdict.level != "good" and self._publisher is not None:
                self._publisher.tell_links()  # again, since the first have long scrolled away
        if self._config.report:
            with self.guarded("the report"):
                from autopilot.views.html import write_report

                write_report(self._summary, self.run_dir / trackers.REPORT)
        if self._publisher is not None:
            with self.guarded("the trackers"):
                self._publisher.close(max(seconds - (time.monotonic() - began), seconds / 2))
        if self._notifier is not None:  # its threads have been sending since the end record
            self._notifier.close(seconds - (time.monotonic() - began))

    def leave_to_parent(self) -> None:
        """In a forked child, which must add nothing to the journal or its views."""
        self.closed, self.lock = True, threading.RLock()
        self._unshown.clear()
        self._writer = self._publisher = self._notifier = self._deferred = None

    def mlflow_run(self) -> tuple[Any, str] | None:
        """A client of the MLflow store and the run's id there, once that run exists."""
        return self._publisher.connection("mlflow") if self._publisher else None

    def _end_record(self, status: Status, message: str) -> End:
        end = End(self.step, time.time(), status, message, self.weights_finite, self.left_on_nan)
        if self._chance_loss is not None:
            self._chance_loss.close()
        with self.guarded("judging the loss"):
            end.learning = self._summary.learning().stored()
        return end

    def _open_deferred(self) -> None:
        with self.lock:
            deferred, self._deferred = self._deferred, None
            if deferred is not None:
                self.open(*deferred)

    def _url(self) -> str | None:
        return self._publisher.url if self._publisher else None

    def _remember(self, record: Record) -> None:
        keep_decisions(self.decisions, record)
        self._summary.add(record)

    def _report_failure(self, what: str, error: Exception) -> None:
        if what not in self._warned:
            self._warned.add(what)
            self.warn(f"{what} failed ({type(error).__name__}: {error}); training goes on")


class _RunName:
    """A run's name for its console output, which needs one once there are several runs."""

    _runs = 0  # in this process so far

    def __init__(self, run_dir: Path, in_trial: bool) -> None:
        _RunName._runs += 1
        self._name = run_dir.name
        # The first of several runs cannot know of the others, but may have been given a name.
        self._always = in_trial or run_dir.parent.name != DEFAULT_PARENT

    def shown(self) -> str:
        return self._name if self._always or _RunName._runs > 1 else ""


class _ChangedRates:
    """Counts the updates whose rate was not the loop's own, which makes a sweep unfair."""

    def __init__(self) -> None:
        self._updates, self._lowest, self._highest = 0, math.inf, 0.0

    def add(self, metrics: dict[str, float]) -> None:
        if own := metrics["scheduled_lr"]:
            factor = metrics["lr"] / own
            self._updates += 1
            self._lowest, self._highest = min(self._lowest, factor), max(self._highest, factor)

    def in_words(self) -> str | None:
        if not self._updates:
            return None
        factors = " to ".join(dict.fromkeys(f"{x:.3g}" for x in (self._lowest, self._highest)))
        return (
            f"{plural(self._updates, 'update')} ran at another learning rate than you set "
            f"({factors} times it), so the result is not that of your rate alone"
        )


def _is_free_of_data(record: Record) -> bool:
    """Whether a record of a private run says nothing about its data."""
    if isinstance(record, Note):
        return record.topic != "info" or record.message == _PRIVATE_RUN
    return isinstance(record, Decision) and record.detector == "hang"
