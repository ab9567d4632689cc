"""Runs one failure under the real command, and judges what came of it."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from autopilot import journal
from autopilot.journal.run_facts import read_facts
from autopilot.journal.verify import replay
from autopilot.views.overview import read_overview

JOB = Path(__file__).with_name("job.py")
STYLES = ("loop", "lightning", "trainer")
_SAMPLE = 123  # as in faults.py, which only a job may import
_HANG_SECONDS = 15


class Kind(NamedTuple):
    """A failure, and what a run should come to after it."""

    outcome: str  # "same bits", "named", or "ends"
    cause: str = ""  # what the verdict of a run that ends must hold
    hangs: bool = False


KINDS = {
    "flaky_read": Kind("same bits"),
    "worker_killed": Kind("same bits"),
    "worker_hung": Kind("same bits", hangs=True),
    "sigkill": Kind("same bits"),
    "segfault": Kind("same bits"),
    "cuda_error": Kind("same bits"),
    "stale_mount": Kind("same bits"),
    "deadlock": Kind("same bits", hangs=True),
    "frozen": Kind("same bits", hangs=True),
    "killed_while_saving": Kind("same bits"),
    "corrupt_sample": Kind("named"),
    "nan_sample": Kind("named"),
    "broken_dataset": Kind("ends", "truncated"),
    "bug": Kind("ends", "warmup_steps"),
    "last_line": Kind("ends", "no such folder"),
    "ctrl_c": Kind("ends", "KeyboardInterrupt"),
}


@dataclass(frozen=True)
class Case:
    """A kind of failure in one style of job. Without a kind it is the bare, undisturbed job."""

    style: str
    ranks: int = 1
    kind: str = ""

    @property
    def name(self) -> str:
        return f"{self.kind or 'undisturbed'}-{self.style}-{self.ranks}"

    def command(self, restarts: int = 2) -> list[str]:
        launcher, ours = [], ["-m", "autopilot", "run", "--config", "run.yaml", "--run-dir", "run"]
        if self.ranks > 1:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={self.ranks}"]
            launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
            launcher += [f"--max-restarts={restarts}"]
        else:
            ours += [f"--restarts={restarts}"]
        return [sys.executable, *launcher, *(ours if self.kind else ()), str(JOB), self.style]

    def start(self, folder: Path, restarts: int = 2, **sizes: str) -> subprocess.Popen:
        folder.mkdir(parents=True)
        hangs = self.kind in KINDS and KINDS[self.kind].hangs
        config = f"detectors: {{hang: {{seconds: {_HANG_SECONDS}}}}}" if hangs else "{}"
        (folder / "run.yaml").write_text(config)
        environment = os.environ | sizes | {"FAULT": self.kind, "PYTHONPATH": str(JOB.parents[2])}
        environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with (folder / "output.log").open("wb") as log:
            return subprocess.Popen(
                self.command(restarts), cwd=folder, env=environment, stdout=log, stderr=log
            )


def run(case: Case, root: Path) -> str | None:
    return judge(case, root, case.start(root / case.name).wait())


def judge(case: Case, root: Path, status: int) -> str | None:
    """What is wrong with the outcome, or None."""
    kind, folder = KINDS[case.kind], root / case.name
    if (status != 0) != (kind.outcome == "ends"):
        return f"exit status {status}"
    if not (folder / "run" / journal.FILE_NAME).exists():
        return "no journal"
    replayed = replay(journal.read(folder / "run"))
    if not replayed.verified:
        return f"the journal does not replay: {replayed.problem or replayed.difference}"
    if kind.outcome == "ends":
        return _wrong_ending(folder / "run", kind.cause)
    if len(list(folder.rglob(journal.FILE_NAME))) != 1:
        return "not one journal"
    if kind.outcome == "named":
        named = any(_SAMPLE in one.evidence.get("indices", ()) for one in replayed.decisions)
        return None if named and _is_finite(folder / "final.pt") else "the sample is not named"
    if not (folder / "struck").exists():
        return "the fault never struck"
    decided = {one.detector for one in replayed.decisions if one.acted}
    if decided.isdisjoint({"data_error", "job_died"}):
        return "no decision answered it"
    bare = Case(case.style, case.ranks)
    if not (root / bare.name).exists():
        bare.start(root / bare.name).wait()
    return None if same_bits(folder, root / bare.name) else "other bits"


def same_bits(one: Path, other: Path) -> bool:
    ours, theirs = (torch.load(folder / "final.pt") for folder in (one, other))
    return all(torch.equal(ours[name], theirs[name]) for name in theirs)


def _wrong_ending(run_dir: Path, cause: str) -> str | None:
    if cause not in (reason := read_overview(run_dir).reason):
        return f"another cause: {reason}"
    saved = read_facts(run_dir).weights_file
    return None if saved and _is_finite(Path(saved)) else "no weights"


def _is_finite(path: Path) -> bool:
    return all(tensor.isfinite().all() for tensor in torch.load(path).values())
