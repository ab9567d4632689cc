"""The tests that the engine asks for, of today's weights against a snapshot's."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopilot._torch import loop_hooks, private
from autopilot._torch.forward_hooks import ForwardHooks
from autopilot._torch.graph import graph_nodes
from autopilot._torch.tensors import copy_data, size_of, tensors_in
from autopilot._torch.wrappers import is_compiled, is_sharded, plain_name
from autopilot.diagnostics.sandbox import NeedsOtherRanks, copy_batch, loss_sandbox
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.distributed.step_metrics import StepMetrics
from autopilot.engine.commands import RunTest
from autopilot.engine.decisions import is_slight
from autopilot.engine.detectors.nan import FINITE_PROBES
from autopilot.loop.meter import StepMeter
from autopilot.loop.recorder import Recorder
from autopilot.records import Facts
from autopilot.state.compare import TensorSums, compare, relative_distance
from autopilot.state.objects import TrainingObjects, direction_of
from autopilot.state.script_writes import ScriptWrites
from autopilot.state.snapshot_store import SnapshotStore
from autopilot.state.snapshots import SnapshotManager

# A batch's loss as it is reported, with no backward pass. None where the batch is to be left out.
BatchLoss = Callable[[Any], Tensor | None]

_KEPT_BYTES = 64 << 20  # an accumulation's batches are kept until they reach this size


class PairedTest:
    """Keeps the batches of the update in hand when asked to, and evaluates a snapshot on them.

    A rank runs it alone, so it is off for a sharded model and for a loss with collectives: an error
    on one rank would leave the others waiting for ever.
    """

    def __init__(
        self, objects: TrainingObjects, store: SnapshotStore, warn: Callable[[str], None]
    ) -> None:
        self._objects, self._store, self._warn = objects, store, warn
        self._batches: list[tuple[BatchLoss, Any]] = []
        self.offered = False  # whether the update in hand came with a loss function
        self._works = objects.can_rerun

    @property
    def possible(self) -> bool:
        """Whether the update in hand came with a loss function that can be evaluated."""
        return self.offered and self._works

    def offer(self, loss: BatchLoss, batch: Any, wanted: bool) -> None:
        """Called before each batch's real pass, which may change the batch in place."""
        self.offered = True
        if wanted and self._works:
            with self._giving_up_on_error():
                if sum(size_of(tensors_in(kept)) for _, kept in self._batches) < _KEPT_BYTES:
                    self._batches.append((loss, copy_batch(batch)))

    def forget_batches(self) -> None:
        self._batches, self.offered = [], False

    def gain(self, weights: Mapping[str, Tensor], snapshot: Mapping[str, Tensor]) -> float | None:
        """The batches' loss, less that with `snapshot` in the place of `weights`."""
        if not (self._batches and self._works):
            return None
        with self._giving_up_on_error():
            with snapshot_swapped_in(self._store, weights, snapshot):
                then = self._loss()
            now = self._loss()
            if now is None or then is None:
                return None
            if not math.isfinite(now):
                return math.inf if math.isfinite(then) else 0.0
            return now - then if math.isfinite(then) else -math.inf
        return None

    def _loss(self) -> float | None:
        """The mean over the batches. Each call starts from the same random state and buffers."""
        with loss_sandbox(self._objects), torch.no_grad():
            found = (loss(copy_batch(batch)) for loss, batch in self._batches)
            losses = [float(loss) for loss in found if loss is not None]
        return sum(losses) / len(losses) if losses else None

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except NeedsOtherRanks:
            self._works = False
        except Exception as error:
            self._works = False
            self._warn(
                f"the loss could not be evaluated on a snapshot ({type(error).__name__}: {error}), "
                "so from here on only the gradient test judges a rise"
            )


@contextlib.contextmanager
def snapshot_swapped_in(
    store: SnapshotStore, weights: Mapping[str, Tensor], snapshot: Mapping[str, Tensor]
) -> Iterator[None]:
    """Meanwhile today's weights wait in a copy, within the snapshots' budgets."""
    store.cancel_copy()
    # So that no version counter moves.
    live = {name: private.unwatched_data(w) for name, w in weights.items() if name in snapshot}
    with store.temporary_copy(live) as own:
        try:
            _write(live, snapshot)
            yield
        finally:
            _write(live, own)


