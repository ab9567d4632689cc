"""Every use of W&B's private or undocumented APIs.

tests/trackers/test_wandb_private.py fails if a release of W&B changes one of them.
"""

import contextlib
import netrc
import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from autopilot.redact import redact

_NETRC_FILES = ("~/.netrc", "~/_netrc")
_IMPORTED_BY_INIT = ("yaml", "email.message", "email.parser", "wandb.sdk.lib.gitlib")
_OUTSIDE_SWEEP = {"sweep_id": None, "launch": False}


def call_before_finish(run: Any, callback: Callable[[], None]) -> None:
    """Has `run.finish()` call back first. W&B has no public hook, and a disabled run has none."""
    from wandb.sdk import wandb_run

    if hasattr(run, "_teardown_hooks"):
        hook = wandb_run.TeardownHook(callback, wandb_run.TeardownStage.EARLY)
        run._teardown_hooks.insert(0, hook)


def import_for_init() -> None:
    """Imports what `wandb.init` would import only when it is called."""
    for name in _IMPORTED_BY_INIT:
        with contextlib.suppress(ImportError):  # another release may not have it
            import_module(name)


def finish_time_limit(seconds: float) -> dict[str, Any]:
    """The settings that make `finish()` raise after so long. Without them it waits for good."""
    import wandb

    limit = {"finish_timeout": seconds, "finish_timeout_raises": True}
    return limit if limit.keys() <= wandb.Settings.model_fields.keys() else {}


def without_secret_arguments() -> dict[str, Any]:
    """The setting that keeps the command line out of a run's metadata, if it holds a secret."""
    command = " ".join(sys.argv)
    return {"x_disable_meta": True} if redact(command) != command else {}


def has_api_key(settings: Any) -> bool:
    """Whether `wandb.init` would find a key without prompting for one."""
    if settings.api_key or settings.identity_token_file or os.environ.get("WANDB_API_KEY"):
        return True
    address = urlsplit(settings.base_url)
    for file in [os.environ["NETRC"]] if os.environ.get("NETRC") else _NETRC_FILES:
        with contextlib.suppress(OSError, netrc.NetrcParseError, UnicodeError):
            entries = netrc.netrc(Path(file).expanduser())
            # `wandb login` files the key under host and port; older releases, under the host.
            if any(map(entries.authenticators, (address.netloc, address.hostname or ""))):
                return True
    return False


@contextlib.contextmanager
def outside_sweep() -> Iterator[None]:
    """Lets `wandb.init` start a run with an id of its own during a sweep or a launch job.

    W&B would ignore the id and take the trial's. It reads this from its process-wide settings, so
    use it on the thread that starts the user's runs.
    """
    import wandb

    settings = wandb.setup().settings
    saved = {name: getattr(settings, name) for name in _OUTSIDE_SWEEP}
    try:
        for name, value in _OUTSIDE_SWEEP.items():
            setattr(settings, name, value)
        yield
    finally:
        for name, value in saved.items():
            setattr(settings, name, value)


def is_in_sweep(settings: Any) -> bool:
    return bool(settings.sweep_id or settings.launch)
