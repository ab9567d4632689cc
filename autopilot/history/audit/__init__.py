"""The audit checks that a journal agrees with itself. It holds under the rules of any release."""

from autopilot.core.records import Decision, End, Observation, Outcome, Record, Start
from autopilot.history.audit.base import Check, ViolationError
from autopilot.history.audit.decisions import NonFiniteSteps, Policies
from autopilot.history.audit.order import EndStatus, Outcomes, RecordSequence
from autopilot.history.audit.overrides import OverridesInForce
from autopilot.history.audit.restores import RestoreTargets

CHECKS = (
    RecordSequence,
    Outcomes,
    Policies,
    RestoreTargets,
    NonFiniteSteps,
    OverridesInForce,
    EndStatus,
)

_METHODS = {
    Start: "start",
    Observation: "observation",
    Decision: "decision",
    Outcome: "outcome",
    End: "end",
}
# The recorded config is only checked for its shape, so a setting inside it may hold anything.
_UNUSABLE_VALUE = (TypeError, ValueError, KeyError, AttributeError, ArithmeticError)


class Audit:
    """Feeds each record to the checks. A check that has failed gets no more records."""

    def __init__(self) -> None:
        self.violations: dict[str, ViolationError] = {}  # by the check's name, the earliest first
        self.records_are_missing = False  # or out of place, so that no other check can go on
        self._keep([check() for check in CHECKS])

    def add(self, record: Record) -> None:
        if type(record) is Observation and record.kind == "step":
            calls = self._step_calls
        elif method := _METHODS.get(type(record)):
            calls = [(check, getattr(check, method)) for check in self._checks]
        else:
            return
        for check, call in calls:
            try:
                call(record)  # type: ignore[arg-type]
            except ViolationError as violation:
                self._fail(check, violation)
            except _UNUSABLE_VALUE as error:
                cause = f"a value that cannot be used ({type(error).__name__}: {error})"
                self._fail(check, ViolationError(record.step, cause, "what a release writes"))

    def _fail(self, failed: Check, violation: ViolationError) -> None:
        if self.records_are_missing:
            return
        self.violations[failed.name] = violation
        self.records_are_missing = isinstance(failed, RecordSequence)
        others = [check for check in self._checks if check is not failed]
        self._keep([] if self.records_are_missing else others)

    def _keep(self, checks: list[Check]) -> None:
        self._checks = checks
        self._step_calls = [(c, c.step) for c in checks if type(c).step is not Check.step]
