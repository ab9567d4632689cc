"""Lists the cases, runs them, and says which mistakes were named in each run."""

import contextlib
import gc
import io
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp

import autopilot
from autopilot import journal
from autopilot.engine.registry import DETECTORS
from autopilot.records import Note
from benchmarks.mistakes import (
    data_cases,
    held_out,
    lookalikes,
    mistakes,
    model_and_data,
    model_lookalikes,
    own_loops,
)
from benchmarks.mistakes.loops import LOOPS
from benchmarks.mistakes.script import Script


def cases_in(*modules):
    return {
        name: case
        for module in modules
        for name, case in vars(module).items()
        if isinstance(case, type) and issubclass(case, Script)
        if case not in (Script, lookalikes.WithModel, *model_lookalikes.BASES)
    }


SETS = {
    "loop": cases_in(mistakes, data_cases, lookalikes, own_loops),
    "model": cases_in(model_and_data, model_lookalikes),
    "held-out": cases_in(held_out),
}
CASES = SETS["loop"] | SETS["model"] | SETS["held-out"]
NAMES = {name for name, detector in DETECTORS.items() if detector.names_a_mistake}
PROMPT = 20  # updates after the mistake first shows


@dataclass
class Result:
    case: str
    style: str
    model: int
    expected: str | None
    named: list  # the decisions that name a mistake
    decisions: list  # all of them
    failed_checks: list  # warnings that a check raised, and so judged nothing
    delay: int | None = None  # updates from the first showing to the right detector's alert

    @property
    def wrong(self):
        return [decision for decision in self.named if decision.detector != self.expected]


def named_mistakes(decisions):
    return [decision for decision in decisions if decision.detector in NAMES]


def run(name, style, folder, model=0):
    script = CASES[name](model)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(autopilot.TrainingStopped):
        LOOPS[style](script, Path(folder, f"{name}-{style}-{model}"))
    decisions = script.pilot.decisions
    notes = [r.message for r in journal.read(script.pilot.run_dir) if isinstance(r, Note)]
    failed = [note for note in notes if note.startswith("a check for")]
    result = Result(
        name, style, model, script.detector, named_mistakes(decisions), decisions, failed
    )
    first = script.shows_after
    if first == "epoch":
        first = len(script.loader) // (2 if style == "accumulating" else 1)
    result.delay = next(
        (d.step - first for d in result.named if d.detector == script.detector), None
    )
    return result


def run_quietly(name, style, folder, model=0):
    gc.collect()  # the last case's loader and optimizer are not this script's
    gc.freeze()  # so that the next collection need not walk the libraries again
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        return run(name, style, folder, model)


def run_on_two_ranks(runs, folder, start_method="spawn"):
    """Runs each `(name, style)` in one pair of processes. Returns each rank's results."""
    mp.start_processes(_rank, (runs, str(folder)), nprocs=2, start_method=start_method)
    return [pickle.loads(Path(folder, f"rank-{rank}.pickle").read_bytes()) for rank in range(2)]


def _rank(rank, runs, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = [run_quietly(name, style, folder) for name, style in runs]
    Path(folder, f"rank-{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()
