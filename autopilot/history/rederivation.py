"""Feeds a journal's observations through today's engine, and compares the decisions."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from autopilot.config_loading import load_config
from autopilot.core.commands import records_in
from autopilot.core.engine import Engine
from autopilot.core.errors import ConfigError
from autopilot.core.json_numbers import to_plain
from autopilot.core.records import Decision, End, Observation, Outcome, Record, Start
from autopilot.core.redact import redact
from autopilot.core.rules import RULES_REVISION
from autopilot.history.audit.base import describe


@dataclass(slots=True)
class Difference:
    """The first place where a journal has something else than it should."""

    step: int
    recorded: str
    derived: str


class Rederivation:
    """Derives again each part of a run, from a start record on, that ran under today's rules."""

    def __init__(self) -> None:
        self.difference: Difference | None = None
        self.problem: str | None = None  # why a part that should be derived cannot be
        self.parts = 0  # those that were derived
        self.decisions = 0
        self.left_out: list[str] = []  # for each other part, the reason
        self._engine: Engine | None = None
        self._derived: deque[Decision | Outcome] = deque()
        self._format = 0

    def observe(self, seen: Observation) -> None:
        if self._engine is None:
            return
        if self._derived and seen.kind == "step":
            self._differ(None, self._derived[0])
        elif commands := self._engine.observe(seen):
            self._derived += records_in(commands)

    def compare(self, record: Record) -> None:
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
            if derived is None or self._compared_fields(derived) != self._compared_fields(record):
                self._differ(record, derived)
            self.decisions += isinstance(record, Decision)
        elif isinstance(record, End) and self._derived:
            self._differ(None, self._derived[0])

    def give_up(self, problem: str) -> None:
        self.problem, self._engine = problem, None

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
            self.give_up(f"its config does not load; --import may help ({error})")
            return
        engine = Engine(config, start.setup)
        if start.engine and not engine.load_state_dict(start.engine):
            self.left_out.append(f"version {start.version} stored its detectors in another form")
            return
        self._engine, self._format = engine, start.format
        self.parts += 1

    def _differ(
        self, recorded: Decision | Outcome | None, derived: Decision | Outcome | None
    ) -> None:
        step = min(record.step for record in (recorded, derived) if record)
        words = describe(recorded), describe(derived)
        if recorded and derived and words[0] == words[1]:
            ours, theirs = self._compared_fields(recorded), self._compared_fields(derived)
            key = next(key for key in ours if ours[key] != theirs[key])
            words = f"{words[0]}, {key} {ours[key]}", f"{words[1]}, {key} {theirs[key]}"
        self.difference = Difference(step, *words)
        self._engine = None

    def _compared_fields(self, record: Decision | Outcome) -> dict[str, Any]:
        """The fields that must agree. Wording may change, and a diagnosis is not derived."""
        if isinstance(record, Outcome):
            names = ["decision", "step", "verdict", "restored_step"]
            return {name: getattr(record, name) for name in names}
        names = ["id", "step", "detector", "actions", "restored_step"]
        names += ["gave_up", "intervention", "dry_run"]
        names += ["policy", "effects"] if self._format >= 2 else []
        evidence = {
            key: redact(value) if isinstance(value, str) else value
            for key, value in record.evidence.items()
            if isinstance(value, int | float | str) and key != "diagnosis"
        }
        essence = {name: getattr(record, name) for name in names} | {"evidence": evidence}
        return {name: to_plain(value) for name, value in essence.items()}
