"""One wrapped run, from its start record to its end record."""

import contextlib
import os
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import autopilot
from autopilot import journal
from autopilot.core.config.model import Config
from autopilot.core.engine import Engine
from autopilot.core.errors import TrainingStopped
from autopilot.core.records import Observation, Start, Status
from autopilot.pilot.continuity import Continuity
from autopilot.pilot.driver import Driver
from autopilot.pilot.lookout import Lookout
from autopilot.pilot.recorder import Recorder
from autopilot.reports.banner import banner_lines
from autopilot.training import folder
from autopilot.training.checkpoints.best import BestWeights
from autopilot.training.hooks import UpdateHooks, refuse_if_wrapped
from autopilot.training.live import LiveRun
from autopilot.training.parts import Parts
from autopilot.training.passes import Shortage, is_out_of_memory
from autopilot.training.ranks import Ranks
from autopilot.training.sigterm import Terminated

_OWN_LOOP = "Only pilot.step can split a batch and retry it: use that, or lower the batch size."


@dataclass(slots=True)
class Plan:
    """How a run is to be flown. The last three are for a trainer's callback."""

    run_dir: str | os.PathLike[str] | None = None
    resume: bool = False
    total_steps: int | None = None
    saved: dict[str, Any] | None = None  # `Flight.state_dict()`, from the trainer's checkpoint
    tracker_runs: dict[str, Any] = field(default_factory=dict)  # mlflow_run, wandb_run
    oom_advice: str = _OWN_LOOP


