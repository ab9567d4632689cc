"""What a DataLoader's settings and its data set's code say about the batches that it gives."""

import inspect
import random
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from autopilot.mistakes.base import Measurement
from autopilot.mistakes.lookup import source_line

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
# Code that names one of these gives each worker, or each item, a seed of its own.
_RESEEDING = frozenset(
    {"get_worker_info", "initial_seed", "seed", "manual_seed", "getpid", "set_state", "setstate"}
    | {"default_rng", "RandomState", "Random", "Generator"}
)
_MAX_DEPTH = 4
_MAX_LISTED = 16


def batch_size(loader: DataLoader[Any]) -> int | None:
    return getattr(loader.batch_sampler, "batch_size", None)


def shuffles(loader: DataLoader[Any]) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return isinstance(sampler, RandomSampler) or is_distributed(loader)


def is_distributed(loader: DataLoader[Any]) -> bool:
    """Whether the loader shuffles with a DistributedSampler, which needs `set_epoch`."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return isinstance(sampler, DistributedSampler) and sampler.shuffle


def streams_in_workers(loader: DataLoader[Any]) -> bool:
    return loader.num_workers > 1 and isinstance(loader.dataset, IterableDataset)


def measure_copied_generator(loader: DataLoader[Any]) -> Measurement | None:
    """Finds a random generator that the data set draws from, and that each worker gets a copy of.

    torch seeds the global generators anew in each worker, but not one that an object holds.
    """
    if loader.num_workers < 2 or loader.worker_init_fn is not None:
        return None
    # Every worker must shuffle a stream alike, in order to take its own share of it.
    if isinstance(loader.dataset, IterableDataset):
        return None
    for name, code in _generators_used_by(loader.dataset, _MAX_DEPTH):
        where = source_line(code.co_filename, code.co_firstlineno)
        found = {"names": [name], "workers": loader.num_workers, "where": where}
        return {"kind": "copied_generator", **found}
    return None


def _generators_used_by(item: Any, depth: int) -> Iterator[tuple[str, CodeType]]:
    """Follows the names in the code that loads a sample, through wrappers and transforms."""
    if isinstance(item, list | tuple):
        for part in item[:_MAX_LISTED]:
            yield from _generators_used_by(part, depth)
        return
    functions = [item] if inspect.isfunction(item) else _loading_functions(type(item))
    names = {name for function in functions for name in function.__code__.co_names}
    if not depth or names & _RESEEDING:
        return
    for function in functions:
        for name in function.__code__.co_names:
            value = inspect.getattr_static(item, name, function.__globals__.get(name))
            if _is_private_generator(value):
                yield f"{function.__qualname__.partition('.')[0]}.{name}", function.__code__
            elif name in getattr(item, "__dict__", ()):
                yield from _generators_used_by(value, depth - 1)


def _is_private_generator(value: Any) -> bool:
    draws: tuple[Any, ...] = (random.random, np.random.random)
    shared = (torch.default_generator, *(draw.__self__ for draw in draws))
    seeded = isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
    return seeded and value not in shared


def _loading_functions(kind: type) -> list[Any]:
    """A class's methods that load a sample, and those of its methods that they call."""
    found: dict[str, Any] = {}
    pending = list(_LOADING_METHODS)
    while pending:
        name = pending.pop()
        if name not in found and inspect.isfunction(method := getattr(kind, name, None)):
            found[name] = method
            pending += method.__code__.co_names
    return [method for method in found.values() if not method.__module__.startswith("torch.nn")]
