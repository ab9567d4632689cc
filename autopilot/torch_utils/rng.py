"""Saving and restoring the global random generators of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

Devices = torch.device | Iterable[torch.device]


def capture(devices: Devices = ()) -> dict[str, Any]:
    """The state of the host's generators and of each accelerator's in `devices`."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    for key, device in _accelerators(devices).items():
        state[key] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], devices: Devices = ()) -> None:
    """Sets the generators to what `capture` returned. Devices that it lacks are left alone."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].clone())
    for key, device in _accelerators(devices).items():
        if key in state:
            torch.get_device_module(device).set_rng_state(state[key].clone(), device)


@contextlib.contextmanager
def preserved(devices: Devices = ()) -> Iterator[None]:
    """A context after which the generators are as they were before it."""
    listed = list(_accelerators(devices).values())
    state = capture(listed)
    try:
        yield
    finally:
        restore(state, listed)


def accelerator_states(devices: Iterable[torch.device]) -> dict[torch.device, torch.Tensor]:
    """The state of each accelerator's generator alone. It is cheap enough for every step."""
    return {d: torch.get_device_module(d).get_rng_state(d) for d in devices if d.type != "cpu"}


@contextlib.contextmanager
def rewound(states: dict[torch.device, torch.Tensor]) -> Iterator[None]:
    """A context in which accelerators draw again what they drew after `accelerator_states`."""
    now = accelerator_states(states)
    try:
        for device, state in states.items():
            torch.get_device_module(device).set_rng_state(state, device)
        yield
    finally:
        for device, state in now.items():
            torch.get_device_module(device).set_rng_state(state, device)


def _accelerators(devices: Devices) -> dict[str, torch.device]:
    """Keys go by order and not by index, since a resumed job may be given other GPUs."""
    keyed: dict[str, torch.device] = {}
    for device in dict.fromkeys([devices] if isinstance(devices, torch.device) else devices):
        if device.type not in ("cpu", "meta"):
            earlier = sum(other.type == device.type for other in keyed.values())
            keyed[f"{device.type}+{earlier}" if earlier else device.type] = device
    return keyed
