"""Workers that die or hang, with real processes and signals."""

import gc
import multiprocessing
import os
import signal
import time
from math import inf
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests import toy
from tests.loop.loaders import rows
from tests.loop.loaders.rows import Generated, Job, Resumable, Rows, bare, piloted
from tests.survival.launch import wait_until

KILLED = {121: ("kill", 1)}
IMPATIENT = {"detectors": {"hang": {"seconds": 1}}}


def kinds(job):
    return [(kind, action) for kind, _, action in job.found()]


def signal_a_worker(number):
    worker = psutil.Process(min(child.pid for child in multiprocessing.active_children()))
    worker.send_signal(number)
    while worker.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("dataset", "persistent", "kind"),
    [
        (Rows, False, DataLoader),
        (Rows, True, StatefulDataLoader),
        (Generated, True, DataLoader),
        (Generated, False, StatefulDataLoader),
        (Resumable, False, DataLoader),
        (Resumable, True, StatefulDataLoader),
    ],
)
def test_a_killed_worker_is_replaced_and_the_bits_are_kept(dataset, persistent, kind):
    options = {"workers": 2, "persistent_workers": persistent, "kind": kind}
    job = piloted(dataset(KILLED), 2, **options)
    assert kinds(job) == [("worker_died", "replace_workers")]
    assert job.equals(bare(dataset(), 2, **options))
    assert toy.verified(job.pilot) and not toy.warnings(job.pilot)


def failing_in_the_catch_up(stream, index, times):
    class Flaky(Rows):
        def __getitem__(self, at):
            if at == index and Path("count-121").exists() and rows.happens("flaky", times):
                raise OSError("not now")
            if at == 121 and not Path("count-121").exists():
                time.sleep(0.2)  # for the earlier batches to arrive
            return super().__getitem__(at)

    stream.rows = Flaky(KILLED)
    return stream


@pytest.mark.parametrize("index", [0, 10, 111])
def test_a_passing_error_while_a_new_worker_catches_up_costs_no_sample(index):
    job = piloted(failing_in_the_catch_up(Generated(), index, 2), workers=1)
    assert job.equals(bare(Generated(), workers=1))


@pytest.mark.parametrize(("stream", "times"), [(Generated, inf), (Resumable, 1)])
def test_a_new_worker_that_cannot_catch_up_raises(stream, times):
    with pytest.raises(OSError, match="not now"):
        piloted(failing_in_the_catch_up(stream(), 10, times), workers=1)


def test_a_spawned_worker_retries_and_is_replaced():
    faults = KILLED | {7: ("raise", 1)}
    job = piloted(Rows(faults), workers=1, shuffle=False, multiprocessing_context="spawn")
    assert {kind for kind, _ in kinds(job)} == {"passing", "worker_died"}
    assert job.equals(bare(Rows(), workers=1, shuffle=False))


@pytest.mark.parametrize("kind", rows.LOADERS)
@pytest.mark.parametrize("step", [5, 13], ids=["in_a_step", "between_passes"])
def test_a_death_outside_the_fetch_waits_for_the_next_one(step, kind):
    job, options = Job(), {"workers": 2, "persistent_workers": True, "kind": kind}
    loader = rows.loader_of(Rows(), **options)
    with job.wrap() as pilot:
        for _ in range(2):
            for batch in loader:
                job.update(batch)
                if pilot.steps == step:
                    signal_a_worker(signal.SIGKILL)
    assert kinds(job) == [("worker_died", "replace_workers")]
    assert job.equals(bare(Rows(), 2, **options))


def test_a_worker_that_dies_in_the_middle_of_a_large_message():
    class Large(Rows):
        def __getitem__(self, index):
            return *super().__getitem__(index), bytes(100_000)

    job = Job()
    with job.wrap() as pilot:
        for *batch, _ in rows.loader_of(Large(), workers=1):
            job.update(batch)
            if pilot.steps == 3:
                time.sleep(0.2)  # for the worker to fill the pipe
                signal_a_worker(signal.SIGKILL)
    assert job.equals(bare(Rows(), workers=1))


@pytest.mark.parametrize("dataset", [Rows, Generated])
def test_a_worker_of_an_iterator_that_is_older_than_the_run(dataset):
    job, options = Job(), {"workers": 2, "shuffle": None}
    job.train(iter(rows.loader_of(dataset({200: ("kill", 1)}), **options)))
    assert job.equals(bare(dataset(), **options))


def test_such_a_worker_whose_stream_has_ended_on_a_short_batch():
    job = Job()
    batches = iter(rows.loader_of(Generated(size=20), workers=1))
    with job.wrap():
        job.update(next(batches))
        time.sleep(0.2)  # for the last batch to be sent
        signal_a_worker(signal.SIGKILL)
        for batch in batches:
            job.update(batch)
    assert job.seen() == list(range(20))


