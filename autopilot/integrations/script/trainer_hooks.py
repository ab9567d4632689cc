"""The hooks through which `autopilot run` adds its callback to Lightning's and Hugging Face's
trainers, for the length of one training and unless the script has added it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from autopilot._torch.patching import Patch
from autopilot.integrations.script.bootstrap import notices, settings
from autopilot.integrations.script.torch_hooks import start_watch


def hook_lightning(module: ModuleType) -> None:
    _add_callback_during(module.Trainer, "fit", "lightning_callback")


def hook_transformers(module: ModuleType) -> None:
    _add_callback_during(module.Trainer, "train", "transformers_callback")


@contextlib.contextmanager
def opening_fit(callback: Any, trainer_name: str, optimizers: Sequence[Any]) -> Iterator[None]:
    """Surrounds the event in which a callback opens its fit. An error there becomes one line."""
    from autopilot.integrations.script.protected_run import ProtectedRun

    watch, run = start_watch(), None
    assert watch is not None
    try:
        yield
        fit = callback.current_fit
        run = ProtectedRun(fit.pilot, watch.launch.trackers, fit.close)
    except Exception as error:
        if callback.current_fit is not None:
            callback.current_fit.close(error)
        notices().unprotected(trainer_name, error)
    for optimizer in optimizers:
        watch.assign(optimizer, run)


def _add_callback_during(trainer_class: type, method: str, home: str) -> None:
    def with_callback(train: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(train)
        def train_with_callback(self: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as added:
                with notices().guarded("adding autopilot's callback"):
                    if watch := start_watch():
                        add = import_module(f"autopilot.integrations.script.{home}").added_to
                        added.enter_context(add(self, watch.launch.config, settings().run_dir))
                return train(self, *args, **kwargs)

        return train_with_callback

    Patch(trainer_class, method, with_callback).apply()
