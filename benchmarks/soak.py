"""Kills a run at random moments and resumes it, again and again.

    python benchmarks/soak.py [--kills 100] [--seed 0]

Every run must end with the bits of an undisturbed one and with a journal that verifies, and no kill
may cost a decision that the loop had been told of. Needs `fork`, so not on Windows.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import autopilot
from autopilot import journal
from autopilot.journal.verify import replay
from autopilot.records import Decision

BATCHES = 20  # in an epoch
CONFIG = {
    "tracker": "none",
    "progress": "off",
    "report": False,
    "clip_norm": 1.0,
    "checkpoint": {"every_steps": 7},
    "detectors": {"slowdown": {"min_seconds": 1e9}},  # a busy machine would add its alerts
}


@dataclass
class Result:
    kills: int = 0
    inside_a_write: int = 0
    torn_lines: int = 0
    runs: int = 0
    decisions: int = 0  # that a process had been told of when it ended


def train(folder: Path, steps: int, tell) -> None:
    """Meets bad batches, NaN weights and a shortage of memory, all at fixed steps."""
    sys.stderr = (folder.parent / "stderr.txt").open("a", buffering=1)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    x = torch.randn(32 * BATCHES, 16)
    loader = DataLoader(TensorDataset(x, x[:, :4].argmax(1)), 32, shuffle=True)
    model = nn.Sequential(
        nn.Linear(16, 256), nn.LayerNorm(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 4)
    )
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)

    def loss_fn(batch):
        step = pilot.steps + 1
        if step >= 30 and len(batch[0]) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        noise = torch.nan if step % 23 == 0 else 0.1 * (random.random() + np.random.rand())
        return F.cross_entropy(model(batch[0] + noise), batch[1])

    with autopilot.wrap(
        model, optimizer, scheduler, config=CONFIG, state={"ema": ema}, run_dir=folder, resume=True
    ) as pilot:
        tell("ready")
        known = len(pilot.decisions)
        for _ in range(pilot.epoch, steps // BATCHES):
            for batch in pilot.batches(loader):
                if pilot.steps % 130 == 60:
                    model[0].weight.data[0, 0] = torch.nan
                pilot.step(loss_fn, batch)
                scheduler.step()
                ema.update_parameters(model)
                for decision in pilot.decisions[known:]:
                    tell((decision.step, decision.detector, decision.time))
                    known += 1
    state = {"model": model.state_dict(), "ema": ema.state_dict()}
    torch.save(state | {"optimizer": optimizer.state_dict()["state"]}, folder / "end.pt")


def attempt(folder: Path, steps: int, before_kill=None) -> tuple[int, list[tuple]]:
    """The exit code, and the decisions that the process had been told of."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(folder, steps, sender.send))
    process.start()
    sender.close()
    if before_kill is not None:
        before_kill(receiver, process)
        if process.is_alive():
            os.kill(process.pid, signal.SIGKILL)
    told = []
    try:
        while True:
            told.append(receiver.recv())
    except EOFError:
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise AssertionError(f"a resume failed:\n{(folder.parent / 'stderr.txt').read_text()}")
    return process.exitcode, [message for message in told if message != "ready"]


def drafts(folder: Path) -> bool:
    return any(folder.glob("checkpoints/partial-0*"))


def standing(folder: Path) -> list[tuple]:
    result = replay(journal.read(folder))
    assert result.verified, result.difference or result.problem
    return [(d.step, d.detector, d.actions, d.restored_step) for d in result.decisions]


def soak(root: Path, kills: int, steps: int = 400, seed: int = 0) -> Result:
    chance, result = random.Random(seed), Result()
    root.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    attempt(root / "undisturbed", steps)
    seconds = time.monotonic() - began
    expected, decisions = torch.load(root / "undisturbed/end.pt"), standing(root / "undisturbed")

    def before_kill(receiver, process):
        if result.kills % 5 == 4:  # while it starts, loads its checkpoint or tidies the folder
            time.sleep(chance.uniform(0, 0.05))
            return
        receiver.poll(None)
        time.sleep(chance.uniform(0, seconds / 8))
        while result.kills % 5 in (0, 2) and process.is_alive():  # inside a checkpoint write
            time.sleep(0.0005)
            if drafts(folder):
                os.kill(process.pid, signal.SIGSTOP)
                time.sleep(0.02)
                if drafts(folder):
                    return
                os.kill(process.pid, signal.SIGCONT)

    while result.kills < kills:
        folder, told, code = root / f"run-{result.runs}", [], None
        while code != 0:
            tidied = result.kills % 5 != 4  # so a draft that is found is this attempt's
            code, news = attempt(folder, steps, before_kill if result.kills < kills else None)
            told += news
            result.kills += code != 0
            result.inside_a_write += code != 0 and tidied and drafts(folder)
            path = folder / journal.FILE_NAME
            if code and path.exists() and chance.random() < 0.3:
                with path.open("ab") as file:  # a kill seldom tears a line by itself
                    file.write(b'{"type":"observation","kind":"st')
                result.torn_lines += 1
        torch.testing.assert_close(torch.load(folder / "end.pt"), expected, rtol=0, atol=0)
        found = standing(folder)
        differing = [d for d in found + decisions if (d in found) != (d in decisions)]
        assert found == decisions, f"these decisions differ: {differing}"
        written = [r for r in journal.read(folder) if isinstance(r, Decision)]
        assert set(told) <= {(d.step, d.detector, d.time) for d in written}
        result.runs += 1
        result.decisions += len(told)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # Imports what every process would otherwise import after its fork.
    torch.optim.AdamW(nn.Linear(1, 1).parameters())
    autopilot.wrap  # noqa: B018
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        result = soak(Path(root), arguments.kills, seed=arguments.seed)
    print(
        f"{result.kills} kills, {result.inside_a_write} inside a checkpoint write, "
        f"{result.torn_lines} torn lines added\n"
        f"{result.runs} runs ended with the same bits and a journal that verifies\n"
        f"{result.decisions} decisions seen by the loop, none lost\n"
        f"{time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    main()