class Flight:
    def __init__(self, parts: Parts, config: Config, plan: Plan) -> None:
        refuse_if_wrapped(parts.optimizer)
        self._parts, self._config, self._plan = parts, config, plan
        self._pid = os.getpid()
        self._closing = False
        self.ranks = ranks = Ranks()
        self.run_dir: Path = ranks.on_first(lambda: folder.claim(plan.run_dir, plan.resume))
        try:
            self._start()
        except BaseException:
            folder.release(self.run_dir)
            raise

    def _start(self) -> None:
        parts, config, plan, ranks = self._parts, self._config, self._plan, self.ranks
        self.recorder = recorder = Recorder(self.run_dir, config, ranks.rank)
        live = LiveRun(parts, ranks, config, self.run_dir, recorder.warn)
        self.continuity = Continuity(parts, ranks, config, recorder, live)
        earlier = recorder.read_earlier() if plan.resume else None
        saved = plan.saved or (self.continuity.resume() if plan.resume else None)
        step = saved["step"] if saved else 0
        total_steps = plan.total_steps or getattr(parts.scheduler, "total_steps", None)
        setup = parts.describe() | {"world_size": ranks.size, "total_steps": total_steps}
        setup["snapshot"] = bool(live.store.steps) or all(ranks.gather(live.first_snapshot(step)))
        engine = Engine(config, setup)
        self._best = BestWeights(parts, ranks, live, config.checkpoint.keep)
        if saved:
            engine.load_state_dict(saved["engine"])
            if plan.saved and config.uses("restore_best") and not config.dry_run:
                self._recover_best(live, engine, plan.saved)
            held = [step] if config.dry_run and setup["snapshot"] else live.store.steps
            engine.rebase(held, "trial" in live.store, "best" in live.store or config.dry_run)
        self._run_id = earlier.run_id if earlier else uuid.uuid4().hex
        start = Start(
            journal.FORMAT,
            autopilot.__version__,
            self._run_id,
            step,
            time.time(),
            config.dump(),
            setup,
            engine.state_dict() if saved else None,
        )
        destinations = recorder.open(start, plan.tracker_runs)
        with recorder.guarded("the display"):
            recorder.narrator.banner(banner_lines(config, self.run_dir, destinations, step))
        self.driver = Driver(parts, ranks, config, recorder, live, engine, step)
        self.hooks = UpdateHooks(parts.optimizer, parts.scaler, self.driver)
        self.driver.owner = self  # the optimizer's hooks keep all this alive, and nothing else does
        self.continuity.attach(self.driver)
        self.lookout = Lookout(self, config)

    @property
    def closed(self) -> bool:
        return self._closing

    def state_dict(self) -> dict[str, Any]:
        """What a trainer's checkpoint must carry. JSON-able, apart from non-finite numbers."""
        self.recorder.flush()
        step, engine = self.driver.steps, self.driver.engine
        with self.recorder.guarded("saving the best weights"):
            self._best.save(self.run_dir, engine.standing, step)
        where = {"run_id": self._run_id, "run_dir": str(self.run_dir)}
        return {"step": step, "engine": engine.state_dict(), **where}

    def _recover_best(self, live: LiveRun, engine: Engine, saved: dict[str, Any]) -> None:
        step = engine.standing.best_step
        if step is None:
            return
        with self.recorder.guarded("loading the best weights"):
            self._best.load([self.run_dir, Path(saved["run_dir"])], engine.standing, saved["step"])
        if not all(self.ranks.gather("best" in live.store)):
            live.store.drop("best")
            self.recorder.warn(
                f"the best weights, from step {step}, are not in {saved['run_dir']}; restore_best "
                "can go back only to the best validation from here on"
            )

    def close(self, error: BaseException | None = None) -> None:
        if self._closing or os.getpid() != self._pid:
            return
        self._closing = True
        driver, recorder, continuity = self.driver, self.recorder, self.continuity
        consistent = not self.hooks.mid_update
        self.hooks.remove()
        self.lookout.stop()
        driver.causes.close()
        if isinstance(error, Exception) and not isinstance(error, TrainingStopped):
            self.ranks.leave_word(f"{type(error).__name__}: {error}"[:1000])
        with recorder.guarded("the last checkpoint"):
            continuity.finish(driver, error, consistent)
        signalled = continuity.sigterm.received_at is not None
        with recorder.guarded("closing"), contextlib.suppress(SystemExit):
            self._record_the_rest(error)
        continuity.wait()
        for ruling in driver.engine.finish(driver.steps, time.time()):
            recorder.write(ruling.record)
        driver.knobs.set_dropout(None)
        driver.live.store.close()
        recorder.close(*self._ending(error, signalled), self._config.close_seconds)
        folder.release(self.run_dir)
        self.ranks.close()
        continuity.sigterm.remove()
        if continuity.sigterm.pass_on() and error is None:
            raise Terminated

    def _record_the_rest(self, error: BaseException | None) -> None:
        driver = self.driver
        if left := driver.gauge.inbox.take() | driver.gauge.validation.take():
            left.pop("loss", None)  # of an update that never came
            if left:
                self.recorder.write(Observation("aside", driver.steps, time.time(), left))
        if error is not None and is_out_of_memory(error) and driver.shortage is None:
            shortage = Shortage(RuntimeError, str(error), None, obstacle=self._plan.oom_advice)
            driver.report_shortage(shortage.facts(), alone=True)
        for name in driver.engine.panel.watched:
            derived = name in ("val_loss", "perplexity", "val_perplexity")
            if driver.steps and not derived and name not in driver.engine.standing.latest:
                self.recorder.warn(f"the config refers to the metric '{name}', which never came")

    def _ending(self, error: BaseException | None, signalled: bool) -> tuple[Status, str]:
        standing = self.driver.engine.standing
        if standing.stop_reason is not None:
            return "gave_up" if standing.gave_up else "stopped", standing.stop_reason
        if cause := self.ranks.word():
            return "failed", cause
        if signalled or isinstance(error, Terminated):
            return "interrupted", "SIGTERM"
        if self.driver.live.exit_code is not None:
            return "interrupted", "exited to be restarted"
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return "finished", ""
        words = f"{type(error).__name__}: {error}"[:1000]
        return "failed" if isinstance(error, Exception) else "interrupted", words
