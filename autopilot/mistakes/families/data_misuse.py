"""Data that reaches the model in the wrong form or order."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from autopilot._torch.user_code import user_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import (
    NEVER,
    SOON,
    LoopCheck,
    Measurement,
    Mistake,
    MistakeDetector,
    ProbingCheck,
    Values,
)
from autopilot.mistakes.lazy import (
    data_position,
    loaders,
    loss_terms,
    next_token,
    probes,
    tensors,
    torch,
)
from autopilot.mistakes.sampling import is_dense, table_of

_MIN_RUNS = 4  # classes in turn; fewer only if the loss has no more
_MIN_RUN = 8  # samples of one class in a row, on average
_MIN_UPDATES = 4  # one update on sorted data that holds every class does no harm
_MIN_COVER = 0.25  # of the data set, by as many such runs as there are classes
_MOST_RUNS = 64  # after which they are no classes, but such as the samples' indices
_LONGEST_RUN = 5000  # updates, after which a label is taken to be constant on purpose
_MAX_BATCHES = 8  # that are measured, of one update or one validation
_TRAINING_BATCHES = 4
_MIN_ROWS = 4  # fewer are an example, or one step of an episode
_GROSS = 4  # times the spread, which no augmentation gives
_CLEAR = 1.7  # the same, where only one of the two starts at zero, as raw pixels do
_STEADY = 2  # the most that the spread varies within either


@dataclass
class WrongShift(Measurement):
    """A causal model's target at each position is its input token `offset` further on."""

    kind = "wrong_shift"
    offset: int

    def judge(self) -> Mistake:
        if self.offset:
            return Mistake(
                f"the labels are shifted twice: each target is the input token {self.offset} "
                "positions on, not the next one",
                "Shift them once. A Hugging Face model shifts its labels itself, so give it "
                "labels=input_ids.",
            )
        return Mistake(
            "the labels are not shifted: each target is the input token at the same position "
            "(offset 0), so the model learns to copy it",
            "Compare the predictions for tokens[:, :-1] with tokens[:, 1:].",
        )


@dataclass
class SortedByClass(Measurement):
    """How often neighbouring samples share a label, and how often they would in a random order."""

    kind = "sorted_by_class"
    agreement: float
    chance: float
    samples: int

    def judge(self) -> Mistake:
        return Mistake(
            f"the data comes sorted by class: in {self.samples:,} samples, {self.agreement:.0%} "
            f"of neighbours share a label, where shuffled data would give about {self.chance:.0%}",
            "Shuffle the training data, as with shuffle=True on its DataLoader.",
        )


@dataclass
class PreparedDifferently(Measurement):
    """The mean, the spread and the least value of the inputs."""

    kind = "prepared_differently"
    training: list[float]
    validation: list[float]

    def judge(self) -> Mistake | None:
        narrow, wide = sorted((self.training, self.validation), key=lambda stats: stats[1])
        mean, spread, least = self.validation
        # The end of a series with a trend lies to one side of zero, and normalised data around it.
        is_aside = least > 0 or (narrow is self.validation and mean < -spread)
        may_be_trend = is_aside and not _starts_at_zero(self.validation)
        if _starts_at_zero(narrow) != _starts_at_zero(wide) and not may_be_trend:
            is_moved = abs(wide[0] - narrow[0]) > abs(narrow[0]) / 2  # noise leaves the mean alone
            gross = is_moved and wide[1] > _CLEAR * narrow[1]
        else:  # a narrow validation set may be the end of a series with a trend
            is_rescaled = wide is self.validation or _starts_at_zero(narrow)
            gross = is_rescaled and wide[1] > _GROSS * narrow[1]
        if not gross:
            return None
        return Mistake(
            "the validation inputs are prepared differently: their mean is "
            "{:.3g} and their spread {:.3g}, against {:.3g} and {:.3g} in training".format(
                *self.validation[:2], *self.training[:2]
            ),
            "Scale and normalise the validation inputs as the training inputs are.",
        )


def _starts_at_zero(stats: list[float]) -> bool:
    _, spread, least = stats
    return 0 <= least < spread / 4


def measure_shift(kept: probes.KeptCall) -> WrongShift | None:
    with suppress(Exception):  # a probe that cannot run finds nothing
        if (offset := next_token.find_wrong_offset(kept)) is not None:
            return WrongShift(offset)
    return None


