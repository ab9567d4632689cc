"""Where a run starts from: nothing, its own checkpoint, a trainer's, or a state of the script's."""

import dataclasses
import math
import os
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import autopilot
from autopilot import journal
from autopilot._torch import private
from autopilot.config.model import Config
from autopilot.engine.engine import Engine
from autopilot.engine.snapshot_index import SnapshotKey
from autopilot.engine.state import RULES_REVISION
from autopilot.errors import AutopilotError
from autopilot.loop.checkpoints import RECURRING_WRITES, CheckpointFiles
from autopilot.loop.oom.errors import OUTSIDE_THE_MODEL
from autopilot.loop.recorder import Recorder
from autopilot.loop.update import UpdatePath
from autopilot.records import Start
from autopilot.signals import InterruptHold
from autopilot.state.objects import TrainingObjects
from autopilot.state.script_writes import ScriptWrites
from autopilot.state.train_state import TrainState

_OTHER_RULES = (
    "The checkpoint was written under other rules. Its cuts and baseline hold. The detectors' "
    "statistics start afresh, as do the limits of default policies that have changed, and "
    "interventions that awaited an outcome get none."
)
_REQUIRED = {"step": int, "engine": dict, "run_dir": str}
_WRITES_KEY = "weight_writes"  # in the start record's `setup`


@dataclasses.dataclass(slots=True)
class RunOptions:
    """Where a run is kept and what it continues from. From `saved` on, it is for integrations."""

    run_dir: str | os.PathLike[str] | None = None
    resume: bool = False
    total_steps: int | None = None
    saved: dict[str, Any] | None = None  # `Pilot.state_dict()`, from the trainer's checkpoint
    tracker_runs: dict[str, Any] = dataclasses.field(default_factory=dict)  # mlflow_run, wandb_run
    oom_advice: str = OUTSIDE_THE_MODEL
    may_get_engine: bool = False  # `deepspeed.initialize` may yet take the optimizer
    # For `autopilot run`: rank 0 calls it for the folder, and the state that the run goes on from.
    locate: Callable[[], tuple[Path | None, dict[str, Any] | None]] | None = None

    @property
    def resumes_own_checkpoint(self) -> bool:
        return self.resume and not self.saved


