"""Models that have come to give the same output for every input."""

from __future__ import annotations

from dataclasses import dataclass

from autopilot._torch.user_code import user_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import NEVER, LoopCheck, Measurement, Mistake, MistakeDetector, Values
from autopilot.mistakes.lazy import graph, loss_terms, model_calls, torch
from autopilot.mistakes.sampling import is_dense, table_of

# The spread of collapsed outputs over their size, and how many times it has fallen. The second
# is needed since values near a large constant have a small spread all along.
_COLLAPSED = 0.01, 10  # a language model that knows only the words' frequencies is at 0.04
_COLLAPSED_DIRECTIONS = 0.03, 5  # unit vectors with cosines of 0.999, which close in slowly
_VARIED = 0.1  # the least spread of targets that ask for different outputs
_MIN_ROWS = 4
_MIN_EMBEDDING = 5  # fewer outputs may be values, which can rightly be constant
_MIN_GAP = 10  # updates between two looks, which then grow with the run's age
_LOOKS = 4  # in a row; a healthy model may pass through a constant output early on
_TRIES = 4  # updates in which to hear a call


@dataclass
class SameOutput(Measurement):
    """The outputs' spread over a batch against their size, now and at the `start`."""

    kind = "same_output"
    spread: float
    start: float
    embedding: bool

    def judge(self) -> Mistake:
        return Mistake(
            f"every input gives the same output: over a batch the outputs differ by "
            f"{self.spread:.2g} of their size, down from {self.start:.2g}",
            "The loss must keep different inputs apart: use semi-hard or more negatives, or "
            "stop the gradient through the target branch."
            if self.embedding
            else "Start again at a lower rate or with a warm-up, and look for dead units, too much "
            "weight decay, or targets that do not belong to their inputs.",
        )


def _spread(table: torch.Tensor) -> torch.Tensor:
    """How far the rows lie from their mean, and how large they are."""
    return torch.stack([table - table.mean(0), table]).square().mean((1, 2)).sqrt()


def _share(spread: float, size: float) -> float:
    return spread / size if size else 0.0


class OutputSpread:
    """Measures the outputs of one call and the targets of its loss, and compares with the first."""

    def __init__(self) -> None:
        self._start: list[float] | None = None
        self._outputs: torch.Tensor | None = None
        self._measured: dict[str, torch.Tensor] = {}

    def add_call(self, call: model_calls.FinishedCall) -> None:
        """Of a model that is called in parts, the last part counts."""
        for output in call.outputs:
            if output.grad_fn and output.ndim and is_dense(output) and len(output) >= _MIN_ROWS:
                self._outputs = table_of(output)
                return

    def add_loss(self, loss: torch.Tensor) -> None:
        outputs, self._outputs = self._outputs, None
        if outputs is None:
            return
        targets = [term.targets for term in loss_terms.terms_of(loss) if term.targets.ndim]
        operations = set(map(graph.operation, loss_terms.loss_nodes(loss)))
        wide = outputs.shape[1] >= _MIN_EMBEDDING
        by_direction = wide and {"LinalgVectorNorm", "Div"} <= operations
        if by_direction:  # the loss does not see their lengths
            outputs = torch.nn.functional.normalize(outputs)
        are_unit = ((outputs.norm(dim=1) - 1).abs() < 0.01).all()[None] & wide
        self._measured = {"outputs": _spread(outputs), "unit": are_unit}
        if wide and (by_direction or not targets):
            self._measured["embedding"] = torch.ones(())
        elif targets:
            self._measured["targets"] = _spread(table_of(targets[0]))

    def take(self) -> dict[str, torch.Tensor]:
        measured, self._measured, self._outputs = self._measured, {}, None
        return measured

    def judge(self, values: Values) -> SameOutput | None:
        """`values` are what `take` returned, once read. The first are the start."""
        now = values["outputs"]
        start = self._start = self._start or now
        should_differ = "embedding" in values or _share(*values.get("targets", (0, 0))) > _VARIED
        alike, fall = _COLLAPSED_DIRECTIONS if any(values["unit"]) else _COLLAPSED
        if should_differ and _share(*now) < alike and now[0] * fall < start[0]:
            return SameOutput(_share(*now), _share(*start), "embedding" in values)
        return None


class CollapseCheck(LoopCheck):
    """Looks at one update's outputs, each time that the run has grown by half."""

    def setup(self) -> None:
        self._spread = OutputSpread()
        self._alike = 0  # looks in a row
        self._heard = False

    def start(self) -> None:
        self.watches_forward = True

    def after_forward(self, call: model_calls.FinishedCall) -> None:
        self._spread.add_call(call)

    def before_backward(self, loss: torch.Tensor) -> None:
        self._spread.add_loss(loss)
        self.where = user_line()

    def before_update(self) -> dict[str, torch.Tensor]:
        return self._spread.take()

    def after_read(self, values: Values) -> None:
        if not values and self.updates < _TRIES:
            return None
        self._heard |= bool(values)
        measurement = self._spread.judge(values) if values else None
        self._alike = self._alike + 1 if measurement else 0
        if measurement and self._alike == _LOOKS:
            self.report(measurement)
        if self._alike == _LOOKS or not self._heard:
            return self.sleep(NEVER)
        gap = self.loop.age // (8 if self._alike else 2)
        return self.sleep(self.loop.step + max(_MIN_GAP, gap))


@register
class Collapse(MistakeDetector):
    """The model has come to give the same output for every input (`same_output`).

    In four looks in a row, the outputs of a batch differ by under 1% of their size (3% for unit
    vectors), and by far less than at the start. They are embeddings, or their targets do differ.

    Dropout or BatchNorm near the output hides it.
    """

    name = "collapse"
    checks = (CollapseCheck,)
    kinds = (SameOutput,)
    explains_the_curve = True
