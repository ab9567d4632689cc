"""Replaces an attribute of another library for a while, and lists what is replaced in torch.

docs/architecture.md has a table of all patches, with why each is needed. `autopilot run` imports
this module before the script has imported torch, so torch's objects are given by their names.
"""

import contextlib
import functools
import pkgutil
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, Generic, Literal, TypeVar

Warn = Callable[[str, Literal["patch"] | None], None]

Listener = TypeVar("Listener")

_ABSENT = object()

_failed: dict["Patch", tuple[str, bool]] = {}  # still wanted; with the arguments of `warn_runs`
_reporters: list["weakref.WeakMethod[Warn]"] = []


class Patch:
    """Puts `wrapper(original)` in the place of `owner.name`, from `apply` to `revert`, or for a
    `with` block. Where there is no such name, it changes nothing, and the runs are told.

    Args:
        owner: a module, a class or an instance, or the dotted name of a module or a class.
        loses: what happens without the patch, for the warning. None where nothing is lost.
        protects: whether a run without the patch is partly unprotected.
    """

    def __init__(
        self,
        owner: object,
        name: str,
        wrapper: Callable[[Any], Any],
        loses: str | None = "autopilot cannot follow that part of the run",
        protects: bool = True,
    ) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._loses, self._protects = loses, protects
        self._shadowed: Any = _ABSENT  # the owner's own attribute, unless it inherits the name
        self._replacement: Any = _ABSENT

    def apply(self) -> None:
        if self._replacement is not _ABSENT:
            return
        try:
            if isinstance(self._owner, str):
                self._owner = pkgutil.resolve_name(self._owner)
            original = getattr(self._owner, self._name)
        except (ImportError, AttributeError):
            self._fail()
            return
        self._shadowed = vars(self._owner).get(self._name, _ABSENT)
        self._replacement = self._wrapper(original)
        if isinstance(self._owner, type | ModuleType):  # so that `inspect` finds the original
            functools.update_wrapper(self._replacement, original, ("__doc__",), ())
        self._set(self._replacement)

    def revert(self) -> None:
        """Where someone else has wrapped the replacement since, it stays in their chain."""
        # From the owner's own table, since a descriptor answers for itself.
        if getattr(self._owner, "__dict__", {}).get(self._name, _ABSENT) is self._replacement:
            self.__exit__()

    def __enter__(self) -> None:
        self.apply()

    def __exit__(self, *error: object) -> None:
        _failed.pop(self, None)
        if self._replacement is _ABSENT:
            return
        self._set(self._shadowed)
        self._replacement = self._shadowed = _ABSENT

    def _set(self, value: Any) -> None:
        """An instance's `__setattr__` is passed by, since a wrapper's may set the inner model's."""
        owner, name = self._owner, self._name
        if not isinstance(owner, type):
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value
        elif value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)

    def _fail(self) -> None:
        if not self._loses or self in _failed:
            return
        owner = self._owner
        if not isinstance(owner, str):
            owner = getattr(owner, "__name__", type(owner).__name__)
        missing = f"{owner}.{self._name} is missing from the installed release"
        _failed[self] = f"{missing}, so {self._loses}; upgrade torch-autopilot", self._protects
        warn_runs(*_failed[self])


def around(stand_in: Callable[..., Any], *first: Any) -> Callable[[Any], Any]:
    """The wrapper for an instance's method that calls `stand_in(*first, original, ...)`."""
    return lambda original: functools.partial(stand_in, *first, original)


