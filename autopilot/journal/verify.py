"""Verifies a journal: its checksums, the sequence of its records, and its decisions.

The decisions are derived again by feeding the recorded observations through today's engine, which
is possible for the parts of a run that were recorded under today's rules.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from autopilot.config.loading import load_config
from autopilot.engine.commands import records_in
from autopilot.engine.engine import Engine
from autopilot.engine.state import RULES_REVISION
from autopilot.errors import ConfigError
from autopilot.journal.codec import decode, encode
from autopilot.journal.io import Reader
from autopilot.records import (
    Decision,
    End,
    Note,
    Observation,
    Outcome,
    Record,
    Start,
    Status,
    keep_decisions,
    to_plain,
)


@dataclass(slots=True)
class Difference:
    """The first place where a journal has something else than it should."""

    step: int
    recorded: str
    derived: str


@dataclass(frozen=True, slots=True)
class CheckResult:
    """How one check went. `detail` says what it has shown, what is wrong, or why it did not run."""

    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str


@dataclass(slots=True)
class Replay:
    """A journal's decisions, and whether the journal holds up."""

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


def replay(
    records: Iterable[Record], on_record: Callable[[Record], object] = lambda record: None
) -> Replay:
    """Verifies a run's records, and their checksums if they come straight from `journal.read`.

    `on_record` lets a view be folded in the same pass over the file.
    """
    result, sequence, rederivation = Replay(), _Sequence(), _Rederivation()
    for number, record in enumerate(records, 1):
        on_record(record)
        if not sequence.problem:
            sequence.add(record)
        if not sequence.problem:
            rederivation.add(record, number)
        if type(record) is not Observation:
            result.superseded += keep_decisions(result.decisions, record)
            if isinstance(record, Start):
                result.starts.append(record)
    checksums = _check_checksums(records, result.starts)
    result.checks = [checksums, sequence.result(), rederivation.result(bool(sequence.problem))]
    result.rederived, result.difference = rederivation.parts, rederivation.difference
    damage = checksums.detail if checksums.result == "failed" else None
    result.problem = sequence.problem or rederivation.problem or damage
    return result


def _describe(record: Decision | Outcome | None) -> str:
    """A few words that tell one decision or outcome from another."""
    if isinstance(record, Decision):
        return f"{record.detector} at step {record.step}: {', '.join(record.actions)}"
    if isinstance(record, Outcome):
        return f"the outcome {record.verdict} of decision {record.decision} at step {record.step}"
    return "nothing"


def _check_checksums(records: Iterable[Record], starts: list[Start]) -> CheckResult:
    if not isinstance(records, Reader):
        return CheckResult("checksums", "skipped", "the records were not read from a file")
    found = records.checksums
    if found.problem:
        return CheckResult("checksums", "failed", found.problem)
    if not found.last_good_line:
        return CheckResult("checksums", "skipped", f"journal format {starts[0].format} has none")
    lines = f"lines 1 to {found.last_good_line:,} of {found.lines:,}"
    whole = found.last_good_line == found.lines
    return CheckResult("checksums", "passed", f"{'all lines' if whole else lines} are unchanged")


class _SequenceError(Exception):
    """At `step` the journal has `recorded`, where the records before it call for `expected`."""

    def __init__(self, step: int, recorded: str, expected: str) -> None:
        super().__init__(f"at step {step} the journal has {recorded}; expected {expected}")


