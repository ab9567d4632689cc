import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot.loop import checkpoints as checkpointing
from tests import toy
from tests.survival import job, launch
from tests.survival.launch import assert_same_bits, checkpoints, ending, verified, warnings


def preempted(step, data, handler=None):
    def own_handler(number, frame):
        Path("handled").write_text(str(checkpoints("run")[-1]))
        if handler == "exits":
            sys.exit(3)

    def after(pilot):
        if pilot.steps == step:
            for _ in range(2):  # Slurm's, then torchrun's; each reaches the loader's workers too
                os.killpg(0, signal.SIGTERM)
                time.sleep(0.05)

    if handler:
        signal.signal(signal.SIGTERM, own_handler)
    job.train("run", data=data, after=after, checkpoint={})


@pytest.mark.parametrize(
    ("data", "handler", "code"),
    [
        ("plain", None, 143),
        ("workers", None, 143),
        ("plain", "returns", 143),
        ("plain", "exits", 3),
    ],
)
def test_sigterm_writes_a_checkpoint_and_exits(data, handler, code):
    assert launch.run(preempted, 21, data, handler) == code
    assert checkpoints("run") == [21]
    assert (ending("run").status, ending("run").message) == ("interrupted", "SIGTERM")
    assert not handler or Path("handled").read_text() == "21"
    # Without augmentation, workers give the same batches as the main process.
    assert_same_bits(job.train("run"), job.undisturbed()[0])
    verified("run")


def wrap(model, **config):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return optimizer, autopilot.wrap(model, optimizer, config=toy.QUIET | config, run_dir="run")


def own_loop(signal_after):
    model = toy.network()
    optimizer, pilot = wrap(model)
    with pilot:
        toy.train(pilot, model, optimizer, signal_after)
        os.kill(os.getpid(), signal.SIGTERM)
        toy.train(pilot, model, optimizer, 10 - signal_after)
    Path("went-on").touch()


@pytest.mark.parametrize("step", [3, 10], ids=["midway", "after the last update"])
def test_a_loop_without_batches_is_ended_too(step):
    assert launch.run(own_loop, step) == 143
    assert checkpoints("run") == [step]
    assert not Path("went-on").exists()


class Preempting(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index == 3:
            launch.wait_until(Path("fetching").exists)
            os.kill(os.getppid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGKILL)
        return toy.batch(index)


def preempted_in_a_fetch():
    def batches():
        for index, batch in enumerate(loader):
            yield batch
            if index == 2:
                Path("fetching").touch()

    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
    loader = torch.utils.data.DataLoader(
        Preempting(), None, num_workers=1, multiprocessing_context="fork"
    )
    model = toy.network()
    with wrap(model)[1] as pilot:
        for batch in pilot.batches(batches()):
            pilot.step(toy.loss_of(model), batch)


def test_a_fetch_whose_worker_the_signal_ended_is_a_clean_point():
    assert launch.run(preempted_in_a_fetch) == 143
    assert checkpoints("run") == [3]


def stuck(**config):
    checkpointing._SIGTERM_SECONDS = 0.0
    model = toy.network()
    optimizer, pilot = wrap(model, detectors={"hang": {"seconds": 1}}, **config)
    with pilot:
        toy.train(pilot, model, optimizer, 3)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(launch.DEADLINE)


def test_with_no_clean_point_the_run_is_saved_and_the_signal_takes_its_course():
    assert launch.run(stuck) == -signal.SIGTERM
    assert "no clean point came" in warnings("run")
    assert checkpoints("run") == [3] and ending("run").status == "interrupted"


@pytest.mark.parametrize("grace", [30, 0.0001])
def test_a_checkpoint_that_torchrun_would_not_wait_for_is_told_of(grace, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(grace))
    with wrap(torch.nn.Linear(100, 100))[1] as pilot:
        assert pilot.updates.checkpointer.sigterm_patience() <= grace / 2
    assert bool(warnings("run")) == (grace < 1)


def test_the_handler_is_there_only_while_it_is_wanted():
    before = signal.getsignal(signal.SIGTERM)
    with wrap(toy.network())[1]:
        assert signal.getsignal(signal.SIGTERM) is not before
    assert signal.getsignal(signal.SIGTERM) is before
    Path("run/decisions.jsonl").unlink()
    with wrap(toy.network(), checkpoint={"on_sigterm": False})[1]:
        assert signal.getsignal(signal.SIGTERM) is before
