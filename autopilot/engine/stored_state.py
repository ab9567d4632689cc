"""The engine's state as it is stored in checkpoints and in the `start` record of a resumed run.

The field names here are the on-disk format: changing one needs a new `STATE_FORMAT` and a
migration. Attributes elsewhere in the core can be renamed freely. Everything here is durable, and
holds under any rules, except the fields named `cache`.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from autopilot.engine.migrations import from_format_1
from autopilot.errors import AutopilotError

STATE_FORMAT = 2


class StateError(AutopilotError):
    """A stored state that is damaged, or that a newer release wrote."""


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StoredTemporaryScale(_Stored):
    """A change of the rate that is held for `steps` healthy steps and then eased out."""

    factor: float
    steps: int
    elapsed: int


class StoredOverrides(_Stored):
    """The changes that actions have made to the run's hyperparameters."""

    lr_scale: float
    temporary_lr_scales: list[StoredTemporaryScale]
    lr_cap: float | None
    cancelled_lr_jump: float
    configured_clip_norm: float | Literal["auto"] | None
    clip_base: float | None
    clip_scale: float
    auto_clip_count: int
    auto_clip_log_mean: float
    auto_clip_log_deviation: float
    micro_batch: int | None
    dropout_scale: float
    dropout_floor: float
    weight_decay_scale: float


class StoredProgress(_Stored):
    """Counts and verdicts that a rollback does not take back."""

    decisions: int
    healthy_steps: int
    healthy_steps_at_last_fault: int
    rollbacks_in_a_row: int
    last_rollback_step: int
    healthy_steps_at_last_rollback: int
    best_step: int | None
    best_value: float
    stop_reason: str | None
    gave_up: bool
    muted_detectors: list[str]
    mistakes: list[str]
    damaging_mistake: bool
    latest_metrics: dict[str, float]


class StoredLrHistory(_Stored):
    """What the loop's own learning rate has done. A cancelled jump depends on it."""

    rate: float
    step: int
    values: int
    peak: float
    peak_step: int
    rising_steps: int
    trough: float
    jump: float
    last_jump: float
    jump_step: int
    rate_before_jump: float
    restart_until: int


class StoredPolicyUsage(_Stored):
    """For each of a detector's policies, how often it has acted and when it may act again."""

    used: list[int]
    ready_at: list[int]


class StoredBaseline(_Stored):
    """How far the loss has come. Without it, a resumed run would seem to have learned nothing."""

    start: float
    opening: float
    opening_spread: float
    best: float
    best_step: int
    learned: bool
    signed: bool
    proven_rate: float
    losses_seen: int
    steps_kept: int


class StoredDetectors(_Stored):
    """What the detectors know, at present or as of a snapshot."""

    baseline: StoredBaseline
    custom: dict[str, dict[str, Any]]  # the attributes of users' own detectors, by detector
    cache: dict[str, dict[str, Any]]  # built-in statistics, used only under the same rules


class StoredSnapshot(_Stored):
    """One entry of the snapshot index. The tensors are stored elsewhere."""

    step: int
    trusted_at: int
    updates: int
    loss: float
    detectors: StoredDetectors


class StoredPolicies(_Stored):
    """The policies that an operator loaded into the live run."""

    loaded: dict[str, Any]  # as in a config
    replaces: str  # a fingerprint of the configured ones; once the user edits those, theirs hold


class StoredState(_Stored):
    """The whole state of an engine."""

    format: int
    rules: int
    overrides: StoredOverrides
    progress: StoredProgress
    lr_history: StoredLrHistory
    policy_usage: dict[str, StoredPolicyUsage]
    detectors: StoredDetectors
    snapshots: list[StoredSnapshot]
    snapshot_before_shift: int | None
    cache: dict[str, Any]  # pending outcomes and any open investigation; only under the same rules
    operator_policies: StoredPolicies | None = None


def read_state(state: Any) -> StoredState:
    """Checks a stored state of any released format, and returns it in today's."""
    try:
        if "format" not in state:
            state = from_format_1(state)
        if state["format"] > STATE_FORMAT:
            raise StateError(
                f"autopilot's state has format {state['format']} and this release reads up to "
                f"{STATE_FORMAT}: upgrade torch-autopilot"
            )
        return StoredState.model_validate(state)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}"
    except KeyError as error:
        problem = f"it has no {error}"
    except (TypeError, ValueError, AttributeError) as error:
        problem = str(error)
    raise StateError(f"autopilot's stored state is damaged ({problem})")


def migrate(state: Any) -> dict[str, Any]:
    """`read_state`, as plain dicts and lists."""
    return read_state(state).model_dump()
