"""What other policies would have decided on a recorded run."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from autopilot.core.config.model import Config
from autopilot.core.engine import Engine
from autopilot.core.records import Decision, Observation, Record, Start
from autopilot.history.replay import Difference, describe
from autopilot.reports.digest import Digest


@dataclass(slots=True)
class WhatIf:
    digest: Digest = field(default_factory=Digest)
    decisions: list[Decision] = field(default_factory=list)
    parting: Difference | None = None  # the first intervention that differs


def what_if(records: Iterable[Record], config: Config, recorded: list[Decision]) -> WhatIf:
    result = WhatIf()
    engine = None
    last_step = 0
    for record in records:
        if isinstance(record, Start) and engine is None:
            engine = Engine(config, record.setup)
            result.digest.add(record)
        elif isinstance(record, Observation) and engine is not None and record.kind != "failed":
            # Steps that a resume did again are shown once.
            if record.step < last_step + (record.kind == "step"):
                continue
            last_step = record.step if record.kind == "step" else last_step
            result.digest.add(record)
            for ruling in engine.observe(record):
                if isinstance(ruling.record, Decision):  # outcomes would judge another run's curve
                    ruling.record.dry_run = True
                    result.decisions.append(ruling.record)
                    result.digest.add(ruling.record)
    result.parting = _first_difference(recorded, result.decisions)
    return result


def _first_difference(recorded: list[Decision], derived: list[Decision]) -> Difference | None:
    done = [d for d in recorded if d.intervention and not d.dry_run]
    would = [d for d in derived if d.intervention]
    for index in range(max(len(done), len(would))):
        pair = [side[index] if index < len(side) else None for side in (done, would)]
        step = min(decision.step for decision in pair if decision)
        ours, theirs = (d if d and d.step == step else None for d in pair)
        if not (ours and theirs and ours.changes == theirs.changes):
            return Difference(step, *(_in_full(decision) for decision in (ours, theirs)))
    return None


def _in_full(decision: Decision | None) -> str:
    return f"{decision.detector}: {', '.join(decision.changes)}" if decision else describe(None)
