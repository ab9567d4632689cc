"""Runs cases, here or in worker processes, and remembers those that autopilot has no part in."""

import contextlib
import json
import multiprocessing
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.faults import cache, catalog, loop, odd
from benchmarks.faults.catalog import ARMS, JOBS, PEERS, Case
from benchmarks.faults.loop import Result
from benchmarks.faults.peers import Event
from benchmarks.faults.quiet_jobs import QUIET_JOBS


def cache_entry(case: Case) -> Path:
    if case.job in JOBS:
        recipes = "quiet_jobs" if case.job in QUIET_JOBS else "jobs"
        modules = ["loop", recipes, catalog.faults(case.held_out)[case.fault].__module__]
    else:
        modules = [catalog.odd_jobs(case.held_out)[case.job].__module__]
    peer_version = version("arc-training") if case.arm == "arc" else None
    code = map(cache.code_of, modules)
    return cache.entry(case.job, case.fault, case.seed, case.arm, peer_version, *code)


def load(case: Case) -> Result | None:
    if case.arm not in PEERS or not cache_entry(case).exists():
        return None
    fields = json.loads(cache_entry(case).read_bytes())
    for log in ("interventions", "alerts"):
        fields[log] = [Event(*event) for event in fields[log]]
    return Result(**fields)


@contextlib.contextmanager
def working_folder(case: Case, keep: Path | None) -> Iterator[Path]:
    if keep is None or case.arm in PEERS:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    folder = keep / f"{case.job}-{case.fault}-{case.seed}-{case.arm}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    yield folder


def train(case: Case) -> Result:
    if case.job in JOBS:
        fault = catalog.faults(case.held_out)[case.fault](case.job, JOBS[case.job], case.seed)
        return loop.train(fault, ARMS[case.arm])
    return odd.train(catalog.odd_jobs(case.held_out)[case.job], case.seed, ARMS[case.arm])


def run_case(case: Case, keep: Path | None = None) -> Result:
    torch.set_num_threads(1)
    with (
        working_folder(case, keep) as folder,
        (folder / "output.txt").open("w", encoding="utf-8") as output,
        contextlib.chdir(folder),  # where the run folder lands
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        warnings.catch_warnings(action="ignore"),
    ):
        result = train(case)
    if case.arm in PEERS:
        cache.write(cache_entry(case), json.dumps(asdict(result)).encode())
    return result


def run_all(
    cases: Iterable[Case], workers: int = 1, keep: Path | None = None
) -> Iterator[tuple[Case, Result]]:
    """Yields the cached results, and then the others in the order given."""
    missing = []
    for case in dict.fromkeys(cases):
        if result := load(case):
            yield case, result
        else:
            missing.append(case)
    run = partial(run_case, keep=keep)
    if workers == 1:
        yield from zip(missing, map(run, missing), strict=True)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield from zip(missing, pool.map(run, missing), strict=True)
