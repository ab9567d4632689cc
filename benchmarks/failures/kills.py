"""Kills a Trainer job ten times from outside, and measures what that costs."""

import random
import signal
import time
from pathlib import Path

import psutil

from autopilot import journal
from autopilot.journal.verify import replay
from autopilot.records import Observation, Start
from benchmarks.failures.cases import Case, same_bits

KILLS = 10
_STEPS_IN_EPOCH = 20


def measure(root: Path, epochs: int) -> list[str]:
    sizes = {"EPOCHS": str(epochs), "WIDTH": "1024", "WORKERS": "0"}
    steps, folder = epochs * _STEPS_IN_EPOCH, root / "killed"
    targets = sorted(random.Random(0).sample(range(2, steps - _STEPS_IN_EPOCH), KILLS))
    began = time.monotonic()
    command = Case("trainer", kind="outside").start(folder, KILLS, **sizes)
    tail = journal.Tail(folder / "run" / journal.FILE_NAME)
    times: list[list[float]] = []  # of each attempt's steps
    killed = 0
    while command.poll() is None:
        time.sleep(0.05)
        for record in tail.records() if tail.path.exists() else ():
            if isinstance(record, Start):
                times.append([])
            elif isinstance(record, Observation) and record.kind == "step":
                times[-1].append(record.time)
                if killed < min(len(times), KILLS) and record.step >= targets[killed]:
                    psutil.Process(command.pid).children()[0].send_signal(signal.SIGKILL)
                    killed += 1
    seconds = time.monotonic() - began
    Case("trainer").start(root / "unkilled", **sizes).wait()
    made = sum(map(len, times))
    training = sum(one[-1] - one[0] for one in times if one)
    useful = training * steps / made
    return [
        f"kills: {killed}; exit status {command.returncode}",
        f"the undisturbed bits: {same_bits(folder, root / 'unkilled')}",
        f"the journal replays: {replay(journal.read(folder / 'run')).verified}",
        f"steps: {steps:,}, and {made - steps:,} that were made again",
        f"time: {seconds:.0f} s; on steps that were kept: {useful:.0f} s ({useful / seconds:.0%})",
        f"outside training: {(seconds - training) / len(times):.1f} s for each start",
    ]
