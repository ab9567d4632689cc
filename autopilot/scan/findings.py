"""Runs the detectors and policies over a run that never used autopilot."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autopilot.config.loading import own_policies, replace_defaults
from autopilot.config.model import Config
from autopilot.config.policy import Policy
from autopilot.engine.commands import records_in
from autopilot.engine.engine import Engine
from autopilot.records import Decision, Facts, Finding, Observation, is_validation_metric
from autopilot.views.report import RunReport

_MOST_LISTED = 1000
# These take a falling loss, and gradients of a steady size, as the mark of a healthy run.
_CURVE_DETECTORS = frozenset(
    {"loss_spike", "divergence", "gradient_explosion", "stall", "oscillation", "slow_convergence"}
)
# There is no update to skip. Had the weights been at fault, the training loss would say so too.
_VALIDATION_NAN = Policy.model_validate(
    {"when": "nan", "if": {"what": "validation loss"}, "do": "alert"}
)


@dataclass(slots=True)
class Scan:
    """What the detectors suspect in one run's curve, and what the policies would have done."""

    report: RunReport = field(default_factory=RunReport)
    findings: list[Finding] = field(default_factory=list)  # the first of each episode
    decisions: list[Decision] = field(default_factory=list)
    rows: int = 0
    unlisted: int = 0  # findings and decisions beyond the first thousand


def scan(rows: Iterable[tuple[int, dict[str, float]]], config: Config) -> Scan:
    """Feeds the rows to the engine as a dry run, since no decision can change a recorded curve."""
    policies = config.policies
    if not any("nan" in policy.when for policy in own_policies(config)) and config.guards("nan"):
        policies = (_VALIDATION_NAN, *policies)
    engine = Engine(config.model_copy(update={"dry_run": True, "policies": policies}), {})
    monitor = config.settings_for("overfitting").monitor
    result = Scan()
    last_found: dict[str, int] = {}
    for result.rows, (step, metrics) in enumerate(rows, start=1):
        for seen in _observations(step, metrics, monitor):
            result.report.add(seen)
            records = records_in(engine.observe(seen))
            for finding in engine.findings:
                if last_found.get(finding.detector, -2) < result.rows - 2:
                    _append_or_count(result, result.findings, finding)
                last_found[finding.detector] = result.rows
            for record in records:
                if isinstance(record, Decision):
                    _append_or_count(result, result.decisions, record)
                    result.report.add(record)
    return result


def for_moving_objective(config: Config) -> Config:
    """Drops the default policies that judge the loss curve, for an RL agent or a GAN.

    Their objective changes as they learn, so the loss can rise in a good run. Policies that the
    user wrote stay in force.
    """
    off = set(_CURVE_DETECTORS)
    if config.settings_for("overfitting").monitor == "val_loss":
        off.add("overfitting")
    return replace_defaults(config, off)


def _append_or_count(result: Scan, items: list[Any], item: Any) -> None:
    if len(items) < _MOST_LISTED:
        items.append(item)
    else:
        result.unlisted += 1


def _observations(step: int, metrics: dict[str, float], monitor: str) -> Iterator[Observation]:
    validation = {
        name: value
        for name, value in metrics.items()
        if name != "loss" and (name == monitor or is_validation_metric(name))
    }
    training = {name: value for name, value in metrics.items() if name not in validation}
    if training:
        facts: Facts = {}
        if not math.isfinite(training.get("grad_norm", 0.0)):
            facts["overflow"] = True  # or a fault: the detector waits to see whether it goes on
        yield Observation("step", step, 0.0, training, facts)
    if validation:
        yield Observation("eval", step, 0.0, validation)
