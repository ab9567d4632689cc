"""Measures whether the model's inputs repeat across updates, epochs, workers or ranks."""

import multiprocessing
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from autopilot._torch import loop_hooks
from autopilot._torch.tensors import tensors_in
from autopilot.mistakes import loaders
from autopilot.mistakes.base import NEVER, RANK_UPDATES, LoopCheck, Measurement, Values
from autopilot.mistakes.lookup import live_instances
from autopilot.state.data_position import length_of

_UPDATES = 16
_MAX_TENSORS = 8
_RUN = 4  # different batches in the same order, which chance does not give

Fingerprint = tuple[float, ...]


def fingerprint(tensor: Tensor) -> Tensor:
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

    detector = "repeated_data"

    def setup(self) -> None:
        self._seen: dict[int, Fingerprint] = {}  # by update
        self._rows = 0
        self._epoch: Measurement | None = None  # the shuffling loader's, while its end is awaited

    def start(self) -> None:
        self.watches_forward = True
        self._pending: list[Tensor] = []
        self._first_pass = True
        self._backward_calls = loop_hooks.backward_calls

    def before_forward(self, inputs: Any) -> None:
        if not (self._first_pass and torch.is_grad_enabled()):
            return
        tensors = tensors_in(inputs)
        if not all(
            type(t) is Tensor and t.layout == torch.strided and not t.is_nested for t in tensors
        ):
            return  # the others alone, such as a mask, may well be constant
        for tensor in tensors:
            if tensor.ndim and tensor.numel() and len(self._pending) < _MAX_TENSORS:
                self._rows = self._rows or len(tensor)
                self._pending.append(fingerprint(tensor.real if tensor.is_complex() else tensor))

    def after_backward(self) -> None:
        self._first_pass = not self._pending

    def before_update(self) -> dict[str, Tensor]:
        pending, self._pending, self._first_pass = self._pending, [], True
        return {str(index): tensor for index, tensor in enumerate(pending)}

    def after_read(self, values: Values) -> None:
        if values:
            self._seen[self.loop.step] = tuple(value for [value] in values.values())
        opening = self._epoch is None
        if opening and self.updates == RANK_UPDATES and self.objects.ddp is not None:
            self.report("same_on_ranks", inputs=[hash(seen) for seen in self._seen.values()])
        if self.updates < _UPDATES:
            return
        wake_at = self._compare_updates() if opening else self._compare_epochs()
        self.sleep(wake_at)

    def combine(self, by_rank: dict[int, Measurement]) -> Measurement | None:
        if any(measurement["kind"] != "same_on_ranks" for measurement in by_rank.values()):
            return super().combine(by_rank)
        inputs = {rank: measurement["inputs"] for rank, measurement in by_rank.items()}
        for mine in inputs.values():
            ranks = [rank for rank, theirs in inputs.items() if theirs == mine]
            # DDP over a part of the ranks goes with tensor parallelism, which shares its inputs.
            if len(ranks) > 1 and self._ddp_spans_all_ranks():
                return {"kind": "same_on_ranks", "ranks": ranks, "batches": len(set(mine))}
        return None

    def _ddp_spans_all_ranks(self) -> bool:
        ddp = self.objects.ddp
        return ddp is not None and ddp.process_group.size() == self.loop.world_size

    def _compare_updates(self) -> int:
        """Reports on the first updates, and returns the step of the next sample."""
        runs = [len(list(run)) for _, run in groupby(self._seen.values())]
        repeats = len(runs) < len(self._seen)
        for loader in self._loaders(search=repeats):
            batches = length_of(loader)
            if measurement := loaders.measure_copied_generator(loader):
                self.report(**measurement)
            if len(runs) == 1:
                self.report("one_batch", updates=runs[0], batches=batches)
            elif loaders.streams_in_workers(loader) and repeats:
                self.report("same_in_workers", runs=runs, workers=loader.num_workers)
            elif loaders.shuffles(loader) and batches and self._epoch is None:
                each = max(round((loop_hooks.backward_calls - self._backward_calls) / _UPDATES), 1)
                updates = -(-batches // each)
                self._epoch = {"updates": updates, "distributed": loaders.is_distributed(loader)}
        if self._epoch is None:
            return NEVER
        return max(self.loop.step + 1, self.loop.first_step + self._epoch["updates"])

    def _compare_epochs(self) -> int:
        assert self._epoch is not None
        for period in (self._epoch["updates"], self._epoch["updates"] - 1):  # a short last update
            pairs = [(seen, self._seen.get(step + period)) for step, seen in self._seen.items()]
            compared = [(first, again) for first, again in pairs if again is not None]
            same = {first for first, again in compared if first == again}
            if period and len(same) >= _RUN and all(first == again for first, again in compared):
                self.report("same_order", **self._epoch, compared=len(compared))
                break
        return NEVER

    def _loaders(self, search: bool) -> list[DataLoader[Any]]:
        """The loaders that can have given these inputs. A search of the heap needs a reason."""
        found: list[Any] = [self.loop.loader]
        if not isinstance(self.loop.loader, DataLoader):
            search = search or self.loop.world_size > 1 or bool(multiprocessing.active_children())
            found = live_instances(DataLoader) if search and self._seen else []
        return [
            x for x in found if "batch_sampler" in vars(x) and loaders.batch_size(x) == self._rows
        ]
