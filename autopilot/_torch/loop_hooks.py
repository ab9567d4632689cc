"""Process-wide hooks on the calls that a training loop makes itself: backward, scale and clip.

torch has no public hook for these, so its functions are replaced for as long as anyone listens.
torch's own code still computes every result, and only a listener's factor for a clip's limit
changes one. While `torch.compile` traces a replacement, it only calls the original.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from autopilot._torch import patching, private


class ClipCall(NamedTuple):
    """A call to `clip_grad_norm_`, `clip_grads_with_norm_` or `clip_grad_value_`."""

    parameters: list[Tensor]
    max_norm: float | None  # None unless it clips by the 2-norm
    total_norm: Tensor | None
    norms: dict[int, Tensor]  # each gradient's 2-norm, by the gradient's id, where it was taken


class LoopListener:
    """Hears of every outermost backward pass and every clip in the process, whoever's they are.

    Only a thread that has listeners of its own, as a parallel trial does, is not heard by others.
    A method that raises ends the subscription and calls `failed`; the loop never sees the error.
    """

    thread = 0  # the one that subscribed it
    muted: tuple[str, ...] = ()  # methods that have nothing to do, until `unmute`

    def loss_scaled(self, scaler: GradScaler, loss: Tensor, scaled: Tensor) -> None:
        """`scaler.scale(loss)` has returned `scaled`."""

    def before_backward(self, tensors: Sequence[Any]) -> None:
        """`tensors` are the roots, as given to `backward`. Their graph is still alive."""

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        """`gradients` are those that the pass began with: ones, unless the loop gave its own."""

    def backward_failed(self, tensors: Sequence[Any], error: Exception) -> bool:
        """The pass has raised. If a listener returns True, the loop does not see the error."""
        return False

    def before_clip(self, call: ClipCall) -> float | None:
        """May return a factor for the call's limit."""

    def after_clip(self, call: ClipCall) -> None:
        """The gradients have been clipped."""

    def failed(self, error: Exception) -> None:
        """One of the other methods has raised."""


# For each method, the listeners that override it, each with its own. Most calls so find nobody.
_hearing: dict[str, list[tuple["weakref.ref[LoopListener]", Callable[..., Any]]]] = {}
_METHODS = ("loss_scaled", "before_backward", "after_backward", "before_clip", "after_clip")
_threads: set[int] = set()  # that have listeners, if several do
_unheard_threads: set[int] = set()
backward_calls = 0  # made while anyone listened; cheaper to read than to listen for


class _LatestNorms(threading.local):
    """What this thread's latest `get_total_norm` measured, for the clip that follows it."""

    is_2_norm = True
    by_id: dict[int, Tensor] | None = None
    measuring = False


_latest = _LatestNorms()


def subscribe(listener: LoopListener) -> None:
    """Starts to call `listener`, which is held weakly. The first one installs the hooks."""
    listener.thread = threading.get_ident()
    _listeners.add(listener)


def unsubscribe(listener: LoopListener) -> None:
    """Stops calling `listener`. With the last one gone, torch's functions are put back."""
    _listeners.remove(listener)


def unmute(listener: LoopListener) -> None:
    """From now on, all of the listener's methods are called."""
    with _listeners.lock:
        listener.muted = ()
        _sort_by_method()


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """A context in which nobody hears of this thread's backward passes, which are autopilot's."""
    _unheard_threads.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _unheard_threads.discard(thread)


def listeners() -> list[LoopListener]:
    """Those that are subscribed now."""
    return list(_listeners)


def _sort_by_method() -> None:
    global _threads
    threads = {listener.thread for listener in _listeners}
    _threads = threads if len(threads) > 1 else set()
    for name in _METHODS:
        methods = ((listener, getattr(type(listener), name)) for listener in _listeners)
        _hearing[name] = [
            (weakref.ref(listener), method)
            for listener, method in methods
            if method is not getattr(LoopListener, name) and name not in listener.muted
        ]


@private.never_compile_below
def _notify(name: str, *args: Any) -> float:
    """Returns the product of the factors that the listeners return."""
    factor = 1.0
    for held, method in _hearing[name]:
        listener = held()
        if listener is None or (_threads and threading.get_ident() in _threads - {listener.thread}):
            continue
        try:
            factor *= method(listener, *args) or 1.0
        except Exception as error:
            unsubscribe(listener)
            listener.failed(error)
    return factor


