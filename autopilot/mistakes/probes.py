"""Runs one of the loop's calls to the model again, on a few rows and with some inputs changed."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopilot._torch import private, rng
from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot._torch.tensors import children, map_tensors, size_of, tensors_in
from autopilot._torch.wrappers import named_modules
from autopilot.diagnostics.sandbox import call_sandbox
from autopilot.mistakes.loss_terms import Term, terms_of
from autopilot.mistakes.model_calls import FinishedCall

MAX_BYTES = 256 << 20  # of the kept inputs, of the buffers, and of a trace's activations
MAX_OUTPUT_BYTES = 1 << 30  # of one pass
MAX_SECONDS = 10.0  # in all the passes over one keeper's calls, after which no other begins
_MAX_CALLS = 3
_PLAIN_VALUES = (int, float, str, type(None), torch.dtype, torch.device)
_HARMLESS_HOOKS = ("torch.", "transformers.", "autopilot.")  # others may collect what they see

# Is shown each torch function's name, first tensor and results.
Observer = Callable[[str, Tensor | None, list[Tensor]], None]
Listener = Callable[[str, list[Tensor]], object]


class CannotProbe(Exception):
    """The call is too large or too slow to run again, or would leave a trace."""


@dataclass(slots=True)
class TimeSpent:
    """The time that passes have taken, which all the probes of a keeper's calls share."""

    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class KeptCall:
    """What a probe needs of a call. It holds on to no activation."""

    call: FinishedCall  # without its outputs
    shapes: list[torch.Size]  # of the outputs
    name: str  # of the module, in the model
    spent: TimeSpent
    terms: list[Term] = field(default_factory=list)


