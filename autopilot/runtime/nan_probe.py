"""Tells whether the data or the weights cause a long streak of NaNs, in any loop."""

import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopilot.runtime.paired_test import snapshot_swapped_in
from autopilot.torch_utils import compat
from autopilot.torch_utils.forward_hooks import ForwardHooks
from autopilot.torch_utils.graph import graph_nodes
from autopilot.torch_utils.unwrap import is_compiled
from autopilot.training import loop_hooks
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_store import SnapshotStore
from autopilot.training.step_metrics import StepMetrics

_AFTER_SKIPS = 40  # in a row: shortly before the default policies would roll back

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
        self._skips = 0
        self._backward_calls = 0  # at the first of those skips
        self.armed = False

    def note_update(self, skipped_for_nan: bool, snapshots: Sequence[int]) -> None:
        self._skips = self._skips + 1 if skipped_for_nan else 0
        if self._skips == 1:
            self._backward_calls = loop_hooks.backward_calls
        if self._skips != _AFTER_SKIPS or not snapshots or self._objects.sharded:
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
        self._mixed |= any(compat.node_number(node) < self._first_node for node in nodes)

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        self.swap_out()

    def _swap_in(self, module: nn.Module, step: int, args: Any, kwargs: Any) -> None:
        if self._swapped:
            return
        if not (module.training and torch.is_grad_enabled()):
            self._mixed = True  # it may compute the targets
            return
        self._swapped, self._first_node = True, compat.node_number()
        own = set(self._objects.optimized())
        if own.isdisjoint(_swapped_weights):
            _swapped_weights.update(own)
            self._swap.callback(_swapped_weights.difference_update, own)
            weights = {name: p for name, p in self._objects.named_parameters().items() if p in own}
            saved = self._store.get(step)["weights"]
            self._swap.enter_context(snapshot_swapped_in(self._store, weights, saved))
            self._ran = True
