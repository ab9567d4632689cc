"""Runs cases, here or in worker processes, and remembers those that autopilot has no part in."""

import ast
import contextlib
import hashlib
import io
import json
import multiprocessing
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.faults.faults import CONTROLS
from benchmarks.faults.loop import Result, train
from benchmarks.faults.peers import Arc, Arm, SkipAndClip
from benchmarks.faults.piloted import Piloted, PilotedLoop
from benchmarks.faults.wider import FAULTS

PEERS: dict[str, type[Arm]] = {"unprotected": Arm, "skip+clip": SkipAndClip, "arc": Arc}
ARMS = {**PEERS, "autopilot": Piloted, "autopilot-loop": PilotedLoop}


class Case(NamedTuple):
    job: str
    fault: str
    seed: int
    arm: str


class Cache:
    """Peer results, as JSON Lines. A change to the experiment's code or to torch voids them."""

    def __init__(self, folder: Path, arms: set[str]) -> None:
        names = ("data", "jobs", "faults", "wider", "loop", "peers")
        sources = (Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in names)
        code = "".join(ast.dump(ast.parse(source)) for source in sources) + torch.__version__
        self.path = folder / f"{hashlib.sha256(code.encode()).hexdigest()[:12]}.jsonl"
        self.arc = version("arc-training") if "arc" in arms else None

    def load(self) -> dict[Case, Result]:
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        return {
            Case(*case): Result(**result)
            for case, arc, result in map(json.loads, lines)
            if Case(*case).arm != "arc" or arc == self.arc
        }

    def add(self, case: Case, result: Result) -> None:
        if case.arm in PEERS:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps([case, self.arc, asdict(result)]) + "\n")


def run_case(case: Case) -> Result:
    torch.set_num_threads(1)
    fault = {**FAULTS, **CONTROLS}[case.fault](case.job, case.seed)
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),  # where the run folder lands
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        return train(fault, ARMS[case.arm])


def run_each(cases: list[Case], workers: int) -> Iterator[Result]:
    if workers == 1:
        yield from map(run_case, cases)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(run_case, cases)


def run_all(cases: list[Case], workers: int, cache_folder: Path) -> dict[Case, Result]:
    cache = Cache(cache_folder, {case.arm for case in cases})
    results = cache.load()
    missing = [case for case in dict.fromkeys(cases) if case not in results]
    for done, result in enumerate(run_each(missing, workers)):
        results[missing[done]] = result
        cache.add(missing[done], result)
        if sys.stderr.isatty() or (done + 1) % 50 == 0:
            end = "\r" if sys.stderr.isatty() else "\n"
            print(f"{done + 1} of {len(missing)} runs", end=end, file=sys.stderr)
    return results
