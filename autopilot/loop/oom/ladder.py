"""The ladder of remedies for one kind of call to a model, and what is known of each rung."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot.diagnostics.sandbox import NeedsOtherRanks
from autopilot.engine.overrides import Recomputation
from autopilot.loop.oom.recompute import PLAIN, blocks_of
from autopilot.loop.oom.rehearsal import rehearse
from autopilot.loop.oom.rows import Call, IndependentRows, RowTests

_FEW_STRETCHES = (3, 4)  # which cost about as much as blocks do
_MANY_STRETCHES = (5, 6, 8, 12, 16, 24)


class Size(NamedTuple):
    """How large a call's inputs are. Long rows may need more memory than as many short ones."""

    entries: int
    longest_row: int

    @classmethod
    def of(cls, shapes: list[torch.Size]) -> "Size":
        rows = (shape[1:].numel() for shape in shapes if shape.numel())
        return cls(sum(shape.numel() for shape in shapes), max(rows, default=0))

    def within(self, other: "Size") -> bool:
        return self.entries <= other.entries and self.longest_row <= other.longest_row


class Ladder:
    """Finds the cheapest remedy that is exact for a call and fits, by the call's size.

    So a rare large batch leaves the others as fast as they were.
    """

    def __init__(self, row_tests: RowTests) -> None:
        self._row_tests = row_tests
        self.rows: IndependentRows | None = None  # of the call that a remedy was last chosen for
        self.roomy = 0  # the entries of the largest plain call that has left room for a loss
        self._fitted: dict[Recomputation, list[Size]] = defaultdict(list)
        self._failed: dict[Recomputation, list[Size]] = defaultdict(list)
        self._cost_a_batch: dict[Recomputation, list[Size]] = defaultdict(list)
        self._inherited: tuple[Recomputation, Size] | None = None

    def begin_at(self, remedy: Recomputation, size: Size) -> None:
        """For a resumed run: calls of this size have needed this remedy."""
        self._inherited = remedy, size

    def fitted(self, remedy: Recomputation, size: Size) -> None:
        sizes = self._fitted[remedy]
        if not (any(map(size.within, sizes)) or self._has_failed(remedy, size)):
            sizes[:] = [size, *(other for other in sizes if not other.within(size))]

    def failed(self, remedy: Recomputation, size: Size, for_good: bool = False) -> None:
        (self._cost_a_batch if for_good else self._failed)[remedy].append(size)
        self._fitted[remedy] = [other for other in self._fitted[remedy] if not size.within(other)]

    def forget_fits(self) -> None:
        """There may be less memory now."""
        self._fitted.clear()
        self.roomy = 0

    def forget_failures(self) -> None:
        """There may be more memory now. A remedy that has cost a batch is not risked again."""
        self._failed.clear()
        self._inherited = None

    def choose(self, call: Call, size: Size, may_split: bool, calls: int) -> Recomputation | None:
        """None where nothing fits. `calls` is how many the backward pass is still to get.

        Raises `NeedsOtherRanks` for a call with collectives.
        """
        rungs = self._rungs(call, may_split)
        if self._inherited and self._inherited[1].within(size):
            listed, first = list(rungs), self._inherited[0]
            rungs = iter(listed[listed.index(first) if first in listed else 1 :])
        for remedy in rungs:
            if self._has_failed(remedy, size):
                continue
            if any(map(size.within, self._fitted[remedy])) or self._fits(remedy, call, calls):
                self.fitted(remedy, size)
                return remedy
            self.failed(remedy, size)
        return None

    def _has_failed(self, remedy: Recomputation, size: Size) -> bool:
        failed = self._failed[remedy] + self._cost_a_batch[remedy]
        return any(other.within(size) for other in failed)

    def _fits(self, remedy: Recomputation, call: Call, calls: int) -> bool:
        if not torch.is_grad_enabled():  # a failure loses nothing then
            return True
        try:
            rehearse(remedy, call, self.rows, calls if remedy == PLAIN else 1)
        except Exception as error:
            if remedy == PLAIN:
                return not is_out_of_memory(error)
            if isinstance(error, NeedsOtherRanks):
                raise
            return False
        return True

    def _rungs(self, call: Call, may_split: bool) -> Iterator[Recomputation]:
        """In the order of their cost. The rows are measured only once they are of use."""
        yield PLAIN
        has_blocks = torch.is_grad_enabled() and blocks_of(call.module)
        by_block = [Recomputation(blocks=True)] if has_blocks else []
        yield from by_block  # which costs what parts do, and keeps the bits
        rows = self.rows = self._row_tests.of(call) if may_split else None
        halvings = (call.rows - 1).bit_length() if rows else 0
        in_parts = [Recomputation(parts=2**count) for count in range(1, halvings + 1)]
        if not torch.is_grad_enabled():
            yield from in_parts
            return
        cheap = [Recomputation(stretches=count) for count in _FEW_STRETCHES]
        on_device = any(not parameter.is_cpu for parameter in call.module.parameters())
        dear = [replace(one, offload=True) for one in (*by_block, PLAIN) if on_device]
        dear += [Recomputation(stretches=count) for count in _MANY_STRETCHES]
        # Parts draw other dropout masks, and the weights of their own losses are only inferred.
        stays_whole = rows is not None and (rows.draws or rows.has_means)
        yield from cheap + in_parts if stays_whole else in_parts + cheap
        whole = by_block + cheap + dear if halvings else []
        row_by_row = [replace(one, parts=2**halvings) for one in whole]
        yield from row_by_row[: len(by_block)] + dear + row_by_row[len(by_block) :]
