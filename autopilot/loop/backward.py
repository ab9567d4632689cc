"""What is learned from the loop's own `backward` and clip, so that it need report nothing.

`LossCapture` finds each update's loss, and `LoopClip` the gradient norm before the loop clips it.
`ChanceLoss` finds what a classifier would score by guessing: a flat loss alone cannot tell a model
that never learned from one that was trained already.
"""

import math
import statistics
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import Node

from autopilot._torch import loop_hooks, private
from autopilot._torch.graph import graph_nodes, leaves, operands, operation
from autopilot._torch.wrappers import members_of
from autopilot.backends.base import GradientMarks
from autopilot.distributed.layout import RankLayout
from autopilot.loop.hyperparams import HyperparamOverride
from autopilot.records import Observation
from autopilot.state.objects import TrainingObjects

_WATCHED = 4  # parameters whose gradients show whether a backward pass counts
_COMPARISONS = 3  # updates in which a reported loss must be the same multiple of the one seen
_MISSES_TO_WARN = 2  # a loop that reports its loss after the update has none at the first
_CLIP_EPSILON = 1e-6  # what torch adds to the norm before it divides by it
_CHANCE_UPDATES = 8  # enough for a generator to get its turn among a critic's updates
_MOST_PASSES = 256  # in case updates are rare
_LAYERS = ("Addmm", "Mm", "Bmm", "Convolution")
_LINEAR = ("Add", "Sub", "Neg", "Mean", "Sum", "Mul", "Div", "ToCopy")
_MOST_NODES = 32  # between a cross-entropy's softmax and the loss
_AGREEMENT = 0.03  # estimates that differ by more come from a loss with other terms

Scalar = Tensor | float  # a tensor on a device is left unread


