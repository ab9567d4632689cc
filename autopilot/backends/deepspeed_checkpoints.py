"""Carries a run's state through `engine.save_checkpoint` and `engine.load_checkpoint`.

It travels as JSON text in the optimizer's first parameter group. DeepSpeed loads that into the live
optimizer, where a run that opens afterwards still finds it. `client_state` would be gone by then.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from autopilot._torch.patching import Patch
from autopilot.backends import deepspeed_private as private
from autopilot.errors import AutopilotError

_KEY = "autopilot"


class Run(Protocol):
    """The part of `Pilot` that is used here."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def expect_change(self, reason: str) -> None: ...

    def long_phase(self) -> AbstractContextManager[None]: ...


def take_loaded_state(engine: Any) -> dict[str, Any] | None:
    """As `loaded_state`, and takes it out of the optimizer."""
    state = loaded_state(engine)
    _first_group(engine).pop(_KEY, None)
    return state


def loaded_state(engine: Any) -> dict[str, Any] | None:
    """The run's state from the checkpoint that the engine has loaded, if that had one."""
    if (text := _first_group(engine).get(_KEY)) is None:
        return None
    stored = json.loads(text)
    # A job without autopilot passes the key on to its own, later checkpoints.
    return dict(stored["state"]) if stored["global_steps"] == engine.global_steps else None


def _first_group(engine: Any) -> Any:
    return private.inner_optimizer(engine).param_groups[0]


class EngineCheckpoints:
    """Follows an engine's checkpoints until `close`."""

    def __init__(self, engine: Any, run: Run, warn: Callable[[str], None]) -> None:
        self._engine, self._run, self._warn = engine, run, warn
        self._patches = [
            Patch(engine, "save_checkpoint", lambda save: partial(self._save, save)),
            Patch(engine, "load_checkpoint", lambda load: partial(self._load, load)),
        ]
        for patch in self._patches:
            patch.apply()

    def close(self) -> None:
        for patch in self._patches:
            patch.revert()

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._run.long_phase():
            stored = {"global_steps": self._engine.global_steps, "state": self._run.state_dict()}
            _first_group(self._engine)[_KEY] = json.dumps(stored)
            try:
                return save(*args, **kwargs)
            finally:
                del _first_group(self._engine)[_KEY]

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._run.long_phase():
            path, client_state = load(*args, **kwargs)
        if path is not None and not self._resume():
            self._run.expect_change("a DeepSpeed checkpoint was loaded")
        return path, client_state

    def _resume(self) -> bool:
        if (state := take_loaded_state(self._engine)) is None:
            return False
        try:
            self._run.load_state_dict(state)
        except AutopilotError as error:
            self._warn(f"autopilot's state in the checkpoint is left out: {error}")
            return False
        return True
