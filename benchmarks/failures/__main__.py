"""`python -m benchmarks.failures [NAME...]`: the cases whose names hold any NAME, or `--kills`."""

import argparse
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import psutil
import torch

from benchmarks.failures import kills, preloading
from benchmarks.failures.cases import JOB, KINDS, STYLES, Case, judge

_LIMIT_SECONDS = 200  # for one case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--kills", type=int, metavar="EPOCHS", help="kill a Trainer job ten times")
    parser.add_argument("--cold", action="store_true", help="start a new Python for each process")
    parser.add_argument("--at-once", type=int, default=2, metavar="N", help="cases in parallel")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs there")
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job would inherit SIG_IGN
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        if arguments.kills:
            print(*kills.measure(root, arguments.kills), sep="\n")
            return
        if not arguments.cold:
            torch.set_num_threads(1)
            preloading.preload(JOB)
        cases = [Case(*one) for one in product(STYLES, (1, 2), KINDS)]
        wanted = [case for case in cases if any(name in case.name for name in arguments.names)]
        _report(_finished(wanted, root, arguments.at_once), root)


def _finished(cases: list[Case], root: Path, at_once: int) -> Iterator[tuple[Case, int]]:
    """Each case with its exit status. Several run at once, since those that hang mostly wait."""
    running = {}
    while cases or running:
        while cases and len(running) < at_once:
            case = cases.pop(0)
            running[case] = case.start(root / case.name), time.monotonic() + _LIMIT_SECONDS
        time.sleep(0.1)
        for case, (command, deadline) in list(running.items()):
            if time.monotonic() > deadline:
                for process in (*psutil.Process(command.pid).children(recursive=True), command):
                    process.kill()
                command.wait()
            if command.poll() is not None:
                del running[case]
                yield case, command.returncode


def _report(finished: Iterator[tuple[Case, int]], root: Path) -> None:
    passed = defaultdict(list)
    for case, status in finished:
        problem, outcome = judge(case, root, status), KINDS[case.kind].outcome
        passed[outcome, case.style, case.ranks].append(problem is None)
        print(f"{case.name:36}{f'FAILED: {problem}' if problem else outcome}", flush=True)
    for (outcome, style, ranks), results in sorted(passed.items()):
        print(f"{outcome}, {style} on {ranks}: {sum(results)} of {len(results)}")


if __name__ == "__main__":
    main()
