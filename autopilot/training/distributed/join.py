"""Keeping a rank that has run out of batches in step with the others, under DDP's `join()`.

Such a rank waits in `Join.__exit__`, where torch answers the collectives of the ranks that still
train. Ours need an answer too. The waiting rank cannot know which of their passes end in an update,
so a thread takes part in each update that comes, until every rank has joined.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook

from autopilot.torch_utils import compat
from autopilot.torch_utils.patching import Patch


class Follower(Protocol):
    """A run that can take part in updates for which this rank has no batch."""

    def begin_following(self, joinables: list[Any]) -> bool:
        """Returns whether the join itself steps this run's optimizer, as it does ZeRO."""

    def follow_other_ranks(self) -> None:
        """Takes part in the other ranks' updates, and returns when all have joined."""

    def end_following(self) -> None:
        """The join is over, and has copied the weights of the last rank to finish to all."""


_followers: weakref.WeakSet[Follower] = weakref.WeakSet()


def register(follower: Follower) -> None:
    """Has `follower` run in each join of all ranks, until `unregister`."""
    _followers.add(follower)
    _patch.apply()


def unregister(follower: Follower) -> None:
    _followers.discard(follower)
    if not _followers:
        _patch.revert()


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
        joinables = compat.shadowed_joinables(join) if kind is None else []
        size = dist.get_world_size(joinables[0].join_process_group) if joinables else 0
        followers = list(_followers) if size == dist.get_world_size() else []
        hooks = [_FollowerHook(follower, joinables) for follower in followers]
        for hook in hooks:
            compat.prepend_join_hook(join, hook)
        try:
            original(join, kind, error, traceback)
            for follower in followers:
                follower.end_following()
        finally:  # the follower's error is the cause of any that the join has met
            if cause := next((hook.error for hook in hooks if hook.error), None):
                raise cause

    return exit_join


_patch = Patch(Join, "__exit__", _with_followers)