class Resumer:
    """Makes the engine, the snapshots and the journal agree with the state that a run starts from.

    Building it loads the newest checkpoint where that is asked for, and gives `engine` and `start`.
    """

    def __init__(
        self,
        config: Config,
        options: RunOptions,
        files: CheckpointFiles,
        writes: ScriptWrites,
        recorder: Recorder,
    ) -> None:
        self._snapshots = snapshots = files.snapshots
        objects, ranks = snapshots.objects, snapshots.ranks
        self._config, self._ranks, self._recorder = config, ranks, recorder
        self._weights_files, self._writes = files.weights, writes

        earlier = recorder.read_earlier() if options.resume else None
        at_wrap = _WeightsAtWrap(
            objects, snapshots.train_state, resuming=bool(earlier and not options.saved)
        )
        self.checkpoint = checkpoint = (
            files.load_newest() if options.resumes_own_checkpoint else None
        )
        if checkpoint and earlier:
            name = f"{files.newest_name()}, of step {checkpoint.step}"
            if warning := at_wrap.replacement_warning(earlier.setup.get(_WRITES_KEY), name):
                recorder.warn(warning)
        saved = options.saved
        if checkpoint:
            saved = checkpoint._asdict() | {RECURRING_WRITES: checkpoint.recurring_writes}
        # The script may yet load a state of its own, from which the earlier journal goes on.
        self.awaits_state = earlier is not None and not saved

        step = saved["step"] if saved else 0
        setup = objects.describe() | {
            "world_size": ranks.size,
            "total_steps": options.total_steps or _planned_steps(objects.scheduler),
            _WRITES_KEY: at_wrap.writes,
            "snapshot": bool(snapshots.store.steps)
            or all(ranks.gather(snapshots.save_first(step))),
        }
        self.engine = Engine(config, setup)
        if saved:
            self._resume(self.engine, saved)
        self.start = Start(
            journal.FORMAT,
            autopilot.__version__,
            earlier.run_id if earlier else uuid.uuid4().hex,
            step,
            time.time(),
            config.dump(),
            setup,
            self.engine.state_dict() if saved else None,
            RULES_REVISION,
        )

    def state_dict(self, updates: UpdatePath) -> dict[str, Any]:
        """Plain data with no weights. The best weights go to the run folder, which it names."""
        recorder, steps = self._recorder, updates.controller.steps
        recorder.flush()
        if self._config.keeps_best:
            with recorder.guarded("saving the best weights"):
                self._weights_files.save_best_for_resume(self.engine.best, steps)
        return {
            "step": steps,
            "epoch": updates.checkpointer.position.epoch,
            "engine": updates.controller.engine_state(),
            RECURRING_WRITES: self._writes.are_recurring(steps),
            "run_id": self.start.run_id,
            "run_dir": str(recorder.run_dir),
        }

    def load_state_dict(self, updates: UpdatePath, saved: Mapping[str, Any]) -> None:
        """Makes an open run go on from `saved`. A state that is refused changes nothing."""
        self._check(saved)
        step, reached = saved["step"], updates.highest_step
        if reached is not None and step > reached:  # the journal would have a gap
            raise AutopilotError(
                f"this state is from step {step}, and the run has only come to step {reached}; "
                "load it before the first update"
            )
        with InterruptHold():
            updates.restart(step, lambda engine: self._restart(engine, saved))
            updates.checkpointer.position.epoch = saved.get("epoch", 0)

    def _check(self, saved: object) -> None:
        if not isinstance(saved, Mapping):
            kind = type(saved).__name__
            raise AutopilotError(f"expected what pilot.state_dict() returned, not a {kind}")
        for key, expected in _REQUIRED.items():
            if not isinstance(saved.get(key), expected) or (key == "step" and saved[key] < 0):
                raise AutopilotError(
                    f"this is not what pilot.state_dict() returned: '{key}' is missing or invalid"
                )
        Engine(self._config, self.start.setup).load_state_dict(saved["engine"])

    def _restart(self, engine: Engine, saved: Mapping[str, Any]) -> None:
        """Resumes a run that is already open. No snapshot of the weights before it is kept."""
        step = saved["step"]
        self._snapshots.restart(step)
        has_snapshot = all(self._ranks.gather(self._snapshots.save_first(step)))
        self._resume(engine, saved)
        setup = self.start.setup | {"snapshot": has_snapshot}
        now = {"step": step, "time": time.time(), "setup": setup, "engine": engine.state_dict()}
        self._recorder.restart(dataclasses.replace(self.start, **now))

    def _resume(self, engine: Engine, saved: Mapping[str, Any]) -> None:
        snapshots = self._snapshots
        if not engine.load_state_dict(saved["engine"]):
            self._recorder.note("info", _OTHER_RULES, saved["step"])
        if "run_dir" in saved and engine.best is not None:
            self._load_best_weights(engine.best, saved)
        named: tuple[SnapshotKey, ...] = ("best", "trial")
        engine.resume([*snapshots.steps, *(key for key in named if key in snapshots.store)])
        self._writes.resume(saved["step"], bool(saved.get(RECURRING_WRITES)))

    def _load_best_weights(self, best: tuple[int, float], saved: Mapping[str, Any]) -> None:
        recorder = self._recorder
        with recorder.guarded("loading the best weights"):
            self._weights_files.load_best_at_resume(best, saved["step"], Path(saved["run_dir"]))
        if not all(self._ranks.gather("best" in self._snapshots.store)):
            self._snapshots.store.drop("best")
            if self._config.keeps_best:
                recorder.warn(
                    f"the best weights, from step {best[0]}, are not in {saved['run_dir']}; "
                    "the best validation is sought anew from here on"
                )


def _planned_steps(scheduler: Any) -> int | None:
    """A scheduler's `total_steps`, if that is a count. A user's own may hold anything there."""
    try:
        steps = int(scheduler.total_steps)
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None
    return steps if steps > 0 else None


class _WeightsAtWrap:
    """Tells whether a script has loaded a checkpoint of its own, which `resume=True` replaces."""

    def __init__(self, objects: TrainingObjects, train_state: TrainState, resuming: bool) -> None:
        self._train_state = train_state
        # The same script builds its model with the same number of writes each time it is started.
        parameters = (p for p in objects.model.parameters() if not nn.parameter.is_lazy(p))
        self.writes = sum(private.version(p) for p in parameters if not p.is_inference())
        # An optimizer without a step count has state only once it has stepped.
        states = [
            state for state in objects.backend.optimizer_state.values() if isinstance(state, dict)
        ]
        self._step = int(states[0].get("step", 0)) if resuming and states else 0
        self._has_trained = bool(self._step or (states and states[0] and "step" not in states[0]))
        self._norm = self._weight_norm() if resuming else math.nan

    def replacement_warning(self, writes_at_first: int | None, checkpoint: str) -> str | None:
        """Call it once `checkpoint` is loaded. `writes_at_first` is from the run's first start."""
        loaded = self._has_trained or writes_at_first not in (None, self.writes)
        if not loaded or self._weight_norm() == self._norm:
            return None
        own = f" (its optimizer was at step {self._step})" if self._step else ""
        return (
            f"resume=True has replaced the weights that the script had loaded{own} with those of "
            f"{checkpoint}. To go on from your own checkpoint, load it after wrap, together with "
            "pilot.load_state_dict"
        )

    def _weight_norm(self) -> float:
        train_state = self._train_state
        with torch.no_grad():
            return float(train_state.probe({"weights": train_state.weights()["weights"]}))
