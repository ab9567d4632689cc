"""The values that pass through autopilot. Each `Record` is one line of the journal."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

Kind = Literal[
    "step",
    "eval",
    "oom",
    "hang",
    "no_updates",
    "data",
    "died",
    "check",
    "test",
    "change",
    "failed",
    "aside",
]
DataFault = Literal[
    "passing",
    "unreadable",
    "not_finite",
    "causes_nan",
    "kills_worker",
    "worker_died",
    "worker_hung",
]
Verdict = Literal["recovered", "recurred", "no_effect", "worse"]
Status = Literal["finished", "stopped", "gave_up", "failed", "interrupted"]
# What went without protection: another optimizer's updates, the first updates, one detector, or
# what a patch of another library would have seen.
Unprotected = Literal["optimizer", "start", "detector", "patch"]

# What autopilot measures itself. Any other name in `Observation.metrics` is the user's.
MEASURED = (
    "loss",
    "val_loss",
    "grad_norm",  # unscaled, before clipping
    "lr",  # the rate really used (the largest, with several groups)
    "scheduled_lr",  # the loop's own rate; present only while it differs from `lr`
    "clip_norm",
    "loss_scale",
    "step_time",  # seconds
    "throughput",  # rows a second where batch sizes are known
    "host_memory",  # bytes, loader workers included; sampled, so absent from most steps
    "device_memory",  # bytes
    "dead_fraction",  # share of units that never fire, in the worst layer; sampled
)


class Facts(TypedDict, total=False):
    """What an observation says besides its metrics. A key that does not apply is absent."""

    # About a step, or for `damaged` also a validation:
    snapshot: bool  # the state before this update is finite, and is offered as a snapshot
    damaged: str | bool  # the part of the state that is not finite; false if it was found intact
    buffer: str  # the buffer that this batch's forward pass has made non-finite
    replicas_differ: bool  # DDP's copies of the weights no longer agree
    overflow: bool  # the GradScaler found an overflow, and skips the update itself
    snapshot_finite: bool  # this update's passes ran on a snapshot, and whether they were finite
    unfrozen: bool  # some parameters have had their first gradient
    maximize: bool  # the optimizer raises `loss`, so a higher one is better
    variance_leap: float  # the factor by which this batch raised BatchNorm's running variance
    rank: int  # the rank at fault
    steer: dict[str, Any]  # an operator's `SteeringCommand`, which takes effect at this step
    lost_snapshots: list[int]  # not kept, or for a failed rollback not readable
    # About a step on which memory or activations were sampled:
    sampled: bool
    dead_layer: str
    path: dict[str, float]  # the fields of a `Path` of the weights
    host_free: float  # bytes
    device_free: float
    workers: float  # the number of loader workers
    update_gain: float  # a clipped update's length, over the most that SGD could have made it
    # About a test, or for the distances also a change. The tested snapshot is the `RunTest`'s:
    slope: float  # gradient · (weights - snapshot)
    distance: float  # of the weights from the snapshot
    reference_distance: float  # of the snapshot from the reference snapshot
    relative_distance: float  # the same for the typical weight, over the size of its tensor
    can_pair: bool  # there is a loss function for the paired test
    paired_gain: float  # the batch's loss under the weights, less that under the snapshot
    outside_write: bool  # values that no script would write have appeared between two updates
    tracked_write: bool  # the script's writes, and not the updates, have moved the weights
    reason: str  # for a change: the user's words; absent where a write showed it
    # About an aside:
    ended: bool  # the run has ended normally while a trial was open
    dropped_steps: list[int]  # the first and the last of those that were lost to a failing disk
    # About running out of memory:
    rows: int | None
    phase: str
    row_size: int  # the entries in one row
    recomputation: dict[str, Any]  # the `Recomputation` with which the model's call fits
    call_size: list[int]
    thriftier: bool  # the batch cannot be split, and is run again with calls that keep less
    dropped: bool  # the loop's own backward pass was cut short, so there is no update
    obstacle: str  # why nothing can help
    stranded: bool  # the other ranks wait in a collective that this one cannot join
    # About a loader, besides `error`:
    fault: DataFault
    dataset: str  # its class's name
    size: int  # its length
    subset: int  # a fingerprint of a `Subset`'s indices
    indices: list[int | str]  # of the samples; in a stream, their positions
    in_whole: int | str  # the sample's index in the data set under a `Subset`
    worker: int  # whose stream it is
    training: bool  # the loader feeds updates
    can_leave_out: bool
    handled: bool  # the script catches the error
    share: float  # of the data that is bad so far
    times: int  # that workers were lost at this batch
    # About an attempt of the job that has died, besides `error`:
    death: Literal["killed", "crashed", "error", "hang", "exit"]
    repeated: bool  # an earlier one ended the same way at the same step
    restarts: int  # before this death
    notified: bool  # by the process that restarts the job
    # About a check of the loop:
    check: str  # the detector that judges it
    measured: dict[str, Any]
    # About a hang, batches without an update, or an action that failed:
    where: str
    seconds: float
    batches: int
    decision: int
    error: str
    of_restore: bool  # it was the restore that failed, and not another action of its decision
    rewind_schedule: bool  # as in the rollback that failed


@dataclass(slots=True)
class Observation:
    """One measurement of the run. Everything that a decision depends on arrives in one of these.

    Kinds: `step` is an attempted update; `eval` is validation after `step`; `oom`, `hang` and
    `no_updates` interrupt the update that would be `step`; `failed` reports an action that could
    not be carried out; `data` is a loader's failure; `died` is the end of the job's attempt before;
    `check` is what a check of the loop measured, up to the update `step`, which is still in hand;
    `test` compares the weights at `step` with a snapshot; `change` is the user's deliberate change
    after `step`; `aside` holds metrics that are logged but not judged.
    """

    kind: Kind
    step: int
    time: float  # seconds since the epoch; 0 where a history has no clock
    metrics: dict[str, float]
    facts: Facts = field(default_factory=Facts)

    @property
    def minimized_loss(self) -> float:
        """The loss, negated under `maximize=True`, so that lower is better. NaN without one."""
        loss = self.metrics.get("loss", math.nan)
        return -loss if "maximize" in self.facts else loss

    @property
    def updates_done(self) -> int:
        """How many updates had been attempted before the weights that this is about."""
        return self.step if self.kind in ("eval", "change") else self.step - 1


@dataclass(frozen=True, slots=True)
class Suspicion:
    """A detector's request to have the weights tested against a snapshot. It changes nothing."""

    detector: str
    onset: int  # the step at which the trouble began
    level: float = math.nan  # the loss before it
    least: float = 0.0  # a smaller rise above that level is no matter
    serious: float = math.inf  # a rise that would undo a large part of what was learned
    most: float = math.inf  # a greater rise is the data's, whatever the test says
    patience: int = 1  # steps to test
    long_steps: int = 0  # steps that the rise must last, unless something explains it
    # The snapshot to test: the last before the onset, the one with the lowest loss, the one that
    # the run began with, or the last before the data changed.
    against: Literal["recent", "best", "first", "before_shift"] = "recent"
    routine: bool = False  # nothing has risen, so only damage is worth a report
    remark: str = ""  # what to tell the user if it passes by itself
    message: str = ""  # what was seen, where that is not a rise in the loss
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Finding:
    """A detector's report that something is wrong.

    `evidence` is for guards and for people. The engine reads only the typed fields after it.
    """

    detector: str
    step: int
    message: str  # one sentence, with the numbers
    evidence: dict[str, Any] = field(default_factory=dict)  # what a policy's `if` can test
    advice: list[str] = field(default_factory=list)  # likely causes and what to try
    onset: int | None = None  # the step at which the trouble began, if before `step`
    normal_loss: float | None = None  # the loss of the healthy run, which a cure must get back to
    rise: float = math.nan  # how far above that the loss is, where a rise is the fault
    pace: float = 0.0  # the loss's fall in a step if nothing is done, which a trial must outdo
    lasting: bool | None = None  # whether the trouble is in the weights, and so will not pass
    unprovoked: bool = False  # the updates are not to blame, so its rollback counts as no relapse
    better_snapshot: int | None = None  # the snapshot that a test has shown to be better
    suspicion: Suspicion | None = None  # a test to begin with it


