"""Count the faulty runs that each arm rescues, and the healthy runs that it leaves alone."""

import argparse
import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.faults import cache, catalog, tables, terse
from benchmarks.faults.catalog import ARMS, FAULTS, JOBS, ODD_JOBS, SETS, STYLES, Case, CaseSet
from benchmarks.faults.runner import run_all
from benchmarks.faults.scoring import Scores, clean, unprotected

SETS_HELP = (
    "matrix (the default): injected faults. wider: more jobs, and faults of other sizes and kinds. "
    "quiet: finite faults that barely show. arising: poor settings and an overflow. "
    "odd: healthy runs with odd curves. "
    "healthy, wider-healthy, quiet-healthy: those sets' jobs with no fault. "
    "stability: does a clean run that lacks one update count as rescued?"
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    add, add_arms = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("sets", nargs="*", default=["matrix"], metavar="SET", help=SETS_HELP)
    add("--held-out", action="store_true", help="the kinds of odd and quiet kept out of view")
    add("--jobs", nargs="+", metavar="JOB", help=", ".join([*JOBS, *ODD_JOBS]))
    add("--faults", nargs="+", metavar="FAULT", help=", ".join(FAULTS))
    add_arms("--arms", nargs="+", choices=ARMS, metavar="ARM", help="%(choices)s")
    add_arms(
        "--styles",
        nargs="+",
        choices=STYLES,
        help="only autopilot's arms. step: pilot.step. loop: the user's loop with observe. "
        "wrap: wrap alone, in a loop with its own clip",
    )
    add("--seeds", type=positive, help="how many; each set has its default")
    add("--first-seed", type=int, default=0)
    add("--workers", type=positive, default=1, help="processes, of one thread each")
    add("--cache", type=Path, default=cache.folder(), help="for unwrapped results: %(default)s")
    add("--keep", type=Path, help="keep run folders, as KEEP/JOB-FAULT-SEED-ARM/run")
    add("--terse", action="store_true", help="no tables: each miss as it comes, and the totals")
    add("--peer-misses", action="store_true", help="list the peers' misses too")
    add("--verbose", action="store_true", help="print each case's curve and decisions")
    return parser


def narrow(chosen: CaseSet, options: argparse.Namespace) -> CaseSet:
    """The set with the jobs, faults, arms and seeds that were asked for in place of its own."""
    jobs = JOBS if chosen.jobs[0] in JOBS else chosen.jobs
    return replace(
        chosen,
        jobs=[job for job in options.jobs if job in jobs] if options.jobs else chosen.jobs,
        faults=options.faults if options.faults and chosen.faulty else chosen.faults,
        arms=options.arms or [STYLES[style] for style in options.styles or ()] or chosen.arms,
        seeds=options.seeds or chosen.seeds,
    )


def choose(options: argparse.Namespace) -> dict[str, list[Case]]:
    """The cases of each set. Raises ValueError for what cannot be run."""
    sets = catalog.held_out_sets() if options.held_out else SETS
    for kind, names, known in (
        ("set", options.sets, sets),
        ("job", options.jobs, [*JOBS, *catalog.odd_jobs(options.held_out)]),
        ("fault", options.faults, catalog.faults(options.held_out)),
    ):
        for name in names or ():
            if name not in known:
                raise ValueError(f"no {kind} is named {name}; choose from {', '.join(known)}")
    if options.faults and not any(sets[name].faulty for name in options.sets):
        raise ValueError("--faults is only for matrix, wider, quiet and arising")
    cases = {}
    for name in options.sets:
        chosen = narrow(sets[name], options)
        if "arc" in chosen.arms and not find_spec("arc"):
            raise ValueError(
                "the arc arm needs: pip install --no-deps -r benchmarks/requirements.txt"
            )
        cases[name] = chosen.cases(range(options.first_seed, options.first_seed + chosen.seeds))
    if not any(cases.values()):
        raise ValueError("these jobs and faults make no case in these sets")
    return {name: cases[name] for name in cases if cases[name]}


def measure(cases: list[Case], options: argparse.Namespace) -> Scores:
    needed = dict.fromkeys([*map(clean, cases), *map(unprotected, cases), *cases])
    scores, unreported = Scores({}), list(cases)
    keep = options.keep and options.keep.absolute()
    for done, (case, result) in enumerate(run_all(needed, options.workers, keep), start=1):
        scores.results[case] = result
        if options.terse:
            while unreported and scores.can_judge(unreported[0]):
                for line in terse.lines(unreported.pop(0), scores, options.verbose):
                    print(line, flush=True)
        elif sys.stderr.isatty() or done % 50 == 0:
            end = "\r" if sys.stderr.isatty() else "\n"
            print(f"{done} of {len(needed)} runs", end=end, file=sys.stderr)
    return scores


def report(name: str, cases: list[Case], scores: Scores, options: argparse.Namespace) -> list[str]:
    title = f"{name}, held out" if options.held_out else name
    if options.terse:
        return terse.totals(title, cases, scores)
    if SETS[name].faulty:
        sections = tables.matrix(cases, scores, options.peer_misses)
    elif name == "stability":
        sections = tables.stability(cases, scores)
    else:
        sections = tables.healthy(cases, scores)
    if options.verbose:
        sections += [line for case in cases for line in tables.story(case, scores)]
    return [f"## {title}\n", *sections]


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    os.environ[cache.FOLDER_VARIABLE] = str(options.cache.absolute())  # workers inherit it
    try:
        chosen = choose(options)
    except ValueError as error:
        parser.error(str(error))
    for name, cases in chosen.items():
        print(*report(name, cases, measure(cases, options), options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
