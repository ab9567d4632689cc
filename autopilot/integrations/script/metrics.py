"""Picks the validation metrics out of what a script logs to its tracker."""

import math
import numbers
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from autopilot.records import MEASURED, is_validation_metric
from autopilot.scan import names

# Words of names such as `val/batch_loss` and `eval/runtime`, which say nothing of the weights.
_NOT_A_RESULT = frozenset({"step", "batch", "iter", "time", "runtime", "second", "best"})


class ScriptMetrics:
    """Filters one run's share of the tracker calls, and gives the validation loss its usual name.

    A test loss keeps its own name, so that it chooses the best weights only if the config says so.
    """

    def __init__(self, watched: Collection[str]) -> None:
        """`watched` are the metrics that the config reads, which pass whatever their names."""
        self._watched = set(watched) - set(MEASURED)
        self._loss_name: str | None = None
        self._latest: dict[str, tuple[int, float]] = {}  # the step and value, by name

    def select(self, logged: Mapping[Any, Any], step: int) -> dict[str, float]:
        """The metrics to observe, of those that the script has logged after `step` updates."""
        wanted = {
            name: number
            for name, value in _flattened(logged)
            if name in self._watched or _is_held_out_result(name)
            if (number := _number(value)) is not None and self._is_news(name, number, step)
        }
        if self._loss_name is None:
            self._loss_name = next(filter(_is_validation_loss, wanted), None)
        selected = {}
        for name, number in wanted.items():
            if name == self._loss_name:
                selected["val_loss"] = number
            if name in self._watched or name not in (self._loss_name, "val_loss"):
                selected[name if name in self._watched else _prefixed(name)] = number
        return selected

    def _is_news(self, name: str, value: float, step: int) -> bool:
        """Scripts log the latest result again with each step, or a value for each batch."""
        last_step, last_value = self._latest.get(name, (-1, math.nan))
        if step == last_step or value == last_value:
            return False
        self._latest[name] = (step, value)
        return True


def _flattened(logged: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in logged.items():
        if isinstance(value, Mapping):  # W&B takes {"val": {"loss": ...}}
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _is_held_out_result(name: str) -> bool:
    words = names.words(name)
    own = name.startswith(names.OWN_PREFIX)
    return bool(words & names.HELD_OUT) and not (own or words & _NOT_A_RESULT)


def _is_validation_loss(name: str) -> bool:
    """True for `val/loss` and `Loss/valid`, and false for `val/kl_loss` and `test_loss`."""
    fit = names.rank(name, "val_loss")
    return fit is not None and not any(fit[1:])


def _prefixed(name: str) -> str:
    """`Accuracy/val` becomes `val_Accuracy`, which a run takes for a validation metric."""
    if is_validation_metric(name):
        return name
    parts = re.findall(r"[^\W_]+", name)
    phase = "val" if names.words(name) & names.VALIDATION else "test"
    return "_".join([phase, *(part for part in parts if part.lower() not in names.HELD_OUT)])


def _number(value: Any) -> float | None:
    if isinstance(value, numbers.Real):
        return float(value)
    if getattr(value, "shape", None) in ((), (1,)) and isinstance(value.item(), numbers.Real):
        return float(value.item())
    return None
