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
from autopilot.reports.banner import banner_lines
from autopilot.runtime.checkpointer import Checkpointer
from autopilot.runtime.controller import StepController
from autopilot.runtime.monitor import MonitorThread
from autopilot.runtime.recorder import Recorder
from autopilot.training import folder
from autopilot.training.checkpoints.best import BestWeights
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.hooks import UpdateHooks, refuse_if_wrapped
from autopilot.training.live_run import LiveRun
from autopilot.training.microbatch.runner import OomInfo, is_out_of_memory
from autopilot.training.objects import TrainingObjects
from autopilot.training.sigterm import Terminated

_OWN_LOOP = "Only pilot.step can split a batch and retry it: use that, or lower the batch size."


@dataclass(slots=True)
class SessionOptions:
    """How a run is to be flown. The last three are for a trainer's callback."""

    run_dir: str | os.PathLike[str] | None = None
    resume: bool = False
    total_steps: int | None = None
    saved: dict[str, Any] | None = None  # `Flight.state_dict()`, from the trainer's checkpoint
    tracker_runs: dict[str, Any] = field(default_factory=dict)  # mlflow_run, wandb_run
    oom_advice: str = _OWN_LOOP


class Session:
    def __init__(self, objects: TrainingObjects, config: Config, plan: SessionOptions) -> None:
        refuse_if_wrapped(objects.optimizer)
        self._objects, self._config, self._plan = objects, config, plan
        self._pid = os.getpid()
        self._closing = False
        self.ranks = ranks = Ranks()
        self.run_dir: Path = ranks.run_on_rank0(lambda: folder.claim(plan.run_dir, plan.resume))
        try:
            self._start()
        except BaseException:
            folder.release(self.run_dir)
            raise

    def _start(self) -> None:
        objects, config, plan, ranks = self._objects, self._config, self._plan, self.ranks
        self.recorder = recorder = Recorder(self.run_dir, config, ranks.rank)
        live = LiveRun(objects, ranks, config, self.run_dir, recorder.warn)
        self.checkpointer = Checkpointer(objects, ranks, config, recorder, live)
        earlier = recorder.read_earlier() if plan.resume else None
        saved = plan.saved or (self.checkpointer.resume() if plan.resume else None)
        step = saved["step"] if saved else 0
        total_steps = plan.total_steps or getattr(objects.scheduler, "total_steps", None)
        setup = objects.describe() | {"world_size": ranks.size, "total_steps": total_steps}
        setup["snapshot"] = bool(live.store.steps) or all(ranks.gather(live.first_snapshot(step)))
        engine = Engine(config, setup)
        self._best = BestWeights(objects, ranks, live, config.checkpoint.keep)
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
            recorder.console_reporter.banner(banner_lines(config, self.run_dir, destinations, step))
        self.controller = StepController(objects, ranks, config, recorder, live, engine, step)
        self.hooks = UpdateHooks(objects.optimizer, objects.scaler, self.controller)
        self.controller.owner = (
            self  # the optimizer's hooks keep all this alive, and nothing else does
        )
        self.checkpointer.attach(self.controller)
        self.monitor_thread = MonitorThread(self, config)

    @property
    def closed(self) -> bool:
        return self._closing

    def state_dict(self) -> dict[str, Any]:
        """What a trainer's checkpoint must carry. JSON-able, apart from non-finite numbers."""
        self.recorder.flush()
        step, engine = self.controller.steps, self.controller.engine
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
        controller, recorder, checkpointer = self.controller, self.recorder, self.checkpointer
        consistent = not self.hooks.mid_update
        self.hooks.remove()
        self.monitor_thread.stop()
        controller.diagnoses.close()
        if isinstance(error, Exception) and not isinstance(error, TrainingStopped):
            self.ranks.publish_error(f"{type(error).__name__}: {error}"[:1000])
        with recorder.guarded("the last checkpoint"):
            checkpointer.finish(controller, error, consistent)
        signalled = checkpointer.sigterm.received_at is not None
        with recorder.guarded("closing"), contextlib.suppress(SystemExit):
            self._record_the_rest(error)
        checkpointer.wait()
        for ruling in controller.engine.finish(controller.steps, time.time()):
            recorder.write(ruling.record)
        controller.hyperparams.set_dropout(None)
        controller.live.store.close()
        recorder.close(*self._ending(error, signalled), self._config.close_seconds)
        folder.release(self.run_dir)
        self.ranks.close()
        checkpointer.sigterm.remove()
        if checkpointer.sigterm.pass_on() and error is None:
            raise Terminated

    def _record_the_rest(self, error: BaseException | None) -> None:
        controller = self.controller
        if left := controller.meter.metric_buffer.take() | controller.meter.validation.take():
            left.pop("loss", None)  # of an update that never came
            if left:
                self.recorder.write(Observation("aside", controller.steps, time.time(), left))
        if error is not None and is_out_of_memory(error) and controller.oom is None:
            oom = OomInfo(RuntimeError, str(error), None, obstacle=self._plan.oom_advice)
            controller.report_oom(oom.facts(), alone=True)
        for name in controller.engine.panel.watched:
            derived = name in ("val_loss", "perplexity", "val_perplexity")
            if controller.steps and not derived and name not in controller.engine.standing.latest:
                self.recorder.warn(f"the config refers to the metric '{name}', which never came")

    def _ending(self, error: BaseException | None, signalled: bool) -> tuple[Status, str]:
        standing = self.controller.engine.standing
        if standing.stop_reason is not None:
            return "gave_up" if standing.gave_up else "stopped", standing.stop_reason
        if cause := self.ranks.peer_error():
            return "failed", cause
        if signalled or isinstance(error, Terminated):
            return "interrupted", "SIGTERM"
        if self.controller.live.exit_code is not None:
            return "interrupted", "exited to be restarted"
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return "finished", ""
        words = f"{type(error).__name__}: {error}"[:1000]
        return "failed" if isinstance(error, Exception) else "interrupted", words
