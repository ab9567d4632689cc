"""Drives the engine with made-up curves, as a live run would."""

import math
import random

from autopilot.config.loading import load_config
from autopilot.engine.commands import RunTest, records_in
from autopilot.engine.engine import Engine
from autopilot.records import Decision, Observation

SETUP = {"snapshot": True}


def engine_for(setup=None, **config):
    return Engine(load_config(config), SETUP | (setup or {}))


def curve(seed=0, noise=0.03):
    """A loss that falls from 3 to 1, as a function of the step."""
    rng = random.Random(seed)
    return lambda step: (1 + 2 * math.exp(-step / 80)) * (1 + noise * rng.gauss(0, 1))


def step_of(step, metrics, **facts):
    snapshot = {"snapshot": True} if step % 25 == 1 else {}
    return Observation("step", step, float(step), metrics, snapshot | facts)


def blaming(cause, moved=1.0):
    """Answers the engine's tests as a run would whose weights, or whose data, are at fault."""

    def answer(rise):
        slope = 2 * rise if cause == "weights" else 0.0
        return {
            "slope": slope,
            "distance": moved,
            "reference_distance": 1.0,
            "relative_distance": 0.1,
        }

    return answer


def commands_for(engine, observations, answer=None):
    """Without `answer`, tests go unanswered, as on a recorded curve."""
    for seen in observations:
        for command in engine.observe(seen):
            yield command
            if answer and isinstance(command, RunTest):
                rise = seen.metrics.get("loss", 2.0) - 1
                yield from engine.observe(Observation("test", seen.step, 0.0, {}, answer(rise)))


def feed(engine, observations, answer=None):
    records = records_in(commands_for(engine, observations, answer))
    return [record for record in records if isinstance(record, Decision)]


def findings(name, metrics_at, steps=600, settings=None, setup=None, facts_at=None, answer=None):
    """What one detector finds, with nothing done about it."""
    engine = engine_for(
        setup,
        defaults=False,
        policies={"when": name, "do": "alert"},
        detectors={name: settings or {}},
    )
    facts_at = facts_at or (lambda step: {})
    run = (step_of(s, metrics_at(s), **facts_at(s)) for s in range(1, steps + 1))
    return feed(engine, run, answer)


def evals(values, name="val_loss"):
    return [Observation("eval", 10 * i, 0.0, {name: v}) for i, v in enumerate(values, start=1)]
