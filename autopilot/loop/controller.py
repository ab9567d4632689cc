"""The link to the engine: hands it observations, and carries out what it decides."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any

from autopilot._torch.tensors import read_all
from autopilot.config.loading import expects_a_clip
from autopilot.distributed.layout import RankLayout
from autopilot.engine.commands import (
    Command,
    Inform,
    RestoreSnapshot,
    RetainSnapshots,
    RunAction,
    RunTest,
    SaveSnapshot,
    SkipUpdate,
    Warn,
    WriteRecord,
)
from autopilot.engine.engine import Engine
from autopilot.engine.overrides import GroupOverride
from autopilot.loop.diagnosis import Attempt, DiagnosisRunner
from autopilot.loop.final_weights import Ending
from autopilot.loop.hyperparams import HyperparamOverride
from autopilot.loop.meter import StepMeter
from autopilot.loop.recorder import Recorder
from autopilot.loop.snapshot_probes import PairedTest, SnapshotTester
from autopilot.loop.weight_changes import WeightChanges
from autopilot.records import Decision, Facts, Kind, Observation
from autopilot.signals import InterruptHold
from autopilot.state.objects import TrainingObjects
from autopilot.state.snapshots import SnapshotLost, SnapshotManager

_ON_ALL_RANKS = ("step", "eval", "test", "change", "check")  # others may come to one rank alone
_DERIVED_METRICS = ("val_loss", "perplexity", "val_perplexity")


class Update(Enum):
    """What is to happen to the update whose gradients are in hand."""

    APPLY = "apply"
    SKIP = "skip"


class RunHandle:
    """What an action's `apply` gets as `run`: the user's objects, and requests to the loop."""

    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self.checkpoint_wanted = False
        self.exit_code: int | None = None

    @property
    def model(self) -> Any:
        return self._objects.model

    @property
    def optimizer(self) -> Any:
        return self._objects.optimizer

    @property
    def scheduler(self) -> Any:
        return self._objects.scheduler

    def set_loss_scale(self, scale: float | None) -> None:
        self._objects.backend.set_loss_scale(scale)

    def request_checkpoint(self) -> None:
        self.checkpoint_wanted = True

    def restart(self, exit_code: int) -> None:
        self.exit_code = exit_code


class Controller:
    """Owns the engine of a live run. Others may read `engine`, and only this class changes it."""

    def __init__(
        self,
        engine: Engine,
        steps: int,
        snapshots: SnapshotManager,
        layout: RankLayout,
        changes: WeightChanges,
        recorder: Recorder,
        ending: Ending,
    ) -> None:
        objects, ranks = snapshots.objects, snapshots.ranks
        self.engine, self.objects, self.ranks, self.layout = engine, objects, ranks, layout
        self.snapshots, self.changes = snapshots, changes
        self.recorder, self.ending = recorder, ending
        self.run = RunHandle(objects)
        self.steps = steps  # updates attempted so far
        self.torn_step: int | None = None  # an error inside the optimizer cut this update short
        self.stop_reason = engine.stop_reason  # a copy, since every update reads it
        self.lock = threading.RLock()  # the monitor thread reports hangs to the engine too
        self.local_events = 0  # reports, such as a hang, that other ranks may not have had
        self.dry_run = engine.config.dry_run
        self.hyperparams = HyperparamOverride(objects)
        self.meter = StepMeter(
            objects, layout, snapshots.train_state, self.hyperparams, recorder.warn
        )
        self.diagnoses = DiagnosisRunner(objects, ranks, engine.config, recorder)
        self.paired = paired = PairedTest(objects, snapshots.store, recorder.warn)
        self._tester = SnapshotTester(
            snapshots, layout, changes.writes, self.meter, paired, recorder
        )
        self._lost: list[Facts] = []  # of rollbacks whose snapshot could not be read
        self._apply_overrides()
        self._notice_stop(())
        self.share_watched_metrics()

    # What the engine has decided so far.

    @property
    def micro_batch(self) -> int | None:
        """The most rows to put in one forward pass, once memory has run out."""
        return None if self.dry_run else self.engine.overrides.micro_batch

    @property
    def has_clip(self) -> bool:
        """Whether the config clips the gradients, or the loop has been seen to."""
        return bool(self.engine.config.clip_norm) or "clip_norm" in self.engine.latest_metrics

    def overrides_for(self, rate: float) -> tuple[float, dict[str, GroupOverride], float | None]:
        """The factor on `rate`, the groups' overrides and the clip norm, for the coming update."""
        overrides = self.engine.overrides
        if self.dry_run:
            return 1.0, {}, overrides.clip_base
        clip_norm = None if overrides.clip_base is None else overrides.clip_norm
        return self.engine.lr_factor(rate), overrides.groups, clip_norm

    def usual_step_time(self) -> float | None:
        windows = self.engine.stats.loss_stats.windows
        return windows[-1].step_time if windows else None

    def engine_state(self, without_stop: bool = False) -> dict[str, Any]:
        """`without_stop` gives a state from which a resumed run trains on."""
        with InterruptHold(), self.lock:  # pydantic would turn a Ctrl-C into an error of its own
            return self.engine.state_dict(retry=without_stop)

    def share_watched_metrics(self) -> None:
        """Has the ranks exchange the metrics that the policies read, at each update."""
        self.ranks.share(self.engine.watched_metrics, self.layout.combine_norms)

    def copy_engine_from_rank0(self) -> int:
        """Each rank meets a hang on its own, or not at all. Rank 0 has the journal, so it wins.

        Returns how many of this rank's `local_events` are settled by it.
        """
        with self.lock:
            events, mine = self.local_events, (self.engine_state(), list(self.recorder.decisions))
        state, decisions = self.ranks.run_on_rank0(lambda: mine)
        if self.ranks.rank:
            with self.lock:
                self.engine.load_state_dict(state)
                self.stop_reason, self.recorder.decisions[:] = self.engine.stop_reason, decisions
        return events

    def restart(self, step: int, load: Callable[[Engine], None]) -> None:
        """Goes on from `step`, with the state that `load` puts into the engine."""
        with self.lock:
            load(self.engine)
            self.steps, self.stop_reason = step, self.engine.stop_reason
        self.diagnoses.restart()
        self._apply_overrides()
        self._notice_stop(())

    # Observations in, decisions out.

    def decide(
        self, seen: Observation, attempt: Attempt | None = None, together: bool = False
    ) -> Update:
        """Records an observation, asks the engine, and carries out its answer."""
        with self.lock:
            if seen.kind == "step":
                self.steps = seen.step
                self.recorder.write_step(seen)
            else:
                self.recorder.write(seen)
            commands = self.engine.observe(seen)
            if not commands:
                return Update.APPLY
            self.stop_reason = self.engine.stop_reason
        together = together or seen.kind in _ON_ALL_RANKS
        for command in commands:
            self._carry_out(command, attempt, together)
        while self._lost:  # only now, so that the journal has the records in the engine's order
            self.local_events += not together
            failed = Observation("failed", self.steps + 1, time.time(), {}, self._lost.pop(0))
            self.decide(failed, None, together)
        # A "failed" comes in the middle of another observation's commands, and a "hang" from the
        # monitor thread, which must not touch the model.
        if seen.kind != "failed":
            self._notice_stop(commands)
        if seen.kind not in ("failed", "hang"):
            self.ending.save_weights(together=seen.kind in _ON_ALL_RANKS)
            self._apply_overrides()
            self._exit_if_asked(seen)
        update = Update.SKIP if SkipUpdate() in commands else Update.APPLY
        for test in (command for command in commands if isinstance(command, RunTest)):
            facts = self._tester.run(test, seen.step)
            result = Observation("test", seen.step, time.time(), {}, facts)
            if self.decide(result, attempt) is Update.SKIP:
                update = Update.SKIP
        return update

    def add_path(self, updates: int, step: int, facts: dict[str, Any]) -> None:
        """Reports how the weights move, unless that says nothing about the rate."""
        with self.recorder.guarded("measuring the weights' path"):
            path = self.changes.path.measure(updates, step)
            undecided = self.engine.has_open_trial or self.engine.suspicious
            if path and not (undecided or self.recorder.objective_moves):
                facts["path"], facts["sampled"] = path._asdict(), True

    def report_change(self, facts: Facts) -> None:
        """Tells the engine that the user has changed the weights, the data or the loss."""
        measured = self._tester.measure_change(self.engine.snapshot_steps, facts)
        if measured is not None:
            self.changes.path.start_again()
            self.decide(Observation("change", self.steps, time.time(), {}, measured))

    def report(self, kind: Kind, facts: Facts) -> Update:
        """Decides on an event that comes between two updates, such as a hang."""
        self.local_events += kind != "oom"  # the ranks agree on those beforehand
        return self.decide(Observation(kind, self.steps + 1, time.time(), {}, facts))

    def settle_trial(self) -> None:
        """At a normal end: undoes an open trial that has not helped.

        Ranks may not close together, and weights that the script has loaded since must stand.
        """
        if not self.engine.has_open_trial or self.ranks.size > 1:
            return
        writes, step = self.changes.writes, self.steps + 1
        if writes.check(step, read_all(writes.measure()), math.nan, math.nan):
            return
        self.decide(Observation("aside", self.steps, time.time(), {}, Facts(ended=True)))
        if self.recorder.summary().restored_step is not None:
            self.ending.renew_last()

    def finish(self) -> None:
        """At the end of the run: records the outcomes that are still open."""
        for command in self.engine.finish(self.steps, time.time()):
            self._carry_out(command, None)
        self.hyperparams.set_overrides(None)
        self.changes.writes.close()

    def warn_of_missing_clip(self, loop_clip_norm: float | None) -> None:
        config = self.engine.config
        if expects_a_clip(config) and config.clip_norm is None and loop_clip_norm is None:
            self.recorder.warn(
                "scale_clip_norm has no clip to scale: the loop has not called clip_grad_norm_ on "
                "all its gradients, and clip_norm is not set"
            )

    def warn_of_missing_metrics(self) -> None:
        for name in self.engine.watched_metrics if self.steps else ():
            if name not in _DERIVED_METRICS and name not in self.engine.latest_metrics:
                self.recorder.warn(f"the config refers to the metric '{name}', which never came")

    def _carry_out(self, command: Command, attempt: Attempt | None, together: bool = False) -> None:
        match command:
            case WriteRecord(record):
                if isinstance(record, Decision):
                    self.diagnoses.explain(record, self.meter, attempt)
                self.recorder.write(record)
            case SaveSnapshot(key):
                self.snapshots.save(key)
            case RetainSnapshots(keys):
                self.snapshots.retain(keys)
            case RestoreSnapshot(decision=decision):
                with self._reporting_failure("restoring a snapshot", decision, of_restore=True):
                    self._restore(command, together)
            case RunAction(action, made):
                with (
                    self._reporting_failure(action.name, made.id, of_restore=False),
                    self.snapshots.trial.recording(made.id),
                ):
                    action.apply(self.run, made)
            case Inform(message):
                self.recorder.note("info", message)
            case Warn(message, unprotected):
                self.recorder.warn(message, unprotected)

    def _restore(self, command: RestoreSnapshot, together: bool) -> None:
        """If a step's snapshot is lost, the engine will be told, and will choose the next."""
        key, rewind = command.key, command.rewind_schedule
        try:
            self.snapshots.restore(key, rewind, together)
        except SnapshotLost as lost:
            if not isinstance(key, int):
                raise
            facts = Facts(
                decision=command.decision,
                error=str(lost),
                lost_snapshots=[key],
                rewind_schedule=rewind,
            )
            self._lost.append(facts)

    @contextlib.contextmanager
    def _reporting_failure(self, what: str, decision: int, of_restore: bool) -> Iterator[None]:
        """An error in carrying a decision out becomes its outcome, and does not end the run."""
        try:
            yield
        except Exception as error:
            problem = f"{what} failed ({type(error).__name__}: {error})"
            self.recorder.warn(problem)
            self.report("failed", Facts(decision=decision, error=problem, of_restore=of_restore))

    def _notice_stop(self, commands: Sequence[Command]) -> None:
        if self.stop_reason is not None:
            restored = [one.key for one in commands if isinstance(one, RestoreSnapshot)]
            best = restored[-1:] == ["best"] and "best" in self.snapshots.store
            self.ending.stopped(self.stop_reason, self.engine.gave_up, restored_best=best)

    def _exit_if_asked(self, seen: Observation) -> None:
        # With a checkpoint asked for too, the exit waits until that has been written.
        deferred = self.run.checkpoint_wanted and seen.kind in _ON_ALL_RANKS
        if self.run.exit_code is not None and not deferred:
            raise SystemExit(self.run.exit_code)

    def _apply_overrides(self) -> None:
        if not self.dry_run:
            self.hyperparams.set_overrides(self.engine.overrides)
