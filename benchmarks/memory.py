"""The peak of host memory that autopilot adds, against its budget. It needs Linux and 4 GB.

    python -m benchmarks.memory [STATE_MB ...]

Each run is a process of its own, with snapshots, best weights, a trial, checkpoints and a rollback.
Its anonymous and shared memory is polled. Mapped files are left out: the kernel can drop them.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import autopilot

BUDGETS = (0, 1.25, 2.25, 4.25, 8)  # as multiples of the state
STEPS = 20


def train(state_mb: int, budget_mb: float | None) -> None:
    """Without a budget, it is the bare loop."""
    torch.set_num_threads(1)
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(state_mb // 4)))
    for layer in model:
        nn.init.eye_(layer.weight)
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-6), torch.randn(1, 1024)
    trial = {"when": {"metric": "loss", "above": -1, "after_step": 9}, "do": [{"scale_lr": 2}]}
    config = {
        "tracker": "none",
        "progress": "off",
        "report": False,
        "snapshots": {"every_steps": 2, "trust_after": 1, "memory_mb": budget_mb},
        "checkpoint": {"every_steps": 12, "keep": 1},
        "policies": [trial | {"trial": 50, "limit": 1}],
    }
    with tempfile.TemporaryDirectory() as folder:
        pilot = None
        if budget_mb is not None:
            pilot = autopilot.wrap(model, optimizer, config=config, run_dir=Path(folder, "run"))
        for step in range(1, STEPS + 1):
            if pilot and step == STEPS - 2:
                model[0].weight.data[0, 0] = torch.nan
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            if pilot and step % 4 == 1:
                pilot.observe(val_loss=1 / step)
        if pilot:
            pilot.close()
    if not model[0].weight.isfinite().all():
        raise RuntimeError("the NaN was not rolled back")


def peak_mb(state_mb: int, budget_mb: float | None) -> float:
    process = multiprocessing.get_context("spawn").Process(target=train, args=(state_mb, budget_mb))
    process.start()
    status, peak = Path(f"/proc/{process.pid}/status"), 0
    while process.is_alive():
        peak = max(
            peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status.read_text())))
        )
        time.sleep(0.005)
    if process.exitcode:
        sys.exit(f"the run with {state_mb} MB of state and a budget of {budget_mb} MB failed")
    return peak / 1024


def main() -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)  # or freed gradients would stay resident
    print("| State, MB | Budget, MB | Peak over the bare loop's, MB |\n|--:|--:|--:|")
    for state_mb in [*map(int, sys.argv[1:])] or [40, 400]:
        bare = peak_mb(state_mb, None)
        for budget_mb in (times * state_mb for times in BUDGETS):
            extra = peak_mb(state_mb, budget_mb) - bare
            print(f"| {state_mb} | {budget_mb:.0f} | {extra:.0f} |", flush=True)


if __name__ == "__main__":
    main()