class ShiftCheck(ProbingCheck):
    """Asks for the same wrong offset in two updates, since several heads may take turns."""

    def setup(self) -> None:
        self._first: WrongShift | None = None

    def before_backward(self, loss: torch.Tensor) -> None:
        super().before_backward(loss)
        self.where = user_line()

    def probe(self, calls: list[probes.KeptCall]) -> int | None:
        found = next(filter(None, map(measure_shift, calls)), None)
        if found and not self._first:
            self._first = found
            return 1
        if found and found == self._first:
            self.report(found)
        return None


def class_labels(loss: torch.Tensor) -> tuple[torch.Tensor, int] | None:
    """One label for each row, and the number of classes, if the loss has one such term."""
    terms = [term for term in loss_terms.terms_of(loss) if term.classes]
    if len(terms) != 1 or (labels := terms[0].targets.squeeze()).ndim > 1 or not labels.numel():
        return None
    return labels.flatten(), terms[0].classes


def measure_order(labels: torch.Tensor, classes: int) -> SortedByClass | None:
    """Judges from one batch, by the stored labels of a data set that begins with its labels."""
    if len(labels) < _MIN_RUN * len(labels.unique_consecutive()):
        return None
    for loader in _loaders_in_order(len(labels)) or ():
        for stored in loaders.stored_labels(loader) if len(loader) >= _MIN_UPDATES else ():
            runs, counts = stored.unique_consecutive(return_counts=True)
            if stored[: len(labels)].tolist() == labels.tolist() and (
                1 < len(runs) == len(runs.unique()) <= classes
            ):
                chance = float((counts / len(stored)).square().sum())
                return SortedByClass(1 - (len(runs) - 1) / (len(stored) - 1), chance, len(stored))
    return None


def _loaders_in_order(rows: int) -> list[Any] | None:
    """The DataLoaders with batches of this size. None if one of them chooses its own order."""
    found = [loader for loader in loaders.live_loaders() if loaders.batch_size(loader) == rows]
    return found if all(map(loaders.reads_in_order, found)) else None


