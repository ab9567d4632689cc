"""Turns the reading of a step into the observation that the core and the journal get."""

import math
import time

from autopilot.core.engine import Engine
from autopilot.core.records import Observation
from autopilot.training.distributed.ranks import StepMetrics


def step_observation(step: int, reading: StepMetrics, scaler: bool, offered: bool) -> Observation:
    metrics, facts = reading.numbers, reading.facts
    rows = metrics.pop("_rows", None)
    if rows and metrics["step_time"]:
        metrics["throughput"] = rows / metrics["step_time"]
    if metrics.pop("_unfrozen", None):
        facts["unfrozen"] = True
    if "host_memory" in metrics or "dead_fraction" in metrics:
        facts["sampled"] = True
        for name in ("_host_free", "_device_free", "_workers"):
            if name in metrics:
                facts[name[1:]] = metrics.pop(name)
    if scaler and not math.isfinite(metrics["grad_norm"]):
        facts["overflow"] = True
    if offered and not facts.get("damaged"):
        facts["snapshot"] = True
    return Observation("step", step, time.time(), metrics, facts)


def add_controls(seen: Observation, engine: Engine) -> tuple[float, float]:
    """Writes in the rate and clip norm in force. Returns the factors on rate and weight decay."""
    metrics, overrides = seen.metrics, engine.overrides
    # These two steer the run, so a metric of the user's cannot be let stand under their names.
    metrics.pop("clip_norm", None)
    metrics.pop("scheduled_lr", None)
    rate = metrics["lr"]
    if engine.config.dry_run:
        clip_norm, factors = overrides.clip_base, (1.0, 1.0)
    else:
        clip_norm, factors = (
            overrides.clip_norm,
            (engine.lr_factor(rate), overrides.weight_decay_scale),
        )
    if rate != rate:  # an optimizer that has no rate
        del metrics["lr"]
    elif factors[0] != 1:
        metrics["scheduled_lr"], metrics["lr"] = rate, rate * factors[0]
    if clip_norm is not None:
        metrics["clip_norm"] = clip_norm
    return factors
