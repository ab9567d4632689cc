"""The base class of the audit's checks, and the exception by which one fails."""

from typing import Any, ClassVar

from autopilot.core.records import Decision, End, Observation, Outcome, Start

OPERATOR = "operator"  # the detector of decisions that a person asked for, which no policy explains


class ViolationError(Exception):
    """At `step` the journal has `recorded`, where the rest of it calls for `expected`."""

    def __init__(self, step: int, recorded: str, expected: str) -> None:
        super().__init__(f"at step {step} the journal has {recorded}; expected {expected}")
        self.step, self.recorded, self.expected = step, recorded, expected


class Check:
    """One property of every intact journal. A method raises `ViolationError` where it is broken.

    A check reads only the records, never today's detectors or config classes, so that it holds for
    the journals of every release. Observations of kinds that it does not know are passed over.
    """

    name: ClassVar[str]
    claim: ClassVar[str]  # what is known once it has passed

    def start(self, start: Start) -> None:
        """The run begins, or resumes."""

    def step(self, seen: Observation) -> None:
        """An attempted update. This runs for nearly every line, so it must be quick."""

    def observation(self, seen: Observation) -> None:
        """An observation of any other kind."""

    def decision(self, decision: Decision) -> None:
        """A decision, which follows the observation that caused it."""

    def outcome(self, outcome: Outcome) -> None:
        """The verdict on an earlier decision."""

    def end(self, end: End) -> None:
        """The run closes. A resume may follow."""


def stored_progress(start: Start) -> dict[str, Any]:
    """The engine's `progress` that a resumed run begins with. It is empty for a fresh run."""
    return dict(start.engine["progress"]) if start.engine else {}


def describe(record: Decision | Outcome | None) -> str:
    if isinstance(record, Decision):
        return f"{record.detector} at step {record.step}: {', '.join(record.actions)}"
    if isinstance(record, Outcome):
        return f"the outcome {record.verdict} of decision {record.decision} at step {record.step}"
    return "nothing"