class ClassOrderCheck(LoopCheck):
    """Follows the labels until one comes back, which in shuffled data is in the first batch."""

    def setup(self) -> None:
        self._order: list[float] = []  # the labels that batches began or ended with
        self._runs = self._samples = self._rows = self._classes = 0
        self._judge_at = _MIN_UPDATES  # the run's age
        self._counted_to = self._latest_run_at = self.loop.first_step - 1

    def start(self) -> None:
        self._batches: list[torch.Tensor] = []

    def before_backward(self, loss: torch.Tensor) -> None:
        if len(self._batches) < _MAX_BATCHES and (found := class_labels(loss)):
            labels, self._classes = found
            self._batches.append(labels)
            self._rows, self.where = max(self._rows, len(labels)), user_line()

    def before_update(self) -> dict[str, torch.Tensor]:
        if not self._batches:
            return {}
        labels, self._batches = torch.cat(self._batches), []
        self._per_update = len(labels)
        changes = [(one[1:] != one[:-1]).sum() for one in (labels, labels.sort().values)]
        return {"ends": torch.stack([labels[0], labels[-1]]), "changes": torch.stack(changes)}

    def after_read(self, values: Values) -> None:
        step, age = self.loop.step, self.loop.age
        if not values:  # `autopilot run` opens its run after the first backward pass
            return self.sleep(NEVER) if age else None
        if not self._goes_on(*values["ends"], *values["changes"]):
            return self.sleep(NEVER)
        self._samples += self._per_update * (step - self._counted_to)
        self._counted_to, lasted = step, step - self._latest_run_at
        # The latest class must have lasted too: one sample of a rare class is no run.
        is_run = lasted * _MIN_RUNS >= age / self._runs or self._runs > _MIN_RUNS
        if self._runs >= min(self._classes, _MIN_RUNS) > 1 and age >= self._judge_at and is_run:
            self._judge_at = 2 * age
            if self._is_sorted():
                agreement = 1 - (self._runs - 1) / (self._samples - 1)
                self.report(SortedByClass(agreement, 1 / self._classes, self._samples))
                return self.sleep(NEVER)
        return self.sleep(NEVER if lasted > _LONGEST_RUN else step + 1 + lasted // 8)

    def _goes_on(self, first: float, last: float, changes: float, fewest: float) -> bool:
        """Adds an update's labels. False if one of them has come back, or they are no classes."""
        new = [label for label in dict.fromkeys((first, last)) if [label] != self._order[-1:]]
        if (
            self._runs > _MOST_RUNS
            or changes > fewest
            or any(label in self._order or label % 1 for label in new)
        ):
            return False
        if new:
            self._runs += int(changes) + (first in new)
            self._latest_run_at = self.loop.step
            self._order += new
        return True

    def _is_sorted(self) -> bool:
        """A sampler may group the classes on purpose, and the labels of a time series last."""
        run = self._samples / self._runs
        if run < _MIN_RUN or (found := _loaders_in_order(self._rows)) is None:
            return False
        if lengths := [length for one in found if (length := data_position.length_of(one))]:
            return run * self._classes >= _MIN_COVER * max(lengths) * self._rows
        in_order = self._order in (sorted(self._order), sorted(self._order, reverse=True))
        return in_order and self._runs >= _MIN_RUNS and run > self._rows


class ValidationInputsCheck(LoopCheck):
    """Measures the inputs of the first passes without gradients, and of the updates after them."""

    def setup(self) -> None:
        self.wake_at, self.hears_inference = NEVER, True
        self._source: tuple[Any, ...] | None = None  # the module, and the form of its input
        self._pending: dict[str, list[torch.Tensor]] = {"training": [], "validation": []}
        self._seen: dict[str, list[list[float]]] = {"training": [], "validation": []}

    def before_inference(self, module: torch.nn.Module, inputs: Any) -> None:
        if self._source is None:
            self.wake_at, self.where = SOON, user_line()
        self._measure("validation", module, inputs)

    def start(self) -> None:
        self.hears_inference, self.watches_forward = False, bool(self._pending["validation"])
        self._is_first_call, self._supervised = True, False

    def before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        if self._is_first_call and torch.is_grad_enabled():  # a later part gets activations
            self._is_first_call = False
            self._measure("training", module, inputs)

    def before_backward(self, loss: torch.Tensor) -> None:
        # Without targets, those passes may have drawn samples from noise.
        self._supervised = self._supervised or bool(loss_terms.terms_of(loss))

    def _measure(self, side: str, module: torch.nn.Module, inputs: Any) -> None:
        given = [t for t in tensors.tensors_in(inputs) if is_dense(t) and not t.is_nested]
        data = max(given, key=torch.Tensor.numel, default=torch.empty(0))
        source = id(module), data.ndim, data.shape[1:2]
        self._source = self._source or source
        fits = source == self._source and data.ndim > 1 and len(data) >= _MIN_ROWS
        if fits and len(self._pending[side]) < _MAX_BATCHES:
            table = table_of(data)
            self._pending[side].append(torch.stack([table.mean(), table.std(), table.min()]))

    def before_update(self) -> dict[str, torch.Tensor]:
        self._is_first_call = True
        pending, self._pending = self._pending, {"training": [], "validation": []}
        return {side: torch.cat(stats) for side, stats in pending.items() if stats}

    def after_read(self, values: Values) -> None:
        for side, numbers in values.items():
            self._seen[side] += [numbers[at : at + 3] for at in range(0, len(numbers), 3)]
        if self.watches_forward and self.updates <= _TRAINING_BATCHES:
            return
        training, validation = map(_summary, self._seen.values())
        if training and validation and self._supervised:
            measurement = PreparedDifferently(training, validation)
            if measurement.judge():  # so a sound run's journal says nothing of its data
                self.report(measurement)
        self.sleep(NEVER)


def _summary(batches: list[list[float]]) -> list[float] | None:
    """None where the batches differ among themselves, as noise levels do."""
    if not batches:
        return None
    means, spreads, least = zip(*batches, strict=True)
    steady = 0 < max(spreads) < _STEADY * min(spreads)
    return [fmean(means), fmean(spreads), min(least)] if steady else None


@register
class DataMisuse(MistakeDetector):
    """The data reaches the model in the wrong form or order.

    A causal model's labels are shifted twice or not at all (`wrong_shift`), the samples come
    sorted by class (`sorted_by_class`), or the validation inputs are on a grossly different scale
    from the training inputs (`prepared_differently`).

    It reads the targets from torch's own losses, so it misses a loss that is written by hand.
    """

    name = "data_misuse"
    checks = (ShiftCheck, ClassOrderCheck, ValidationInputsCheck)
    kinds = (WrongShift, SortedByClass, PreparedDifferently)

    def has_explained_the_curve(self) -> bool:
        """Validation inputs have no bearing on the training curve."""
        return any(kind != PreparedDifferently.kind for kind in self.reported)
