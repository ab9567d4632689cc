"""Moves what earlier calls have saved for the backward pass out of the way of a later one.

A model that is called several times in a step may fill the memory with its first call, which has
returned and cannot be made again. From the next step on, that call keeps less by itself.
"""

import contextlib
import gc
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.graph import graph_nodes
from autopilot.diagnostics.model_state import storage_if_any


def spill_saved_tensors() -> None:
    """Those of every live graph go to the host, or from there to temporary files."""
    with contextlib.suppress(MemoryError, OSError):
        # An instance refers to its class. A list of all objects may not fit in what is left.
        classes = {Tensor, *Tensor.__subclasses__(), *nn.Parameter.__subclasses__()}
        tensors = [item for item in gc.get_referrers(*classes) if type(item) in classes]
        store = _Store({storage_if_any(t) for t in tensors if isinstance(t, nn.Parameter)})
        seen: set[object] = set()
        for tensor in tensors:
            for node in graph_nodes(tensor, enter=lambda node: node not in seen):
                if node not in seen:
                    seen.add(node)
                    private.pack_saved_tensors(node, store.put, lambda fetch: fetch())


class _Store:
    """Its files last until the backward pass has used the last of them."""

    def __init__(self, weights: set[torch.UntypedStorage | None]) -> None:
        self._weights, self._numbers = weights, itertools.count()
        self._folder = Path(tempfile.mkdtemp(prefix="autopilot-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns a function that fetches it. One that cannot be moved stays where it is."""
        tensor = tensor.detach()
        with contextlib.suppress(RuntimeError, OSError, MemoryError):
            if storage_if_any(tensor) not in self._weights:
                if not tensor.is_cpu:
                    return partial(tensor.cpu().to, tensor.device)
                torch.save(tensor, self._folder / (name := str(next(self._numbers))))
                return partial(self._load, name)
        return tensor.detach

    def _load(self, name: str) -> Tensor:
        tensor: Tensor = torch.load(self._folder / name, weights_only=True)
        return tensor
