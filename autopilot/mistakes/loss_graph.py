"""Reads the end of the loss's autograd graph, and measures how long that graph lives."""

import gc
import weakref
from collections.abc import Iterator

from torch import Tensor, nn
from torch.autograd.graph import Node

from autopilot._torch import private
from autopilot._torch.graph import graph_nodes, leaves, operands, operation, rescalings
from autopilot._torch.wrappers import named_modules
from autopilot.mistakes.base import LoopCheck, Measurement, Values
from autopilot.mistakes.lookup import user_line

_READ_GRAPHS = 4
_KEPT_UPDATES = 16

# The loss ends where a layer begins. What lies deeper, such as attention or a gate, is the model's.
_LAYERS = ("Addmm", "Mm", "Bmm", "Baddbmm", "Convolution", "Embedding", "Native", "Cudnn", "Mkldnn")
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "T", "Transpose"),
    *("Permute", "ToCopy", "Clone", "Alias", "Slice", "Select", "Index"),
)
_TAKES_LOGITS = {"LogSoftmax": "cross_entropy", "BinaryCrossEntropyWithLogits": "bce_with_logits"}
_SQUASHING = {"Softmax": nn.Softmax, "Sigmoid": nn.Sigmoid}
_PAIRED_LOSSES = ("MseLoss", "SmoothL1Loss", "HuberLoss")


def measure_loss_graph(loss: Tensor, model: nn.Module) -> Iterator[Measurement]:
    """Yields each pattern in the loss that is known to be a mistake."""
    for node in graph_nodes(loss, enter=lambda node: not operation(node).startswith(_LAYERS)):
        name = operation(node)
        if name in _TAKES_LOGITS and (squashing := operation(_source(node))) in _SQUASHING:
            modules = named_modules(model).items()
            names = [n for n, module in modules if isinstance(module, _SQUASHING[squashing])]
            last = names[-1:] if names[-1:] == list(named_modules(model))[-1:] else []
            found = {"activation": squashing.lower(), "loss": _TAKES_LOGITS[name], "names": last}
            yield {"kind": "activated_twice", **found}
        elif broadcast := _broadcast(node):
            yield {"kind": "broadcast", **broadcast}
    for node in list(rescalings(loss))[-1:]:
        given = operation(_source(node)) if operation(node).startswith("NllLoss") else ""
        if given in ("Softmax", "Addmm"):
            yield {"kind": "not_log_probabilities", "probabilities": given == "Softmax"}


def _source(node: Node) -> Node | None:
    """The operation whose values, perhaps rearranged, are the first input of `node`."""
    source = node.next_functions[0][0]
    while source is not None and operation(source) in _REARRANGING:
        source = source.next_functions[0][0]
    return source


def _broadcast(node: Node) -> Measurement | None:
    """The shapes, where `node` averages the errors of N outputs against all N targets."""
    if operation(node) in ("Mean", "Sum") and not private.output_shape(node):
        error = _source(node)
        if error is None or operation(error) not in ("Pow", "Abs", *_PAIRED_LOSSES):
            return None
        node = error if operation(error) in _PAIRED_LOSSES else _source(error) or error
    elif operation(node) not in _PAIRED_LOSSES or private.output_shape(node):
        return None
    # In a pairwise loss both sides have a gradient, or a dimension was added on purpose.
    if operation(node) not in ("Sub", *_PAIRED_LOSSES) or len(operands(node)) != 1:
        return None
    output = operands(node)[0]
    if operation(output) == "Expand":
        node, output = output, operands(output)[0]
    if operation(output) == "Unsqueeze" and operation(node) == "Sub":
        return None
    shape, result = private.output_shape(output), private.output_shape(node)
    rows = result[0] if result else 0
    if rows < 2 or result != (rows, rows) or shape not in ((rows,), (rows, 1)):
        return None
    # A parameter, or a mean over the batch, has no rows of its own.
    predicted = operation(output) != "Mean" and _follows_layer(output)
    return {"shape": list(shape), "rows": rows} if predicted else None


def _follows_layer(node: Node | None) -> bool:
    while node is not None and not operation(node).startswith(_LAYERS):
        node = next(iter(operands(node)), None)
    return node is not None


class _Witness:
    """Lives as long as the autograd node that it is attached to."""


class LossGraphCheck(LoopCheck):
    """Reads the first few losses' graphs, and counts the old ones that the loop still holds."""

    detector = "loss_misuse"

    def start(self) -> None:
        self._read = 0
        self._kinds: set[str] = set()
        self._witnesses: dict[int, weakref.ref[_Witness]] = {}  # of one loss in each update
        self._where: str | None = None

    def before_backward(self, loss: Tensor) -> None:
        self._where = user_line()
        for node in list(rescalings(loss))[-1:]:
            witness = node.metadata.setdefault("autopilot", _Witness())  # type: ignore[attr-defined]
            self._witnesses[self.updates] = weakref.ref(witness)
        self._read += 1
        if self._read > _READ_GRAPHS:
            return
        for measurement in measure_loss_graph(loss, self.objects.model):
            if measurement["kind"] not in self._kinds and self._trains(loss):
                self._kinds.add(measurement["kind"])
                self.report(**measurement, where=self._where)

    def after_read(self, values: Values) -> None:
        if self.updates < _READ_GRAPHS or (
            self._all_alive() and len(self._witnesses) < _KEPT_UPDATES
        ):
            return
        if self._all_alive():
            gc.collect()  # a reference cycle keeps a graph only until the next collection
            alive = sum(witness() is not None for witness in self._witnesses.values())
            self.report("graph_kept", alive=alive, updates=self.updates, where=self._where)
        self.sleep()

    def _all_alive(self) -> bool:
        alive = [witness() is not None for witness in self._witnesses.values()]
        return len(alive) >= self.updates - 1 and all(alive)

    def _trains(self, loss: Tensor) -> bool:
        return not set(map(id, leaves(loss))).isdisjoint(map(id, self.objects.optimized()))