class _Sequence:
    """Checks that steps and decision ids count up by one, from each start record to its end.

    It reads only the records, so it holds for the journals of every release.
    """

    def __init__(self) -> None:
        self.problem: str | None = None
        self._first: Start | None = None
        self._start_times: set[float] = set()
        self._step = self._id = 0
        self._highest_step = self._highest_id = 0  # of the parts before the latest resume
        self._ended: Status | None = None
        self._ranks = 1

    def add(self, record: Record) -> None:
        try:
            if isinstance(record, Start):
                self._start(record)
            elif isinstance(record, Note):  # other threads write notes at any moment
                return
            elif isinstance(record, End):  # a second one, if the script fails after the run's end
                self._end(record)
            elif self._ended:
                raise _SequenceError(record.step, "a record after the end", "a start or nothing")
            elif isinstance(record, Observation):
                self._observation(record)
            else:
                self._decision_or_outcome(record)
        except _SequenceError as error:
            self.problem = str(error)

    def result(self) -> CheckResult:
        if self.problem:
            return CheckResult("sequence", "failed", self.problem)
        return CheckResult("sequence", "passed", "steps and decision ids are contiguous")

    def _start(self, start: Start) -> None:
        first = self._first = self._first or start
        self._highest_step = max(self._highest_step, self._step, first.step)
        self._highest_id = max(self._highest_id, self._id, first.decisions)
        if start.run_id != first.run_id:
            raise _SequenceError(start.step, "the start of another run", "a resume of this one")
        if start.time and start.time in self._start_times:
            raise _SequenceError(start.step, "a second copy of a start record", "each only once")
        if self._highest_step > first.step:  # before its first step a run may load any state
            if start.step > self._highest_step:
                missing = f"steps {self._highest_step + 1} to {start.step} before it"
                raise _SequenceError(start.step, "a resume", missing)
            if start.decisions > self._highest_id:
                missing = f"decision {self._highest_id + 1} before it"
                raise _SequenceError(start.step, "a resume", missing)
        self._start_times.add(start.time)
        self._ranks = start.setup.get("world_size", 1)
        self._step, self._id, self._ended = start.step, start.decisions, None

    def _observation(self, seen: Observation) -> None:
        if seen.kind == "step":
            self._step += 1
            if seen.step != self._step:
                raise _SequenceError(seen.step, f"step {seen.step}", f"step {self._step}")
        elif seen.kind == "eval":
            self._require_current(seen.step, "a validation")
        elif seen.kind == "aside" and (dropped := seen.facts.get("dropped_steps")):
            steps = " to ".join(map(str, dropped))
            cause = f"a note that steps {steps} were dropped while the disk refused writes"
            raise _SequenceError(seen.step, cause, "every step, without which nothing is verified")

    def _decision_or_outcome(self, record: Decision | Outcome) -> None:
        self._require_current(record.step, _describe(record))
        if isinstance(record, Decision):
            self._id += 1
            if record.id != self._id:
                raise _SequenceError(record.step, f"decision {record.id}", f"decision {self._id}")

    def _end(self, end: End) -> None:
        if end.status == self._ended == "finished":
            raise _SequenceError(end.step, "a record after the end", "a start or nothing")
        self._ended = end.status
        if end.status == "failed" and self._ranks != 1:
            # A rank that runs out of memory inside a collective decides, and saves, on its own.
            self._highest_id = max(self._highest_id, self._id + 1)
        if end.step != self._step:
            raise _SequenceError(end.step, "its end", f"the end at step {self._step}, its last")

    def _require_current(self, step: int, what: str) -> None:
        """Requires a record to be of this step, or of the next, as a hang's record is."""
        if step not in (self._step, self._step + 1):
            raise _SequenceError(step, what, f"a record of step {self._step}")


