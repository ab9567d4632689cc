"""Saving and restoring the global random generators of Python, NumPy and torch."""

import contextlib
import pickle
import random
import threading
from collections.abc import Iterable, Iterator
from traceback import walk_stack
from types import ModuleType
from typing import Any

import numpy as np
import torch

from autopilot._torch import private
from autopilot.signals import thread_frames

Devices = torch.device | Iterable[torch.device]

_LIBRARIES = {"random": "python", "numpy": "numpy", "numpy.random": "numpy", "torch": "torch"}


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
    """Sets the generators to what `capture` returned. Those that it lacks are left alone."""
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(_from_its_start(state["torch"]))
    for key, device in _accelerators(devices).items():
        if key in state:
            torch.get_device_module(device).set_rng_state(_from_its_start(state[key]), device)


def _from_its_start(state: torch.Tensor) -> torch.Tensor:
    """torch ignores a view's offset. Nothing else is copied, since memory may have run out."""
    return state.clone() if state.storage_offset() else state


@contextlib.contextmanager
def preserved(devices: Devices = ()) -> Iterator[None]:
    """A context after which the generators are as they were, unless another thread may use them.

    Setting those back would make a thread that prefetches batches draw the same ones again. If
    the block itself drew from torch's, they are set back all the same: either no other thread
    draws from them, or the run could not be repeated in the first place.
    """
    listed = list(_accelerators(devices).values())
    state, shared, draws = capture(listed), shared_with_threads(), _TorchDraws()
    try:
        with draws if "torch" in shared else contextlib.nullcontext():
            yield
    finally:
        if "torch" in shared and not draws.seen:
            shared |= state.keys() - _LIBRARIES.values()  # the accelerators'
        else:
            shared.discard("torch")
        restore({key: value for key, value in state.items() if key not in shared}, listed)


@contextlib.contextmanager
def recorded(devices: Devices) -> Iterator[dict[str, Any]]:
    """Yields what `replayed` needs: after the block, the state before it of each generator used."""
    state = capture(devices)
    yield state
    for key, now in capture(devices).items():
        if isinstance(now, torch.Tensor):
            unused = torch.equal(now, state[key])
        else:
            unused = pickle.dumps(now) == pickle.dumps(state[key]) or key in shared_with_threads()
        if unused:
            del state[key]


@contextlib.contextmanager
def replayed(state: dict[str, Any], devices: Devices) -> Iterator[None]:
    """A context in which the generators draw again what they drew in a `recorded` block."""
    now = {key: value for key, value in capture(devices).items() if key in state} if state else {}
    try:
        restore(state, devices)
        yield
    finally:
        restore(now, devices)


def shared_states() -> dict[str, bytes]:
    """The states of those generators that `preserved` would not set back after a draw."""
    state = capture()
    return {key: pickle.dumps(state[key]) for key in shared_with_threads() - {"torch"}}


def shared_with_threads() -> set[str]:
    """The keys of `capture` whose library is imported by code that another thread is running."""
    frames, shared = thread_frames(), set()
    del frames[threading.get_ident()]  # as a cycle, it would keep the callers' tensors alive
    for thread in threading.enumerate():
        if thread.name.startswith("autopilot"):
            continue
        for frame, _ in walk_stack(frames[thread.ident]) if thread.ident in frames else ():
            if str(frame.f_globals.get("__name__")).startswith("torch."):  # as in pinning batches
                continue
            modules = [v for v in list(frame.f_globals.values()) if type(v) is ModuleType]
            shared |= {_LIBRARIES[m.__name__] for m in modules if m.__name__ in _LIBRARIES}
    return shared


class _TorchDraws(private.DispatchMode):
    """A dispatch mode that notes whether this thread runs an operator that draws random numbers."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        return func(*args, **(kwargs or {}))


def accelerator_states(devices: Iterable[torch.device]) -> dict[torch.device, torch.Tensor]:
    """The state of each accelerator's generator alone. It is cheap enough for every step."""
    return {d: torch.get_device_module(d).get_rng_state(d) for d in devices if d.type != "cpu"}


def rewind(on_host: torch.Tensor, on_devices: dict[torch.device, torch.Tensor]) -> None:
    """Takes back the draws of a pass that has failed, unless another thread may draw too."""
    if "torch" not in shared_with_threads():
        torch.set_rng_state(on_host)
        for device, state in on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def rewound(states: dict[torch.device, torch.Tensor]) -> Iterator[None]:
    """A context in which accelerators draw again what they drew after `accelerator_states`."""
    if "torch" in shared_with_threads():
        states = {}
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
