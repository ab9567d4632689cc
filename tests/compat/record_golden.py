"""Records the golden traces of the current rules revision. It never overwrites a revision.

After raising `RULES_REVISION`, run `python -m tests.compat.record_golden`.
"""

import gzip
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

import autopilot
from autopilot import journal
from autopilot.records import Decision, End, Observation, Start
from tests import toy
from tests.compat import scenarios, traces
from tests.compat.engine_adapter import RULES_REVISION, EngineAdapter, load_config


def curve_records(scenario):
    """The journal of a made-up run, which obeys the engine as a live one does."""
    config = load_config(scenario["config"] | {"tracker": "none"}).dump()
    start = Start(journal.FORMAT, autopilot.__version__, "0", 0, 0.0, config, scenario["setup"])
    start.rules = RULES_REVISION
    yield start
    engine, rng = EngineAdapter(config, scenario["setup"]), random.Random(0)
    run, status, last = SimpleNamespace(lr=0.0, rollbacks=0), "finished", 0
    while status == "finished" and last < scenario["steps"]:
        last += 1
        for seen in _observations(scenario, last, engine, run, rng):
            yield seen
            for record in engine.observe(seen)[0]:
                yield record
                if isinstance(record, Decision) and record.acted:
                    run.rollbacks += "rollback" in record.actions
                    if record.gave_up or "stop" in record.actions:
                        status = "gave_up" if record.gave_up else "stopped"
                    elif "restart" in record.actions:
                        status = "interrupted"
    yield from engine.finish(last)
    yield End(last, float(last), status)


def _observations(scenario, step, engine, run, rng):
    values = {name: at(step) if callable(at) else at for name, at in scenario["series"].items()}
    metrics = {name: float(value) for name, value in values.items() if value is not None}
    config = scenario["config"]
    overrides = engine.in_force(metrics["lr"])
    if overrides["lr_factor"] != 1 and not config.get("dry_run"):
        metrics |= {"scheduled_lr": metrics["lr"], "lr": metrics["lr"] * overrides["lr_factor"]}
    if clip_norm := config.get("clip_norm") if config.get("dry_run") else overrides["clip_norm"]:
        metrics["clip_norm"] = clip_norm
    run.lr = metrics["lr"]
    healthy = scenarios.falling(step) * (1 + scenario["noise"] * rng.gauss(0, 1))
    metrics["loss"] = round(float(scenario["loss"](step, healthy, run)), 4)
    snapshot = {"snapshot": True} if step % 25 == 1 and scenario["setup"]["snapshot"] else {}
    yield Observation("step", step, float(step), metrics, snapshot | scenario["facts"](step))
    if engine.wants_test:
        yield Observation(
            "test", step, float(step), {}, scenario["tests"](metrics["loss"] - healthy)
        )
    for kind, metrics, facts in scenario["after"](step):
        yield Observation(kind, step + (kind != "eval"), float(step), metrics, dict(facts))


def write_curve(scenario, run_dir):
    run_dir.mkdir()
    writer = journal.Writer(run_dir / journal.FILE_NAME, sys.exit)
    for record in curve_records(scenario):
        writer.write(record)
    writer.close()


def write_training(
    run_dir,
    fault=None,
    steps=260,
    optimizer="Adam",
    lr=0.01,
    batch_norm=False,
    config=None,
    damage=None,
):
    model = toy.network(batch_norm=batch_norm)
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr)
    if damage:
        toy.damage(optimizer, lambda: damage(model), 149)
    before = fault and (lambda *batch: fault(model, optimizer.param_groups[0], *batch))
    config = toy.QUIET | (config or {})
    with autopilot.wrap(model, optimizer, config=config, run_dir=run_dir) as pilot:
        for step in pilot.batches(range(1, steps + 1)):
            toy.train(pilot, model, optimizer, 1, before=before, first=step)
            if step % 50 == 0:
                pilot.observe(val_loss=toy.val_loss(model))


def record(folder):
    if folder.exists():
        sys.exit(f"{folder} exists, and golden traces are never rewritten: raise RULES_REVISION")
    with tempfile.TemporaryDirectory() as scratch:
        runs, out, expected = Path(scratch), Path(scratch, "out"), {}
        out.mkdir()
        for name, scenario in scenarios.CURVES.items():
            write_curve(scenario, runs / name)
        for name, options in scenarios.TRAINING.items():
            write_training(runs / name, **options)
        for name in [*scenarios.CURVES, *scenarios.TRAINING]:
            trace = out / (name + traces.SUFFIX)
            written = (runs / name / journal.FILE_NAME).read_bytes()
            trace.write_bytes(gzip.compress(written, mtime=0))
            expected[name] = traces.derive(traces.lines_of(trace))
        (out / traces.EXPECTED).write_bytes(gzip.compress(json.dumps(expected).encode(), mtime=0))
        shutil.copytree(out, folder)


if __name__ == "__main__":
    record(traces.GOLDEN / f"rules-{RULES_REVISION}")
