"""Brings a saved state back into a run: from its own checkpoint, a trainer's, or the script's."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autopilot.config.model import Config
from autopilot.distributed.ranks import Ranks
from autopilot.engine.engine import Engine
from autopilot.engine.snapshots import SnapshotKey
from autopilot.errors import AutopilotError
from autopilot.loop.recorder import Recorder
from autopilot.records import Start
from autopilot.state.live_run import LiveRun
from autopilot.state.weights_files import BestWeights

_OTHER_RULES = (
    "The checkpoint was written under other rules. Its cuts and baseline hold. The detectors' "
    "statistics start afresh, as do the limits of default policies that have changed, and "
    "interventions that awaited an outcome get none."
)
_REQUIRED = {"step": int, "engine": dict, "run_dir": str}


@dataclasses.dataclass(frozen=True, slots=True)
class Resumer:
    """Makes an engine and the snapshots agree with a saved state."""

    config: Config
    ranks: Ranks
    live: LiveRun
    best_weights: BestWeights
    recorder: Recorder

    def resume(self, engine: Engine, saved: Mapping[str, Any]) -> None:
        """A state from `Session.state_dict` names the folder that has its best weights."""
        if not engine.load_state_dict(saved["engine"]):
            self.recorder.note("info", _OTHER_RULES, saved["step"])
        if "run_dir" in saved:
            self._load_best_weights(engine, saved)
        engine.resume(self._held_snapshots())
        self.live.writes.resume(saved["step"], bool(saved.get("habitual_writes")))

    def check(self, saved: object, start: Start) -> None:
        """Raises `AutopilotError`, and changes nothing, unless `saved` can be loaded."""
        if not isinstance(saved, Mapping):
            kind = type(saved).__name__
            raise AutopilotError(f"expected what pilot.state_dict() returned, not a {kind}")
        for key, expected in _REQUIRED.items():
            if not isinstance(saved.get(key), expected) or (key == "step" and saved[key] < 0):
                raise AutopilotError(
                    f"this is not what pilot.state_dict() returned: '{key}' is missing or invalid"
                )
        Engine(self.config, start.setup).load_state_dict(saved["engine"])

    def restart(self, engine: Engine, saved: Mapping[str, Any], start: Start) -> None:
        """Resumes a run that is already open. No snapshot of the weights before it is kept."""
        step = saved["step"]
        self.live.forget_snapshots(step)
        has_snapshot = all(self.ranks.gather(self.live.save_first(step)))
        self.resume(engine, saved)
        setup = start.setup | {"snapshot": has_snapshot}
        now = {"step": step, "time": time.time(), "setup": setup, "engine": engine.state_dict()}
        self.recorder.restart(dataclasses.replace(start, **now))

    def _held_snapshots(self) -> list[SnapshotKey]:
        """The snapshots that came through a resume."""
        named: tuple[SnapshotKey, ...] = ("best", "trial")
        return [*self.live.snapshot_steps, *(key for key in named if self.live.has(key))]

    def _load_best_weights(self, engine: Engine, saved: Mapping[str, Any]) -> None:
        best, recorder = engine.best, self.recorder
        if best is None:
            return
        with recorder.guarded("loading the best weights"):
            self.best_weights.load([recorder.run_dir, Path(saved["run_dir"])], best, saved["step"])
        if not all(self.ranks.gather(self.live.has("best"))):
            self.live.store.drop("best")
            if self.config.keeps_best:
                recorder.warn(
                    f"the best weights, from step {best[0]}, are not in {saved['run_dir']}; "
                    "the best validation is sought anew from here on"
                )
