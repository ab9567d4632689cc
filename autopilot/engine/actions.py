"""The actions: what a policy can do about a finding."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from autopilot.config.settings import Settings
from autopilot.engine.baseline import RunStats
from autopilot.engine.overrides import Overrides, Recomputation, TemporaryScale
from autopilot.engine.registry import ACTIONS, register
from autopilot.engine.thresholds import (
    BRIEF_CUT,
    BRIEF_CUTS,
    BRIEF_STEPS,
    LASTING_CUT,
    RATE_ROSE,
)
from autopilot.records import Decision, Finding, Observation

if TYPE_CHECKING:
    from autopilot.engine.decisions import SnapshotRestorer


@dataclass(slots=True)
class ActionContext:
    """A decision in the making, as the `plan` of each of its actions sees and changes it."""

    decision: Decision
    seen: Observation
    overrides: Overrides
    stats: RunStats
    restorer: "SnapshotRestorer"
    skip_update: bool = False  # the update whose gradients are in place is not applied
    stop: bool = False
    mute: bool = False  # the detector's later findings go unanswered


class Run(Protocol):
    """The live run, as an action's `apply` sees it."""

    @property
    def model(self) -> Any: ...
    @property
    def optimizer(self) -> Any: ...
    @property
    def scheduler(self) -> Any: ...
    def set_loss_scale(self, scale: float | None) -> None: ...
    def request_checkpoint(self) -> None: ...
    def restart(self, exit_code: int) -> None: ...


class Action(Settings):
    """Something that a policy can do. Its fields are its settings in YAML.

    `name: value` sets the first field. `plan` is pure and runs in replays too. `apply` runs only
    in a live run that is not a dry run, after the decision is in the journal.
    """

    name: ClassVar[str]
    intervenes: ClassVar[bool] = True  # false where it only reports or records
    needs: ClassVar[str | None] = None  # clip_norm, scaler, dropout, or a parameter-group key
    while_stuck: ClassVar[bool] = False  # safe from another thread, so it can answer a hang
    _registry: ClassVar[dict[str, Any]] = ACTIONS

    def plan(self, context: ActionContext) -> str:
        """Changes the overrides or the context, and says in a few words what is done."""
        return self.name.replace("_", " ")

    def apply(self, run: Run, decision: Decision) -> None:
        """Changes the run itself."""

    def trial_steps(self, finding: Finding, updates: int) -> int:
        """The length of its trial where the policy sets none, or 0 for no trial."""
        return 0


@register
class SkipStep(Action):
    """Drops the update in hand, and what its forward pass did to BatchNorm's statistics."""

    name = "skip_step"

    def plan(self, context: ActionContext) -> str:
        context.skip_update = True
        return "skipped the update" if context.seen.kind == "step" else "found no update to skip"


@register
class Rollback(Action):
    """Restores weights, buffers, optimizer state, scaler and `state` objects from the newest
    trusted snapshot before the trouble began, or from an older one if damage returns soon after a
    rollback. Data moves on. With no snapshot to go to, the run is stopped."""

    name = "rollback"

    rewind_schedule: bool = False
    """Take the scheduler back too. It then ends later than the loop does."""

    def plan(self, context: ActionContext) -> str:
        context.skip_update = True
        context.decision.restored_step = step = context.restorer.roll_back(self.rewind_schedule)
        if step is not None:
            return f"rolled back to step {step}"
        if context.decision.dry_run:
            return "rolled back"
        context.stop = context.decision.gave_up = True
        return "found no good state to roll back to, and stopped the run"


@register
class RestoreBest(Action):
    """Loads the weights and buffers of the best validation so far, by `overfitting.monitor`."""

    name = "restore_best"

    def plan(self, context: ActionContext) -> str:
        best = context.restorer.restore_best()
        if best is None:
            return "found no validation to restore"
        context.skip_update = True
        step, value = best
        context.decision.restored_step = step
        return f"restored the best weights, from step {step} ({value:.4g})"