@private.never_compile_below
def _is_taken_care_of(tensors: Any, error: Exception) -> bool:
    answers = [listener.backward_failed(tensors, error) for listener in listeners()]  # all are told
    return any(answers)


def _hook_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # `autograd.grad` comes this way too, and so do the inner passes of checkpointing.
        if torch.compiler.is_compiling() or not private.is_outer_backward(kwargs):
            return original(tensors, *args, **kwargs)
        if _unheard_threads and threading.get_ident() in _unheard_threads:
            return original(tensors, *args, **kwargs)
        global backward_calls
        backward_calls += 1
        _notify("before_backward", tensors)
        try:
            result = original(tensors, *args, **kwargs)
        except Exception as error:
            if not _is_taken_care_of(tensors, error):
                raise
            return ()
        _latest.by_id = None
        _notify("after_backward", tensors, args[0])
        return result

    return run_backward


def _hook_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if not torch.compiler.is_compiling() and scaled is not outputs:
            _notify("loss_scaled", self, outputs, scaled)
        return scaled

    return scale


def _hook_total_norm(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def get_total_norm(
        tensors: Tensor | Iterable[Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return original(tensors, norm_type, error_if_nonfinite, foreach)
        _latest.is_2_norm, _latest.by_id = norm_type == 2, {}
        _latest.measuring = _latest.is_2_norm
        try:
            with _listeners.lock:
                _EACH_NORM.apply()
            return original(tensors, norm_type, error_if_nonfinite, foreach)
        finally:
            _latest.measuring = False
            with _listeners.lock:
                _EACH_NORM.revert()

    return private.never_compile_below(get_total_norm)  # the compiler must not meet `_EACH_NORM`


def _hook_each_norm(original: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the norm of each gradient, which `get_total_norm` takes and does not hand out.

    After the clip it is too late: one NaN has then spread to every layer.
    """

    def foreach_norm(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        norms = original(tensors, *args, **kwargs)
        if _latest.measuring and _latest.by_id is not None:
            _latest.by_id.update(zip(map(id, tensors), norms, strict=True))
        return norms

    return foreach_norm


def _hook_clip_by_norm(original: Callable[..., None]) -> Callable[..., None]:
    def clip_grads_with_norm_(
        parameters: Tensor | Iterable[Tensor],
        max_norm: float,
        total_norm: Tensor,
        foreach: bool | None = None,
    ) -> None:
        if torch.compiler.is_compiling():
            return original(parameters, max_norm, total_norm, foreach)
        max_norm, norms, _latest.by_id = float(max_norm), _latest.by_id, None
        limit = max_norm if _latest.is_2_norm else None
        call = ClipCall(_listed(parameters), limit, total_norm, norms or {})
        original(call.parameters, max_norm * _notify("before_clip", call), total_norm, foreach)
        _notify("after_clip", call)
        return None

    return clip_grads_with_norm_


def _hook_clip_by_value(original: Callable[..., None]) -> Callable[..., None]:
    def clip_grad_value_(
        parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
    ) -> None:
        if torch.compiler.is_compiling():
            return original(parameters, clip_value, foreach)
        call = ClipCall(_listed(parameters), None, None, {})
        _notify("before_clip", call)
        original(call.parameters, clip_value, foreach)
        _notify("after_clip", call)
        return None

    return clip_grad_value_


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _uncompiled(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda original: private.never_compile(hook(original))


_PATCHES = [
    patching.BACKWARD(_uncompiled(_hook_backward)),
    patching.SCALE_LOSS(_uncompiled(_hook_scale)),
    patching.NORM_IN_CLIP(_hook_total_norm),
    patching.TOTAL_NORM(_hook_total_norm),
    patching.SCALING_IN_CLIP(_uncompiled(_hook_clip_by_norm)),
    patching.CLIP_WITH_NORM(_uncompiled(_hook_clip_by_norm)),
    patching.CLIP_BY_VALUE(_uncompiled(_hook_clip_by_value)),
]
_listeners = patching.Listeners[LoopListener](_PATCHES, _sort_by_method)
_EACH_NORM = patching.FOREACH_NORM(_hook_each_norm)  # only for the length of a `get_total_norm`