@dataclass(slots=True)
class Decision:
    """What was done about a finding.

    A live run may add `evidence["diagnosis"]`: a mapping with a one-sentence `summary`, a list
    of `advice`, and details. It describes the fault and has no part in the decision.
    """

    id: int  # counts from 1; a resumed run goes on from its checkpoint's count
    step: int
    detector: str
    actions: list[str]
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # the actions in words, with their numbers
    time: float = 0.0
    intervention: bool = True  # false where the actions only tell or record
    dry_run: bool = False  # recorded, not carried out
    restored_step: int | None = None  # the updates after it, up to `step`, were discarded
    gave_up: bool = False  # a fatal fault outlasted its policies
    outcome: Verdict | None = None  # filled in later, from an `Outcome`
    policy: int | None = None  # its index in the config; None where the engine acted on its own
    guard_inputs: dict[str, Any] = field(default_factory=dict)  # what guards read besides evidence
    effects: dict[str, Any] = field(default_factory=dict)  # the overrides in force afterwards

    @property
    def acted(self) -> bool:
        """Whether it changed the run."""
        return self.intervention and not self.dry_run


@dataclass(slots=True)
class Outcome:
    """The verdict on an earlier intervention."""

    decision: int  # its id
    step: int
    verdict: Verdict
    message: str
    restored_step: int | None = None  # set where a failed trial was undone
    time: float = 0.0

    def persisted(self, decision: Decision) -> bool:
        """Whether the fault was back at once, so that the next decision is of the same episode."""
        return self.verdict == "recurred" and self.step <= decision.step + 1

    def is_moot(self, decision: Decision) -> bool:
        """Whether it is that of a stop that restored nothing, and so was to have no effect."""
        return self.verdict == "no_effect" and "stop" in decision.actions


