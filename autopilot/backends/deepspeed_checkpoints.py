"""Carries a run's state through `engine.save_checkpoint` and `engine.load_checkpoint`.

It travels as JSON text in the optimizer's first parameter group. DeepSpeed loads that into the live
optimizer, where a run that opens afterwards still finds it. `client_state` would be gone by then.
"""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from autopilot._torch.patching import Patch, around
from autopilot.backends import deepspeed_private as private
from autopilot.errors import AutopilotError

if TYPE_CHECKING:
    from autopilot.pilot import Pilot

_KEY = "autopilot"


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

    def __init__(self, engine: Any, pilot: "Pilot", warn: Callable[[str], None]) -> None:
        self._engine, self._pilot, self._warn = engine, pilot, warn
        self._patches = [
            Patch(engine, "save_checkpoint", around(self._save)),
            Patch(engine, "load_checkpoint", around(self._load)),
        ]
        for patch in self._patches:
            patch.apply()

    def close(self) -> None:
        for patch in self._patches:
            patch.revert()

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._pilot.long_phase():
            stored = {"global_steps": self._engine.global_steps, "state": self._pilot.state_dict()}
            _first_group(self._engine)[_KEY] = json.dumps(stored)
            try:
                return save(*args, **kwargs)
            finally:
                del _first_group(self._engine)[_KEY]

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._pilot.long_phase():
            path, client_state = load(*args, **kwargs)
        if path is not None and not self._resume():
            self._pilot.expect_change("a DeepSpeed checkpoint was loaded")
        return path, client_state

    def _resume(self) -> bool:
        if (state := take_loaded_state(self._engine)) is None:
            return False
        try:
            self._pilot.load_state_dict(state)
        except AutopilotError as error:
            self._warn(f"autopilot's state in the checkpoint is left out: {error}")
            return False
        return True
