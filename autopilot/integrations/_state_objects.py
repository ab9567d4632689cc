"""Carries the objects of `AutopilotCallback(state=...)` through a trainer's checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch

from autopilot.state.host_memory import placed_like
from autopilot.state.train_state import follows_data


def read_states(objects: Mapping[str, Any] | None) -> dict[str, Any]:
    return {
        name: item.get_state() if isinstance(item, torch.Generator) else item.state_dict()
        for name, item in (objects or {}).items()
    }


def load_states(objects: Mapping[str, Any] | None, saved: Mapping[str, Any]) -> None:
    """An object that the checkpoint has nothing for is left as it is."""
    for name, item in (objects or {}).items():
        if name not in saved:
            continue
        if isinstance(item, torch.Generator):
            item.set_state(saved[name].cpu())
        else:
            live = None if follows_data(item) else item.state_dict()
            item.load_state_dict(placed_like(live, saved[name]))