class _Rederivation:
    """Derives again each part of a run, from a start record on, that ran under today's rules."""

    def __init__(self) -> None:
        self.difference: Difference | None = None
        self.problem: str | None = None  # why a part that should be derived cannot be
        self.parts = 0  # those that were derived
        self.decisions = 0
        self.left_out: list[str] = []  # for each other part, the reason
        self._engine: Engine | None = None
        self._derived: deque[Decision | Outcome] = deque()

    def add(self, record: Record, line: int) -> None:
        try:
            if type(record) is Observation:
                self._observe(record)
            else:
                self._compare(record)
        except Exception as error:  # the engine trusts values that the reader cannot check
            cause = f"{type(error).__name__}: {error}"
            self.problem = f"the engine cannot go on from line {line} ({cause})"
            self._engine = None

    def result(self, cut_short: bool) -> CheckResult:
        """`cut_short` says that it was not given the records after a break in their sequence."""
        name, count = "rederivation", self.decisions
        if found := self.difference:
            detail = f"the journal has {found.recorded}; derived {found.derived}"
            return CheckResult(name, "failed", f"at step {found.step} {detail}")
        if self.problem:
            return CheckResult(name, "failed", self.problem)
        if cut_short:
            return CheckResult(name, "skipped", "the sequence of records is broken")
        if not self.parts:
            return CheckResult(name, "skipped", "".join(self.left_out[:1]))
        decisions = f"the same {count:,} decision{'s' * (count != 1)}" if count else "no decision"
        detail = f"the recorded observations lead to {decisions}"
        if self.left_out:
            parts = f"{self.parts} of its {self.parts + len(self.left_out)} parts"
            detail += f" in {parts}; the rest is left out, since {self.left_out[0]}"
        return CheckResult(name, "passed", detail)

    def _observe(self, seen: Observation) -> None:
        if self._engine is None:
            return
        if self._derived and seen.kind == "step":
            self._differ(None, self._derived[0])
        elif commands := self._engine.observe(seen):
            self._derived += records_in(commands)

    def _compare(self, record: Record) -> None:
        """Compares any record but an observation with what the engine has derived."""
        if isinstance(record, Start):
            self._derived.clear()  # a kill can come between an observation and its decision
            self._engine = None
            if not (self.difference or self.problem):
                self._begin(record)
        elif self._engine is None:
            return
        elif isinstance(record, Decision | Outcome):
            if isinstance(record, Outcome) and not self._derived:  # it was judged at close
                self._derived += records_in(self._engine.finish(record.step, record.time))
            derived = self._derived.popleft() if self._derived else None
            if derived is None or _compared_fields(derived) != _compared_fields(record):
                self._differ(record, derived)
            self.decisions += isinstance(record, Decision)
        elif isinstance(record, End) and self._derived:
            self._differ(None, self._derived[0])

    def _begin(self, start: Start) -> None:
        if start.rules != RULES_REVISION:
            self.left_out.append(
                f"version {start.version} decided by rules revision {start.rules}, and this "
                f"version has revision {RULES_REVISION}"
            )
            return
        try:
            config = load_config({**start.config, "tracker": "none"}, strict=False)
        except ConfigError as error:
            self.problem = f"its config does not load; --import may help ({error})"
            return
        engine = Engine(config, start.setup)
        if start.engine and not engine.load_state_dict(start.engine):
            self.left_out.append(f"version {start.version} stored its detectors in another form")
            return
        self._engine = engine
        self.parts += 1

    def _differ(
        self, recorded: Decision | Outcome | None, derived: Decision | Outcome | None
    ) -> None:
        step = min(record.step for record in (recorded, derived) if record)
        words = _describe(recorded), _describe(derived)
        if recorded and derived and words[0] == words[1]:
            ours, theirs = _compared_fields(recorded), _compared_fields(derived)
            key = next(key for key in ours if ours[key] != theirs[key])
            words = f"{words[0]}, {key} {ours[key]}", f"{words[1]}, {key} {theirs[key]}"
        self.difference = Difference(step, *words)
        self._engine = None


def _compared_fields(record: Decision | Outcome) -> dict[str, Any]:
    """The fields that must agree. Wording may change, and a diagnosis is not derived."""
    if isinstance(record, Outcome):
        names = ["decision", "step", "verdict", "restored_step"]
        return {name: getattr(record, name) for name in names}
    names = ["id", "step", "detector", "actions", "restored_step"]
    names += ["gave_up", "intervention", "dry_run", "policy", "effects"]
    stored = decode(encode(record))  # the journal redacts, and spells out what JSON cannot hold
    assert isinstance(stored, Decision)
    evidence = {
        key: value
        for key, value in stored.evidence.items()
        if isinstance(value, int | float | str) and key != "diagnosis"
    }
    compared = {name: getattr(record, name) for name in names} | {"evidence": evidence}
    return {name: to_plain(value) for name, value in compared.items()}
