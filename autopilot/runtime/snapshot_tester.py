"""Runs the tests that the engine asks for: today's weights against a snapshot's."""

import math
import time
from typing import NamedTuple

from autopilot.core.commands import RunTest
from autopilot.core.deliberate_changes import is_slight
from autopilot.core.records import Facts
from autopilot.runtime.paired_test import PairedTest
from autopilot.runtime.recorder import Recorder
from autopilot.torch_utils.tree import size_of
from autopilot.training.ascent import direction_of
from autopilot.training.distributed.layout import RankLayout
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.live_run import LiveRun
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_comparison import TensorSums, compare, relative_distance
from autopilot.training.step_meter import StepMeter

_TIME_SHARE = 0.02  # of the run's time so far, besides the allowance
_ALLOWANCE_SECONDS = 60.0
_SMALL_BYTES = 16 << 20  # smaller weights are always tested, so that such runs repeat exactly


class _RankResult(NamedTuple):
    """What one rank has measured. Its sums are of true gradients, and its share of the whole."""

    sums: dict[str, TensorSums]
    reference: float  # the squared distance between the two snapshots; NaN without one
    has_gradients: bool
    paired_gain: float | None
    can_pair: bool
    corrupted: bool
    mostly_written: bool


class SnapshotTester:
    """Measures on every rank, and gives all of them the same facts. It changes nothing."""

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        layout: RankLayout,
        live: LiveRun,
        meter: StepMeter,
        paired: PairedTest,
        recorder: Recorder,
    ) -> None:
        self._objects, self._ranks, self._layout, self._live = objects, ranks, layout, live
        self._meter, self._paired, self._recorder = meter, paired, recorder
        self._began = time.monotonic()
        self._spent = 0.0
        self._reference: tuple[tuple[int, int], float] | None = None

    def run(self, test: RunTest, step: int) -> Facts:
        """The result, or no facts where any rank could not run the test or had no time for it."""
        began = time.monotonic()
        mine = None
        with self._recorder.guarded("a test against a snapshot"):
            held = test.snapshot is not None and self._live.has(test.snapshot)
            if held and self._affordable(began):
                mine = self._measure(test, step)
        results = self._ranks.gather(mine)
        self._spent += time.monotonic() - began
        measured = [result for result in results if result is not None]
        return self._combine(measured) if len(measured) == len(results) else {}

    def measure_change(self, snapshots: list[int], facts: Facts) -> Facts | None:
        """Completes the facts of a deliberate change. None where it turns out to be damage."""
        sound = False
        with self._recorder.guarded("the check of changed weights"):
            # Under DDP a script writes to every replica, and failing hardware to one.
            if "reason" in facts or self._objects.ddp is None or self._live.writes.found_write:
                sound = self._live.accept_written_state()
        if not all(self._ranks.gather(sound)):
            return None
        # A write can be larger than the fingerprint's few samples show.
        if is_slight(facts) and len(snapshots) > 1:
            found = self.run(RunTest(snapshots[-1], snapshots[-2], paired=False), 0)
            if "reference_distance" in found:
                facts["distance"] = found["distance"]
                facts["reference_distance"] = found["reference_distance"]
        self._reference = None  # a step's snapshot may now be taken again
        if self._live.rolls_back:
            facts["snapshot"] = True
        return facts

    def _affordable(self, now: float) -> bool:
        if self._spent < _ALLOWANCE_SECONDS + _TIME_SHARE * (now - self._began):
            return True
        return size_of(self._objects.optimized()) <= _SMALL_BYTES

    def _measure(self, test: RunTest, step: int) -> _RankResult:
        assert test.snapshot is not None
        saved = self._live.store.get(test.snapshot)["weights"]
        optimized = {id(p) for p in self._objects.optimized()}
        named = self._objects.named_parameters()
        weights = {name: p for name, p in named.items() if id(p) in optimized}
        scale = self._meter.grad_scale * abs(self._meter.loss_capture.multiple) or math.nan
        sign, opponents = direction_of(self._objects.optimizer)
        own_side = {name: p for name, p in weights.items() if id(p) not in opponents}
        sums, shares = {}, {}
        for name, own in compare(weights, saved, with_gradients=True).items():
            shares[name] = share = 1 / self._layout.copies_of(weights[name], name)
            slope = sign * own.slope / scale if name in own_side else 0.0
            sums[name] = TensorSums(*(part * share for part in (slope, *own[1:])))
        gain = self._paired.gain(own_side, saved) if test.paired else None
        if gain is not None and math.isfinite(gain):  # an infinite one says which side is finite
            gain *= sign
        return _RankResult(
            sums,
            self._reference_distance(test.snapshot, test.reference, shares),
            any(weight.grad is not None for weight in weights.values()),
            gain,
            self._paired.possible,
            self._live.writes.corrupted(step) or self._live.writes.early_leap.is_recent(step),
            self._live.writes.outweigh_updates(),
        )

    def _reference_distance(
        self, step: int, earlier: int | None, shares: dict[str, float]
    ) -> float:
        if earlier is None or not self._live.has(earlier):
            return math.nan
        if self._reference is None or self._reference[0] != (step, earlier):
            newer, older = (self._live.store.get(key)["weights"] for key in (step, earlier))
            sums = compare({name: newer[name] for name in shares}, older, with_gradients=False)
            total = sum(each.squared_distance * shares[name] for name, each in sums.items())
            self._reference = (step, earlier), total
        return self._reference[1]

    def _combine(self, results: list[_RankResult]) -> Facts:
        """The parts of one model add up, and whole copies are averaged."""
        copies = 1
        if not self._layout.splits_model:
            # A rank that has run out of batches under DDP's `join()` has stale weights.
            results = [result for result in results if result.has_gradients] or results
            copies = len(results)
        sums: dict[str, TensorSums] = {}
        for result in results:
            for name, more in result.sums.items():
                so_far = sums.get(name, (0.0, 0.0, 0.0, 0.0))
                sums[name] = TensorSums(*(a + b for a, b in zip(so_far, more, strict=True)))
        if not sums:
            return {}
        facts: Facts = {
            "slope": sum(each.slope for each in sums.values()) / copies,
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
        if any(result.corrupted for result in results):
            facts["outside_write"] = True
        elif any(result.mostly_written for result in results):
            facts["tracked_write"] = facts["snapshot"] = True
        return facts
