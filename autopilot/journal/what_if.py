"""Works out what other policies would have decided on a recorded run, by today's rules."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from autopilot.config.model import Config
from autopilot.engine.commands import records_in
from autopilot.engine.engine import Engine
from autopilot.journal.verify import Difference, Replay
from autopilot.records import Decision, Observation, Record, Start


@dataclass(slots=True)
class WhatIf:
    """The decisions of the other policies, and where they first differ from the recorded ones."""

    decisions: list[Decision] = field(default_factory=list)
    parting: Difference | None = None  # the first intervention that differs


def what_if(
    records: Iterable[Record],
    config: Config,
    recorded: Replay,
    on_record: Callable[[Record], object] = lambda record: None,
) -> WhatIf:
    """Runs `config` over the records. `recorded` is their replay, which lists the resumes.

    `on_record` gets the records of the imagined run: the measurements and the other decisions.
    """
    result = WhatIf()
    first = recorded.starts[0]
    engine = Engine(config, first.setup)
    on_record(first)
    for record in _surviving(records, recorded.starts):
        if isinstance(record, Start):
            if record.engine:  # not every snapshot comes through a resume
                kept = [snapshot["step"] for snapshot in record.engine["snapshots"]]
                engine.resume([*kept, "best", "trial"])
            continue
        on_record(record)
        for made in records_in(engine.observe(record)):
            if isinstance(made, Decision):  # an outcome would rest on losses they did not cause
                made.dry_run = True
                result.decisions.append(made)
                on_record(made)
    result.parting = _first_difference(recorded.decisions, result.decisions)
    return result


def _surviving(records: Iterable[Record], starts: list[Start]) -> Iterator[Observation | Start]:
    """Yields each step once: those between a checkpoint and a kill were done again."""
    later = [start.step for start in starts]
    last = math.inf
    validated: tuple[int, set[str]] | None = None  # the latest validation's step and metrics
    before_resume = None
    for record in records:
        if isinstance(record, Start):
            later = later[1:]
            last, before_resume = min(later, default=math.inf), validated
            if record.step <= last:
                yield record
        elif isinstance(record, Observation) and record.kind != "failed" and record.step <= last:
            if record.kind == "eval":
                validated = (record.step, set(record.metrics))
            if record.kind != "eval" or validated != before_resume:
                yield record


def _first_difference(recorded: list[Decision], derived: list[Decision]) -> Difference | None:
    done = [d for d in recorded if d.acted]
    would = [d for d in derived if d.intervention]
    for pair in zip_longest(done, would):
        step = min(decision.step for decision in pair if decision)
        ours, theirs = (d if d and d.step == step else None for d in pair)
        if not (ours and theirs and ours.changes == theirs.changes):
            return Difference(step, _in_full(ours), _in_full(theirs))
    return None


def _in_full(decision: Decision | None) -> str:
    return f"{decision.detector}: {', '.join(decision.changes)}" if decision else "nothing"
