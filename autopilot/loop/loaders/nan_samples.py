"""Finds the samples behind an update that is not finite.

A NaN in a sample proves nothing, since a loss may mask it. A sample is blamed only if the model's
output depends on that NaN, or if its updates keep failing while others go well.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopilot._torch.tensors import map_tensors
from autopilot.diagnostics.sandbox import call_sandbox
from autopilot.loop.loaders.non_finite import fields_not_finite, holds_broken, is_broken
from autopilot.loop.loaders.reading import Key
from autopilot.loop.oom.rows import Call
from autopilot.records import DataFault

Sample = tuple[int | None, Key]  # in a stream, each worker counts its own positions

# Where more of a field's rows are not finite, it is a mask or a stretch of bad data.
_MOST_ROWS = 0.25
_FALSE_BLAME = 0.01  # the chance, over a run whose NaNs come at random, that a sample is blamed


class Rows(NamedTuple):
    """A batch, with the sample in each of its rows."""

    samples: list[Sample]
    batch: Any


class Suspects:
    """The evidence against the samples of one loader."""

    def __init__(self, is_batched: bool, is_stream: bool) -> None:
        self._is_batched, self._is_stream = is_batched, is_stream
        self.batches = 0  # that the loader has given
        self.strikes: dict[Sample, int] = {}  # NaN updates in a row that each sample was near
        self._near: set[Sample] = set()  # the latest of those
        self._nans = self._went_well = 0  # updates, and batches since the first of them
        # Each sample with a NaN that may be the cause: its field, and `_went_well` at the time.
        self._doubted: dict[Sample, tuple[str, int]] = {}
        self._harmless: set[str] = set()  # fields whose NaNs have gone through an update
        self._harmful: set[str] = set()

    def blame(self, near: list[Rows], call: Call | None) -> dict[Sample, tuple[DataFault, str]]:
        """The samples that are shown to cause a NaN, each with its fault and its field.

        `near` are the batches of a NaN update and the one before, since a loop may prefetch.
        `call` is the model's latest.
        """
        before, self._near = self._near, {sample for rows in near for sample in rows.samples}
        broken = [self._broken_rows(rows) for rows in near]
        proven = _shown_by_call(call, near, broken) if call and self._is_batched else {}
        for rows, fields in zip(near, broken, strict=True):
            for row, field in fields.items():
                if (sample := rows.samples[row]) not in before and sample not in proven:
                    self._doubt(sample, field)
        for sample, (field, _) in list(self._doubted.items()):
            if field in self._harmful:
                proven[sample] = field
                del self._doubted[sample]
        if proven:
            return {sample: ("not_finite", field) for sample, field in proven.items()}
        self._nans += 1
        for sample in self._near - before:
            self.strikes[sample] = self.strikes.get(sample, 0) + 1
        return dict.fromkeys(self._shared_by_all(), ("causes_nan", ""))

    def unproven(self) -> dict[Sample, str]:
        """The samples near the latest NaN update whose own NaN is new and may be the cause."""
        return {
            sample: field
            for sample, (field, went_well) in self._doubted.items()
            if sample in self._near and went_well == self._went_well
        }

    def clear(self, rows: Rows) -> None:
        """This batch has had its update. Call it only while there are `strikes`."""
        if not self._near.isdisjoint(rows.samples):
            self._near.difference_update(rows.samples)
            return
        self._went_well += 1
        for sample in rows.samples:
            self.strikes.pop(sample, None)
            self._doubted.pop(sample, None)
        if self._doubted:
            self._harmless.update(self._broken_fields(rows))
            doubts = self._doubted.items()
            self._doubted = {one: doubt for one, doubt in doubts if doubt[0] not in self._harmless}

    def _doubt(self, sample: Sample, field: str) -> None:
        """A sample that fails again, with no such NaN having done well since, proves its field."""
        _, went_well = self._doubted.setdefault(sample, (field, self._went_well))
        if went_well < self._went_well:
            self._harmful.add(field)

    def _shared_by_all(self) -> list[Sample]:
        """A finite sample, as one with an empty target, is the only one that its batches share."""
        most = max((self.strikes.get(sample, 0) for sample in self._near), default=0)
        leaders = [sample for sample in self._near if self.strikes.get(sample) == most]
        near_one = min(2 * self._nans / max(self.batches, 1), 1.0)  # a batch, or the one before
        by_chance = self._nans * len(self._near) * near_one ** (most - 1)
        is_sure = len(leaders) == 1 and by_chance < _FALSE_BLAME and not self._is_stream
        return leaders if is_sure else []

    def _broken_fields(self, rows: Rows) -> dict[str, list[int]]:
        return fields_not_finite(rows.batch, len(rows.samples), self._is_batched)

    def _broken_rows(self, rows: Rows) -> dict[int, str]:
        """The few rows that hold a NaN or an infinity which may do harm, each with its field."""
        most = max(1, _MOST_ROWS * len(rows.samples))
        fields = self._broken_fields(rows).items()
        rare = [(name, at) for name, at in fields if name not in self._harmless and len(at) <= most]
        return {row: name for name, at in reversed(rare) for row in at}


def _shown_by_call(call: Call, near: list[Rows], broken: list[dict[int, str]]) -> dict[Sample, str]:
    """The samples whose rows spoil the model's output, if it is clear which batch it was given."""
    harmful = _harmful_rows(call, {row for fields in broken for row in fields})
    given = [
        {rows.samples[row]: fields[row] for row in harmful}
        for rows, fields in zip(near, broken, strict=True)
        if len(rows.samples) == call.rows and harmful <= fields.keys()
    ]
    return given[0] if len(given) == 1 else {}


def _harmful_rows(call: Call, rows: set[int]) -> set[int]:
    """Makes the call with all its inputs made finite, and then with each of `rows` as it was."""

    def is_spoiled(kept: list[int]) -> bool:
        def mend(tensor: Tensor) -> Tensor:
            if not is_broken(tensor):
                return tensor
            mended = tensor.nan_to_num(1.0, 1.0, 1.0)
            mended[kept] = tensor[kept]
            return mended

        with call_sandbox(call.module), torch.no_grad():
            return holds_broken(call.with_inputs(map_tensors(mend, call.copy().inputs)).run())

    with contextlib.suppress(Exception):  # a model that cannot be run so shows nothing
        if rows and holds_broken(call.inputs) and not is_spoiled([]):
            return {row for row in rows if is_spoiled([row])}
    return set()
