"""The process-wide hooks on every DataLoader's iterator, which are on while a run listens."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.weak import WeakIdKeyDictionary

from autopilot._torch import loader_private as private
from autopilot._torch import patching
from autopilot.loop.loaders import workers
from autopilot.loop.loaders.loader import Loader
from autopilot.loop.loaders.passes import LoaderPass
from autopilot.loop.loaders.reading import Key
from autopilot.loop.loaders.tasks import FETCH_PATCHES
from autopilot.records import DataFault

if TYPE_CHECKING:
    from autopilot.loop.loaders.data_errors import DataErrors

_PASS = "autopilot_pass"  # its attribute on torch's iterator


class Loaders:
    """The loaders of the process, and the runs that answer for them, which it holds weakly."""

    def __init__(self) -> None:
        self.latest: Loader | None = None  # that gave a batch while gradients were on
        self.runs: patching.Listeners[DataErrors] = patching.Listeners(_PATCHES, self._runs_changed)
        self._by_sampler = WeakIdKeyDictionary()  # an iterator does not know its loader
        self._passes: weakref.WeakSet[LoaderPass] = weakref.WeakSet()

    def _runs_changed(self) -> None:
        if not any(run.is_open_run for run in self.runs):
            for loader in self.loaders():
                loader.recent.clear()
            self.latest = None
        # A batch that is on its way may lack a sample, whose error must then be raised.
        if self.runs.held or any(one.pool and one.pool.tasks for one in self._passes):
            _HAND_OUT.apply()
        else:
            _HAND_OUT.revert()

    def run(self) -> "DataErrors | None":
        """The newest run that trains on this thread, or else the newest."""
        if len(held := self.runs.held) == 1:
            return held[0]()
        thread, runs = threading.get_ident(), reversed(list(self.runs))
        return max(runs, key=lambda run: (run.is_open_run, run.thread == thread), default=None)

    def loaders(self) -> list[Loader]:
        return list({*self._by_sampler.values(), *filter(None, [self.latest])})

    def left_out_of(self, loader: Loader) -> dict[Key, DataFault]:
        """What any run has left out, since the optimizers of a GAN may have one each."""
        first, *others = [run.left_out_of(loader) for run in self.runs]
        return {k: v for one in (*others, first) for k, v in one.items()} if others else first

    def adopt(self, iterator: Any) -> LoaderPass | None:
        """Begins to follow an iterator, which may be under way already."""
        if not (private.is_served(iterator) and (run := self.run()) and run.is_on()):
            return None
        sampler = private.index_sampler(iterator)
        try:
            if (loader := self._by_sampler.get(sampler)) is None:
                loader = self._by_sampler[sampler] = Loader(iterator)
        except TypeError:  # a plain list cannot be held weakly
            loader = Loader(iterator)
        followed = vars(iterator)[_PASS] = LoaderPass(iterator, loader, self, run)
        self._passes.add(followed)
        return followed

    def _leave_to_parent(self) -> None:
        self.runs.lock = threading.RLock()
        # A forked child must not free the parent's pinned or shared memory.
        self._inherited = [list(loader.recent) for loader in self.loaders()]
        workers.forget_pools()


def _hook_next_index(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def next_index(iterator: Any) -> Any:
        followed = vars(iterator).get(_PASS) or LOADERS.adopt(iterator)
        index, run = original(iterator), LOADERS.run()
        return followed.ask(iterator, index, run) if followed and run else index

    return next_index


def _hook_next(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def __next__(iterator: Any) -> Any:
        followed = vars(iterator).get(_PASS) or LOADERS.adopt(iterator)
        return original(iterator) if followed is None else followed.next_batch(iterator, original)

    return __next__


_HAND_OUT = patching.NEXT_BATCH(_hook_next)
_PATCHES = (*FETCH_PATCHES, patching.NEXT_INDEX(_hook_next_index), workers.CHILD_SIGNAL_PATCH)

LOADERS = Loaders()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOADERS._leave_to_parent)
