"""Runs the detectors and policies over a run that never used autopilot."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autopilot.core.config.model import Config
from autopilot.core.engine import Engine
from autopilot.core.records import Decision, Finding, Observation
from autopilot.reports.run_summary import RunSummary

_MOST_LISTED = 1000
_VALIDATION = re.compile(r"(val|valid|validation|eval|dev|test)[_/.]", re.IGNORECASE)


@dataclass(slots=True)
class Scan:
    digest: RunSummary = field(default_factory=RunSummary)
    findings: list[Finding] = field(default_factory=list)  # the first of each episode
    decisions: list[Decision] = field(default_factory=list)
    rows: int = 0
    unlisted: int = 0


def scan(rows: Iterable[tuple[int, dict[str, float]]], config: Config) -> Scan:
    """The curve is what it is, whatever is decided, so this is a dry run."""
    engine = Engine(config.model_copy(update={"dry_run": True}), {})
    monitor = config.settings_for("overfitting").monitor
    result = Scan()
    last_found: dict[str, int] = {}
    for result.rows, (step, metrics) in enumerate(rows, start=1):
        for seen in _observations(step, metrics, monitor):
            result.digest.add(seen)
            rulings = engine.observe(seen)
            for finding in engine.findings:
                if last_found.get(finding.detector, -2) < result.rows - 2:
                    _list(result, result.findings, finding)
                last_found[finding.detector] = result.rows
            for ruling in rulings:
                if isinstance(ruling.record, Decision):
                    _list(result, result.decisions, ruling.record)
                    result.digest.add(ruling.record)
    return result


def _list(result: Scan, items: list[Any], item: Any) -> None:
    if len(items) < _MOST_LISTED:
        items.append(item)
    else:
        result.unlisted += 1


def _observations(step: int, metrics: dict[str, float], monitor: str) -> Iterator[Observation]:
    validation = {
        name: value
        for name, value in metrics.items()
        if name != "loss" and (name == monitor or _VALIDATION.match(name))
    }
    training = {name: value for name, value in metrics.items() if name not in validation}
    if training:
        facts: dict[str, Any] = {}
        if not math.isfinite(training.get("grad_norm", 0.0)):
            facts["overflow"] = True  # or a fault: the detector waits to see whether it goes on
        yield Observation("step", step, 0.0, training, facts)
    if validation:
        yield Observation("eval", step, 0.0, validation)
