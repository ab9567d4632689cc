"""Inject faults into small real jobs and count the runs that each arm rescues."""

import argparse
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from benchmarks.faults import tables
from benchmarks.faults.faults import MATRIX_FAULTS
from benchmarks.faults.jobs import JOBS, MATRIX_JOBS, WIDER_JOBS
from benchmarks.faults.runner import ARMS, PEERS, Case, run_all
from benchmarks.faults.scoring import Scores, clean, unprotected
from benchmarks.faults.wider import FAULTS, WIDER_FAULTS

DEFAULTS = {
    "matrix": {"seeds": 3, "arms": [*PEERS, "autopilot"]},
    "wider": {
        "seeds": 1,
        "arms": ["unprotected", "autopilot"],
        "jobs": list(JOBS),
        "faults": list(WIDER_FAULTS),
    },
    "healthy": {"seeds": 10, "arms": ["arc", "autopilot"], "faults": ["none"]},
    "wider-healthy": {
        "seeds": 20,
        "arms": ["autopilot"],
        "jobs": list(WIDER_JOBS),
        "faults": ["none"],
    },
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
        help="wider: more jobs, and faults of other sizes and kinds. "
        "healthy: is a run with no fault left alone? "
        "stability: does a clean run that lacks one update count as rescued?",
    )
    add("--jobs", nargs="+", choices=JOBS, default=list(MATRIX_JOBS))
    add(
        "--faults",
        nargs="+",
        choices=FAULTS,
        default=list(MATRIX_FAULTS),
        metavar="FAULT",
        help="%(choices)s",
    )
    add("--arms", nargs="+", choices=ARMS, metavar="ARM", help="%(choices)s")
    add("--seeds", type=positive, help="how many; each mode has its default")
    add("--first-seed", type=int, default=0)
    add("--workers", type=positive, default=1, help="processes, of one thread each")
    add("--cache", type=Path, default=Path(".faults_cache"), help="folder for the peers' results")
    add("--peer-misses", action="store_true", help="list the peers' misses too")
    add("--verbose", action="store_true", help="print each case's curve and decisions")
    parser.set_defaults(**DEFAULTS[parser.parse_args().mode])
    options = parser.parse_args()
    if (
        options.mode not in ("matrix", "wider")
        and options.faults != DEFAULTS[options.mode]["faults"]
    ):
        parser.error("--faults is only for matrix and wider")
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
    if options.mode in ("matrix", "wider"):
        sections = tables.matrix(cases, scores, options.peer_misses)
    elif options.mode in ("healthy", "wider-healthy"):
        sections = tables.healthy(cases, scores)
    else:
        sections = tables.stability(cases, scores)
    if options.verbose:
        sections += [line for case in cases for line in tables.story(case, scores)]
    print(*sections, sep="\n")


if __name__ == "__main__":
    main()