@register
class Stop(Action):
    """Ends training: `should_stop` turns true and `pilot.batches` ends."""

    name = "stop"
    while_stuck = True

    def plan(self, context: ActionContext) -> str:
        context.skip_update = context.stop = True
        return "stopped the run"


@register
class Restart(Action):
    """Exits, so that torchrun or Slurm starts the job again from its last checkpoint.

    For `job_died`, it lets `autopilot run --restarts` start the next attempt.
    """

    name = "restart"
    while_stuck = True

    exit_code: int = Field(75, ge=1, le=255)
    """The process's exit status."""

    def plan(self, context: ActionContext) -> str:
        if context.seen.kind == "died":
            context.decision.dry_run = False  # `--restarts` holds in a dry run too
            return f"started the job again, from step {context.seen.updates_done:,}"
        context.skip_update = True
        return f"exited with status {self.exit_code}, to be restarted"

    def apply(self, run: Run, decision: Decision) -> None:
        if decision.detector != "job_died":
            run.restart(self.exit_code)


@register
class HalveBatch(Action):
    """Makes the batch fit, with the same update: by micro-batches, by recomputing the model's call,
    or by offloading to the host, whichever is the cheapest that is exact. The effective batch and
    the schedule stay. Only a backward pass of your own that has failed costs its update."""

    name = "halve_batch"

    def plan(self, context: ActionContext) -> str:
        facts, overrides = context.seen.facts, context.overrides
        rows = facts.get("rows")
        if "recomputation" in facts:
            remedy = Recomputation(**facts["recomputation"])
            if facts.get("phase") == "validation":
                return f"ran the model's call in {remedy.parts} parts of its rows"
            entries, longest_row = facts["call_size"]
            overrides.recomputation, overrides.call_size = remedy, (entries, longest_row)
            return remedy.describe()
        if "dropped" in facts:
            context.skip_update = True
            return "dropped that batch and its update; calls of its size now keep less"
        if "thriftier" in facts:
            return "ran the batch again, with calls that keep less"
        if not rows or rows == 1 or facts.get("obstacle"):
            return "could not halve the batch"
        overrides.micro_batch = half = (rows + 1) // 2
        overrides.row_size = facts.get("row_size", 0)
        return f"halved the micro-batch from {rows} to {half} rows"


def _bounded(now: float, factor: float, low: float | None, high: float | None) -> float:
    """Limits `factor` so that `now * factor` passes neither bound. A cut never becomes a rise."""
    if not now > 0:
        return factor
    if factor < 1:
        return min(1.0, max(factor, (low or 0.0) / now))
    return max(1.0, min(factor, (high or math.inf) / now))


