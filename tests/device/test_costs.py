"""What autopilot asks of a device: waits, memory, and copies that overlap the next pass."""

import contextlib
import time
import warnings

import pytest
import torch
from torch import nn

from autopilot._torch import tensors
from autopilot._torch.tensors import tensors_in
from autopilot.state import host_memory, snapshot_plan
from tests import toy
from tests.device import pretend
from tests.device.job import SNAPSHOTS, Job, on_pretend, to_host
from tests.survival.launch import assert_same_bits


@contextlib.contextmanager
def counting_waits(device, counts):
    """Appends the number of times that the block waits for the device."""
    if device.type == "cuda":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            yield
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(each.message) for each in caught))
    else:
        before = pretend.backend.waits
        yield
        counts.append(pretend.backend.waits - before)


def waits(device):
    layers = [layer for _ in range(12) for layer in (nn.Linear(8, 8), nn.LayerNorm(8))]
    model, counts = nn.Sequential(*layers).to(device), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with toy.wrap(model, optimizer, clip_norm=1.0):
        for step in range(1, 31):
            x = torch.randn(4, 8).to(device)
            toy.poison(model, 30)(step, x, None)
            with counting_waits(device, counts):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    usual, snapshot, fault = sorted(counts)[len(counts) // 2], counts[25], counts[29]
    assert usual == 1 and snapshot <= 4 and fault < len(layers), counts


def test_a_step_waits_once_and_a_fault_does_not_wait_for_each_tensor(on_device):
    on_device(waits)


def one_read(device, style):
    model, counts = toy.network(batch_norm=True).to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_fn = toy.loss_of(model)
    with toy.wrap(model, optimizer, clip_norm=0.3) as pilot:
        for step in range(1, 25):
            batch = tuple(part.to(device) for part in toy.batch(step))
            metrics = {f"metric_{index}": torch.rand(()).to(device) for index in range(5)}
            with counting_waits(device, counts):
                pilot.observe(**metrics, on_host=torch.rand(()))
                if style == "step":
                    pilot.step(loss_fn, batch)
                    continue
                optimizer.zero_grad()
                (loss := loss_fn(batch)).backward()
                pilot.observe(loss=loss)
                optimizer.step()
    # The first takes stock of the state, and the 21st copies a sample of the weights.
    assert counts[1:] == [1] * 19 + [2] + [1] * 3, counts
    assert toy.logged(pilot, "metric_4")[24] == metrics["metric_4"].item()


@pytest.mark.parametrize("style", ["own", "step"])
def test_metrics_variances_and_norms_share_one_read(on_device, style):
    on_device(one_read, style)


def extra_memory(device):
    tensors.CHUNK_ELEMENTS = 1 << 12
    backend = torch.get_device_module(device)
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(3))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    x, extra = torch.ones(1, 512, device=device), []

    def update():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        optimizer.step()
        extra.append(backend.max_memory_allocated(device) - before)

    update()  # the optimizer makes its state
    extra.clear()
    config = {"snapshots": {"every_steps": 2, "trust_after": 0}, "checkpoint": {"every_steps": 3}}
    with toy.wrap(model, optimizer, **config) as pilot:
        for step in range(1, 7):
            toy.poison(model, 6)(step, x, None)
            update()
    assert pilot.decisions[-1].restored_step == 4 and toy.warnings(pilot) == []
    assert max(extra) < model[0].weight.nbytes / 2, extra


def test_snapshots_checkpoints_and_a_rollback_need_no_tensor_sized_memory(on_device):
    on_device(extra_memory)


