"""Everything about autopilot that only a GPU can show.

    python -m benchmarks.gpu [--layers N] [--width N] [--rounds N] [--skip-tests]

It runs the device tests on CUDA, one of which really runs out of memory. Then it measures the cost
of a step, the stall of a snapshot, and autopilot's own peak of device memory.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import autopilot

NO_GPU = "This benchmark needs a CUDA GPU, and torch {} finds none. Nothing was measured."
QUIET = {"tracker": "none", "progress": "off", "report": False, "checkpoint": False}
TURN = 20  # steps that one arm takes before the other's turn


@dataclass(frozen=True)
class Size:
    """The transformer and its batch."""

    layers: int = 12
    width: int = 1024
    tokens: int = 512
    rows: int = 8


class Loop:
    """A transformer under bfloat16 autocast and fused AdamW."""

    def __init__(self, device: torch.device, size: Size, compiled: bool = False) -> None:
        torch.manual_seed(0)
        heads = max(size.width // 64, 1)
        layers = (
            nn.TransformerEncoderLayer(size.width, heads, 4 * size.width, 0.0, batch_first=True)
            for _ in range(size.layers)
        )
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self._forward = torch.compile(self.model) if compiled else self.model
        self._batch = torch.randn(2, size.rows, size.tokens, size.width).to(device)
        self._device, self._backend = device, torch.get_device_module(device)

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(self._device.type, torch.bfloat16):
            loss = (self._forward(self._batch[0]).float() - self._batch[1]).square().mean()
        loss.backward()
        self.optimizer.step()

    def seconds(self, steps: int) -> float:
        """The mean time of a step. The host may run ahead of the device until the last."""
        self._backend.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            self.step()
        self._backend.synchronize()
        return (time.perf_counter() - began) / steps

    def peak_bytes(self, steps: int) -> int:
        self._backend.reset_peak_memory_stats()
        self.seconds(steps)
        return self._backend.max_memory_allocated()

    @contextlib.contextmanager
    def wrapped(self, **config: Any) -> Iterator[autopilot.Pilot]:
        with (
            tempfile.TemporaryDirectory() as folder,
            autopilot.wrap(
                self.model, self.optimizer, config=QUIET | config, run_dir=Path(folder, "run")
            ) as pilot,
        ):
            yield pilot


def step_cost(device: torch.device, size: Size, rounds: int, compiled: bool) -> str:
    bare, watched = Loop(device, size, compiled), Loop(device, size, compiled)
    with watched.wrapped(snapshots={"every_steps": 10**9}):
        turns = [(bare.seconds(TURN), watched.seconds(TURN)) for _ in range(rounds + 1)][1:]
    ratios = [ours / theirs for theirs, ours in turns]
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    milliseconds = 1000 * statistics.median(theirs for theirs, _ in turns)
    return f"{statistics.median(ratios):.3f} times {milliseconds:.1f} ms ({spread})"


def snapshot_stall(device: torch.device, size: Size, rounds: int) -> str:
    """The time that a snapshot adds to the steps around it, once its buffers exist."""
    loop, every = Loop(device, size), TURN // 2
    usual = min(loop.seconds(every) for _ in range(3))
    with loop.wrapped(snapshots={"every_steps": every, "trust_after": 0, "keep": 2}):
        loop.seconds(4 * every + every // 2)
        stall = every * (statistics.median(loop.seconds(every) for _ in range(rounds)) - usual)
    megabytes = 3 * sum(p.nbytes for p in loop.model.parameters()) / 2**20
    return f"{1000 * stall:.0f} ms for {megabytes:,.0f} MB"


def extra_device_memory(device: torch.device, size: Size) -> str:
    """Over steps with snapshots, a checkpoint, a NaN, its diagnosis and a rollback."""
    loop = Loop(device, size)
    bare = loop.peak_bytes(3)
    config = {"snapshots": {"every_steps": 2, "trust_after": 0}, "checkpoint": {"every_steps": 4}}
    with loop.wrapped(**config) as pilot:
        healthy = loop.peak_bytes(6)
        next(loop.model.parameters()).data[0, 0] = torch.nan
        fault = loop.peak_bytes(3)
    if not any(decision.restored_step for decision in pilot.decisions):
        raise RuntimeError("the NaN was not rolled back")
    return f"{(healthy - bare) / 2**20:.1f} MB, and {(fault - bare) / 2**20:.1f} MB at a rollback"


def rows(device: torch.device, size: Size, rounds: int) -> Iterator[tuple[str, str]]:
    yield "A step, eager", step_cost(device, size, rounds, compiled=False)
    yield "Stall of a snapshot", snapshot_stall(device, size, rounds)
    yield "Peak device memory over the bare loop's", extra_device_memory(device, size)
    yield "A step, compiled", step_cost(device, size, rounds, compiled=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=Size.layers)
    parser.add_argument("--width", type=int, default=Size.width)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print(NO_GPU.format(torch.__version__), file=sys.stderr)
        return 2
    status = 0
    if not options.skip_tests:
        tests = [sys.executable, "-m", "pytest", "-q", "tests/device", "-k", "cuda"]
        status = subprocess.run(tests, cwd=Path(__file__).parents[1], check=False).returncode
    device, size = torch.device("cuda", 0), Size(options.layers, options.width)
    print(f"\n{torch.cuda.get_device_name(device)}, torch {torch.__version__}, {size}\n")
    print("| What | Result |\n|---|---|")
    if not options.skip_tests:
        print(f"| Device tests, with a real out-of-memory | {'FAILED' if status else 'passed'} |")
    for what, result in rows(device, size, options.rounds):
        print(f"| {what} | {result} |", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