class _Scale(Action):
    """An action that multiplies something by `factor`."""

    factor: PositiveFloat
    """What to multiply by."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        low, high = getattr(self, "min", None), getattr(self, "max", None)
        if low and isinstance(high, float) and low > high:
            raise ValueError(f"min ({low:g}) is above max ({high:g})")
        return self


@register
class ScaleLr(_Scale):
    """Multiplies the learning rate around each update, so that it holds under any scheduler."""

    name = "scale_lr"

    factor: PositiveFloat | Literal["auto"]  # type: ignore[assignment]
    """What to multiply by. After a rollback, `auto` [backs off](judgement.md#the-back-off) by as
    much as the damage calls for."""
    min: PositiveFloat | None = None
    """Cut no further than to this rate."""
    max: PositiveFloat | None = None
    """Raise no further than to this rate."""
    give_back: PositiveInt | None = None
    """Hold the change for this many healthy steps, then ease it out over as many."""
    to_proven: bool = False
    """Cut further, if need be, to the highest rate that the weights have done well at. After a
    rollback, those are the restored ones."""

    @field_validator("factor", mode="before")
    @classmethod
    def _one_error(cls, value: Any) -> Any:
        """A union would report a bad number once for each of its types."""
        if value != "auto":
            TypeAdapter(PositiveFloat, config={"allow_inf_nan": False}).validate_python(value)
        return value

    def plan(self, context: ActionContext) -> str:
        overrides = context.overrides
        now = overrides.capped(context.stats.lr.rate) * overrides.lr_factor
        if self.factor == "auto":
            return self._back_off(context, now).plan(context)
        factor, proven = self.factor, context.stats.loss_stats.proven_rate
        if self.to_proven and 0 < proven < factor * now:
            factor = proven / now
        factor = _bounded(now, factor, self.min, self.max)
        if factor == 1:
            return "left the learning rate at its bound"
        if self.give_back:
            overrides.temporary_lr_scales.append(TemporaryScale(factor, self.give_back))
        else:
            overrides.scale("lr", factor)
            if factor < 1:
                context.stats.lr.note_jump_answered()
        words = f"{'cut' if factor < 1 else 'raised'} the learning rate"
        words += f" from {now:.3g} to {now * factor:.3g}" if now else f" by a factor of {factor:g}"
        return words + (f" for {self.give_back} healthy steps" if self.give_back else "")

    def _back_off(self, context: ActionContext, rate: float) -> Action:
        """Holds a rate that has risen at what has worked, and cuts one that has not."""
        known = context.decision.guard_inputs | context.decision.evidence
        relapses, proven = known.get("relapses", 0), context.stats.loss_stats.proven_rate
        if known.get("lr_jump", 1.0) >= RATE_ROSE:
            return UndoLrJump()
        # One NaN during a warm-up says nothing against the higher rate.
        tested, learned = known.get("cause") == "weights", context.stats.loss_stats.learned
        if (tested or relapses) and learned and rate >= RATE_ROSE * proven > 0:
            return CapLr()
        came_back_with_the_rate = tested and relapses and not context.overrides.temporary_lr_scales
        cut: dict[str, Any] = {"factor": LASTING_CUT}
        if known.get("overdriven"):
            if context.overrides.scale_of("lr") >= 1:  # only the first cut is a deep one
                cut["factor"] = known.get("factor", LASTING_CUT)
        elif relapses < BRIEF_CUTS and not came_back_with_the_rate:
            cut = {"factor": BRIEF_CUT, "give_back": BRIEF_STEPS}
        return self.model_copy(update=cut)


@register
class CapLr(Action):
    """Keeps the learning rate from rising past a ceiling, however far the schedule goes on up."""

    name = "cap_lr"

    factor: PositiveFloat = 0.5
    """The ceiling, as a share of the highest rate at which the loss was still at its best."""

    def plan(self, context: ActionContext) -> str:
        overrides = context.overrides
        ceiling = self.factor * context.stats.loss_stats.proven_rate
        if not ceiling > 0:
            return "found no rate that has worked"
        lasting = overrides.scale_of("lr") / overrides.cancelled_lr_jump  # a brief cut eases out
        overrides.lr_cap = overrides.capped(ceiling / lasting)
        return f"capped the learning rate at {overrides.lr_cap * lasting:.3g}"


@register
class UndoLrJump(Action):
    """Cancels a sudden rise in the loop's own rate (`lr_jump`), until the loop drops it
    again or takes another step up."""

    name = "undo_lr_jump"

    def plan(self, context: ActionContext) -> str:
        jump = context.overrides.cancelled_lr_jump = context.stats.lr.jump
        context.stats.lr.note_jump_answered()
        return (
            f"cancelled the {jump:,.0f}-fold jump in the rate"
            if jump > 1
            else "found the rate back at its level"
        )


@register
class ScaleClipNorm(_Scale):
    """Multiplies `clip_norm`, and the limit of the loop's own `clip_grad_norm_`."""

    name = "scale_clip_norm"
    needs = "clip_norm"

    min: PositiveFloat | None = None
    """Lower no further than this."""
    max: PositiveFloat | Literal["grad_norm"] | None = None
    """Raise no further than this; `grad_norm` is the gradient norm in the evidence."""

    def plan(self, context: ActionContext) -> str:
        now = context.overrides.clip_norm or context.seen.metrics.get("clip_norm")
        high = self.max
        if isinstance(high, str):
            high = context.decision.evidence.get(high) or context.seen.metrics.get(high)
        factor = _bounded(now or 0.0, self.factor, self.min, high)
        if factor == 1:
            return "left the clip norm at its bound"
        context.overrides.clip_scale *= factor
        words = f"{'lowered' if factor < 1 else 'raised'} the clip norm"
        return words + (f" from {now:.3g} to {now * factor:.3g}" if now else f" by {factor:g}")


@register
class ScaleDropout(_Scale):
    """Multiplies the probability of every dropout module, attention's and RNNs' too, up to 0.9."""

    name = "scale_dropout"
    needs = "dropout"

    at_least: float = Field(0.0, ge=0, le=0.9)
    """The least probability afterwards, for modules that start at 0."""

    def plan(self, context: ActionContext) -> str:
        context.overrides.dropout_scale *= self.factor
        context.overrides.dropout_floor = max(context.overrides.dropout_floor, self.at_least)
        return f"set dropout to {context.overrides.dropout_scale:.3g} times the model's own"


@register
class ScaleWeightDecay(_Scale):
    """Multiplies every group's weight decay around each update."""

    name = "scale_weight_decay"
    needs = "weight_decay"

    def plan(self, context: ActionContext) -> str:
        context.overrides.scale("weight_decay", self.factor)
        total = context.overrides.scale_of("weight_decay")
        return f"set weight decay to {total:.3g} times the loop's own"


@register
class ResetScaler(Action):
    """Sets the GradScaler's scale."""

    name = "reset_scaler"
    needs = "scaler"

    scale: PositiveFloat | None = None
    """The new scale. By default the last one that worked, else the scaler's first."""

    def _scale(self, decision: Decision) -> float | None:
        return self.scale or decision.evidence.get("working_scale") or None

    def plan(self, context: ActionContext) -> str:
        context.skip_update = True  # its gradients were made under the old scale
        scale = self._scale(context.decision)
        return f"reset the loss scale to {scale:g}" if scale else "reset the loss scale"

    def apply(self, run: Run, decision: Decision) -> None:
        run.set_loss_scale(self._scale(decision))


@register
class Alert(Action):
    """Prints the finding and sends it to the trackers, as every decision is, and no more."""

    name = "alert"
    intervenes = False
    while_stuck = True

    message: str | None = None
    """Your own words to go with it."""

    def plan(self, context: ActionContext) -> str:
        return f"raised an alert: {self.message}" if self.message else "raised an alert"


@register
class Mute(Action):
    """Raises an alert, lets the update go ahead, and ignores the detector for the rest of the run.

    Unlike `alert`, it lets through even an update that is not finite.
    """

    name = "mute"
    intervenes = False

    def plan(self, context: ActionContext) -> str:
        context.skip_update, context.mute = False, True
        return "raised an alert, and left the run to itself"


@register
class Checkpoint(Action):
    """Writes a checkpoint at the next clean point."""

    name = "checkpoint"
    intervenes = False
    while_stuck = True

    def plan(self, context: ActionContext) -> str:
        return "asked for a checkpoint"

    def apply(self, run: Run, decision: Decision) -> None:
        run.request_checkpoint()


@register
class Diagnose(Action):
    """Looks at the layers before any other action runs, and adds what it finds to the evidence.

    It does nothing for `hang`, `no_updates` and `oom`, which have no gradients to look at.
    """

    name = "diagnose"
    intervenes = False

    def plan(self, context: ActionContext) -> str:
        return "looked for the cause"