def overlap(device):
    job = Job(device, fused=False, scaled=False)
    with job.wrap() as pilot:
        store = pilot.updates.snapshots.store
        job.train(24)
        registered = pretend.backend.registrations
        for step in (28, 32):
            job.train(step)
            # The copy is under way, and the loop changes what it reads.
            job.model[0].weight.data.clamp_(-0.1, 0.1)
            if step == 32:
                job.optimizer.state[job.model[0].weight]["exp_avg"].zero_()
            then = to_host([job.model[0].weight, *job.optimizer.state.values()])
            job.train(step + 2)
            held = store.get(step)
            assert_same_bits([held["weights"]["0.weight"], *held["optimizer"].values()], then)
        if device.type == "cuda":
            assert all(tensor.is_pinned() for tensor in tensors_in(held))
            return
        backend = pretend.backend
        assert all(map(backend.is_pinned, tensors_in(held))) and backend.bytes_on_side_streams
        assert backend.registrations == registered
    assert not backend.pinned


def test_snapshots_overlap_the_next_pass_through_reused_pinned_buffers(on_device):
    on_device(overlap)


def buffers_take_turns(device):
    job, registered = Job(device), []

    def before(step, x, y):
        job.pilot.updates.checkpointer.files.wait()
        registered.append(pretend.backend.registrations)
        if step % 10 == 5:
            job.pilot.observe(val_loss=1 / step)

    with job.wrap(
        checkpoint={"every_steps": 10}, snapshots=SNAPSHOTS | {"every_steps": 7, "keep": 2}
    ):
        job.train(69, before)
    assert registered[45] == registered[-1], registered


def test_snapshots_the_best_and_checkpoints_each_keep_their_pinned_buffers():
    on_pretend(buffers_take_turns)


def early_copies(device):
    copied = []
    for count in (1, 2):
        model = toy.network().to(device)
        optimizers = [torch.optim.AdamW([*model.parameters()][i::count]) for i in range(count)]
        pretend.backend.bytes_on_side_streams = 0
        with toy.wrap(model, optimizers, snapshots=SNAPSHOTS):
            for step in range(10):
                model.zero_grad()
                toy.loss_of(model)([part.to(device) for part in toy.batch(step)]).backward()
                for optimizer in optimizers:
                    optimizer.step()
        copied.append(pretend.backend.bytes_on_side_streams)
    assert copied[0] == copied[1] > 0


def test_the_state_of_two_optimizers_is_copied_once():
    on_pretend(early_copies)


def first_interval(device):
    """The 7B example of the docs on a made-up clock, with 9 s to pin each buffer."""
    now = [0.0]

    def taking(seconds, work):
        def timed(*args):
            now[0] += seconds
            return work(*args)

        return timed

    time.perf_counter, snapshot_plan.SMALL_BYTES = lambda: now[0], 0
    host_memory.HostCopy.of = taking(0.7, host_memory.HostCopy.of)
    pretend.backend.cudaHostRegister = taking(9.0, pretend.backend.cudaHostRegister)
    job = Job(device)
    with job.wrap(snapshots={}) as pilot:
        job.train(27, taking(2.0, lambda *_: None))
        assert pilot.updates.snapshots.schedule.due_at == pytest.approx(26 + 105, abs=1)


def test_allocating_and_pinning_do_not_space_snapshots_out():
    on_pretend(first_interval)


def moved_after_wrap(device):
    def costs(late):
        model = toy.network(batch_norm=True)
        optimizer = torch.optim.AdamW((model if late else model.to(device)).parameters())
        backend = pretend.backend
        with toy.wrap(model, optimizer, snapshots=SNAPSHOTS) as pilot:
            model.to(device)
            for step in range(1, 12):
                if step in (2, 11):
                    early = backend.bytes_on_side_streams
                    backend.waits = backend.copy_kernels = backend.bytes_on_side_streams = 0
                pilot.step(toy.loss_of(model), [part.to(device) for part in toy.batch(step)])
        assert toy.logged(pilot, "device_memory")
        return early, backend.waits, backend.copy_kernels

    early, waits, kernels = costs(late=False)
    assert early and kernels == 2  # BatchNorm's floats, and its count
    assert costs(late=True) == (early, waits, kernels)


def test_buffers_are_kept_in_a_kernel_a_dtype_also_if_the_model_moves_after_wrap():
    on_pretend(moved_after_wrap)