def _write(weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        copy_data(weight, values[name])
    torch.clear_autocast_cache()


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
        snapshots: SnapshotManager,
        layout: RankLayout,
        writes: ScriptWrites,
        meter: StepMeter,
        paired: PairedTest,
        recorder: Recorder,
    ) -> None:
        self._objects, self._ranks, self._layout = snapshots.objects, snapshots.ranks, layout
        self._snapshots, self._writes = snapshots, writes
        self._meter, self._paired, self._recorder = meter, paired, recorder
        self._began = time.monotonic()
        self._spent = 0.0
        self._reference: tuple[tuple[int, int], float] | None = None

    def run(self, test: RunTest, step: int) -> Facts:
        """The result, or no facts where any rank could not run the test or had no time for it."""
        began = time.monotonic()
        mine = None
        with self._recorder.guarded("a test against a snapshot"):
            held = test.snapshot is not None and test.snapshot in self._snapshots.store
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
            if "reason" in facts or self._objects.ddp is None or self._writes.found_write:
                sound = self._snapshots.accept_written_state()
        if not all(self._ranks.gather(sound)):
            return None
        # A write can be larger than the fingerprint's few samples show.
        if is_slight(facts) and len(snapshots) > 1:
            found = self.run(RunTest(snapshots[-1], snapshots[-2], paired=False), 0)
            if "reference_distance" in found:
                facts["distance"] = found["distance"]
                facts["reference_distance"] = found["reference_distance"]
        self._reference = None  # a step's snapshot may now be taken again
        if self._snapshots.rolls_back:
            facts["snapshot"] = True
        return facts

    @cached_property
    def _embeddings(self) -> set[str]:
        """The names of the embedding tables."""
        return {
            plain_name(name)
            for prefix, module in self._objects.model.named_modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
            for name, _ in module.named_parameters(prefix)
        }

    def _affordable(self, now: float) -> bool:
        if self._spent < _ALLOWANCE_SECONDS + _TIME_SHARE * (now - self._began):
            return True
        return size_of(self._objects.optimized()) <= _SMALL_BYTES

    def _measure(self, test: RunTest, step: int) -> _RankResult:
        assert test.snapshot is not None
        saved = self._snapshots.store.get(test.snapshot)["weights"]
        optimized = {id(p) for p in self._objects.optimized()}
        named = self._objects.named_parameters()
        weights = {name: p for name, p in named.items() if id(p) in optimized}
        scale = self._meter.grad_scale * abs(self._meter.loss_capture.multiple) or math.nan
        sign, opponents = direction_of(self._objects.optimizer, self._objects.backend)
        own_side = {name: p for name, p in weights.items() if id(p) not in opponents}
        sums, shares = {}, {}
        for name, own in compare(weights, saved, self._objects.backend.gradient).items():
            shares[name] = share = 1 / self._layout.copies_of(weights[name], name)
            slope = sign * own.slope / scale if name in own_side else 0.0
            sums[name] = TensorSums(*(part * share for part in (slope, *own[1:])))
        gain = self._paired.gain(own_side, saved) if test.paired else None
        if gain is not None and math.isfinite(gain):  # an infinite one says which side is finite
            gain *= sign
        return _RankResult(
            sums,
            self._reference_distance(test.snapshot, test.reference, shares),
            any(self._objects.backend.gradient_marks(weights.values())),
            gain,
            self._paired.possible,
            self._writes.corrupted(step) or self._writes.early_leap.is_recent(step),
            self._writes.outweigh_updates(),
        )

    def _reference_distance(
        self, step: int, earlier: int | None, shares: dict[str, float]
    ) -> float:
        if earlier is None or earlier not in self._snapshots.store:
            return math.nan
        if self._reference is None or self._reference[0] != (step, earlier):
            newer, older = (self._snapshots.store.get(key)["weights"] for key in (step, earlier))
            sums = compare({name: newer[name] for name in shares}, older)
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
        slope = sum(each.slope for each in sums.values())
        # Any size works for an embedding, so its own is no yardstick for a distance.
        sized = {name: each for name, each in sums.items() if name not in self._embeddings}
        facts: Facts = {
            "slope": slope if self._layout.splits_gradient else slope / copies,
            "distance": math.sqrt(sum(each.squared_distance for each in sums.values()) / copies),
            "relative_distance": relative_distance(sized),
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


_AFTER_SKIPS = 40  # so that the probes end before the default policies would roll back untested

_swapped_weights: set[Tensor] = set()  # two pilots may share some, and must not both swap them


class NanProbe(loop_hooks.LoopListener):
    """Lets the loop run one update's passes on the oldest snapshot, and has that update skipped.

    It needs no loss function. The snapshot is in place only from a training pass's first module
    to the end of its backward pass, so validations, averages and checkpoints never see it.
    """

    def __init__(self, objects: TrainingObjects, ranks: Ranks, store: SnapshotStore) -> None:
        self._objects, self._ranks, self._store = objects, ranks, store
        self._hooks = ForwardHooks()
        self._swap = contextlib.ExitStack()
        self._swapped = self._ran = False
        self._mixed = False  # today's weights have had a part in the loss too
        self._first_node = 0  # of the graph that is built on the snapshot
        self.skips = 0  # updates that were skipped for a NaN, less those made since
        self._probed = False  # the latest update
        self._finite_probes = 0  # in a row
        self._backward_calls = 0  # at the first of those skips
        self.armed = False

    def note_update(self, skipped_for_nan: bool, snapshots: Sequence[int]) -> None:
        """A probe follows only a NaN on today's weights, which shows that the fault is not over."""
        probed, self._probed = self._probed, False
        if probed:
            return
        if not self.skips:
            self._backward_calls = loop_hooks.backward_calls
        self.skips += 1 if skipped_for_nan else -1
        due = skipped_for_nan and self.skips >= _AFTER_SKIPS
        if not (due and snapshots) or is_sharded(self._objects.model):
            return
        self.armed = True
        if loop_hooks.backward_calls > self._backward_calls:  # or nothing would end the swap
            loop_hooks.subscribe(self)
            model = self._objects.outer
            for module in [model] if is_compiled(model) else model.modules():
                self._hooks.before(module, partial(self._swap_in, module, min(snapshots)))

    def add_result(self, reading: StepMetrics, under_scaler: bool) -> None:
        """Adds the fact `snapshot_finite` to the reading that all ranks share, if it was probed."""
        ran, mixed = zip(*self._ranks.gather((self._ran, self._mixed)), strict=True)
        self.close()
        numbers = reading.numbers
        loss, norm = numbers.get("loss", 0.0), numbers["grad_norm"]
        finite = math.isfinite(loss if under_scaler and "loss" in numbers else norm)
        self._probed = True
        self._finite_probes = self._finite_probes + 1 if finite and any(ran) else 0
        if self._finite_probes in (0, FINITE_PROBES):  # it is settled, one way or the other
            self.skips = self._finite_probes = 0
        if any(ran) if finite else all(ran) and not any(mixed):
            reading.facts["snapshot_finite"] = finite
            # They are not those of today's weights, and must not end the streak.
            numbers.update({name: math.nan for name in ("loss", "grad_norm") if name in numbers})

    def swap_out(self) -> None:
        self._swap.close()
        self._swapped = False

    def close(self) -> None:
        self.swap_out()
        self._hooks.close()
        loop_hooks.unsubscribe(self)
        self.armed = self._ran = self._mixed = False

    def before_backward(self, tensors: Sequence[Any]) -> None:
        nodes = (node for root in tensors for node in graph_nodes(root))
        self._mixed |= any(private.node_number(node) < self._first_node for node in nodes)

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        self.swap_out()

    def _swap_in(self, module: nn.Module, step: int, args: Any, kwargs: Any) -> None:
        if self._swapped:
            return
        if not (module.training and torch.is_grad_enabled()):
            self._mixed = True  # it may compute the targets
            return
        self._swapped, self._first_node = True, private.node_number()
        own = set(self._objects.optimized())
        if own.isdisjoint(_swapped_weights):
            _swapped_weights.update(own)
            self._swap.callback(_swapped_weights.difference_update, own)
            weights = {name: p for name, p in self._objects.named_parameters().items() if p in own}
            saved = self._store.get(step)["weights"]
            self._swap.enter_context(snapshot_swapped_in(self._store, weights, saved))
            self._ran = True
