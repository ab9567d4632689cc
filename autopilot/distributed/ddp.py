"""Keeps a rank in step with DDP's collectives when its pass is split, cut short or over.

In each step DDP broadcasts the buffers once and reduces every gradient bucket once. A rank that has
run out of memory must still take part in both, or the others wait for ever. It contributes zeros,
and all ranks then discard that step's gradients.

Under DDP's `join()`, a rank that has run out of batches waits in `Join.__exit__`, where torch
answers the collectives of the ranks that still train. Ours need an answer too. The waiting rank
cannot know which of their passes end in an update, so a thread takes part in each update that
comes, until every rank has joined.
"""

import threading
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel

from autopilot._torch import patching, private


class DdpReduction:
    """Controls when DDP all-reduces the gradients, through passes that add nothing to them."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self.no_sync = ddp.no_sync

    def begin_step(self) -> None:
        """Call it before the forward pass, so that a failure can be traced to its phase."""
        # DDP sets this to a bool when its forward pass ends, so an int shows that it has not.
        vars(self._ddp)["require_forward_param_sync"] = int(self._ddp.require_forward_param_sync)

    def reduce_now(self) -> None:
        """All-reduces the gradients as they stand."""
        parameters = self._trained()
        if self._ddp.find_unused_parameters:
            parameters = [p for p in parameters if p.grad is not None] or parameters
        self._empty_pass(parameters)

    def set_bucket_order(self, order: list[int]) -> None:
        """Gives a new DDP the buckets of an old one, so that a resumed run has the same bits.

        How the sum over three or more ranks rounds depends on a gradient's place in its bucket.
        """
        parameters = self._trained()
        if sorted(order) == list(range(len(parameters))) and not self._ddp.static_graph:
            # Autograd runs the latest operation first.
            self._empty_pass([parameters[index] for index in reversed(order)])
            self._ddp.zero_grad(set_to_none=True)

    def complete_after_failure(self, traceback_code: set[CodeType], was_syncing: bool) -> bool:
        """Takes part in the collectives that a failed pass left out. False where it cannot.

        `was_syncing` is false for a pass under `no_sync`.
        """
        try:
            return self._complete(traceback_code, was_syncing)
        except (RuntimeError, MemoryError):  # not even the gradients fit
            return False

    def _complete(self, traceback_code: set[CodeType], was_syncing: bool) -> bool:
        ddp: Any = self._ddp
        if ddp.static_graph:
            return False
        in_forward = DistributedDataParallel.forward.__code__ in traceback_code
        if was_syncing and isinstance(ddp.require_forward_param_sync, bool) and not in_forward:
            if ddp.find_unused_parameters:  # which ones DDP has already marked unused is not known
                return False
            waiting = [p for p in self._trained() if p.grad is None]
            if waiting:
                _zero_loss(waiting).backward()
            return bool(waiting)
        if in_forward:  # the broadcast comes first, so it has been made
            ddp.require_forward_param_sync = False
        self.reduce_now()
        return True

    def _empty_pass(self, parameters: list[Tensor]) -> None:
        """Runs DDP's forward and backward pass around a stand-in for the model."""
        stand_in = private.call_replaced(self._ddp.module, lambda *_: _zero_loss(parameters))
        with stand_in, torch.enable_grad():
            DistributedDataParallel.forward(self._ddp, None).backward()

    def _trained(self) -> list[Tensor]:
        return [p for p in self._ddp.module.parameters() if p.requires_grad]


class CutShortBackward:
    """Completes a loop's own backward pass that has failed, with zeros for what it left out.

    DDP then makes the reductions that the other ranks wait in, and the loop finds its gradients.
    """

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._versions: dict[int, int] = {}  # of the gradients that were there before the pass

    def follow(self, ddp: DistributedDataParallel) -> None:
        """From now on, `begin` must be called before each pass."""
        self._wrappers.add(ddp)

    def begin(self) -> None:
        held = (p.grad for ddp in self._reducing() for p in private.reduced_parameters(ddp))
        self._versions = {id(grad): private.version(grad) for grad in held if grad is not None}

    def can_complete(self) -> bool:
        if not self._wrappers:
            return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
        modules = (module for ddp in self._wrappers for module in ddp.modules())
        # The views of one bucket count their writes together.
        shares_versions = self._versions and any(d.gradient_as_bucket_view for d in self._wrappers)
        return not (
            shares_versions
            or any(ddp.static_graph for ddp in self._wrappers)
            or any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        )

    def complete(self, reached: set[Tensor]) -> None:
        """`reached` are the leaves of the pass's graph. A reentrant checkpoint hides some."""
        expected: set[Tensor] = {leaf for leaf in reached if isinstance(leaf, nn.Parameter)}
        for ddp in self._reducing():
            trained = set(private.reduced_parameters(ddp))
            if not (ddp.find_unused_parameters or trained.isdisjoint(reached)):
                expected |= trained
        waiting = [
            p
            for p in expected
            if p.grad is None or self._versions.get(id(p.grad)) == private.version(p.grad)
        ]
        if waiting:
            with torch.enable_grad():
                _zero_loss(waiting).backward()

    def _reducing(self) -> list[DistributedDataParallel]:
        """Those whose latest forward pass was not under `no_sync`."""
        return [ddp for ddp in self._wrappers if ddp.require_forward_param_sync]


def _zero_loss(parameters: list[Tensor]) -> Tensor:
    """A loss that gives each of `parameters` a gradient of zero."""
    return torch.stack([p.sum().float() for p in parameters]).sum() * 0.0


class Follower(Protocol):
    """A run that can take part in updates for which this rank has no batch."""

    def begin_following(self, joinables: list[Any]) -> bool:
        """Returns whether the join itself steps this run's optimizer, as it does ZeRO."""

    def follow_other_ranks(self) -> None:
        """Takes part in the other ranks' updates, and returns when all have joined."""

    def end_following(self) -> None:
        """The join is over, and has copied the weights of the last rank to finish to all."""


class _FollowerHook(JoinHook):
    """Runs a follower, and has the join wait for it before the final weights are broadcast."""

    def __init__(self, follower: Follower, joinables: list[Any]) -> None:
        self._follower = follower
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="autopilot-join", daemon=True)
        # An optimizer that the join steps reaches each update through its own hooks.
        self._stepped_by_join = follower.begin_following(joinables)
        if not self._stepped_by_join:
            self._thread.start()

    def post_hook(self, is_last_joiner: bool) -> None:
        if self._stepped_by_join:
            self._run()
        else:
            self._thread.join()

    def _run(self) -> None:
        try:
            self._follower.follow_other_ranks()
        except BaseException as error:  # such as the exit after a SIGTERM
            self.error = error


def _with_followers(original: Callable[..., None]) -> Callable[..., None]:
    def exit_join(join: Join, kind: Any, error: Any, traceback: Any) -> None:
        joinables = private.shadowed_joinables(join) if kind is None else []
        size = dist.get_world_size(joinables[0].join_process_group) if joinables else 0
        present = list(followers) if size == dist.get_world_size() else []
        hooks = [_FollowerHook(follower, joinables) for follower in present]
        for hook in hooks:
            private.prepend_join_hook(join, hook)
        try:
            original(join, kind, error, traceback)
            for follower in present:
                follower.end_following()
        finally:  # the follower's error is the cause of any that the join has met
            if cause := next((hook.error for hook in hooks if hook.error), None):
                raise cause

    return exit_join


# Each of them is run in every join of all ranks.
followers = patching.Listeners[Follower]([patching.JOIN_EXIT(_with_followers)])
