"""Follows a `deepspeed.initialize` that comes after `wrap`: the run opens anew on its engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from autopilot.backends.deepspeed_engines import EngineWait
from autopilot.config.loading import ConfigSource, load_config
from autopilot.config.model import Config
from autopilot.errors import AutopilotError
from autopilot.journal.io import LOCK_FILE
from autopilot.loop.resume import RunOptions
from autopilot.loop.run import Run
from autopilot.state.objects import TrainingObjects

Opener = Callable[[TrainingObjects, Config, RunOptions], Run]


def await_engine(run: Run, source: ConfigSource, options: RunOptions, open_run: Opener) -> None:
    """Should an engine take its optimizer, `run` is withdrawn and `open_run` opens the engine's."""

    @contextlib.contextmanager
    def around_initialize(engine: Any) -> Iterator[None]:
        given, folder = run.updates.objects, run.recorder.run_dir
        if run.updates.highest_step is not None:
            raise AutopilotError("close this optimizer's pilot before deepspeed.initialize")
        run.updates.hooks.remove()  # DeepSpeed may step the optimizer once, to make its state
        try:
            yield
            objects = TrainingObjects.of(engine, None, given.scheduler, None, given.state)
            config = load_config(source, objects.lacks(), objects.backend.clip_norm)
        except Exception as error:
            run.close(error)
            raise
        run.withdraw("went on under DeepSpeed")
        in_its_place = dataclasses.replace(options, run_dir=folder, may_get_engine=False)
        if open_run(objects, config, in_its_place).recorder.run_dir != folder:
            with contextlib.suppress(OSError):  # it was made before this rank knew of the others
                (folder / LOCK_FILE).unlink()
                folder.rmdir()

    run.listeners.append(EngineWait(run.updates.objects.optimizer, around_initialize))
