"""Inputs that repeat across updates, epochs, loader workers or ranks."""

from __future__ import annotations

import inspect
import math
import multiprocessing
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from types import CodeType
from typing import Any

from autopilot._torch.user_code import source_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import (
    NEVER,
    RANK_UPDATES,
    LoopCheck,
    Measurement,
    Mistake,
    MistakeDetector,
    Values,
    named,
)
from autopilot.mistakes.lazy import data, data_position, loaders, loop_hooks, np, tensors, torch
from autopilot.state.live_objects import live_instances

_UPDATES = 16
_MAX_TENSORS = 8
_RUN = 4  # different batches in the same order, which chance does not give
_MIN_BATCHES = 3  # different ones, each of which came on several ranks
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
# Code that names one of these gives each worker, or each item, a seed of its own.
_RESEEDING = frozenset(
    {"get_worker_info", "initial_seed", "seed", "manual_seed", "getpid", "set_state", "setstate"}
    | {"default_rng", "RandomState", "Random", "Generator"}
)
_MAX_DEPTH = 4
_MAX_LISTED = 16

Fingerprint = tuple[float, ...]


@dataclass
class OneBatch(Measurement):
    """Every sampled update had the same inputs, from a loader of so many `batches`."""

    kind = "one_batch"
    updates: int
    batches: int | None

    def judge(self) -> Mistake | None:
        if (self.batches or 0) <= 1:
            return None
        return Mistake(
            f"{self.updates} updates in a row had the same batch, though the DataLoader "
            f"has {self.batches}",
            "Loop over the loader, since next(iter(loader)) starts it again each time, and "
            "check that the data set uses its index.",
        )


@dataclass
class SameOrder(Measurement):
    """The second epoch of a loader that shuffles began with the batches of the first."""

    kind = "same_order"
    updates: int  # in an epoch
    distributed: bool
    compared: int = 0

    def judge(self) -> Mistake:
        return Mistake(
            "the second epoch repeats the batches of the first, though the DataLoader shuffles",
            "Call sampler.set_epoch(epoch) before each epoch."
            if self.distributed
            else "Do not set the seed again for each epoch, or wrap the loader in cycle().",
        )


@dataclass
class SameInWorkers(Measurement):
    """How many times in a row each batch of a stream came."""

    kind = "same_in_workers"
    runs: list[int]
    workers: int

    def judge(self) -> Mistake | None:
        whole = self.runs[1:-1]  # the sample cuts the first and the last short
        if len(whole) < 2 or set(whole) != {self.workers}:
            return None
        return Mistake(
            f"the DataLoader's {self.workers} workers all yield the same batches",
            "Use get_worker_info() in __iter__ to give each worker its own share.",
        )


@dataclass
class InputsOnRank(Measurement):
    """A hash of one rank's inputs in each sampled update, to be compared with the other ranks'."""

    inputs: list[int]


@dataclass
class SameOnRanks(Measurement):
    """The ranks that had the same inputs, and how many different batches those were."""

    kind = "same_on_ranks"
    ranks: list[int]
    batches: int

    def judge(self) -> Mistake | None:
        if self.batches < _MIN_BATCHES:
            return None
        return Mistake(
            f"{len(self.ranks)} ranks train on the same batches",
            "Use a DistributedSampler, or seed the data with the rank.",
        )


@dataclass
class CopiedGenerator(Measurement):
    """A random generator that the data set draws from, and that each worker has a copy of."""

    kind = "copied_generator"
    names: list[str]
    workers: int

    def judge(self) -> Mistake:
        return Mistake(
            f"each DataLoader worker gets a copy of the random generator {named(self.names)}, so "
            "its draws repeat across workers and epochs",
            "Draw from torch's or NumPy's global generator, which are seeded for each worker, "
            "or seed this one in a worker_init_fn.",
        )


def _fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """One number that depends on the values and their places, at the cost of two sums."""
    table = tensor.detach().reshape(len(tensor), -1)
    sums = torch.cat([table.sum(axis, dtype=torch.float32) for axis in (0, 1)])
    weights = torch.arange(1, len(sums) + 1, dtype=torch.float32, device=sums.device).sin()
    return (sums.nan_to_num(torch.nan, 0.0, 0.0) * weights).sum()