class CallKeeper:
    """Keeps the first training call to each module, and what the losses made of its outputs."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.kept: list[KeptCall] = []
        self._edges: list[dict[Any, int]] = []  # in the graph, of each call's outputs
        self._spent = TimeSpent()
        self._shared_rng: dict[nn.Module, dict[str, bytes]] = {}  # as each call began

    def begin_call(self, module: nn.Module, inputs: Any) -> None:
        """Comes before each `add_call`, where the calls are to be run again."""
        self._shared_rng[module] = rng.shared_states()

    def add_call(self, call: FinishedCall) -> None:
        if len(self.kept) == _MAX_CALLS or any(k.call.module is call.module for k in self.kept):
            return
        if (before := self._shared_rng.get(call.module)) and before != rng.shared_states():
            return  # a probe's draws from such a generator could not be taken back
        edges = {(t.grad_fn, t.output_nr): i for i, t in enumerate(call.outputs) if t.grad_fn}
        if edges and _is_plain(call.inputs) and size_of(tensors_in(call.inputs)) <= MAX_BYTES:
            names = {module: name for name, module in named_modules(self._model).items()}
            inputs = map_tensors(Tensor.detach, call.inputs)
            shapes = [tensor.shape for tensor in call.outputs]
            call = replace(call, inputs=inputs, outputs=[])
            self.kept.append(KeptCall(call, shapes, names[call.module], self._spent))
            self._edges.append(edges)

    def add_loss(self, loss: Tensor) -> None:
        for kept, edges in zip(self.kept, self._edges, strict=True):
            kept.terms.extend(term for term in terms_of(loss, edges) if term.output is not None)


def _is_plain(inputs: Any) -> bool:
    """Whether a copy of its tensors is a whole copy, which it is not with a cache or a graph."""
    if isinstance(inputs, Tensor):
        dense = inputs.layout == torch.strided and not inputs.is_nested
        return dense and type(inputs) in private.PLAIN_TYPES
    if (parts := children(inputs)) is not None:
        return all(map(_is_plain, parts.values()))
    return isinstance(inputs, _PLAIN_VALUES)


class Probe:
    """A call on the first `rows` of its `batch` rows, which lie along `axis`.

    Each pass starts from the same state and random numbers, and leaves no trace.
    """

    def __init__(self, kept: KeptCall, batch: int, rows: int, axis: int = 0) -> None:
        self.kept, self.module, self.rows = kept, kept.call.module, rows
        self.inputs = [_first_rows(t, batch, rows, axis) for t in tensors_in(kept.call.inputs)]
        self.half_precision = False  # whether any pass has computed in it
        self.own_terms: list[Term] = []  # the cross-entropies that the model itself computes
        if size_of(self.module.buffers()) > MAX_BYTES:  # each pass copies them to the host
            raise CannotProbe
        if 4 * sum(shape.numel() for shape in kept.shapes) * rows / batch > MAX_OUTPUT_BYTES:
            raise CannotProbe
        for module in self.module.modules():
            for hook in private.forward_hooks(module):
                if not str(hook.__module__).startswith(_HARMLESS_HOOKS):
                    raise CannotProbe

    def run(
        self,
        changed: Mapping[int, Tensor] | None = None,
        observer: Observer | None = None,
        training: bool = False,
    ) -> list[Tensor]:
        """The outputs, with `changed` in the place of some of `inputs`.

        They are followed by the scores in each of `own_terms`. The pass is in evaluation mode; with
        `training`, every layer but BatchNorm keeps the mode that it has.
        """
        if self.kept.spent.seconds > MAX_SECONDS:
            raise CannotProbe
        began = time.monotonic()
        try:
            return self._run(changed, observer, training)
        except RuntimeError as error:
            if is_out_of_memory(error):  # so that no caller tries again with more rows
                raise CannotProbe from None
            raise
        finally:
            self.kept.spent.seconds += time.monotonic() - began

    def _run(
        self, changed: Mapping[int, Tensor] | None, observer: Observer | None, training: bool
    ) -> list[Tensor]:
        inputs, places = dict(enumerate(self.inputs)) | dict(changed or {}), count()
        args, kwargs = map_tensors(lambda _: inputs[next(places)].clone(), self.kept.call.inputs)
        with ExitStack() as undo:
            undo.enter_context(call_sandbox(self.module, strict=True))
            for module in self.module.modules():  # `eval` may do more, such as merge an adapter
                if not private.PLAIN_TYPES.issuperset(map(type, module.parameters(recurse=False))):
                    continue  # a quantized layer may repack its weights for inference
                module.training &= training and not isinstance(module, private.BatchNorm)
            for device, dtype in self.kept.call.autocast.items():
                undo.enter_context(torch.autocast(device, dtype))
            with torch.no_grad(), _Functions(self, observer, undo) as seen:
                outputs = tensors_in(self.module(*args, **kwargs))
        self.own_terms = [
            Term(targets, scores.shape[1], ignored, len(outputs) + index)
            for index, (scores, targets, ignored) in enumerate(seen.losses)
        ]
        return outputs + [scores for scores, _, _ in seen.losses]

    @contextlib.contextmanager
    def hooked(self, enter: Listener, leave: Listener) -> Iterator[None]:
        """A context in which each module tells its name, with its inputs and then its outputs."""
        with ExitStack() as hooks:
            for own, module in named_modules(self.module).items():
                name = f"{self.kept.name}.{own}".strip(".")
                before, after = partial(_tell_inputs, enter, name), partial(_tell, leave, name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            yield


def _tell_inputs(listener: Listener, name: str, module: nn.Module, *given: Any) -> None:
    listener(name, tensors_in(given))


def _tell(listener: Listener, name: str, module: nn.Module, args: Any, output: Any) -> None:
    listener(name, tensors_in(output))


def _first_rows(tensor: Tensor, batch: int, rows: int, axis: int) -> Tensor:
    """A recurrent state has its rows second, even beside inputs that have them first."""
    for dim in (axis, 1 - axis):
        if tensor.shape[dim : dim + 1] == (batch,):
            return tensor.narrow(dim, 0, rows)
    return tensor


class _Functions(TorchFunctionMode):
    """Follows a pass. It also keeps attention off the fused path, which training does not take."""

    def __init__(self, probe: Probe, observer: Observer | None, undo: ExitStack) -> None:
        super().__init__()
        self._probe, self._observer, self._undo = probe, observer, undo
        self.losses: list[tuple[Tensor, Tensor, int]] = []  # scores, targets, and the ignored one

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if generator := kwargs.get("generator"):
            self._undo.callback(generator.set_state, generator.get_state())
        result = func(*args, **kwargs)
        if func in (F.cross_entropy, F.nll_loss) and args[0].ndim > args[1].ndim > 0:
            self.losses.append((args[0], args[1], kwargs["ignore_index"]))
        if isinstance(result, Tensor) and result.is_floating_point():
            self._probe.half_precision |= result.element_size() < 4
        if self._observer:
            first = next(iter(tensors_in(args)), None)
            self._observer(getattr(func, "__name__", ""), first, tensors_in(result))
        return result


class Comparison:
    """Keeps the tensors of a first pass, and says where those of a later one differ."""

    def __init__(self) -> None:
        self._first: list[Tensor] = []
        self._bytes = 0
        self._later: Iterator[Tensor] | None = None

    def begin_again(self) -> None:
        self._later = iter(self._first)

    def differs(self, tensor: Tensor) -> Tensor | None:
        """None in the first pass, past the limit of memory, and once the passes take two paths."""
        if self._later is None:
            self._bytes += tensor.nbytes
            if self._bytes <= MAX_BYTES:
                self._first.append(tensor.clone())
            return None
        first = next(self._later, None)
        if first is None or first.shape != tensor.shape:
            self._later = iter(())
            return None
        return (first != tensor) & ~first.isnan()


def distance(one: Tensor, other: Tensor) -> Tensor:
    """The Euclidean distance between each row of `one` and the same row of `other`."""
    return (one.float() - other.float()).reshape(len(one), -1).square().sum(1).sqrt()
