"""Feeds a journal's observations through the core again, and compares the decisions."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from autopilot.config_loading import load_config
from autopilot.core.commands import records_in
from autopilot.core.config.model import Config
from autopilot.core.engine import Engine
from autopilot.core.errors import ConfigError
from autopilot.core.json_numbers import to_plain
from autopilot.core.records import (
    Decision,
    End,
    Observation,
    Outcome,
    Record,
    Start,
    keep_decisions,
)
from autopilot.core.redact import redact
from autopilot.reports.run_summary import RunSummary


@dataclass(slots=True)
class Difference:
    """The first place where the journal and the engine part."""

    step: int
    recorded: str
    derived: str


@dataclass(slots=True)
class Replay:
    digest: RunSummary = field(default_factory=RunSummary)
    decisions: list[Decision] = field(default_factory=list)  # those that a resume has not undone
    superseded: list[Decision] = field(default_factory=list)
    difference: Difference | None = None
    problem: str | None = None  # why it cannot be verified at all
    starts: list[Start] = field(default_factory=list)  # the first, and one for each resume

    @property
    def verified(self) -> bool:
        return self.difference is None and self.problem is None


def replay(records: Iterable[Record]) -> Replay:
    result = Replay()
    check = _Check(result)
    add = result.digest.add
    for record in records:
        add(record)
        if type(record) is Observation:
            check.observe(record)
            continue
        check.compare(record)
        result.superseded += keep_decisions(result.decisions, record)
        if isinstance(record, Start):
            result.starts.append(record)
    return result


class _Check:
    def __init__(self, result: Replay) -> None:
        self._result = result
        self._engine: Engine | None = None
        self._derived: deque[Decision | Outcome] = deque()
        self._step = 0

    def observe(self, seen: Observation) -> None:
        if self._engine is None:
            return
        if seen.kind == "step":
            if self._derived:
                self._differ(None, self._derived[0])
                return
            if seen.step != self._step + 1:
                self._result.problem = f"step {seen.step} follows step {self._step} in the journal"
                self._engine = None
                return
            self._step = seen.step
        if commands := self._engine.observe(seen):
            self._derived += records_in(commands)

    def compare(self, record: Record) -> None:
        if isinstance(record, Start):
            self._derived.clear()  # a kill can come between an observation and its decision
            if self._result.verified:
                self._begin(record)
        elif self._engine is None:
            return
        elif isinstance(record, Decision | Outcome):
            if isinstance(record, Outcome) and not self._derived:  # judged at close
                closing = self._engine.finish(record.step, record.time)
                self._derived += records_in(closing)
            derived = self._derived.popleft() if self._derived else None
            if derived is None or _essence(derived) != _essence(record):
                self._differ(record, derived)
        elif isinstance(record, End) and self._derived:
            self._differ(None, self._derived[0])

    def _begin(self, start: Start) -> None:
        self._step = start.step
        try:
            config: Config = load_config({**start.config, "tracker": "none"}, strict=False)
        except ConfigError as error:
            self._result.problem = f"its config does not load; --import may help ({error})"
            self._engine = None
            return
        self._engine = Engine(config, start.setup)
        if start.engine and not self._engine.load_state_dict(start.engine):
            self._engine = None

    def _differ(
        self, recorded: Decision | Outcome | None, derived: Decision | Outcome | None
    ) -> None:
        step = min(record.step for record in (recorded, derived) if record)
        words = describe(recorded), describe(derived)
        if recorded and derived and words[0] == words[1]:
            ours, theirs = _essence(recorded), _essence(derived)
            key = next(key for key in ours if ours[key] != theirs[key])
            words = f"{words[0]}, {key} {ours[key]}", f"{words[1]}, {key} {theirs[key]}"
        self._result.difference = Difference(step, *words)
        self._engine = None


def describe(record: Decision | Outcome | None) -> str:
    if isinstance(record, Decision):
        return f"{record.detector} at step {record.step}: {', '.join(record.actions)}"
    if isinstance(record, Outcome):
        return f"the outcome {record.verdict} of decision {record.decision} at step {record.step}"
    return "nothing"


def _essence(record: Decision | Outcome) -> dict[str, Any]:
    """What must agree. Wording may change between releases, and a diagnosis is not derived."""
    if isinstance(record, Outcome):
        names: tuple[str, ...] = ("decision", "step", "verdict", "restored_step")
        return {name: getattr(record, name) for name in names}
    names = ("id", "step", "detector", "actions", "restored_step", "gave_up")
    evidence = {
        key: redact(value) if isinstance(value, str) else to_plain(value)
        for key, value in record.evidence.items()
        if isinstance(value, int | float | str) and key != "diagnosis"
    }
    return {name: getattr(record, name) for name in names} | {"evidence": to_plain(evidence)}
