"""The measurements of one update, as they travel from the meter through the ranks."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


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
