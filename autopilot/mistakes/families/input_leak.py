"""Models whose output depends on inputs that it must not: other rows, or later tokens."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from autopilot.engine.registry import register
from autopilot.mistakes.base import Measurement, Mistake, MistakeDetector, ProbingCheck, named
from autopilot.mistakes.lazy import next_token, probes, row_mixing

_SLIPS = {
    "reshape": (
        "{} moves the batch to another dimension without moving its values",
        "Use permute or transpose to reorder dimensions; view and reshape only regroup them.",
    ),
    "softmax": (
        "{} runs over the batch",
        "Give it the dimension of the classes or features, usually dim=-1.",
    ),
    "sequence": (
        "the layer takes the batch for the sequence",
        "Set batch_first=True on it, or give it (sequence, batch, features).",
    ),
}
_LATER_LOOKS = (64, 1024)  # a leak that rounding hides at first grows as the model learns to use it


@dataclass
class RowsMixed(Measurement):
    """The `share` of the change in a row's output that comes from changing the other rows."""

    kind = "rows_mixed"
    names: list[str]
    how: str
    operation: str
    share: float

    def judge(self) -> Mistake:
        cause, fix = _SLIPS[self.how]
        return Mistake(
            f"the rows of a batch mix: {self.share:.0%} of what moves one row's output comes from "
            f"the other rows. It begins in {named(self.names)}, where "
            + cause.format(self.operation),
            fix,
        )


@dataclass
class SeesFuture(Measurement):
    """How far a prediction moves with its target token, as a `share` of that token's own."""

    kind = "sees_future"
    names: list[str]
    share: float

    def judge(self) -> Mistake:
        return Mistake(
            "the model sees the token that it is to predict: changing it moves the prediction "
            f"{self.share:.1%} as far as it moves the next one. It begins in {named(self.names)}",
            "Make that layer causal: mask later positions in attention, pad a convolution on the "
            "left only, and run a recurrent layer in one direction.",
        )


def measure_leak(kept: probes.KeptCall, rows: bool = True) -> Measurement | None:
    """The first leak that the probes find. One that cannot run finds nothing."""
    aligned = []
    with suppress(Exception):
        aligned = next_token.alignments(kept)
    axes = {one.axis for one in aligned if one.offset}  # targets move along time, never the batch
    with suppress(Exception):
        if rows and 1 not in axes and (mix := row_mixing.find_mixing(kept, 0 in axes)):
            return RowsMixed([mix.module], mix.how, mix.operation, mix.share, where=mix.where)
    with suppress(Exception):
        if lookahead := next_token.find_lookahead(aligned):
            return SeesFuture([lookahead[0]], lookahead[1])
    return None


class LeakCheck(ProbingCheck):
    """Probes the rows once, and a next-token model up to three times."""

    def setup(self) -> None:
        self._looks = 0

    def probe(self, calls: list[probes.KeptCall]) -> int | None:
        self._looks += 1
        for kept in calls:
            if measurement := measure_leak(kept, rows=self._looks == 1):
                self.report(measurement)
                return None
        has_tokens = any(next_token.tokens_of(kept) for kept in calls)
        age = self.loop.age
        return next((look - age for look in _LATER_LOOKS if look > age and has_tokens), None)


@register
class InputLeak(MistakeDetector):
    """Changing an input moves an output that must not depend on it.

    A reshape, a softmax or a sequence layer mixes the rows of a batch (`rows_mixed`), or a model
    whose targets are its inputs moved by one sees the next token (`sees_future`).

    Rows that mix in other ways, such as by batch statistics or along a graph, are left alone.
    """

    name = "input_leak"
    checks = (LeakCheck,)
    kinds = (RowsMixed, SeesFuture)
    explains_the_curve = True
