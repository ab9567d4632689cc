"""The callback that `autopilot run` adds to a Hugging Face Trainer."""

import contextlib
from collections.abc import Iterator
from typing import Any

from autopilot._torch.wrappers import optimizer_chain
from autopilot.config.model import Config
from autopilot.integrations._fit import Fit
from autopilot.integrations.script.trainer_hooks import opening_fit
from autopilot.integrations.transformers import AutopilotCallback
from autopilot.loop.hooks import listeners_of


class LaunchedCallback(AutopilotCallback):
    """An `AutopilotCallback` that never ends the script with a refusal.

    A set-up that it cannot serve trains unprotected, and it stands aside for a script's own pilot.
    """

    @property
    def current_fit(self) -> Fit | None:
        return self._fit

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()  # of an earlier attempt, as under auto_find_batch_size
        self._fit = None
        optimizer = optimizer_chain(kwargs["optimizer"])[-1]
        if not listeners_of(optimizer):
            with opening_fit(self, "the Trainer", [optimizer]):
                super().on_train_begin(args, state, control, **kwargs)


@contextlib.contextmanager
def added_to(trainer: Any, config: Config, run_dir: str | None) -> Iterator[None]:
    if any(isinstance(each, AutopilotCallback) for each in trainer.callback_handler.callbacks):
        yield
        return
    trainer.add_callback(LaunchedCallback(config, run_dir))
    try:
        yield
    finally:
        trainer.remove_callback(LaunchedCallback)
