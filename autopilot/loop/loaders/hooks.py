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
from autopilot.loop.loaders.passes import Loader, LoaderPass
from autopilot.loop.loaders.reading import Key
from autopilot.loop.loaders.tasks import FETCH_PATCHES
from autopilot.records import DataFault

if TYPE_CHECKING:
    from autopilot.loop.loaders.data_errors import DataErrors

_PASS = "autopilot_pass"  # its attribute on torch's iterator


class Loaders:
    """The loaders of the process, and the runs that answer for them, which it holds weakly."""

    def __init__(self) -> None:
        self.has_left_out = False  # whether any run has left a sample out
        self.latest: Loader | None = None  # that gave a batch while gradients were on
        self._runs: list[weakref.ref[DataErrors]] = []
        self._by_sampler = WeakIdKeyDictionary()  # an iterator does not know its loader
        self._passes: weakref.WeakSet[LoaderPass] = weakref.WeakSet()
        self._lock = threading.RLock()

    def subscribe(self, run: "DataErrors") -> None:
        with self._lock:
            self._runs = [*self._runs, weakref.ref(run, lambda _: self.unsubscribe(None))]
            for patch in (*_PATCHES, _HAND_OUT):
                patch.apply()

    def unsubscribe(self, run: "DataErrors | None") -> None:
        with self._lock:
            self._runs = [held for held in self._runs if held() not in (run, None)]
            if not any(one.is_open_run for one in self.runs()):
                for loader in self.loaders():
                    loader.recent.clear()
                self.latest = None
            if self._runs:
                return
            self.has_left_out = False
            for patch in _PATCHES:
                patch.revert()
            # A batch that is on its way may lack a sample, whose error must then be raised.
            if not any(one.pool and one.pool.tasks for one in self._passes):
                _HAND_OUT.revert()

    def runs(self) -> list["DataErrors"]:
        return [run for held in self._runs if (run := held())]

    def run(self) -> "DataErrors | None":
        """The newest run that trains on this thread, or else the newest."""
        if len(self._runs) == 1:
            return self._runs[0]()
        thread, runs = threading.get_ident(), reversed(self.runs())
        return max(runs, key=lambda run: (run.is_open_run, run.thread == thread), default=None)

    def loaders(self) -> list[Loader]:
        return list({*self._by_sampler.values(), *filter(None, [self.latest])})

    def left_out_of(self, loader: Loader) -> dict[Key, DataFault]:
        """By any run, since the optimizers of a GAN may have one each."""
        first, *others = [run.left_out_of(loader) for run in self.runs()]
        return {k: v for one in (*others, first) for k, v in one.items()} if others else first

    def note_left_out(self) -> None:
        self.has_left_out = True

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
        self._lock = threading.RLock()
        # A forked child must not free the parent's pinned or shared memory.
        self._inherited = [list(loader.recent) for loader in self.loaders()]
        workers.forget_pools()


LOADERS = Loaders()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOADERS._leave_to_parent)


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
