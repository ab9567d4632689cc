"""Runs each job under `wrap` with a real cap at 40% of its activation memory. It needs Linux.

    python -m benchmarks.out_of_memory [JOB ...]

Each job has a process of its own, which trains bare and under RLIMIT_AS. The time is CPU time,
and includes the search for a remedy. It exits with 1 if a job ends elsewhere or takes too long.
"""

import multiprocessing
import os
import sys

from benchmarks.out_of_memory.capped import measure
from benchmarks.out_of_memory.jobs import JOBS


def main() -> None:
    # Or the bare run's freed memory, and each thread's arena, would count as in use.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(1 << 17), MALLOC_ARENA_MAX="1")
    print("| Job | Activations, MB | Remedy | Largest difference | A usual step | The whole run |")
    print("|---|--:|---|--:|--:|--:|", flush=True)
    failed = False
    for name in sys.argv[1:] or JOBS:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()
        failed |= process.exitcode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
