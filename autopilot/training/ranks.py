"""Gives every rank the same observation, for one small collective a step."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autopilot.core.errors import AutopilotError

Result = TypeVar("Result")
Combine = Callable[[list[float]], float]


@dataclass(slots=True)
class Reading:
    """What one rank has to say about a step, or what all of them said together."""

    numbers: dict[str, float]
    facts: dict[str, Any] = field(default_factory=dict)  # only when something is wrong
    validation: dict[str, float] = field(default_factory=dict)  # since the last update


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _worst(values: list[float]) -> float:
    return math.nan if any(value != value for value in values) else max(values)


def _hypot(values: list[float]) -> float:
    return math.hypot(*values)


_COMBINE: dict[str, Combine] = {
    "loss": _mean,
    "lr": _worst,
    "loss_scale": min,
    "step_time": max,
    "host_memory": max,
    "device_memory": max,
    "dead_fraction": min,
    "_rows": sum,
    "_host_free": min,
    "_device_free": min,
    "_workers": max,
    "_snapshot_interval": max,
    "_checkpoint": max,
    "_terminate": max,
    "_unfrozen": max,
}


class Ranks:
    """With one process, every method returns what it was given."""

    def __init__(self) -> None:
        many = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.rank = dist.get_rank() if many else 0
        self.size = dist.get_world_size() if many else 1
        self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        # A group of its own, on the host: it cannot interleave with the model's collectives.
        self._group = dist.new_group(backend="gloo") if many else None
        self._combine = dict(_COMBINE)
        self._validated: list[str] = []

    def share(self, metrics: list[str], sharded: bool) -> None:
        """Sets which of the user's metrics travel. The others stay on the rank that saw them."""
        self._validated = sorted({"val_loss", *metrics})
        self._combine = dict.fromkeys(metrics, _mean) | _COMBINE
        self._combine["grad_norm"] = _hypot if sharded else _worst

    def gather(self, value: Result) -> list[Result]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        if self.size == 1:
            return work()
        answer: tuple[Any, str | None] = (None, None)
        if self.rank == 0:
            try:
                answer = (work(), None)
            except (AutopilotError, OSError) as error:
                answer = (None, str(error))
        result: Result
        result, problem = self.gather(answer)[0]
        if problem is not None:
            raise AutopilotError(problem)
        return result

    def merge(self, mine: Reading) -> Reading:
        """What was merged is taken out of `mine`; what is left there was not shared."""
        names, validated = list(self._combine), self._validated
        values = [mine.numbers.pop(name, None) for name in names]
        values += [mine.validation.pop(name, None) for name in validated]
        row = [bool(mine.facts), *(v is not None for v in values), *(v or 0.0 for v in values)]
        table = torch.empty(self.size, len(row), dtype=torch.float64, device="cpu")
        dist.all_gather(list(table), table.new_tensor(row), group=self._group)
        rows: list[list[float]] = table.tolist()
        merged = Reading({})
        by_rank: dict[str, dict[int, float]] = {}
        for index, name in enumerate([*names, *validated], start=1):
            given = {rank: r[index + len(values)] for rank, r in enumerate(rows) if r[index]}
            if given and index <= len(names):
                merged.numbers[name] = self._combine[name](list(given.values()))
                by_rank[name] = given
            elif given:
                merged.validation[name] = _mean(list(given.values()))
        suspects = _outliers(by_rank.get("loss", {})) or _outliers(by_rank.get("grad_norm", {}))
        if any(r[0] for r in rows):
            reports = self.gather(mine.facts)
            for facts in reversed(reports):
                merged.facts.update({k: v for k, v in facts.items() if v or k not in merged.facts})
            struck = [
                r for r, facts in enumerate(reports) if facts.get("damaged") or "oom" in facts
            ]
            suspects = struck or suspects
            # A rank that cannot split its batch decides for all.
            shortages = [facts["oom"] for facts in reports if "oom" in facts]
            if shortages:
                merged.facts["oom"] = max(shortages, key=lambda oom: "obstacle" in oom)
        if suspects and len(suspects) < self.size:
            merged.facts["rank"] = suspects[0]
        return merged


def _outliers(values: dict[int, float]) -> list[int]:
    """The ranks whose value is not finite, or else the one that is far above all the others."""
    broken = [rank for rank, value in values.items() if not math.isfinite(value)]
    if broken or len(values) < 2:
        return broken
    *_, second, first = sorted(values, key=values.__getitem__)
    return [first] if values[first] > 3 * abs(values[second]) else []
