"""Run each job from 0.01 to 100 times its tuned rate, and count what is named and what is kept."""

import argparse
import contextlib
import io
import json
import math
import tempfile
from dataclasses import asdict
from functools import cache as remembered
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from benchmarks.faults import cache, loop
from benchmarks.faults.faults import Fault
from benchmarks.faults.jobs import constant
from benchmarks.faults.piloted import Wrapped
from benchmarks.rates.arms import METHODS
from benchmarks.rates.held_out import HELD_OUT_JOBS
from benchmarks.rates.jobs import JOBS, at_rate, rate_of

FACTORS = (0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
HURT = 0.9  # of the tuned run's gain
NEAR_BEST = 0.97


class Run(NamedTuple):
    job: str
    factor: float
    seed: int
    method: str


@remembered
def result_of(run: Run) -> loop.Result:
    """Those that autopilot has no part in are kept on disk."""
    if run.method == "prodigy" and run.factor != 1:
        return result_of(run._replace(factor=1.0))
    if run.method == "bold" and not is_accused(watched := run._replace(method="autopilot")):
        return result_of(watched)  # the presets differ in nothing else here
    job, (arm, adapt) = (JOBS | HELD_OUT_JOBS)[run.job], METHODS[run.method]
    files = ["jobs.py", "arms.py", *["held_out.py"] * (run.job in HELD_OUT_JOBS)]
    sources = [Path(__file__).with_name(name).read_text("utf-8") for name in files]
    entry = cache.entry(run, sources, cache.code_of("loop"), cache.code_of("quiet_jobs"))
    if entry.exists():
        return loop.Result(**json.loads(entry.read_bytes()))
    job = adapt(at_rate(job, rate_of(job) * run.factor))
    if issubclass(arm, Wrapped) and job.decay is not constant:  # a decay needs the length too
        arm = type(arm.__name__, (arm,), {"total_steps": job.steps})
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        result = loop.train(Fault(run.job, job, run.seed), arm, validate_every=job.steps)
    if not issubclass(arm, Wrapped):
        cache.write(entry, json.dumps(asdict(result)).encode())
    return result


def bare(run: Run) -> Run:
    return run._replace(method="bare")


def kept(run: Run) -> float:
    """The share of the tuned run's gain in validation loss. No gain, or a crash, is 0."""
    tuned = result_of(bare(run)._replace(factor=1.0))
    share = (tuned.curve[0] - result_of(run).final) / (tuned.curve[0] - tuned.final)
    return max(share, 0.0) if math.isfinite(share) else 0.0


def is_answered(run: Run) -> bool:
    """Whether, in the first half, the rate was named as wrong in the right direction, or cut."""
    result, direction = result_of(run), "too_low" if run.factor < 1 else "too_high"
    early = [e for e in result.alerts + result.interventions if 2 * e.step <= result.steps]
    named = any(
        event.summary.startswith("learning_rate") and event.kind == direction for event in early
    )
    return named or (kept(run) >= HURT and any(event in result.interventions for event in early))


def is_accused(run: Run) -> bool:
    result = result_of(run)
    return any(e.summary.startswith("learning_rate") for e in result.alerts + result.interventions)


def show(run: Run) -> None:
    print(*run, f"kept {kept(run):.3f}, bare {kept(bare(run)):.3f}", flush=True)
    for event in sorted(result_of(run).alerts + result_of(run).interventions)[:8]:
        print("   ", event.step, event.summary, event.kind)


def report(runs: list[Run], factors: list[float], methods: list[str]) -> None:
    print("| Share of the gain |", " | ".join(f"{f:g}x" for f in factors), "| Mean | Worst at 1x |")
    print("|---|" + "--:|" * (len(factors) + 2))
    for method in methods:
        own = [run for run in runs if run.method == method]
        shares = [fmean(kept(run) for run in own if run.factor == f) for f in factors]
        worst = min((kept(run) for run in own if run.factor == 1), default=math.nan)
        print(f"| {method} |", *(f"{share:.3f} |" for share in (*shares, fmean(shares), worst)))
    if watched := [run for run in runs if run.method == "autopilot"]:
        hurt = [run for run in watched if not 0.1 < run.factor < 10 and kept(bare(run)) < HURT]
        good = [run for run in watched if kept(bare(run)) >= NEAR_BEST]
        print(f"\nFar off and hurt: {sum(map(is_answered, hurt))} of {len(hurt)} named or rescued")
        print(f"Within 3% of the best: {sum(map(is_accused, good))} of {len(good)} accused")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rates", description=__doc__)
    add = parser.add_argument
    add("--held-out", action="store_true", help="the jobs that were kept out of view")
    add("--jobs", nargs="+", choices=JOBS | HELD_OUT_JOBS, metavar="JOB", help="%(choices)s")
    add("--methods", nargs="+", choices=METHODS, default=["bare", "autopilot", "bold"])
    add("--factors", nargs="+", type=float, default=FACTORS)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--verbose", action="store_true", help="print each run and its decisions")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    jobs = options.jobs or (HELD_OUT_JOBS if options.held_out else JOBS)
    runs = [Run(*run) for run in product(jobs, options.factors, options.seeds, options.methods)]
    for run in runs if options.verbose else ():
        show(run)
    report(runs, options.factors, options.methods)


if __name__ == "__main__":
    main()