class LossCapture(loop_hooks.LoopListener):
    """Adds up the losses whose gradients are in the optimizer's parameters.

    A backward pass counts if it writes to those gradients, and stops counting once they are
    zeroed. So the micro-batches of an accumulation add up, and in a GAN the generator's loss is not
    taken for the discriminator's. The sum is the function whose gradient the update follows.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects, self._warn = objects, warn
        self._backend, self._scaler = objects.backend, objects.scaler
        self._watched = list(objects.optimized())
        self._fsdp_modules = list(filter(private.is_fsdp2, objects.model.modules()))
        self._may_sample = True
        self._marks: GradientMarks = []
        self.passes = 0  # that count, since the last update
        self._total: Scalar | None = None  # None with `passes` where one had no scalar loss
        self._scaling: tuple[GradScaler, Any, Tensor] | None = None  # scaler, its output, its input
        self._misses = 0
        self._ratios: list[float] = []
        self.is_comparing = False  # a reported loss has come, and `multiple` is not yet known
        self.multiple = 1.0  # the loss that `backward` gets, over the one that the loop reports
        self.active = False  # between `start` and `stop`
        self._on_backward: Callable[[], None] = lambda: None

    def start(self, on_backward: Callable[[], None]) -> None:
        """Begins to listen. `on_backward` is called after each pass that counts."""
        self.active, self._on_backward = True, on_backward
        loop_hooks.subscribe(self)

    def stop(self) -> None:
        """For good: a loss that the loop reports may be on another scale, so the two never mix."""
        if self.active:
            self.active = self.is_comparing = False
            self.reset()
            loop_hooks.unsubscribe(self)

    def leave_counting_to_loop(self) -> None:
        """For a loop that reports the loss of each batch: `on_backward` is called no more."""
        self._on_backward = lambda: None

    def compare(self, captured: float | None, reported: float | None) -> None:
        """Finds `multiple` over the first updates that come with a reported loss, and then stops.

        A loop may report the mean over an accumulation, say, and call `backward` on the sum.
        """
        ratio = captured / reported if captured and reported else math.nan
        self._ratios.append(ratio)
        self.is_comparing = self.active
        steady = math.isfinite(ratio) and math.isclose(ratio, self._ratios[0], rel_tol=1e-5)
        if len(self._ratios) == 1 and ratio < 0:
            self.multiple = -1.0
        if steady and len(self._ratios) < _COMPARISONS:
            return
        if steady:
            self.multiple = ratio
        self.stop()

    def reset(self) -> None:
        self.passes, self._total, self._scaling = 0, None, None

    def continue_from(self, earlier: "LossCapture") -> None:
        """Takes over the passes that another capture has seen of the same optimizer."""
        self.passes, self._total = earlier.passes, earlier._total
        self._marks = self._backend.gradient_marks(self._watched)

    def take(self) -> Scalar | None:
        """The loss of the update in hand, if it is known. Only while `active`."""
        total, passes = self._total, self.passes
        self.passes, self._total, self._scaling = 0, None, None
        if not passes:  # the sample may be of parameters that this update has not used
            self._watched, self._may_sample = list(self._objects.optimized()), False
        elif self._may_sample:
            self._watch_fewer()
        return total

    def _watch_fewer(self) -> None:
        if used := [p for p in self._watched if self._backend.gradient(p) is not None]:
            last = len(used) - 1
            places = sorted({last * index // (_WATCHED - 1) for index in range(_WATCHED)})
            self._watched, self._may_sample = [used[place] for place in places], False

    def note_missing(self) -> None:
        """An update had gradients and no loss, on any rank."""
        self._misses += 1
        if self.active and self._misses == _MISSES_TO_WARN:
            self._warn(
                "the loss cannot be seen, since these gradients do not come from backward() on a "
                "scalar; only the gradients are judged until you call pilot.observe(loss=...)"
            )

    def loss_scaled(self, scaler: GradScaler, loss: Tensor, scaled: Tensor) -> None:
        if isinstance(scaled, Tensor):
            self._scaling = (scaler, weakref.ref(scaled), loss.detach())

    def before_backward(self, tensors: Sequence[Any]) -> None:
        marks = self._backend.gradient_marks(self._watched)
        if marks != self._marks:  # zeroed since the last pass
            self.passes, self._total, self._marks = 0, None, marks

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        marks = self._backend.gradient_marks(self._watched)
        # While it does not reduce them, FSDP2 accumulates the gradients out of sight.
        if marks != self._marks or any(map(private.fsdp2_defers_gradients, self._fsdp_modules)):
            self._marks = marks
            loss = self._loss_of(tensors, gradients)
            if not self.passes:
                self._total = loss
            elif self._total is not None:
                self._total = None if loss is None else self._total + loss
            self.passes += 1
            self._on_backward()
        self._scaling = None

    def before_clip(self, call: loop_hooks.ClipCall) -> None:
        if self.passes:
            self.before_backward(())

    def after_clip(self, call: loop_hooks.ClipCall) -> None:
        if self.passes:  # a clip between micro-batches writes to them, but zeroes nothing
            self._marks = self._backend.gradient_marks(self._watched)

    def failed(self, error: Exception) -> None:
        self.stop()
        self._warn(f"the loss cannot be seen ({error}); call pilot.observe(loss=...)")

    def _loss_of(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> Scalar | None:
        """The roots of a pass, unscaled and added up. None unless each is one real number."""
        if (true_loss := self._backend.true_loss) is not None:
            is_scalar = len(tensors) == 1 and tensors[0].numel() == 1
            return _as_scalar(true_loss(tensors[0])) if is_scalar else None
        if self._scaling is not None:  # also of a scaler that `wrap` was not given
            self._scaler = self._scaling[0]
        scale = private.loss_scale(self._scaler) if self._scaler else None
        if scale is None and len(tensors) == 1 and _is_number(tensors[0]):  # the usual case
            return float(tensors[0].item() * gradients[0].item())
        total: Scalar | None = None
        for root, gradient in zip(tensors, gradients, strict=True):
            if not isinstance(root, Tensor) or root.numel() != 1 or root.is_complex():
                return None
            if self._scaling is not None and self._scaling[1]() is root:
                loss = _as_scalar(self._scaling[2])  # exact, even where the product overflowed
            else:
                loss = _as_scalar(root if scale is None else private.local(root).detach() / scale)
            # The product is also a copy, which the loop cannot go on to change in place.
            loss = loss * _as_scalar(gradient)
            total = loss if total is None else total + loss
        return total


def _is_number(root: Any) -> bool:
    return type(root) is Tensor and root.is_cpu and not root.ndim and root.dtype.is_floating_point


def _as_scalar(tensor: Tensor) -> Scalar:
    if type(tensor) is Tensor and tensor.is_cpu:
        return tensor.item()
    if type(tensor) is Tensor and tensor.dtype is torch.float32 and not tensor.ndim:
        return tensor.detach() if tensor.requires_grad else tensor
    dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return private.local(tensor).detach().to(dtype).reshape(())


@dataclass(slots=True)
class ClipRecord:
    """What the loop's clip found in the gradients of one update, and what it did to them."""

    norms: list[Tensor]  # before the clip; their squares add up to the square of the whole
    gradient_ids: list[int]
    loss_scaled: bool  # the gradients still carried the GradScaler's scale
    limit: float | None  # set where one clip by the 2-norm took in all the gradients
    total_norm: Tensor | None  # what it compared with that limit, where that can be read here
    versions: list[int] = field(default_factory=list)  # of the gradients, after the clip

    def explains(self, gradients: list[Tensor]) -> bool:
        """Whether `gradients` are the measured ones times one known factor, so need no new walk."""
        return (
            self.total_norm is not None
            and list(map(id, gradients)) == self.gradient_ids
            and list(map(private.version, gradients)) == self.versions
        )

    def factor(self, total_norm: float) -> float:
        """What the clip multiplied the gradients by, given its `total_norm` as a number."""
        return min(1.0, (self.limit or 0.0) / (total_norm + _CLIP_EPSILON))


