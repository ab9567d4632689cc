"""Reads the graph of the first losses: what a guess would score, and whether the objective moves.

A flat loss alone cannot tell a model that never learned from one that was trained already.
"""

import math
import statistics
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from autopilot._torch import loop_hooks, private
from autopilot._torch.graph import graph_nodes, leaves, operands, operation
from autopilot._torch.wrappers import members_of
from autopilot.records import Observation
from autopilot.state.objects import TrainingObjects

_CHANCE_UPDATES = 8  # enough for a generator to get its turn among a critic's updates
_MOST_PASSES = 256  # in case updates are rare
_LAYERS = ("Addmm", "Mm", "Bmm", "Convolution")
_LINEAR = ("Add", "Sub", "Neg", "Mean", "Sum", "Mul", "Div", "ToCopy")
_MOST_NODES = 32  # between a cross-entropy's softmax and the loss
_AGREEMENT = 0.03  # estimates that differ by more come from a loss with other terms


@dataclass(slots=True)
class _Pass:
    """One backward pass through a cross-entropy."""

    loss: Tensor
    classes: int
    sign: float = -1.0  # with which the hooked node's output enters the loss
    weight: Tensor | None = None  # the sum of the factors on its rows' log-probabilities

    @private.never_compile_below  # `backward` may be called from compiled code
    def note_weight(self, gradients: Sequence[Tensor | None]) -> None:
        if type(gradient := gradients[0]) is Tensor:
            self.weight = self.sign * gradient.detach().sum(dtype=torch.float32)


class ChanceLoss(loop_hooks.LoopListener):
    """Listens to the first backward passes, and then leaves the loop alone.

    A cross-entropy is a weighted sum of log-probabilities, each of which is -log(classes) for a
    guess. The gradient at the softmax gives the weights, whatever the reduction or the loss scale.
    `latest` returns the newest step, whose loss sets the scale on which the result is given.
    """

    def __init__(self, objects: TrainingObjects, latest: Callable[[], Observation | None]) -> None:
        # Only ids are kept, so that a model that is dropped can be freed.
        groups = members_of(objects.optimizer)[0].param_groups
        self._own = {id(parameter) for group in groups for parameter in group["params"]}
        self._sharded = objects.sharded  # a pass then reaches stand-ins for the parameters
        self._maximizes = any(group.get("maximize") for group in groups)
        self._latest = latest
        self._step: Observation | None = None
        self._foreign: set[int] | None = None  # others' parameters that the latest pass reached
        self._passes: list[_Pass | None] = []  # since the last update
        self._updates: list[tuple[float, list[_Pass | None]]] = []  # each with its recorded loss
        self._seen = 0
        self._objectives = 1
        self._moves = False
        self._pushes: list[Tensor] = []  # whether a pass moved its picked values both ways
        loop_hooks.subscribe(self)
        # Its result outlives a run that is dropped, but its hooks must not.
        self._unsubscribe = weakref.finalize(objects.optimizer, loop_hooks.unsubscribe, self)

    def close(self) -> None:
        self._unsubscribe()

    @property
    def objective_moves(self) -> bool:
        """Whether networks are trained in turn, or an agent learns to act."""
        self._moves, self._pushes = self._moves or any(self._pushes), []
        return self._moves

    def result(self) -> tuple[float, int]:
        """The loss of a guess, and 2 objectives if networks are trained in turn, else 1."""
        return math.nan if self._maximizes else self._chance(), self._objectives

    def _chance(self) -> float:
        """NaN unless the loss is one plain cross-entropy."""
        estimates = [_estimate(*update) for update in self._updates]
        estimates = [one for one in estimates if 0 < one < math.inf]
        if len(estimates) < _CHANCE_UPDATES // 2:
            return math.nan
        middle = statistics.median(estimates)
        scatter = statistics.median(abs(one - middle) for one in estimates)
        return middle if scatter <= _AGREEMENT * middle else math.nan

    def before_backward(self, tensors: Sequence[Any]) -> None:
        if (step := self._latest()) is not self._step:
            if step is not None and self._passes:
                self._updates.append((step.metrics.get("loss", math.nan), self._passes))
            self._step, self._passes = step, []
        self._seen += 1
        if len(self._updates) >= _CHANCE_UPDATES or self._seen > _MOST_PASSES:
            self.close()
        elif isinstance(loss := next(iter(tensors), None), Tensor):
            reached = {id(leaf) for leaf in leaves(loss) if isinstance(leaf, nn.Parameter)}
            # Our own may differ from pass to pass, as where experts are routed.
            foreign = reached - self._own
            if self._foreign not in (None, foreign):
                self._objectives = 2
            is_anothers = bool(foreign) and foreign == reached and not self._sharded
            in_turn = self._objectives > 1 or is_anothers
            self._moves |= in_turn or self._scores_actions(loss)
            self._foreign = foreign
            self._passes.append(_follow_cross_entropy(loss) or _follow_logsumexp(loss))

    def failed(self, error: Exception) -> None:
        self._updates = []

    def _scores_actions(self, loss: Tensor) -> bool:
        """Whether it picks the chosen actions' values from the outputs, or clips PPO's ratio."""
        after_model, _ = _nodes_down_to(_LAYERS, loss)
        operations = set(map(operation, after_model))
        if {"Exp", "Clamp"} <= operations and {"Minimum", "Maximum"} & operations:
            return True
        picks = [node for node in after_model if operation(node) == "Gather"]
        if "LogSoftmax" not in operations:
            return bool(picks)
        # Labels pick log-probabilities too. But they raise all, where rewards also lower some.
        for node in picks:
            node.register_prehook(self._note_push)
        return False

    @private.never_compile_below
    def _note_push(self, gradients: Sequence[Tensor | None]) -> None:
        if type(gradient := gradients[0]) is Tensor:
            self._pushes.append((gradient > 0).any() & (gradient < 0).any())