class Listeners(Generic[Listener]):
    """Those who hear of some `patches`, which are in place for as long as anyone does.

    They are held weakly, so that a run that is dropped without `close` is freed.
    """

    def __init__(
        self, patches: Iterable[Patch] = (), on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.held: tuple[weakref.ref[Listener], ...] = ()  # the oldest first
        self.lock = threading.RLock()
        self._patches, self._on_change = list(patches), on_change

    def __iter__(self) -> Iterator[Listener]:
        return (listener for held in self.held if (listener := held()) is not None)

    def add(self, listener: Listener) -> None:
        with self.lock:
            if not any(held() is listener for held in self.held):
                self.held = (*self.held, weakref.ref(listener, lambda _: self.remove(None)))
            self._on_change()
            for patch in self._patches:
                patch.apply()

    def remove(self, listener: Listener | None) -> None:
        with self.lock:
            self.held = tuple(held for held in self.held if held() not in (listener, None))
            self._on_change()
            for patch in () if self.held else self._patches:
                patch.revert()


def warn_runs(message: str, protects: bool) -> None:
    """Tells each open run of a patch that cannot be applied. A run says each message once."""
    for reporter in list(_reporters):
        if warn := reporter():
            warn(message, "patch" if protects else None)


def report_failures(warn: Warn) -> None:
    """Tells a run's `warn` method, which is held weakly, of each patch that has failed or fails."""
    _reporters.append(weakref.WeakMethod(warn, _forget))
    for message, protects in list(_failed.values()):
        warn(message, "patch" if protects else None)


def stop_reporting(warn: Warn) -> None:
    _forget(weakref.WeakMethod(warn))


def _forget(reporter: "weakref.WeakMethod[Warn]") -> None:
    with contextlib.suppress(ValueError):
        _reporters.remove(reporter)


def _patch_of(
    owner: str, name: str, loses: str | None, protects: bool = True
) -> Callable[[Callable[[Any], Any]], Patch]:
    return lambda wrapper: Patch(owner, name, wrapper, loses, protects)


# Each process-wide patch of torch. Call one with its wrapper to get the `Patch`.

BACKWARD = _patch_of(
    "torch.autograd",
    "_engine_run_backward",
    "backward passes go unseen, and the loss is judged only if the loop reports it",
)
SCALE_LOSS = _patch_of(
    "torch.amp.GradScaler",
    "scale",
    "a GradScaler goes unseen unless it is given to wrap",
)

_NO_CLIP = "the loop's clip goes unseen, and may hide exploding gradients"
_NO_NORM = "the loop's clip is taken to be by the 2-norm"
# `clip_grad_norm_` looks up its two halves at each call, so it is seen however it was imported.
NORM_IN_CLIP = _patch_of("torch.nn.utils.clip_grad", "_get_total_norm", _NO_NORM, protects=False)
SCALING_IN_CLIP = _patch_of("torch.nn.utils.clip_grad", "_clip_grads_with_norm_", _NO_CLIP)
TOTAL_NORM = _patch_of("torch.nn.utils", "get_total_norm", _NO_NORM, protects=False)
CLIP_WITH_NORM = _patch_of("torch.nn.utils", "clip_grads_with_norm_", _NO_CLIP)
CLIP_BY_VALUE = _patch_of("torch.nn.utils", "clip_grad_value_", _NO_CLIP)
FOREACH_NORM = _patch_of("torch", "_foreach_norm", None)  # it saves a walk over the gradients

_NO_WRITES = "a rollback may undo what the script writes to the weights through it"
TENSOR_DATA = _patch_of("torch.Tensor", "data", _NO_WRITES)
TENSOR_NUMPY = _patch_of("torch.Tensor", "numpy", _NO_WRITES)

LOAD_STATE_DICT = _patch_of(
    "torch.nn.Module", "load_state_dict", "a load that matches no key goes unseen", protects=False
)

JOIN_EXIT = _patch_of(
    "torch.distributed.algorithms.Join",
    "__exit__",
    "a rank that has run out of batches leaves the others waiting",
)
DDP_FORWARD = _patch_of(
    "torch.nn.parallel.DistributedDataParallel",
    "forward",
    "one rank cannot test or diagnose the model alone",
)

_NO_DATA = "an unreadable sample or a lost worker ends the run"
_LOADER = "torch.utils.data.dataloader._BaseDataLoaderIter"
NEXT_BATCH = _patch_of(_LOADER, "__next__", _NO_DATA)
NEXT_INDEX = _patch_of(_LOADER, "_next_index", _NO_DATA)
FETCH_SAMPLES = _patch_of("torch.utils.data._utils.fetch._MapDatasetFetcher", "fetch", _NO_DATA)
FETCH_STREAM = _patch_of("torch.utils.data._utils.fetch._IterableDatasetFetcher", "fetch", _NO_DATA)
WORKER_DEATH = _patch_of(
    "torch.utils.data._utils.signal_handling", "_error_if_any_worker_fails", _NO_DATA
)

# Only under `autopilot run`.
BUILD_OPTIMIZER = _patch_of("torch.optim.Optimizer", "__init__", "no optimizer is found")
UNPICKLE_OPTIMIZER = _patch_of(
    "torch.optim.Optimizer", "__setstate__", "a copied or unpickled optimizer may go unfound"
)
SCALER_STEP = _patch_of(
    "torch.amp.GradScaler", "step", "a run opens only at the first update that does not overflow"
)
COUNT_BACKWARD = _patch_of("torch.autograd", "backward", None)  # it only serves a notice
BINARY_CROSS_ENTROPY = _patch_of(
    "torch.nn.functional", "binary_cross_entropy", "a NaN in that loss ends the script"
)
DESTROY_PROCESS_GROUP = _patch_of(
    "torch.distributed",
    "destroy_process_group",
    "the ranks cannot judge their last validation",
    protects=False,
)
