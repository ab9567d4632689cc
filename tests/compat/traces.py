"""Reads golden traces, and derives from a trace what today's engine makes of it.

A trace is a gzipped journal. Beside the traces of one rules revision, `expected.json.gz` holds what
`derive` returned for each when it was recorded.
"""

import gzip
import json
from pathlib import Path

from autopilot.records import Decision, Observation, from_plain
from tests.compat.engine_adapter import EngineAdapter

GOLDEN = Path(__file__).parent / "golden"
EXPECTED = "expected.json.gz"
SUFFIX = ".jsonl.gz"

_DECISION = ("id", "step", "detector", "actions", "restored_step", "gave_up", "intervention")
_OUTCOME = ("decision", "step", "verdict", "restored_step")


def lines_of(trace):
    return [json.loads(line) for line in gzip.decompress(trace.read_bytes()).splitlines()]


def expected_in(folder):
    return json.loads(gzip.decompress((folder / EXPECTED).read_bytes()))


def derive(lines):
    """A list of events: decisions, outcomes, withheld updates and changes of the overrides."""
    start = lines[0]
    engine = EngineAdapter(start["config"], start["setup"])
    events, held, step = [], None, 0
    for line in lines:
        if line["type"] != "observation":
            continue
        metrics = {name: float(value) for name, value in line["metrics"].items()}
        if line["kind"] == "step":
            step = line["step"]
            now = engine.in_force(metrics.get("scheduled_lr", metrics.get("lr", 0.0)))
            if now != held:
                events.append({"in_force_at": step, **now})
            held = now
        seen = Observation(
            line["kind"], line["step"], line["time"], metrics, from_plain(line.get("facts", {}))
        )
        records, withheld = engine.observe(seen)
        events += map(_without_wording, records)
        if withheld:
            events.append({"withheld": seen.step})
    return events + [_without_wording(record) for record in engine.finish(step)]


def _without_wording(record):
    if not isinstance(record, Decision):
        return {name: getattr(record, name) for name in _OUTCOME}
    evidence = {f"evidence.{key}": value for key, value in record.evidence.items()}
    return {name: getattr(record, name) for name in _DECISION} | evidence
