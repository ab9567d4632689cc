"""The callback that `autopilot run` adds to a Lightning trainer."""

import contextlib
from collections.abc import Iterator
from typing import Any

from autopilot._torch.wrappers import optimizer_chain
from autopilot.config.model import Config
from autopilot.errors import AutopilotError
from autopilot.integrations._fit import Fit
from autopilot.integrations._lightning_compat import package_module
from autopilot.integrations.lightning import AutopilotCallback
from autopilot.integrations.script.trainer_hooks import opening_fit
from autopilot.loop.hooks import listeners_of


class LaunchedCallback(AutopilotCallback):
    """An `AutopilotCallback` that never ends the script with a refusal.

    A set-up that it cannot serve trains unprotected, and it stands aside for a script's own pilot.
    """

    @property
    def current_fit(self) -> Fit | None:
        return self._fit

    @property
    def state_key(self) -> str:
        return AutopilotCallback.__qualname__  # so that either resumes the other's checkpoints

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._refusal = None
        try:
            super().setup(trainer, pl_module, stage)
        except AutopilotError as error:
            self._refusal = error

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._refusal is None and _is_guarded_by_script(trainer):
            return
        with opening_fit(self, "Lightning", trainer.optimizers):
            if self._refusal is not None:
                raise self._refusal
            super().on_train_start(trainer, pl_module)


@contextlib.contextmanager
def added_to(trainer: Any, config: Config, run_dir: str | None) -> Iterator[None]:
    if any(isinstance(callback, AutopilotCallback) for callback in trainer.callbacks):
        yield
        return
    checkpoint = package_module(trainer, "callbacks").Checkpoint  # these stay last
    place = sum(not isinstance(callback, checkpoint) for callback in trainer.callbacks)
    trainer.callbacks.insert(place, LaunchedCallback(config, run_dir))
    try:
        yield
    finally:
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, LaunchedCallback)]


def _is_guarded_by_script(trainer: Any) -> bool:
    """A module may add the callback in `configure_callbacks`, or wrap its own optimizer."""
    callbacks = sum(isinstance(callback, AutopilotCallback) for callback in trainer.callbacks)
    return callbacks > 1 or any(listeners_of(optimizer_chain(o)[-1]) for o in trainer.optimizers)
