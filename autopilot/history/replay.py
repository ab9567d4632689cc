"""Verifies a journal: its checksums, the audit, and re-derivation where the rules are today's."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from autopilot import journal
from autopilot.core.records import Decision, Observation, Record, Start, keep_decisions
from autopilot.history.audit import CHECKS, Audit
from autopilot.history.rederivation import Difference, Rederivation
from autopilot.reports.run_summary import RunSummary


@dataclass(frozen=True, slots=True)
class CheckResult:
    """How one check went. `detail` says what it has shown, what is wrong, or why it did not run."""

    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str


@dataclass(slots=True)
class Replay:
    """What a journal says, and whether it holds up."""

    summary: RunSummary = field(default_factory=RunSummary)
    decisions: list[Decision] = field(default_factory=list)  # those that a resume has not undone
    superseded: list[Decision] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)  # the first, and one for each resume
    checks: list[CheckResult] = field(default_factory=list)
    rederived: int = 0  # how many parts of the run, each from a start record on
    difference: Difference | None = None  # the earliest record that is not what it should be
    problem: str | None = None  # any other reason why it is not verified

    @property
    def verified(self) -> bool:
        """Whether every check that applies has passed."""
        return not any(check.result == "failed" for check in self.checks)


def replay(records: Iterable[Record]) -> Replay:
    """Verifies a run's records, and their checksums if they come straight from `journal.read`."""
    result, audit, rederivation = Replay(), Audit(), Rederivation()
    for number, record in enumerate(records, 1):
        result.summary.add(record)
        audit.add(record)
        try:
            if audit.records_are_missing:
                pass
            elif type(record) is Observation:
                rederivation.observe(record)
            else:
                rederivation.compare(record)
        except Exception as error:  # the engine trusts values that the reader cannot check
            cause = f"{type(error).__name__}: {error}"
            rederivation.give_up(f"the engine cannot go on from line {number} ({cause})")
        if type(record) is not Observation:
            result.superseded += keep_decisions(result.decisions, record)
            if isinstance(record, Start):
                result.starts.append(record)
    result.checks = [
        _checksums(records, result.starts),
        *_audited(audit),
        _rederived(rederivation, audit),
    ]
    result.rederived = rederivation.parts
    _name_first_failure(result, audit, rederivation)
    return result


def _checksums(records: Iterable[Record], starts: list[Start]) -> CheckResult:
    if not isinstance(records, journal.Reader):
        return CheckResult("checksums", "skipped", "the records were not read from a file")
    found = records.checksums
    if found.problem:
        return CheckResult("checksums", "failed", found.problem)
    if not found.last_good_line:
        return CheckResult("checksums", "skipped", f"journal format {starts[0].format} has none")
    lines = f"lines 1 to {found.last_good_line:,} of {found.lines:,}"
    whole = found.last_good_line == found.lines
    return CheckResult("checksums", "passed", f"{'all lines' if whole else lines} are unchanged")


def _audited(audit: Audit) -> Iterable[CheckResult]:
    for check in CHECKS:
        if violation := audit.violations.get(check.name):
            yield CheckResult(check.name, "failed", str(violation))
        elif audit.records_are_missing:
            yield CheckResult(check.name, "skipped", "the sequence of records is broken")
        else:
            yield CheckResult(check.name, "passed", check.claim)


def _rederived(derivation: Rederivation, audit: Audit) -> CheckResult:
    name, count = "rederivation", derivation.decisions
    if found := derivation.difference:
        detail = f"at step {found.step} the journal has {found.recorded}; derived {found.derived}"
        return CheckResult(name, "failed", detail)
    if derivation.problem:
        return CheckResult(name, "failed", derivation.problem)
    if audit.records_are_missing:
        return CheckResult(name, "skipped", "the sequence of records is broken")
    if not derivation.parts:
        return CheckResult(name, "skipped", "".join(derivation.left_out[:1]))
    decisions = f"the same {count:,} decision{'s' * (count != 1)}" if count else "no decision"
    detail = f"the recorded observations lead to {decisions}"
    if derivation.left_out:
        parts = f"{derivation.parts} of its {derivation.parts + len(derivation.left_out)} parts"
        detail += f" in {parts}; the rest is only audited, since {derivation.left_out[0]}"
    return CheckResult(name, "passed", detail)


def _name_first_failure(result: Replay, audit: Audit, rederivation: Rederivation) -> None:
    differences = [rederivation.difference] if rederivation.difference else []
    for name, violation in audit.violations.items():
        if name != "sequence":
            differences.append(Difference(violation.step, violation.recorded, violation.expected))
    result.difference = min(differences, key=lambda found: found.step, default=None)
    failed = {check.name: check.detail for check in result.checks if check.result == "failed"}
    result.problem = failed.get("sequence") or rederivation.problem or failed.get("checksums")