def _nodes_down_to(operations: tuple[str, ...], loss: Tensor) -> tuple[list[Node], list[Node]]:
    """The graph from the loss down to these operations, and the nodes at which it ends."""
    nodes = graph_nodes(loss, enter=lambda node: operation(node) not in operations)
    found = list(islice(nodes, _MOST_NODES))
    return found, [node for node in found if operation(node) in operations or not operands(node)]


def _follow_cross_entropy(loss: Tensor) -> _Pass | None:
    """Hooks the loss's softmax, if all of its gradient goes through one, from class labels."""
    found, ends = _nodes_down_to(("LogSoftmax",), loss)
    labelled = [node for node in found if _is_reduced_nll(node)]
    if len(found) == _MOST_NODES or len(ends) != 1 or len(labelled) != 1:
        return None
    if operation(ends[0]) != "LogSoftmax" or type(loss) is not Tensor:
        return None
    shape = private.output_shape(operands(labelled[0])[0])
    followed = _Pass(loss.detach().clone(), classes=shape[min(1, len(shape) - 1)])
    ends[0].register_prehook(followed.note_weight)
    return followed


def _follow_logsumexp(loss: Tensor) -> _Pass | None:
    """The same for one that is written out, as contrastive losses are: `logsumexp - positive`."""
    terms = ("Logsumexp", "Index", "Diagonal")
    found, ends = _nodes_down_to(terms, loss)
    sums = [node for node in ends if operation(node) == "Logsumexp"]
    is_linear = all(operation(node) in (*terms, *_LINEAR) for node in found)
    if not is_linear or (len(ends), len(sums)) != (2, 1) or type(loss) is not Tensor:
        return None
    scores, rows = (math.prod(private.output_shape(n)) for n in (*operands(sums[0]), sums[0]))
    followed = _Pass(loss.detach().clone(), classes=scores // rows, sign=1.0)
    sums[0].register_prehook(followed.note_weight)
    return followed


def _is_reduced_nll(node: Node) -> bool:
    """A policy gradient weights each row by its reward, and so leaves the loss unreduced."""
    return operation(node).startswith("NllLoss") and not private.output_shape(node)


def _estimate(recorded: float, passes: list[_Pass | None]) -> float:
    loss = guess = 0.0
    for one in passes:
        if one is None or one.weight is None:
            return math.nan
        loss += float(one.loss)
        guess += float(one.weight) * math.log(one.classes)
    return recorded * guess / loss if loss > 0 else math.nan