class LoopClip(loop_hooks.LoopListener):
    """Records each clip that the loop applies to this optimizer's gradients."""

    muted: tuple[str, ...] = ("after_backward",)  # many loops never clip

    def __init__(
        self,
        objects: TrainingObjects,
        layout: RankLayout,
        hyperparams: HyperparamOverride,
        warn: Callable[[str], None],
    ) -> None:
        self._objects, self._hyperparams, self._warn = objects, hyperparams, warn
        self._gradients = objects.backend.gradients(layout)
        self.record: ClipRecord | None = None  # of the clips since the last update
        self._clipping: list[Tensor] = []  # the gradients, while a clip of ours is under way

    def start(self) -> None:
        loop_hooks.subscribe(self)

    def stop(self) -> None:
        loop_hooks.unsubscribe(self)

    def take(self, gradients: list[Tensor]) -> ClipRecord | None:
        """The record of the update with these `gradients`, if the loop has clipped them."""
        record, self.record = self.record, None
        if record is None or len(gradients) == len(record.gradient_ids):
            return record
        # Some have been dropped since, or are another optimizer's and no part of this update.
        by_id = dict(zip(record.gradient_ids, record.norms, strict=False))
        ids = list(map(id, gradients))
        if len(record.norms) != len(record.gradient_ids) or not by_id.keys() >= set(ids):
            return None
        return ClipRecord([by_id[key] for key in ids], ids, record.loss_scaled, None, None)

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        if self.record is not None:  # it is out of date if this pass has added to the gradients
            ours = self._gradients.collect()
            self._gradients.release()
            record = self.record
            if [*map(id, ours), *map(_version, ours)] != record.gradient_ids + record.versions:
                self.record = None

    def before_clip(self, call: loop_hooks.ClipCall) -> float | None:
        ours = self._gradients.collect()
        try:
            ids = list(map(id, ours))
            clipped = set(map(id, map(self._objects.backend.gradient, call.parameters)))
            if clipped.isdisjoint(ids):
                return None
            if self.muted:
                loop_hooks.unmute(self)
            factor = self._hyperparams.clip_scale
            if self.record is None:
                self.record = self._new_record(call, ids, clipped.issuperset(ids), factor)
            else:  # a second clip, as of another parameter group
                self.record.limit = self.record.total_norm = None
            self._clipping = ours
            return factor
        finally:
            self._gradients.release()

    def after_clip(self, call: loop_hooks.ClipCall) -> None:
        if self._clipping and self.record is not None:
            version = private.version if self._gradients.plain else _version
            self.record.versions = list(map(version, self._clipping))
        self._clipping = []

    def failed(self, error: Exception) -> None:
        self.record, self._clipping = None, []
        self._warn(f"the loop's clip cannot be followed ({error}); norms are taken after it")

    def _new_record(
        self, call: loop_hooks.ClipCall, ids: list[int], whole: bool, factor: float
    ) -> ClipRecord:
        shared = whole and self._gradients.plain and all(map(call.norms.__contains__, ids))
        norms = list(map(call.norms.__getitem__, ids)) if shared else self._gradients.norms()
        limit = call.max_norm * factor if whole and call.max_norm is not None else None
        scaled = self._objects.backend.gradients_are_scaled()
        return ClipRecord(norms, ids, scaled, limit, call.total_norm if shared and limit else None)


def _version(gradient: Tensor) -> int:
    return private.version(private.local(gradient))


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
        self.objective_moves = False  # networks are trained in turn, or an agent learns to act
        loop_hooks.subscribe(self)
        # Its result outlives a run that is dropped, but its hooks must not.
        self._unsubscribe = weakref.finalize(objects.optimizer, loop_hooks.unsubscribe, self)

    def close(self) -> None:
        self._unsubscribe()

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
            self.objective_moves |= in_turn or _scores_actions(loss)
            self._foreign = foreign
            self._passes.append(_follow_cross_entropy(loss) or _follow_logsumexp(loss))

    def failed(self, error: Exception) -> None:
        self._updates = []


def _scores_actions(loss: Tensor) -> bool:
    """Whether it picks the chosen actions' values from the outputs, or clips PPO's ratio."""
    after_model = graph_nodes(loss, enter=lambda node: operation(node) not in _LAYERS)
    operations = set(map(operation, islice(after_model, _MOST_NODES)))
    clips_ratio = {"Exp", "Clamp"} <= operations and bool({"Minimum", "Maximum"} & operations)
    return clips_ratio or "Gather" in operations


def _follow_cross_entropy(loss: Tensor) -> _Pass | None:
    """Hooks the loss's softmax, if all of its gradient goes through one, from class labels."""
    nodes = graph_nodes(loss, enter=lambda node: operation(node) != "LogSoftmax")
    found = list(islice(nodes, _MOST_NODES))
    ends = [node for node in found if operation(node) == "LogSoftmax" or not operands(node)]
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
    nodes = graph_nodes(loss, enter=lambda node: operation(node) not in terms)
    found = list(islice(nodes, _MOST_NODES))
    ends = [node for node in found if operation(node) in terms or not operands(node)]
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
