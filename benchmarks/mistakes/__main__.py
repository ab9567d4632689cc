"""Runs the benchmark: `python -m benchmarks.mistakes [--finetunes] [SET | CASE ...]`."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.mistakes.finetunes import FINETUNES
from benchmarks.mistakes.runner import (
    CASES,
    PROMPT,
    SETS,
    named_mistakes,
    run_on_two_ranks,
    run_quietly,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"or one of the sets {[*SETS]}; by default, all"
    )
    parser.add_argument("--finetunes", action="store_true", help="run only the real models")
    parser.add_argument("--messages", action="store_true", help="print each case's alert")
    arguments = parser.parse_args()
    names = [name for given in arguments.cases or SETS for name in SETS.get(given, [given])]
    if unknown := set(names) - set(CASES):
        parser.error(f"no case is called {', '.join(unknown)}; there are {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.finetunes:
            for finetune in FINETUNES:
                pilot = finetune(Path(folder, finetune.__name__))
                alarms = [decision.message for decision in named_mistakes(pilot.decisions)]
                print(f"{finetune.__name__}: {pilot.steps} updates, alarms: {alarms or 'none'}")
            return
        runs = [(name, style) for name in names for style in CASES[name].styles]
        results = []
        for result in run_all(runs, folder):
            results.append(result)
            print_result(result, arguments.messages)
    print_counts(results)


def run_all(runs, folder):
    for name, style in runs:
        for model in range(len(CASES[name].models) or 1) if CASES[name].ranks == 1 else ():
            yield run_quietly(name, style, folder, model)
    if shared := [run for run in runs if CASES[run[0]].ranks > 1]:
        yield from run_on_two_ranks(shared, folder)[0]


def print_result(result, messages):
    title = f"{result.case} ({result.style}, model {result.model + 1})"
    if result.expected and result.delay is None:
        print(f"missed       {title}", flush=True)
    for decision in result.wrong:
        print(f"FALSE ALARM  {title}: {decision.detector}: {decision.message}", flush=True)
    for warning in result.failed_checks:
        print(f"FAILED       {title}: {warning}", flush=True)
    if messages and result.named and result.style == CASES[result.case].styles[0]:
        print(f"after {result.delay!s:6} {title}: {result.named[0].message}", flush=True)


def print_counts(results):
    print("\n| Detector | Mistakes | Runs | Named | Within 20 updates |\n|---|---|---|---|---|")
    faulty = [result for result in results if result.expected]
    for name in [*Counter(result.expected for result in faulty), "all"]:
        own = [result for result in faulty if name in ("all", result.expected)]
        delays = [result.delay for result in own if result.delay is not None]
        counts = len({r.case for r in own}), len(own), len(delays), sum(d <= PROMPT for d in delays)
        print(f"| {name} | {' | '.join(map(str, counts))} |")
    sound = [result for result in results if not result.expected]
    print(
        f"\n{len({result.case for result in sound})} sound scripts in {len(sound)} runs: "
        f"{sum(bool(result.wrong) for result in sound)} runs raised an alarm. "
        f"{sum(bool(result.wrong) for result in faulty)} runs with a mistake named a wrong one."
    )


if __name__ == "__main__":
    main()
