"""The global random generators, saved before each read so that a retry draws the same numbers."""

import ctypes
import pickle
import random
from typing import Any, NamedTuple

import numpy as np
import torch

from autopilot._torch import rng

_MT19937_BYTES = 2500  # its 624 words, and its place among them


class Generators(NamedTuple):
    """The random generators' states, as plain values that compare and pickle quickly."""

    python: tuple[Any, ...]
    numpy: bytes
    torch: bytes


_numpy_cache = b"", b""  # the generator's memory, and its state then


def capture() -> Generators:
    return Generators(random.getstate(), _numpy_state(), torch.get_rng_state().numpy().tobytes())


def rewind(saved: Generators) -> None:
    """Sets the generators back, but for those that another thread may be using."""
    shared = set() if torch.utils.data.get_worker_info() else rng.shared_with_threads()
    state = {
        "python": saved.python,
        "numpy": pickle.loads(saved.numpy),
        "torch": torch.frombuffer(bytearray(saved.torch), dtype=torch.uint8),
    }
    rng.restore({key: value for key, value in state.items() if key not in shared})


def _numpy_state() -> bytes:
    """NumPy takes 50 µs to give it, so it is asked only when the generator's memory has changed."""
    global _numpy_cache
    bits, memory = np.random.mtrand.get_bit_generator(), b""
    if type(bits) is np.random.MT19937:
        memory = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    known, packed = _numpy_cache
    if not memory or memory != known:
        state = np.random.get_state(legacy=False)
        packed = pickle.dumps(state)
        # A spare normal number lies outside that memory, and can be used up unseen.
        _numpy_cache = b"" if state["has_gauss"] else memory, packed
    return packed
