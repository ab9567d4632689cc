"""When to write a checkpoint, and how to go on from one."""

import math
import time
from typing import Any

from autopilot.core.config.model import Config
from autopilot.core.engine import Engine
from autopilot.pilot.driver import Driver
from autopilot.pilot.recorder import Recorder
from autopilot.training.checkpoints.shelf import Shelf
from autopilot.training.checkpoints.writer import CheckpointWriter
from autopilot.training.live import LiveRun
from autopilot.training.parts import Parts
from autopilot.training.position import Position
from autopilot.training.ranks import Ranks
from autopilot.training.sigterm import Sigterm

_PATIENCE_STEPS = 50  # how long a due checkpoint waits for a suspicion to clear


class Continuity:
    def __init__(
        self, parts: Parts, ranks: Ranks, config: Config, recorder: Recorder, live: LiveRun
    ) -> None:
        self.position = Position(parts)
        self.sigterm = Sigterm(enabled=False)
        self._ranks, self._live, self._recorder = ranks, live, recorder
        self._settings = config.checkpoint
        self._shelf = Shelf(recorder.run_dir, config.checkpoint.keep)
        self._writer = CheckpointWriter(
            parts,
            ranks,
            live.learned,
            live.store,
            self._shelf,
            recorder.warn,
            lambda step, path: recorder.note("checkpoint", f"saved {path.name}", step),
        )
        self._in_use = bool(config.checkpoint.every_steps)
        self._reschedule(0)

    def resume(self) -> dict[str, Any] | None:
        """Loads the newest good checkpoint into the live objects, and returns its manifest."""
        self._in_use = self._settings.every_steps is not None or self._settings.on_sigterm
        found = self._ranks.on_first(lambda: self._shelf.newest_good(self._recorder.warn))
        manifest = None
        if found is not None:
            path, manifest = found
            self._writer.contents.check_layout(path, manifest["layout"])
            self.position.resume(self._writer.contents.load(path, manifest, self._live.store))
            self._live.pace.due_at = manifest["snapshot_due_at"]
            self._reschedule(manifest["step"])
        if self._ranks.rank == 0:
            self._shelf.clear_drafts()
            self._shelf.set_aside_after(manifest["step"] if manifest else -1)
        self._ranks.gather(None)  # no rank writes before the folder is tidy
        return manifest

    def catch_sigterm(self) -> None:
        self.sigterm = Sigterm(self._settings.on_sigterm)

    def clean_point(self, driver: Driver) -> None:
        """Writes a checkpoint if one is due, and exits after a SIGTERM."""
        late = time.monotonic() >= self._due_time
        terminate = self.sigterm.received_at is not None
        if self._ranks.size > 1:  # clocks and signals differ between ranks
            driver.wishes = {"_checkpoint": float(late), "_terminate": float(terminate)}
            late = bool(driver.agreed.pop("_checkpoint", 0.0))
            terminate = bool(driver.agreed.pop("_terminate", 0.0))
        if late:
            self._due_step = min(self._due_step, driver.steps)
        if terminate:
            self.write(driver.steps, driver.engine)
            raise Terminated
        if self._live.checkpoint_wanted or driver.steps >= self._due_step:
            doubtful = driver.engine.panel.suspicious() and not self._live.checkpoint_wanted
            if not doubtful or driver.steps >= self._due_step + _PATIENCE_STEPS:
                self.write(driver.steps, driver.engine)
                driver.wishes = {}

    def write(self, step: int, engine: Engine) -> None:
        self._live.checkpoint_wanted = False
        self._in_use = True
        self._reschedule(step)
        if engine.standing.gave_up:  # a resume should try again, not stop at once
            return
        self._recorder.flush()
        manifest = {
            "step": step,
            "engine": engine.state_dict(),
            "snapshot_due_at": self._live.pace.due_at,
        }
        with self._recorder.guarded("a checkpoint"):
            self._writer.write(manifest, self.position.state(), engine.standing.best_step)

    def write_before_batch(self, step: int, engine: Engine) -> None:
        """For a batch that could not be trained on: the resumed run gets it again."""
        self.position.fetched = max(self.position.fetched - 1, 0)
        self.write(step, engine)
        self.wait()

    def write_last(self, step: int, engine: Engine, wanted: bool) -> None:
        """At close, by a single process: several ranks may not all be closing now."""
        wanted = wanted or self._in_use or self._live.checkpoint_wanted
        if wanted and step and self._ranks.size == 1:
            self.write(step, engine)

    def wait(self, seconds: float | None = None) -> None:
        self._writer.wait(seconds)

    def _reschedule(self, step: int) -> None:
        steps, minutes = self._settings.every_steps, self._settings.every_minutes
        self._due_step: float = (step // steps + 1) * steps if steps else math.inf
        self._due_time = time.monotonic() + 60 * minutes if minutes else math.inf


class Terminated(SystemExit):
    """The exit after a SIGTERM, with the status that a shell gives such a process."""

    def __init__(self) -> None:
        super().__init__(143)
