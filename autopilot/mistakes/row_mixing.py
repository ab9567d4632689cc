"""Finds the operation by which one row of a batch reaches another row's output.

Much sound code mixes rows: batch statistics, mixup, routing with a capacity, graphs, and
similarities between all pairs. So only three operations count, each of them a well-known slip.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from autopilot._torch.tensors import tensors_in
from autopilot._torch.user_code import user_line
from autopilot.mistakes.loaders import batch_sizes
from autopilot.mistakes.probes import CannotProbe, Comparison, KeptCall, Probe, distance

How = Literal["reshape", "softmax", "sequence"]

_ROW_COUNTS = (5, 7, 3)  # one that no other dimension has marks the batch's in any shape
_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "unflatten")
_SLIPS: dict[str, How] = {
    **dict.fromkeys(("softmax", "log_softmax", "gumbel_softmax"), "softmax"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "sequence"),
    "multi_head_attention_forward": "sequence",
}


@dataclass(frozen=True, slots=True)
class Mixing:
    """Where rows first mix."""

    how: How
    operation: str
    module: str
    where: str | None
    unbatched: bool  # it could be the operation for one sequence or one set
    share: float = 0.0  # of the change in a row's output, from changing the other rows and itself


def find_mixing(kept: KeptCall, rows_are_samples: bool) -> Mixing | None:
    """`rows_are_samples` says that the first dimension is already known to be the batch."""
    largest = max(tensors_in(kept.call.inputs), key=Tensor.numel)
    batch = len(largest)
    per_row = [index for index, shape in enumerate(kept.shapes) if shape[:1] == (batch,)]
    if batch < 2 or not per_row:
        return None
    probe, first = _run_on_few_rows(kept, largest.shape)
    per_row = [i for i in per_row if first[i].shape == (probe.rows, *kept.shapes[i][1:])]
    per_row = [i for i in per_row if first[i].is_floating_point()]
    data = {i: t for i, t in enumerate(probe.inputs) if t.shape == (probe.rows, *largest.shape[1:])}
    # The last row, since a recurrent layer that runs along the batch carries nothing backwards.
    others_changed = {i: t[-1:].expand_as(t).contiguous() for i, t in data.items()}
    own_changed = {i: torch.cat([t[:-1], t[:1]]) for i, t in data.items()}

    def movement(changed: dict[int, Tensor]) -> float:
        again = probe.run(changed)
        return sum(float(distance(first[i][-1:], again[i][-1:])) for i in per_row)

    if not (per_row and 0 < (by_others := movement(others_changed)) < math.inf):
        return None
    if (mixing := _Trace(probe).find(others_changed, own_changed)) is None:
        return None
    time_first = largest.ndim > 1 and any(
        kept.shapes[i][1:2] == largest.shape[1:2] for i in per_row
    )
    in_doubt = mixing.how != "reshape" and (time_first or mixing.unbatched)
    if in_doubt and not (rows_are_samples or _is_a_loaders_batch(largest.shape, time_first)):
        return None
    return replace(mixing, share=by_others / (by_others + movement(own_changed)))


def _run_on_few_rows(kept: KeptCall, shape: torch.Size) -> tuple[Probe, list[Tensor]]:
    """A model that is written for one size of batch gets the whole of it."""
    widths = {size for p in kept.call.module.parameters() for size in p.shape[:2]}
    free = [rows for rows in _ROW_COUNTS if rows < shape[0] and rows not in {*shape, *widths}]
    if free:
        with contextlib.suppress(RuntimeError, AssertionError, ValueError):
            probe = Probe(kept, shape[0], free[0])
            return probe, probe.run()
    if shape[0] in shape[1:]:  # either may be the batch
        raise CannotProbe
    probe = Probe(kept, shape[0], shape[0])
    return probe, probe.run()


def _is_a_loaders_batch(shape: torch.Size, time_first: bool) -> bool:
    """Whether a DataLoader draws so many samples at random, which are then unrelated."""
    found = batch_sizes()
    return (shape[0], True) in found and not (time_first and shape[1] in dict(found))


class _Trace:
    """Looks for the first value that depends both on the last row and on the others."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._comparison = probe, Comparison()
        self._modules: list[str] = []  # those that are running
        self._by_others: list[Tensor | None] = []
        self._pass = 0
        self._mixed = False
        self._found: Mixing | None = None

    def find(self, others: dict[int, Tensor], own: dict[int, Tensor]) -> Mixing | None:
        modules = self._modules
        with self._probe.hooked(lambda name, _: modules.append(name), lambda *_: modules.pop()):
            for self._pass, changed in enumerate((None, others, own)):
                self._probe.run(changed, self._observe)
                self._comparison.begin_again()
        return self._found

    def _observe(self, operation: str, given: Tensor | None, results: list[Tensor]) -> None:
        for result in () if self._mixed else results:
            differs = self._comparison.differs(result)
            if self._pass == 1:
                self._by_others.append(differs)
            elif self._pass == 2 and self._by_others:
                by_others = self._by_others.pop(0)
                if differs is None or by_others is None or given is None or not differs.any():
                    continue
                self._mixed |= bool((differs & by_others).any())
                self._found = self._found or self._slip(operation, given.shape, result.shape)

    def _slip(self, operation: str, given: torch.Size, result: torch.Size) -> Mixing | None:
        rows = self._probe.rows
        if operation in _RESHAPES and _moves_dimension(rows, given, result):
            return Mixing("reshape", operation, self._modules[-1], user_line(), False)
        if not (self._mixed and (how := _SLIPS.get(operation))):
            return None
        unbatched = how == "softmax" or len(given) < 3 or 1 in given[:2]
        return Mixing(how, operation, self._modules[-1], user_line(), unbatched)


def _moves_dimension(size: int, before: torch.Size, after: torch.Size) -> bool:
    """Whether both shapes have a dimension of this size, with another stride in each."""
    old, new = (
        {shape[dim + 1 :].numel() for dim in range(len(shape)) if shape[dim] == size}
        for shape in (before, after)
    )
    return bool(old and new) and old.isdisjoint(new)
