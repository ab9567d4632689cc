"""Runs the tests that the engine asks for: today's weights against a snapshot's."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from autopilot.core.commands import RunTest
from autopilot.core.records import Facts
from autopilot.diagnostics.sandbox import NeedsOtherRanks, copy_batch, sandbox
from autopilot.runtime.recorder import Recorder
from autopilot.runtime.update_types import Attempt
from autopilot.torch_utils.subclasses import copy_data
from autopilot.torch_utils.tree import size_of
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.live_run import LiveRun
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_comparison import TensorSums, compare, relative_distance
from autopilot.training.step_meter import StepMeter

_TIME_SHARE = 0.02  # of the run's time so far, besides the allowance
_ALLOWANCE_SECONDS = 60.0
_SMALL_BYTES = 16 << 20  # smaller weights are always tested, so that such runs repeat exactly


class _RankResult(NamedTuple):
    """What one rank has measured."""

    sums: dict[str, TensorSums]
    reference: float  # the squared distance between the two snapshots; NaN without one
    paired_gain: float | None
    can_pair: bool
    outside_write: bool


class SnapshotTester:
    """Measures on every rank, and gives all of them the same facts. It changes nothing."""

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        live: LiveRun,
        meter: StepMeter,
        recorder: Recorder,
    ) -> None:
        self._objects, self._ranks, self._live = objects, ranks, live
        self._meter, self._recorder = meter, recorder
        self._began = time.monotonic()
        self._spent = 0.0
        self._reference: tuple[tuple[int, int], float] | None = None
        self._pairs = not objects.sharded

    def run(self, test: RunTest, attempt: Attempt | None, step: int) -> Facts:
        """The result, or no facts where any rank could not run the test or had no time for it."""
        began = time.monotonic()
        mine = None
        if test.snapshot is not None and self._live.has(test.snapshot) and self._affordable(began):
            with self._recorder.guarded("a test against a snapshot"):
                mine = self._measure(test, test.snapshot, attempt)
        results = self._ranks.gather(mine)
        self._spent += time.monotonic() - began
        measured = [result for result in results if result is not None]
        if len(measured) < len(results):
            return {}
        facts = self._combine(measured)
        if facts.get("outside_write") and any(self._ranks.gather(self._live.writes.habitual(step))):
            facts["tracked_write"] = True
        return facts

    def measure_change(self, snapshots: list[int], facts: Facts) -> Facts | None:
        """Completes the facts of a deliberate change. None where it left the state not finite."""
        if not all(self._ranks.gather(self._live.accept_written_state())):
            return None
        if "reason" not in facts and len(snapshots) > 1:
            found = self.run(RunTest(snapshots[-1], snapshots[-2], paired=False), None, 0)
            if "reference_distance" in found:
                facts["distance"] = found["distance"]
                facts["reference_distance"] = found["reference_distance"]
        if self._live.rolls_back:
            facts["snapshot"] = True
        return facts

    def _affordable(self, now: float) -> bool:
        if self._spent < _ALLOWANCE_SECONDS + _TIME_SHARE * (now - self._began):
            return True
        return size_of(self._objects.optimized()) <= _SMALL_BYTES

    def _measure(self, test: RunTest, step: int, attempt: Attempt | None) -> _RankResult:
        saved = self._live.store.get(step)
        optimized = {id(p) for p in self._objects.optimized()}
        named = self._objects.named_parameters()
        weights = {name: p for name, p in named.items() if id(p) in optimized}
        sums = compare(weights, saved["weights"], with_gradients=True)
        loss_fn = attempt.loss_fn if attempt and self._pairs else None
        gain = None
        if test.paired and loss_fn and attempt:
            gain = self._paired_gain(loss_fn, attempt.batch, saved)
        reference = self._reference_distance(step, test.reference, list(sums))
        outside = self._live.sampler.written_outside()
        return _RankResult(sums, reference, gain, loss_fn is not None and self._pairs, outside)

    def _reference_distance(self, step: int, earlier: int | None, names: list[str]) -> float:
        if earlier is None or not self._live.has(earlier):
            return math.nan
        if self._reference is None or self._reference[0] != (step, earlier):
            newer, older = (self._live.store.get(key)["weights"] for key in (step, earlier))
            sums = compare({name: newer[name] for name in names}, older, with_gradients=False)
            self._reference = (step, earlier), sum(each.squared_distance for each in sums.values())
        return self._reference[1]

    def _paired_gain(
        self, loss_fn: Callable[[Any], torch.Tensor], batch: Any, saved: dict[str, Any]
    ) -> float | None:
        """The batch's loss under the weights, less that under the snapshot's."""
        self._live.store.cancel_copy()
        try:
            with sandbox(self._objects.outer), torch.no_grad():
                now = float(loss_fn(copy_batch(batch)))
            with self._swapped_in(saved["weights"]), sandbox(self._objects.outer), torch.no_grad():
                torch.clear_autocast_cache()
                then = float(loss_fn(copy_batch(batch)))
        except Exception as error:  # the gradient test still stands
            self._pairs = False
            if not isinstance(error, NeedsOtherRanks):
                self._recorder.warn(f"the loss could not be evaluated on a snapshot ({error})")
            return None
        if not math.isfinite(now):
            return math.inf if math.isfinite(then) else 0.0
        return now - then if math.isfinite(then) else -math.inf

    @contextlib.contextmanager
    def _swapped_in(self, weights: dict[str, torch.Tensor]) -> Iterator[None]:
        """The model has `weights` for a moment. Its own wait in a copy within the budgets."""
        named = self._objects.named_parameters()
        # Through `.data`, since this is no write of the user's.
        live = {name: named[name].data for name in weights if name in named}
        with self._live.store.temporary_copy(live) as own:
            try:
                for name, tensor in live.items():
                    copy_data(tensor, weights[name])
                yield
            finally:
                for name, tensor in live.items():
                    copy_data(tensor, own[name])

    def _combine(self, results: list[_RankResult]) -> Facts:
        """Shards add up, and replicas are averaged."""
        copies = 1 if self._objects.sharded else len(results)
        sums: dict[str, TensorSums] = {}
        for result in results:
            for name, more in result.sums.items():
                slope, distance, norm, elements = sums.get(name, (0.0, 0.0, 0.0, 0))
                sums[name] = TensorSums(
                    slope + more.slope,
                    distance + more.squared_distance,
                    norm + more.squared_norm,
                    elements + more.elements,
                )
        if not sums:
            return {}
        scale = copies * self._meter.grad_scale
        facts: Facts = {
            "slope": sum(each.slope for each in sums.values()) / scale if scale else math.nan,
            "distance": math.sqrt(sum(each.squared_distance for each in sums.values()) / copies),
            "relative_distance": relative_distance(sums),
        }
        if not math.isnan(reference := sum(result.reference for result in results)):
            facts["reference_distance"] = math.sqrt(reference / copies)
        gains = [result.paired_gain for result in results if result.paired_gain is not None]
        if len(gains) == len(results):
            facts["paired_gain"] = sum(gains) / len(gains)
        if all(result.can_pair for result in results):
            facts["can_pair"] = True
        if any(result.outside_write for result in results):
            facts["outside_write"] = True
        return facts
