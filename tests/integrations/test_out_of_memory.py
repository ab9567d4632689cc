import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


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


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(("accumulate", "from_call"), [(1, 3), (3, 4), (3, 5), (3, 6)])
def test_the_update_is_that_of_the_whole_batch(trainer, phase, accumulate, from_call):
    job = Job(4, accumulate, lr=0.5, sgd=True, dropout=0.0, data=kit.rows(93, 0))
    plain = trainer.Callback(QUIET)
    whole = kit.weights(trainer.train(job, plain))
    job.prepare = short_of_memory(phase, 3, from_call)
    callback = trainer.Callback(QUIET)
    split = kit.weights(trainer.train(job, callback))
    torch.testing.assert_close(split, whole, atol=1e-6, rtol=1e-5)
    pilot = callback.pilot
    assert [d.changes for d in pilot.decisions] == [
        ["halved the micro-batch from 8 to 4 rows"],
        ["halved the micro-batch from 4 to 2 rows"],
    ]
    assert kit.series(pilot, "loss") == pytest.approx(kit.series(plain.pilot, "loss"), rel=1e-5)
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


def test_in_validation_it_is_recorded_and_the_settings_are_named(trainer):
    callback = trainer.Callback(QUIET)
    job = Job(validate_every=2, prepare=short_of_memory("forward", 8, from_call=3))
    with pytest.raises(torch.OutOfMemoryError, match=trainer.batch_setting):
        trainer.train(job, callback)
    (decision,) = callback.pilot.decisions
    assert "in validation" in decision.advice[0]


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
