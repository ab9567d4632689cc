"""Runs each job under `wrap` with a real cap at 40% of its activation memory. It needs Linux.

    python -m benchmarks.out_of_memory [--steps N] [JOB ...]

Each job has a process of its own, which trains bare and under RLIMIT_AS. The time is CPU time,
and includes the search for a remedy. It exits with 1 if a job ends elsewhere or takes too long.
"""

import argparse
import multiprocessing
import os
import sys

from benchmarks.out_of_memory.capped import measure
from benchmarks.out_of_memory.jobs import JOBS


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.out_of_memory", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS], metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    # Or the bare run's freed memory, and each thread's arena, would count as in use.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(1 << 17), MALLOC_ARENA_MAX="1")
    print("| Job | Activations, MB | Remedy | Largest difference | A usual step | The whole run |")
    print("|---|--:|---|--:|--:|--:|", flush=True)
    failed, context = False, multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.out_of_memory.capped", "torch._dynamo"])
    for name in options.jobs:
        process = context.Process(target=measure, args=(name, options.steps))
        process.start()
        process.join()
        failed |= process.exitcode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
