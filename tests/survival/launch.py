"""Real processes, forked from a server that has imported torch once."""

import gc
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch

from autopilot import journal
from autopilot.journal.verify import replay
from autopilot.records import Decision, End, Note

_PRELOADED = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torchdata.stateful_dataloader",
    "autopilot.pilot",
    "autopilot.journal.verify",
]
START_METHOD = "forkserver"
_CONTEXT = multiprocessing.get_context(START_METHOD)
_CONTEXT.set_forkserver_preload(_PRELOADED)
DEADLINE = 120  # only a deadlock takes this long


def _enter(folder, target, args, kwargs):
    assert sys.modules.keys() >= set(_PRELOADED)  # the server passes over a name that is gone
    os.setpgid(0, 0)  # so that a signal can go to it and its loader workers, as torchrun's does
    os.chdir(folder)
    gc.freeze()  # each retry after running out of memory collects garbage
    target(*args, **kwargs)


def start(target, *args, **kwargs):
    process = _CONTEXT.Process(target=_enter, args=(Path.cwd(), target, args, kwargs))
    process.start()
    return process


def finish(*processes):
    """Their exit codes."""
    deadline = time.monotonic() + DEADLINE
    while any(p.is_alive() for p in processes) and time.monotonic() < deadline:
        time.sleep(0.01)
    stuck = [process for process in processes if process.is_alive()]
    for process in stuck:
        os.killpg(process.pid, signal.SIGKILL)
    assert not stuck, "deadlock"
    return [process.exitcode for process in processes]


def run(target, *args, **kwargs):
    return finish(start(target, *args, **kwargs))[0]


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def records(run_dir, kind):
    return [record for record in journal.read(run_dir) if isinstance(record, kind)]


def decided(run_dir, detector):
    return [d for d in records(run_dir, Decision) if d.detector == detector]


def warnings(run_dir):
    return "\n".join(note.message for note in records(run_dir, Note) if note.topic == "warning")


def ending(run_dir):
    return records(run_dir, End)[-1]


def verified(run_dir):
    """The decisions that stand, once the journal has been replayed."""
    result = replay(journal.read(run_dir))
    assert result.verified, result.difference or result.problem
    return [(d.step, d.detector, d.actions) for d in result.decisions]


def checkpoints(run_dir):
    return sorted(int(path.name[5:]) for path in Path(run_dir).glob("checkpoints/step-*"))


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
