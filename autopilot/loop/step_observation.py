"""Turns the measurements of an update into the observation that the engine and journal get."""

import math
import time

from autopilot.distributed.step_metrics import StepMetrics
from autopilot.records import Observation


def step_observation(
    step: int,
    reading: StepMetrics,
    lr_factor: float,
    clip_norm: float | None,
    under_scaler: bool,
    snapshot_due: bool,
) -> Observation:
    """`lr_factor` and `clip_norm` are those in force. Without the latter, the loop's clip is."""
    metrics, facts = reading.numbers, reading.facts
    if reading.rows and metrics["step_time"]:
        metrics["throughput"] = reading.rows / metrics["step_time"]
    if reading.unfrozen:
        facts["unfrozen"] = True
    if "host_memory" in metrics or "dead_fraction" in metrics:
        facts["sampled"] = True
        memory = {
            "host_free": reading.host_free,
            "device_free": reading.device_free,
            "workers": reading.workers,
        }
        facts.update({name: value for name, value in memory.items() if value is not None})
    if under_scaler and not math.isfinite(metrics["grad_norm"]):
        facts["overflow"] = True
    if snapshot_due and not facts.get("damaged"):
        facts["snapshot"] = True
    # The engine reads these two, so a metric of the user's cannot stand under their names.
    metrics.pop("clip_norm", None)
    metrics.pop("scheduled_lr", None)
    rate = metrics["lr"]
    if math.isnan(rate):  # an optimizer that has no rate
        del metrics["lr"]
    elif lr_factor != 1:
        metrics["scheduled_lr"], metrics["lr"] = rate, rate * lr_factor
    if (limit := clip_norm or reading.loop_clip_norm) and limit < math.inf:
        metrics["clip_norm"] = limit
    return Observation("step", step, time.time(), metrics, facts)  # type: ignore[arg-type]
