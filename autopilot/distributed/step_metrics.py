"""The measurements of one update, and how those of several ranks are combined."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

Combine = Callable[[list[float]], float]  # one number from every rank's

NORM_TOLERANCE = 1e-4  # the share by which different devices may round one norm apart
_OUTLIER_FACTOR = 3


class CheckpointRequest(IntEnum):
    """How urgently a rank wants a checkpoint. Of several ranks' requests, the highest holds."""

    NONE = 0
    DUE = 1  # by the clock; it may wait for a suspicion to clear
    NOW = 2  # an action has asked for it
    TERMINATE = 3  # a SIGTERM has come: write it and exit


@dataclass(slots=True)
class StepMetrics:
    """What one rank has measured of an update, or what all ranks measured together."""

    numbers: dict[str, float]  # the metrics that are logged
    facts: dict[str, Any] = field(default_factory=dict)  # only when something is wrong
    validation: dict[str, float] = field(default_factory=dict)  # reported since the last update

    # The fields below steer the run and are not logged. None means not measured in this update.
    captured_loss: float | None = None  # from `backward`; a loss that the loop reports overrides it
    loop_clip_norm: float | None = None  # the limit of the loop's own clip
    rows: float | None = None  # samples that went into the update
    unfrozen: float | None = None  # 1 where a parameter has had its first gradient
    host_free: float | None = None  # bytes
    device_free: float | None = None  # bytes
    workers: float | None = None  # loader processes
    snapshot_interval: float | None = None  # steps until this rank can afford another snapshot
    checkpoint_request: float | None = None  # a `CheckpointRequest`
    joined: float | None = None  # ranks that have run out of batches under DDP's `join()`
    weight_norm: float | None = None  # of this rank's DDP replica
    weight_moves: list[float] = field(default_factory=list)  # from `ScriptWrites.measure`
    weight_norms: list[float] | None = None  # after a merge: every rank's, in order
    gradients_differ: bool = False  # after a merge: the ranks' gradient norms are not all equal


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _worst(values: list[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


# How each of `StepMetrics.numbers` is combined.
_METRICS: dict[str, Combine] = {
    "loss": _mean,
    "lr": _worst,
    "loss_scale": min,
    "step_time": max,
    "host_memory": max,
    "device_memory": max,
    "dead_fraction": min,
}
# How each of the typed fields of `StepMetrics` is combined.
_FIELDS: dict[str, Combine] = {
    "captured_loss": _mean,
    "loop_clip_norm": min,
    "rows": sum,
    "unfrozen": max,
    "host_free": min,
    "device_free": min,
    "workers": max,
    "snapshot_interval": max,
    "checkpoint_request": max,
    "joined": sum,
    "weight_norm": max,
}


class MetricsRow:
    """The row of numbers that each rank sends with an update, and how the rows are combined.

    A row is one flag for "has facts", then a flag for each column that is present, then the
    columns. `metrics` are the user's that the config reads; the others do not travel.
    """

    def __init__(self, metrics: list[str], combine_norms: Combine) -> None:
        self._metrics = dict.fromkeys(metrics, _mean) | _METRICS
        self._metrics["grad_norm"] = combine_norms
        self._validation = sorted({"val_loss", *metrics})

    def pack(self, mine: StepMetrics) -> list[float]:
        """This rank's row. The metrics in it are taken out of `mine`."""
        values = [mine.numbers.pop(name, None) for name in self._metrics]
        values += [mine.validation.pop(name, None) for name in self._validation]
        values += [getattr(mine, name) for name in _FIELDS]
        return [bool(mine.facts), *(v is not None for v in values), *(v or 0.0 for v in values)]

    def unpack(self, rows: list[list[float]]) -> tuple[StepMetrics, list[int]]:
        """Returns the combined measurements, and the ranks whose loss or norm stands out."""
        width = len(rows[0]) // 2
        columns = (
            {rank: row[index + width] for rank, row in enumerate(rows) if row[index]}
            for index in range(1, width + 1)
        )
        metrics = dict(zip(self._metrics, columns, strict=False))
        validation = dict(zip(self._validation, columns, strict=False))
        fields = dict(zip(_FIELDS, columns, strict=True))
        merged = StepMetrics(
            {name: self._metrics[name]([*by.values()]) for name, by in metrics.items() if by},
            validation={name: _mean([*by.values()]) for name, by in validation.items() if by},
        )
        for name, by_rank in fields.items():
            if by_rank:
                setattr(merged, name, _FIELDS[name]([*by_rank.values()]))
        if len(fields["weight_norm"]) == len(rows):
            merged.weight_norms = [*fields["weight_norm"].values()]
        norms = metrics["grad_norm"].values()
        merged.gradients_differ = bool(norms) and min(norms) < (1 - NORM_TOLERANCE) * max(norms)
        losses = metrics["loss"] or fields["captured_loss"]
        return merged, _outliers(losses) or _outliers(metrics["grad_norm"])


def merge_facts(by_rank: list[dict[str, Any]]) -> tuple[dict[str, Any], list[int]]:
    """Returns all ranks' facts as one, and the ranks that are damaged or out of memory."""
    merged: dict[str, Any] = {}
    for facts in reversed(by_rank):
        merged.update({key: value for key, value in facts.items() if value or key not in merged})
    if "data_errors" in merged:
        merged["data_errors"] = [one for facts in by_rank for one in facts.get("data_errors", ())]
    if ooms := [facts["oom"] for facts in by_rank if "oom" in facts]:
        # A rank that has no remedy decides for all, and one that has helped itself comes last.
        merged["oom"] = min(ooms, key=lambda oom: ("obstacle" not in oom, "recomputation" in oom))
    return merged, [r for r, facts in enumerate(by_rank) if facts.get("damaged") or "oom" in facts]


def _outliers(values: dict[int, float]) -> list[int]:
    """The ranks whose value is not finite, or else the one that is far above all the others."""
    broken = [rank for rank, value in values.items() if not math.isfinite(value)]
    if broken or len(values) < 2:
        return broken
    *_, second, first = sorted(values, key=values.__getitem__)
    return [first] if values[first] > _OUTLIER_FACTOR * abs(values[second]) else []