@dataclass(slots=True)
class Start:
    """Opens a run, and opens it again at each resume.

    After a resume, the steps between the checkpoint (`step`) and the kill appear a second time.
    The earlier records stay in the journal, and the later ones supersede them.
    """

    format: int
    version: str
    run_id: str
    step: int
    time: float
    config: dict[str, Any]  # resolved, without credentials
    setup: dict[str, Any]  # model, optimizer, parameters, device, world_size, total_steps, ...
    engine: dict[str, Any] | None = None  # the state resumed from
    rules: int = 1  # the `RULES_REVISION` that the run decided by

    @property
    def decisions(self) -> int:
        """How many decisions had been taken by the checkpoint that it resumes from."""
        return int(self.engine["progress"]["decisions"]) if self.engine else 0


@dataclass(slots=True)
class Note:
    """A warning or a remark that no decision depends on."""

    topic: Literal["warning", "checkpoint", "info"]
    step: int
    time: float
    message: str
    unprotected: Unprotected | None = None  # set on a warning that says so
    weights_file: str | None = None  # where the weights that the run ended with were saved
    # Of an uncaught error: the `error`, the user's `line`, the `rank`, the batch's `samples` and
    # `shapes`, and the `snapshot_step` if a snapshot's weights were saved in place of the model's.
    crash: dict[str, Any] | None = None


@dataclass(slots=True)
class End:
    """Closes a run. A killed run has none."""

    step: int
    time: float
    status: Status
    message: str = ""
    weights_finite: bool | None = None  # None where they could not be looked at
    left_on_nan: bool = False  # the loop reported a loss that is not finite, and made no update
    learning: dict[str, float] = field(default_factory=dict)  # the levels of the loss


Record = Observation | Decision | Outcome | Start | Note | End


def keep_decisions(decisions: list[Decision], record: Record) -> list[Decision]:
    """Brings `decisions` up to date with a record, and returns those that it supersedes."""
    if isinstance(record, Decision):
        decisions.append(record)
    elif isinstance(record, Outcome):
        if judged := next((d for d in reversed(decisions) if d.id == record.decision), None):
            judged.outcome = record.verdict
    elif isinstance(record, Start):  # what came after its checkpoint is done again
        dropped = [decision for decision in decisions if decision.id > record.decisions]
        decisions[:] = [decision for decision in decisions if decision.id <= record.decisions]
        return dropped
    return []


NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def to_plain(value: Any) -> Any:
    """`value` with each non-finite float spelled as a string."""
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def from_plain(value: Any) -> Any:
    """Undoes `to_plain`."""
    if isinstance(value, str):
        return NON_FINITE.get(value, value)
    if isinstance(value, dict):
        return {key: from_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_plain(item) for item in value]
    return value


PERPLEXITY_OF = {"perplexity": "loss", "val_perplexity": "val_loss"}

_VALIDATION_PREFIX = re.compile(r"(val|valid|validation|eval|dev|test)[_/.]", re.IGNORECASE)


def is_validation_metric(name: str) -> bool:
    """Whether the name marks a validation metric, as `val_loss` and `eval/accuracy` do."""
    return _VALIDATION_PREFIX.match(name) is not None


def read_metric(metrics: Mapping[str, float], name: str) -> float | None:
    """The metric's value, or None. A perplexity that was not reported follows from its loss."""
    if name in metrics:
        return metrics[name]
    loss = metrics.get(PERPLEXITY_OF.get(name, name))
    return None if loss is None else math.exp(min(loss, 700.0))
