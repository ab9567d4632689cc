"""Inject faults into small real jobs and count the runs that each arm rescues."""

import argparse
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from benchmarks.faults import tables
from benchmarks.faults.faults import FAULTS
from benchmarks.faults.jobs import JOBS
from benchmarks.faults.runner import ARMS, PEERS, Case, run_all
from benchmarks.faults.scoring import Scores, clean, unprotected

DEFAULTS = {
    "matrix": {"seeds": 3, "arms": [*PEERS, "autopilot"]},
    "healthy": {"seeds": 10, "arms": ["arc", "autopilot"], "faults": ["none"]},
    "stability": {"seeds": 10, "arms": ["unprotected"], "faults": ["dropped_update"]},
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    add = parser.add_argument
    add(
        "mode",
        nargs="?",
        default="matrix",
        choices=DEFAULTS,
        help="healthy: is a run with no fault left alone? "
        "stability: does a clean run that lacks one update count as rescued?",
    )
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add(
        "--faults",
        nargs="+",
        choices=FAULTS,
        default=list(FAULTS),
        metavar="FAULT",
        help="%(choices)s",
    )
    add("--arms", nargs="+", choices=ARMS, metavar="ARM", help="%(choices)s")
    add("--seeds", type=positive, help="how many: 3 for the matrix, else 10")
    add("--first-seed", type=int, default=0)
    add("--workers", type=positive, default=1, help="processes, of one thread each")
    add("--cache", type=Path, default=Path(".faults_cache"), help="folder for the peers' results")
    add("--peer-misses", action="store_true", help="list the peers' misses too")
    add("--verbose", action="store_true", help="print each case's curve and decisions")
    parser.set_defaults(**DEFAULTS[parser.parse_args().mode])
    options = parser.parse_args()
    if options.mode != "matrix" and options.faults != DEFAULTS[options.mode]["faults"]:
        parser.error("--faults is only for the matrix")
    if "arc" in options.arms and not find_spec("arc"):
        parser.error("the arc arm needs: pip install --no-deps -r benchmarks/requirements.txt")
    return options


def main() -> None:
    options = parse()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    cases = [
        Case(job, fault, seed, arm)
        for arm, fault, job, seed in product(options.arms, options.faults, options.jobs, seeds)
        if fault not in FAULTS or FAULTS[fault].applies_to(JOBS[job])
    ]
    needed = [*map(clean, cases), *map(unprotected, cases), *cases]
    scores = Scores(run_all(needed, options.workers, options.cache))
    if options.mode == "matrix":
        sections = tables.matrix(cases, scores, options.peer_misses)
    elif options.mode == "healthy":
        sections = tables.healthy(cases, scores)
    else:
        sections = tables.stability(cases, scores)
    if options.verbose:
        sections += [line for case in cases for line in tables.story(case, scores)]
    print(*sections, sep="\n")


if __name__ == "__main__":
    main()
