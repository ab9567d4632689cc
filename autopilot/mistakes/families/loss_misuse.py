"""Mistakes in how the loss is computed or kept, which show in its autograd graph."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from autopilot._torch.user_code import user_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import LoopCheck, Measurement, Mistake, MistakeDetector, Values, named
from autopilot.mistakes.lazy import graph, loss_terms, private, torch, wrappers

_READ_GRAPHS = 4
_KEPT_UPDATES = 16  # in a row; fewer may be a logging interval

_TAKES_LOGITS = {"LogSoftmax": "cross_entropy", "BinaryCrossEntropyWithLogits": "bce_with_logits"}
_SQUASHING = ("Softmax", "Sigmoid")  # the names of both the operations and their modules
_AROUND_SOFTMAX = ("Log", "Add", "Clamp", "ClampMin")  # as in log(p + epsilon)


@dataclass
class ActivatedTwice(Measurement):
    """A softmax or sigmoid feeds a loss that takes logits."""

    kind = "activated_twice"
    activation: str
    loss: str
    names: list[str]  # the model's last module, if it is that activation

    def judge(self) -> Mistake:
        first, second = self.activation, "softmax" if self.loss == "cross_entropy" else "sigmoid"
        source = f" in {named(self.names)}" if self.names else ""
        return Mistake(
            f"the output goes through {first}{source}, and the loss applies {second}"
            + " again" * (first == second),
            f"Give the loss raw logits: remove that {first}.",
        )


@dataclass
class NotLogProbabilities(Measurement):
    """`nll_loss` gets the output of a softmax, or of a linear layer."""

    kind = "not_log_probabilities"
    probabilities: bool

    def judge(self) -> Mistake:
        given = "probabilities" if self.probabilities else "raw scores"
        return Mistake(
            f"nll_loss is given {given}, not log-probabilities",
            "Use cross_entropy on the raw scores, or apply log_softmax to them first.",
        )


@dataclass
class WrongDimension(Measurement):
    """`nll_loss` gets values that are normalised over another dimension than its classes."""

    kind = "wrong_dimension"
    shape: list[int]
    dim: int
    classes: int

    def judge(self) -> Mistake:
        return Mistake(
            f"nll_loss is given values of shape {tuple(self.shape)} that are normalised over "
            f"dimension {self.dim}, not over the {self.classes} classes",
            f"Apply log_softmax with dim={self.shape.index(self.classes)}.",
        )


@dataclass
class Broadcast(Measurement):
    """The loss averages the errors of N outputs against all N targets."""

    kind = "broadcast"
    shape: list[int]
    rows: int

    def judge(self) -> Mistake:
        return Mistake(
            f"an output of shape {tuple(self.shape)} is broadcast against its target to "
            f"({self.rows}, {self.rows}), so every output is compared with every target",
            "Give the output and the target the same shape, with squeeze(-1) on the column.",
        )


@dataclass
class GraphKept(Measurement):
    """How many of the sampled updates' graphs are still alive."""

    kind = "graph_kept"
    alive: int
    updates: int

    def judge(self) -> Mistake | None:
        if self.alive < _KEPT_UPDATES:
            return None
        return Mistake(
            f"the loop still holds the autograd graphs of its last {self.alive} losses",
            "Add up or store loss.item() or loss.detach(), not the loss itself.",
        )


def measure_loss_graph(loss: torch.Tensor, model: torch.nn.Module) -> Iterator[Measurement]:
    """Yields each pattern in the loss that is known to be a mistake."""
    for node in loss_terms.loss_nodes(loss):
        name = graph.operation(node)
        if name in _TAKES_LOGITS and (squashing := _fed_by(node)) in _SQUASHING:
            last, module = wrappers.named_modules(model).popitem()
            names = [last] if isinstance(module, getattr(torch.nn, squashing)) else []
            yield ActivatedTwice(squashing.lower(), _TAKES_LOGITS[name], names)
        elif name.startswith("NllLoss") and (wrong := _wrong_dimension(node)):
            yield wrong
        elif broadcast := _broadcast(node):
            yield broadcast
    for node in list(graph.rescalings(loss))[-1:]:
        is_nll = graph.operation(node).startswith("NllLoss")
        if is_nll and (given := _fed_by(node)) in ("Softmax", "Addmm"):
            yield NotLogProbabilities(probabilities=given == "Softmax")


def _fed_by(node: torch.autograd.graph.Node) -> str:
    return graph.operation(loss_terms.source_of(node))