def test_such_a_worker_that_had_not_reported_yet_has_lost_its_random_state():
    job = Job()
    batches = iter(rows.loader_of(Rows(), workers=1))
    job.update(next(batches))
    with job.wrap():
        signal_a_worker(signal.SIGKILL)
        for batch in batches:
            job.update(batch)
    assert job.batches == bare(Rows(), workers=1).batches and len(toy.warnings(job.pilot)) == 1


@pytest.mark.parametrize("options", [{"config": IMPATIENT}, {"timeout": 1}])
def test_a_worker_that_hangs_is_replaced(options):
    job = piloted(Rows({121: ("sleep", 1)}), workers=2, **options)
    assert ("worker_hung", "replace_workers") in kinds(job)
    assert job.equals(bare(Rows(), workers=2))


def test_a_stream_that_may_be_live_is_waited_for():
    class Live(Generated):
        def __iter__(self):
            for index in self.indices():
                time.sleep(1 if index == 100 else 0)
                yield self.rows[index]

    hang = {"min_seconds": 0.2, "factor": 1}
    job = piloted(Live(), workers=1, config={"detectors": {"hang": hang}})
    assert not job.found() and job.seen() == list(range(203))


def test_a_new_worker_passes_over_nothing_of_a_stream_that_does_not_repeat():
    class Queued(Generated):
        def indices(self):
            while (index := int(Path("taken").stat().st_size)) < 64:
                if index == 32 and rows.happens("kill", 1):
                    wait_until(Path("trained on 2").exists)  # a batch on its way would be lost
                    os.kill(os.getpid(), signal.SIGKILL)
                Path("taken").write_text("." * (index + 1))
                yield index

    Path("taken").touch()
    job = Job()
    with job.wrap() as pilot:
        for batch in rows.loader_of(Queued(), workers=1):
            job.update(batch)
            Path(f"trained on {pilot.steps}").touch()
    assert job.seen() == list(range(64))


def test_a_stopped_worker_whose_batches_are_on_their_way_is_replaced():
    job = Job()
    with job.wrap(**IMPATIENT) as pilot:
        for batch in rows.loader_of(Rows(), workers=1):
            job.update(batch)
            if pilot.steps == 3:
                time.sleep(0.2)
                signal_a_worker(signal.SIGSTOP)
    assert job.equals(bare(Rows(), workers=1))


def test_a_sample_that_kills_every_worker_is_left_out():
    job = piloted(Rows({121: ("kill", inf)}), 2, workers=1, shuffle=False)
    assert ("kills_worker", [121], "leave_out") in job.found()
    assert kinds(job).count(("worker_died", "replace_workers")) == 3
    assert sorted(job.seen()) == sorted([*range(121), *range(122, 203)] * 2)


def test_workers_that_keep_dying_end_the_run_with_torchs_error():
    job = Job()
    loader = rows.loader_of(Rows(), workers=1, worker_init_fn=lambda _: os._exit(3))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        job.train(loader)
    assert [action for _, action in kinds(job)] == ["replace_workers"] * 3 + ["alert"]


def test_a_random_state_that_could_not_be_kept_is_told():
    class Own(Rows):
        generator = np.random.default_rng(0)

        def noise(self):
            return self.generator.random()

    job = piloted(Own(KILLED), workers=1)
    assert len(toy.warnings(job.pilot)) == 1 and sorted(job.seen()) == list(range(203))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_pinning_goes_on_with_the_new_workers(monkeypatch):
    pretended = {"is_available": True, "current_device_index": 0, "set_device_index": None}
    for name, value in (pretended | {"current_accelerator": torch.device("cpu")}).items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value, **__: value)
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda one, *_: pinned.append(one) or one)
    job = Job()
    with job.wrap() as pilot:
        for batch in rows.loader_of(Rows(KILLED | {7: ("raise", 1)}), workers=2, pin_memory=True):
            assert any(batch[0] is one for one in pinned)
            job.update(batch)
            if pilot.steps == 11:
                signal_a_worker(signal.SIGKILL)
    assert job.equals(bare(Rows(), workers=2))


def test_torchdatas_state_is_right_after_a_replacement():
    def rest(dataset, state):
        loader = rows.loader_of(dataset, StatefulDataLoader, workers=2)
        loader.load_state_dict(state)
        return [batch[2].tolist() for batch in loader]

    job, loader = Job(), rows.loader_of(Resumable(KILLED), StatefulDataLoader, workers=2)
    with job.wrap() as pilot:
        for batch in loader:
            job.update(batch)
            if pilot.steps == 10:
                state = loader.state_dict()
    assert rest(Resumable(), state) == job.batches[10:]


def test_leaving_the_loop_ends_the_workers_without_the_collector():
    gc.collect()
    others, job = set(multiprocessing.active_children()), Job()
    gc.disable()
    try:
        with job.wrap():
            for _ in rows.loader_of(Rows(), workers=1):
                break
            assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()
