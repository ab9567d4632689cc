"""The detector of a loader's failures, and the actions that answer them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeInt, PositiveFloat

from autopilot.engine.actions import Action, ActionContext
from autopilot.engine.detectors.base import Detector
from autopilot.engine.registry import register
from autopilot.records import DataFault, Decision, Facts, Finding, Observation

if TYPE_CHECKING:
    from autopilot.config.policy import Policy

_OF_WORKERS = ("worker_died", "worker_hung")
_LISTED = 8  # indices in a message; the evidence has them all
_ADVICE = {
    "passing": "If reads keep failing now and then, look at the storage or the network.",
    "unreadable": "Repair or remove the sample.",
    "not_finite": "Repair or remove the sample, or the transform that makes it so.",
    "causes_nan": "Look in it for an empty or fully masked target, or for extreme values.",
    "kills_worker": "Read the sample with num_workers=0 to see what happens, or remove it.",
    "worker_died": "SIGKILL usually means a lack of host memory, and SIGBUS of shared memory.",
    "worker_hung": "Look for a stalled file system, or for a lock that was held at the fork.",
}


@register
class DataError(Detector):
    """Reports a sample that a DataLoader cannot read or that causes a NaN, and a lost worker.

    The evidence `kind` is one of these, and `indices` has the samples concerned:

    - `passing`: a read failed, and then worked.
    - `unreadable`: it kept failing.
    - `not_finite`: an update was NaN, and the sample holds such values.
    - `causes_nan`: the sample is finite, and every update with it was NaN.
    - `kills_worker`: two workers were lost while they read the sample.
    - `worker_died`, `worker_hung`: `times` counts the losses at this batch.

    `can_leave_out` is false for a validation sample, and where no batch can be made without it.
    `share` is the part of the data that is bad so far. `handled` is true if the script catches the
    error around its own `next()`. Unless a policy mends the fault, the loader's error is raised.
    See [bad data](data.md).
    """

    class Settings(Detector.Settings):
        retries: NonNegativeInt = 5
        """How often a failed read is tried again. The waits double from 0.1 s."""
        outage_seconds: PositiveFloat = 100.0
        """How long to go on trying while samples that were read before fail too."""

    name = "data_error"
    sees = ("data",)
    evidence = ("kind", "training", "can_leave_out", "handled", "share", "times")
    rewinds = False

    def reset(self) -> None:
        self.left_out: dict[str, dict[int | str, DataFault]] = {}  # by `dataset_key`

    def check(self, seen: Observation) -> Finding | None:
        facts, kind = seen.facts, seen.facts["fault"]
        evidence: dict[str, Any] = {"can_leave_out": False, "handled": False, **facts}
        evidence["kind"] = evidence.pop("fault")
        finding = self.found(seen, _in_words(facts), _ADVICE[kind])
        finding.evidence.update(evidence)
        return finding

    def note_policy(self, finding: Finding, policy: "Policy") -> None:
        found = finding.evidence
        if found["can_leave_out"] and any(isinstance(action, LeaveOut) for action in policy.do):
            samples = self.left_out.setdefault(dataset_key(found), {})
            samples[found["indices"][0]] = found["kind"]


def dataset_key(facts: Mapping[str, Any]) -> str:
    """What tells a data set from others, also in another process."""
    key = f"{facts['dataset']}/{facts.get('size')}"
    return f"{key}/{facts['subset']}" if "subset" in facts else key


def _in_words(facts: Facts) -> str:
    kind, indices, error = facts["fault"], facts["indices"], facts["error"]
    more = f" and {len(indices) - _LISTED} more" if len(indices) > _LISTED else ""
    listed = ", ".join(map(str, indices[:_LISTED])) + more
    if kind in _OF_WORKERS:
        at = f", before the batch of samples {listed}" if indices else ""
        return f"in the loader of {facts['dataset']}, {error}{at}"
    what = f"sample {listed}" if len(indices) == 1 else f"the batch of samples {listed}"
    what += f" of {facts['dataset']}"
    if "in_whole" in facts:
        what += f" (sample {facts['in_whole']} of the whole)"
    if "worker" in facts:
        what += f" in worker {facts['worker']}"
    if kind != "unreadable":
        return {
            "passing": f"{what} could not be read at first ({error})",
            "not_finite": f"{what} is not finite in {error}",
            "causes_nan": f"every update with {what} is not finite",
            "kills_worker": f"{what} ends each worker that reads it ({error})",
        }[kind]
    words = f"{what} cannot be read ({error})"
    if facts.get("handled"):
        return f"{words}, and the script handles that itself"
    if not facts.get("training"):
        return f"{words}, and only training samples are left out"
    return words if facts.get("can_leave_out") else f"{words}, and cannot be left out"


@register
class Retry(Action):
    """Goes on with a batch that could be read at a later attempt."""

    name = "retry"

    def plan(self, context: ActionContext) -> str:
        passed = context.decision.evidence["kind"] == "passing"
        return "read it again" if passed else "tried it again, in vain"


@register
class LeaveOut(Action):
    """Leaves a training sample out of its batch, in this epoch and the later ones."""

    name = "leave_out"

    def plan(self, context: ActionContext) -> str:
        evidence = context.decision.evidence
        if evidence["kind"] == "passing":
            return "read it again"
        return "left the sample out" if evidence["can_leave_out"] else "could leave nothing out"


@register
class ReplaceWorkers(Action):
    """Starts a loader's workers again, with their seeds and random state, at the same batch."""

    name = "replace_workers"

    def plan(self, context: ActionContext) -> str:
        kind = context.decision.evidence["kind"]
        if kind == "passing":
            return "read it again"
        return "replaced the workers" if kind in _OF_WORKERS else "found no worker to replace"


MENDING_ACTIONS = frozenset({Retry.name, LeaveOut.name, ReplaceWorkers.name})


def is_mended(decision: Decision) -> bool:
    """Whether the loader goes on after this decision, and does not raise."""
    kind, actions = decision.evidence["kind"], set(decision.actions)
    if decision.dry_run:
        return False
    if kind in _OF_WORKERS:
        return ReplaceWorkers.name in actions
    if kind == "passing":
        return bool(actions & MENDING_ACTIONS)
    return LeaveOut.name in actions and decision.evidence["can_leave_out"]