class RepeatedDataCheck(LoopCheck):
    """Takes a fingerprint of each update's first inputs, early on and as the second epoch begins.

    Inputs repeat in sound loops too, such as full-batch training. So a repeat is reported together
    with what a DataLoader of that batch size promises: several batches, or a new order.
    """

    def setup(self) -> None:
        self._seen: dict[int, Fingerprint] = {}  # by update
        self._rows = 0
        self._epoch: SameOrder | None = None  # the shuffling loader's, while its end is awaited

    def start(self) -> None:
        self.watches_forward = True
        self._pending: list[torch.Tensor] = []
        self._first_pass = True
        self._backward_calls = loop_hooks.backward_calls

    def before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        if not (self._first_pass and torch.is_grad_enabled()):
            return
        given = tensors.tensors_in(inputs)
        if not all(
            type(t) is torch.Tensor and t.layout == torch.strided and not t.is_nested for t in given
        ):
            return  # the others alone, such as a mask, may well be constant
        for tensor in given:
            if tensor.ndim and tensor.numel() and len(self._pending) < _MAX_TENSORS:
                self._rows = self._rows or len(tensor)
                self._pending.append(_fingerprint(tensor.real if tensor.is_complex() else tensor))

    def after_backward(self) -> None:
        self._first_pass = not self._pending

    def before_update(self) -> dict[str, torch.Tensor]:
        pending, self._pending, self._first_pass = self._pending, [], True
        return {str(index): tensor for index, tensor in enumerate(pending)}

    def after_read(self, values: Values) -> None:
        if values:
            self._seen[self.loop.step] = tuple(value for [value] in values.values())
        if self._epoch is None and self.updates == RANK_UPDATES and self.objects.ddp is not None:
            self.report(InputsOnRank([hash(seen) for seen in self._seen.values()]))
        if self.updates < _UPDATES:
            return
        self.sleep(self._compare_epochs(self._epoch) if self._epoch else self._compare_updates())

    def combine(self, by_rank: dict[int, Any]) -> Measurement | None:
        if not isinstance(by_rank[min(by_rank)], InputsOnRank):
            return super().combine(by_rank)
        inputs = {rank: measurement.inputs for rank, measurement in by_rank.items()}
        for mine in inputs.values():
            ranks = [rank for rank, theirs in inputs.items() if theirs == mine]
            # DDP over a part of the ranks goes with tensor parallelism, which shares its inputs.
            if len(ranks) > 1 and self._ddp_spans_all_ranks():
                return SameOnRanks(ranks, batches=len(set(mine)))
        return None

    def _ddp_spans_all_ranks(self) -> bool:
        ddp = self.objects.ddp
        return ddp is not None and ddp.process_group.size() == self.loop.world_size

    def _compare_updates(self) -> int:
        """Reports on the first updates, and returns the step of the next sample."""
        runs = [len(list(run)) for _, run in groupby(self._seen.values())]
        repeats = len(runs) < len(self._seen)
        for loader in self._loaders(search=repeats):
            batches = data_position.length_of(loader)
            if measurement := _measure_copied_generator(loader):
                self.report(measurement)
            if len(runs) == 1:
                self.report(OneBatch(runs[0], batches))
            elif _streams_in_workers(loader) and repeats:
                self.report(SameInWorkers(runs, loader.num_workers))
            elif _shuffles(loader) and batches and self._epoch is None:
                each = max(round((loop_hooks.backward_calls - self._backward_calls) / _UPDATES), 1)
                self._epoch = SameOrder(math.ceil(batches / each), _is_distributed(loader))
        if self._epoch is None:
            return NEVER
        return max(self.loop.step + 1, self.loop.first_step + self._epoch.updates)

    def _compare_epochs(self, epoch: SameOrder) -> int:
        for period in (epoch.updates, epoch.updates - 1):  # a short last update
            pairs = [(seen, self._seen.get(step + period)) for step, seen in self._seen.items()]
            compared = [(first, again) for first, again in pairs if again is not None]
            same = {first for first, again in compared if first == again}
            if period and len(same) >= _RUN and all(first == again for first, again in compared):
                self.report(replace(epoch, compared=len(compared)))
                break
        return NEVER

    def _loaders(self, search: bool) -> list[data.DataLoader[Any]]:
        """The loaders that can have given these inputs. A search of the heap needs a reason."""
        found: list[Any] = [self.loop.loader]
        if not isinstance(self.loop.loader, data.DataLoader):
            search = search or self.loop.world_size > 1 or bool(multiprocessing.active_children())
            found = live_instances(data.DataLoader) if search and self._seen else []
        return [loader for loader in found if loaders.batch_size(loader) == self._rows]


def _shuffles(loader: data.DataLoader[Any]) -> bool:
    return isinstance(loaders.sampler(loader), data.RandomSampler) or _is_distributed(loader)


def _is_distributed(loader: data.DataLoader[Any]) -> bool:
    """Whether the loader shuffles with a DistributedSampler, which needs `set_epoch`."""
    sampler = loaders.sampler(loader)
    return isinstance(sampler, data.DistributedSampler) and sampler.shuffle


def _streams_in_workers(loader: data.DataLoader[Any]) -> bool:
    return loader.num_workers > 1 and isinstance(loader.dataset, data.IterableDataset)


def _measure_copied_generator(loader: data.DataLoader[Any]) -> CopiedGenerator | None:
    """Finds a random generator that the data set draws from, and that each worker gets a copy of.

    torch seeds the global generators anew in each worker, but not one that an object holds.
    """
    if loader.num_workers < 2 or loader.worker_init_fn is not None:
        return None
    # Every worker must shuffle a stream alike, in order to take its own share of it.
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    for name, code in _generators_used_by(loader.dataset, _MAX_DEPTH):
        where = source_line(code.co_filename, code.co_firstlineno)
        return CopiedGenerator([name], loader.num_workers, where=where)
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
    generators = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
    seeded = isinstance(value, generators) and not isinstance(value, random.SystemRandom)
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


@register
class RepeatedData(MistakeDetector):
    """The model is given the same inputs where they should differ.

    That is in every update (`one_batch`), in every epoch of a loader that shuffles (`same_order`),
    from each worker of a stream (`same_in_workers`) or on several ranks (`same_on_ranks`); or the
    data set draws from a generator that each worker has a copy of (`copied_generator`).

    Except for `same_on_ranks`, it needs a DataLoader. Random augmentation hides a repeated order.
    """

    name = "repeated_data"
    checks = (RepeatedDataCheck,)
    kinds = (OneBatch, SameOrder, SameInWorkers, SameOnRanks, CopiedGenerator)