def _wrong_dimension(node: torch.autograd.graph.Node) -> WrongDimension | None:
    """Where the batch is as large as the classes are many, as in CLIP, either may be meant."""
    softmax = loss_terms.source_of(node)
    while softmax is not None and graph.operation(softmax) in _AROUND_SOFTMAX:
        if len(graph.operands(softmax)) > 1:  # a mixture
            return None
        softmax = loss_terms.source_of(softmax)
    if softmax is None or graph.operation(softmax) not in ("Softmax", "LogSoftmax"):
        return None
    shape, classes = private.output_shape(softmax), loss_terms.classes_of(node)
    dim = (private.saved_number(softmax, "dim") or 0) % len(shape)
    if classes in shape and shape[dim] != classes:
        return WrongDimension(list(shape), dim, classes)
    return None


def _broadcast(node: torch.autograd.graph.Node) -> Broadcast | None:
    operation, regressions = graph.operation, loss_terms.REGRESSIONS
    if operation(node) not in ("Mean", "Sum", *regressions) or private.output_shape(node):
        return None
    if operation(node) not in regressions:  # the errors are reduced by hand
        if _fed_by(node) not in ("Pow", "Abs", *regressions):
            return None
        error = loss_terms.source_of(node) or node
        node = error if operation(error) in regressions else loss_terms.source_of(error) or error
    # In a pairwise loss both sides have a gradient, or a dimension was added on purpose.
    if operation(node) not in ("Sub", *regressions) or len(graph.operands(node)) != 1:
        return None
    output = graph.operands(node)[0]
    if operation(output) == "Expand":
        node, output = output, graph.operands(output)[0]
    if operation(output) == "Unsqueeze" and operation(node) == "Sub":
        return None
    shape, result = private.output_shape(output), private.output_shape(node)
    rows = result[0] if result else 0
    if rows < 2 or result != (rows, rows) or shape not in ((rows,), (rows, 1)):
        return None
    # A parameter, or a mean over the batch, has no rows of its own.
    predicted = operation(output) != "Mean" and _follows_layer(output)
    return Broadcast(list(shape), rows) if predicted else None


def _follows_layer(node: torch.autograd.graph.Node | None) -> bool:
    while node is not None and not graph.operation(node).startswith(loss_terms.LAYERS):
        node = next(iter(graph.operands(node)), None)
    return node is not None


class _Witness:
    """Lives as long as the autograd node that it is attached to."""


class LossGraphCheck(LoopCheck):
    """Reads the first few losses' graphs, and counts the old ones that the loop still holds."""

    def start(self) -> None:
        self._read = 0
        self._kinds: set[str] = set()
        self._witnesses: dict[int, weakref.ref[_Witness]] = {}  # of one loss in each update

    def before_backward(self, loss: torch.Tensor) -> None:
        self.where = user_line()
        for node in list(graph.rescalings(loss))[-1:]:
            witness = node.metadata.setdefault("autopilot", _Witness())  # type: ignore[attr-defined]
            self._witnesses[self.updates] = weakref.ref(witness)
        self._read += 1
        if self._read > _READ_GRAPHS:
            return
        for measurement in measure_loss_graph(loss, self.objects.model):
            if measurement.kind not in self._kinds and self._trains(loss):
                self._kinds.add(measurement.kind)
                self.report(measurement)

    def after_read(self, values: Values) -> None:
        if self.updates < _READ_GRAPHS or (
            self._all_alive() and len(self._witnesses) < _KEPT_UPDATES
        ):
            return
        if self._all_alive():
            gc.collect()  # a reference cycle keeps a graph only until the next collection
            alive = sum(witness() is not None for witness in self._witnesses.values())
            self.report(GraphKept(alive, self.updates))
        self.sleep()

    def _all_alive(self) -> bool:
        alive = [witness() is not None for witness in self._witnesses.values()]
        return len(alive) >= self.updates - 1 and all(alive)

    def _trains(self, loss: torch.Tensor) -> bool:
        return not set(map(id, graph.leaves(loss))).isdisjoint(map(id, self.objects.optimized()))


@register
class LossMisuse(MistakeDetector):
    """The loss's autograd graph has a pattern that is known to be wrong.

    A softmax or sigmoid feeds a loss that takes logits (`activated_twice`), `nll_loss` gets no
    log-probabilities (`not_log_probabilities`) or those of another dimension (`wrong_dimension`),
    N outputs are compared with all N targets (`broadcast`), or the loop keeps every loss's graph
    (`graph_kept`).

    It cannot see the operations inside a compiled graph.
    """

    name = "loss_misuse"
    checks = (LossGraphCheck,)
    kinds = (ActivatedTwice, NotLogProbabilities, WrongDimension, Broadcast, GraphKept)
