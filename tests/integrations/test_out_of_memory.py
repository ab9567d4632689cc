import math
import weakref
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.out_of_memory.allocations import Allocations
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


class FlatMiddle(nn.Module):
    """Takes much memory, under BatchNorm."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.norm = layer, nn.BatchNorm1d(layer.in_features)

    def forward(self, x):
        wide = x[:, :, None] * torch.linspace(0, 1, 256)
        for _ in range(8):
            wide = self.norm(wide).sin()
        return self.layer(wide.mean(2))


def short_of_memory(phase, fits, from_call=1):
    """Makes the middle layer fail on more than `fits` rows. In backward, the last is done then."""

    def prepare(net):
        calls, failed = [], []

        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

        def hook(module, args, output):
            assert not any(tensor() is not None for tensor in failed)  # its memory is free again
            calls.append(len(output))
            if len(calls) >= from_call and len(output) > fits:
                failed.append(weakref.ref(args[0]))
                if phase == "forward":
                    fail()
                if output.requires_grad:
                    output.register_hook(fail)

        net.middle.register_forward_hook(hook)

    return prepare


def uneven_job(accumulate):
    return Job(4, accumulate, lr=0.5, sgd=True, dropout=0.0, data=kit.rows(93, 0))


@cache
def with_whole_batches(framework, accumulate):
    """The weights and the losses."""
    plain = framework.Callback(QUIET)
    net = framework().train(uneven_job(accumulate), plain)
    return kit.weights(net), kit.series(plain.pilot, "loss")


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(("accumulate", "from_call"), [(1, 3), (3, 4), (3, 5), (3, 6)])
def test_the_update_is_that_of_the_whole_batch(trainer, phase, accumulate, from_call):
    whole, losses = with_whole_batches(type(trainer), accumulate)
    job = uneven_job(accumulate)
    job.prepare = short_of_memory(phase, 3, from_call)
    callback = trainer.Callback(QUIET)
    split = kit.weights(trainer.train(job, callback))
    torch.testing.assert_close(split, whole, atol=1e-6, rtol=1e-5)
    pilot = callback.pilot
    assert [d.changes for d in pilot.decisions] == [
        ["halved the micro-batch from 8 to 4 rows"],
        ["halved the micro-batch from 4 to 2 rows"],
    ]
    assert kit.series(pilot, "loss") == pytest.approx(losses, rel=1e-5)
    assert trainer.steps == pilot.steps == 4
    assert kit.replays(pilot)


def test_it_recovers_under_a_scaler(trainer):
    job = Job(10, 2, "fp16", lr=0.1, sgd=True, dropout=0.0)
    whole = kit.weights(trainer.train(job))
    job.prepare = short_of_memory("backward", 4, from_call=16)
    callback = trainer.Callback(QUIET)
    torch.testing.assert_close(kit.weights(trainer.train(job, callback)), whole, atol=2e-4, rtol=0)
    assert kit.decided(callback.pilot) == [(8, "oom", ["halve_batch"])]


def test_a_single_row_that_does_not_fit_is_raised_with_the_cause(trainer):
    callback = trainer.Callback(QUIET)
    with pytest.raises(torch.OutOfMemoryError, match="already of size 1"):
        trainer.train(Job(prepare=short_of_memory("backward", 0)), callback)
    assert [d.actions for d in callback.pilot.decisions] == [["halve_batch"]] * 3 + [["alert"]]
    assert kit.ending(callback.pilot).status == "failed"


@pytest.mark.parametrize(
    "config", [{"policies": {"when": "oom", "do": "alert"}}, {"dry_run": True}]
)
def test_with_nothing_to_halve_the_batch_the_settings_are_named(trainer, config):
    callback = trainer.Callback(QUIET | config)
    with pytest.raises(torch.OutOfMemoryError, match=trainer.batch_setting):
        trainer.train(Job(prepare=short_of_memory("forward", 4)), callback)
    assert [d.detector for d in callback.pilot.decisions] == ["oom"]


def test_validation_is_split(trainer):
    plain, callback = trainer.Callback(QUIET), trainer.Callback(QUIET)
    job = Job(4, validate_every=2)
    trainer.train(job, plain)
    job.prepare = short_of_memory("forward", 8, from_call=3)
    trainer.train(job, callback)
    assert {d.evidence["phase"] for d in callback.pilot.decisions} == {"validation"}
    losses = [kit.series(one.pilot, "val_loss", "eval") for one in (callback, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and kit.replays(callback.pilot)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_batch_norm_is_recomputed_with_the_same_bits(trainer, accumulate):
    def train(capacity):
        def prepare(net):
            torch.manual_seed(0)
            net.middle = FlatMiddle(net.middle)
            net.register_forward_pre_hook(lambda *_: setattr(allocations, "capacity", capacity))

        job = Job(3, accumulate, lr=0.1, sgd=True, prepare=prepare)
        with Allocations() as allocations:
            return trainer.train(job, callback).state_dict(), allocations.peak

    callback = trainer.Callback(QUIET)
    whole, peak = train(math.inf)
    torch.testing.assert_close(train(0.6 * peak)[0], whole, rtol=0, atol=0)
    assert "recomputation" in callback.pilot.decisions[-1].effects and kit.replays(callback.pilot)


def test_rows_that_affect_each_other_are_not_split(trainer):
    def prepare(net):
        net.middle.register_forward_hook(lambda module, args, output: output - output.mean(0))
        short_of_memory("forward", 4)(net)

    callback = trainer.Callback(QUIET)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        trainer.train(Job(prepare=prepare), callback)
    assert kit.decided(callback.pilot) == [(1, "oom", ["alert"])]
    assert trainer.batch_setting not in str(raised.value)  # accumulation would be as wrong


def test_a_weight_that_checkpointed_blocks_share_keeps_its_whole_gradient(trainer):
    def twice(fits):
        def prepare(net):
            block, passes = net.middle.forward, []

            def fail(gradient):  # the second block has added to the shared weight by now
                passes.append(None)
                if len(passes) > 1 and len(gradient) > fits:
                    raise torch.OutOfMemoryError("CUDA out of memory")

            def forward(x):
                between = checkpoint(block, x, use_reentrant=True)
                between.register_hook(fail)
                return checkpoint(block, between, use_reentrant=True)

            net.middle.forward = forward

        job = Job(2, 2, lr=0.5, sgd=True, dropout=0.0, prepare=prepare)
        return kit.weights(trainer.train(job, trainer.Callback(QUIET)))

    torch.testing.assert_close(twice(3), twice(8), atol=1e-6, rtol=1e-5)
