"""Memory and replay over a million steps, the cost of a snapshot, and start-up time.

python -m benchmarks.scale [long|snapshot|startup]...
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import nn

import autopilot

MARKS = (100_000, 300_000, 1_000_000)
COMMAND = [sys.executable, "-m", "autopilot"]
# Run in a process of its own, which reports its peak memory and the CPU time of the replay.
REPLAY = """
import sys, time, pathlib
from autopilot import journal
from autopilot.journal.verify import replay
from autopilot.views.report import RunReport
began, summary = time.process_time(), RunReport()
result = replay(journal.read(sys.argv[1]), summary.add)
assert result.verified
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(summary.steps, time.process_time() - began, int(peak) / 1024)
"""


def long(folder: Path) -> None:
    """A real, tiny regression, with a validation every 1,000 steps and a NaN every 50,000."""
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    inputs = torch.randn(997, 16, 4)
    targets = inputs.sum(-1, keepdim=True) + 0.5 * torch.randn(997, 16, 1)
    config = {"tracker": {"mlflow": {"uri": f"sqlite:///{folder}/mlflow.db"}}, "progress": "off"}
    resident = {}
    with autopilot.wrap(model, optimizer, config=config, run_dir=folder / "run") as pilot:
        for step in range(1, MARKS[-1] + 1):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs[step % 997]), targets[step % 997])
            pilot.observe(loss=loss * torch.nan if step % 50_000 == 7 else loss)
            loss.backward()
            optimizer.step()
            if step % 1000 == 0:
                pilot.observe(val_loss=nn.functional.mse_loss(model(inputs), targets))
            if step in MARKS:
                resident[step] = psutil.Process().memory_info().rss / 2**20
    print(
        "| Steps | Training process, MB | Journal, MB | Replay, s | Steps a second | Replay, MB |"
    )
    print("|--:|--:|--:|--:|--:|--:|")
    for mark in MARKS:
        part = folder / "part.jsonl"
        with (folder / "run" / "decisions.jsonl").open() as whole, part.open("w") as out:
            for line in whole:
                if f'"step":{mark + 1},' in line:
                    break
                out.write(line)
        output = subprocess.check_output([sys.executable, "-c", REPLAY, str(part)])
        steps, seconds, peak = map(float, output.split())
        print(
            f"| {steps:,.0f} | {resident[mark]:.0f} | {part.stat().st_size / 2**20:.0f} "
            f"| {seconds:.1f} | {steps / seconds:,.0f} | {peak:.0f} |"
        )


def milliseconds(work: Callable[[], object], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def snapshot(folder: Path) -> None:
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 1024)).sum().backward()
    optimizer.step()
    state = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    sources = [tensor.detach() for tensor in state]
    copies = [tensor.clone() for tensor in sources]
    print(f"State: {sum(t.nbytes for t in sources) / 2**20:.0f} MB.\n\n| What | ms |\n|---|--:|")
    print(f"| Plain copy | {milliseconds(partial(torch._foreach_copy_, copies, sources)):.0f} |")
    del sources, copies  # a rollback would search them for a weight average
    for where, megabytes in (("memory", None), ("disk", 0)):
        config = {"tracker": "none", "progress": "off", "snapshots": {"memory_mb": megabytes}}
        with autopilot.wrap(model, optimizer, config=config, run_dir=folder / where) as pilot:
            snapshots = pilot.updates.snapshots
            if where == "memory":
                took = milliseconds(snapshots.train_state.damage)
                print(f"| Check that it is finite | {took:.0f} |")
            print(f"| Snapshot to {where} | {milliseconds(partial(snapshots.save, 0)):.0f} |")
            print(f"| Rollback from {where} | {milliseconds(partial(snapshots.restore, 0)):.0f} |")


def startup(folder: Path) -> None:
    took = milliseconds(
        lambda: subprocess.run([*COMMAND, "--help"], capture_output=True, check=True)
    )
    print(f"`autopilot --help`: {took / 1000:.2f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (startup, snapshot, long)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
        print()
