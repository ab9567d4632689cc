"""Sets up a process under `autopilot run`: what to hook once the script has imported it.

A script may set OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES before it imports torch, and many of its
processes never train. So this module loads nothing of weight, and the hooks import what they need.
"""

import atexit
from functools import cache, partial
from importlib import import_module
from types import ModuleType

from autopilot.integrations.script.import_hooks import PostImportHooks
from autopilot.integrations.script.notices import Notices
from autopilot.integrations.script.settings import LaunchSettings
from autopilot.loop import exits

# For each library's module, the function of this package that hooks it.
_HOOKS = {
    "torch": ("torch_hooks", "hook_torch"),
    "multiprocessing.pool": ("pool_hooks", "hook_pool"),
    "lightning.pytorch.trainer.trainer": ("trainer_hooks", "hook_lightning"),
    "pytorch_lightning.trainer.trainer": ("trainer_hooks", "hook_lightning"),
    "transformers.trainer": ("trainer_hooks", "hook_transformers"),
    "mlflow.tracking.client": ("tracker_hooks", "hook_mlflow"),
    "wandb.sdk.wandb_run": ("tracker_hooks", "hook_wandb"),
    "torch.utils.tensorboard.writer": ("tracker_hooks", "hook_tensorboard"),
    "tensorboardX.writer": ("tracker_hooks", "hook_tensorboard"),
}


@cache
def settings() -> LaunchSettings:
    return LaunchSettings.from_environment()


@cache
def notices() -> Notices:
    return Notices(settings())


def install() -> None:
    """Called by `startup/sitecustomize.py`, before the script runs."""
    exits.watch_process()  # before the script can run `from sys import exit`
    atexit.register(notices().at_exit)
    PostImportHooks({name: partial(_hook, name) for name in _HOOKS}).install()


def _hook(name: str, module: ModuleType) -> None:
    home, function = _HOOKS[name]
    with notices().guarded(f"hooking {name}"):
        getattr(import_module(f"autopilot.integrations.script.{home}"), function)(module)
