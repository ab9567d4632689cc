"""`python -m benchmarks.failures [NAME...]`: the cases whose names hold any NAME, or `--kills`."""

import argparse
import signal
import tempfile
from itertools import cycle, product
from pathlib import Path

from benchmarks.failures import kills
from benchmarks.failures.cases import KINDS, STYLES, Case, run

_ON_TWO_RANKS = ("cuda_error", "deadlock", "bug", "worker_killed", "corrupt_sample")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--all", action="store_true", help="each kind in each style, on 1 and 2 ranks"
    )
    parser.add_argument("--kills", type=int, metavar="EPOCHS", help="kill a Trainer job ten times")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs there")
    arguments = parser.parse_args()
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a job would inherit its being ignored
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        if arguments.kills:
            print(*kills.measure(root, arguments.kills), sep="\n")
        else:
            _run_cases(root, _cases(arguments.all), arguments.names or [""])


def _cases(everything: bool) -> list[Case]:
    """By default each kind meets the loop and one trainer, and some meet two ranks in one style."""
    if everything:
        return [Case(*one) for one in product(STYLES, (1, 2), KINDS)]
    cases = [Case("loop", 1, kind) for kind in KINDS]
    cases += [Case(style, 1, kind) for kind, style in zip(KINDS, cycle(STYLES[1:]))]
    cases += [Case(style, 2, kind) for kind, style in zip(_ON_TWO_RANKS, cycle(STYLES))]
    cases += [Case(style, ranks, "sigkill") for style, ranks in product(STYLES, (1, 2))]
    return list(dict.fromkeys(cases))


def _run_cases(root: Path, cases: list[Case], names: list[str]) -> None:
    passed: dict[str, list[bool]] = {}
    for case in cases:
        if any(name in case.name for name in names):
            problem, outcome = run(case, root), KINDS[case.kind].outcome
            passed.setdefault(outcome, []).append(problem is None)
            print(f"{case.name:36}{f'FAILED: {problem}' if problem else outcome}", flush=True)
    for outcome, results in passed.items():
        print(f"{outcome}: {sum(results)} of {len(results)}")


if __name__ == "__main__":
    main()
