import math

import pytest
import torch

from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


@pytest.mark.parametrize(
    ("precision", "accumulate", "clip"),
    [("fp32", 1, 0.0), ("fp32", 3, 0.3), ("bf16", 2, 0.3), ("fp16", 2, 0.3)],
)
def test_a_healthy_run_ends_with_the_same_bits(framework, precision, accumulate, clip):
    job = Job(30, accumulate, precision, clip, validate_every=10)
    plain = kit.weights(framework.train(job))
    generator = torch.get_rng_state()
    callback = framework.Callback(QUIET)
    assert torch.equal(kit.weights(framework.train(job, callback)), plain)
    assert torch.equal(torch.get_rng_state(), generator)

    pilot = callback.pilot
    assert (pilot.steps, pilot.decisions, kit.warnings(pilot)) == (30, [], "")
    assert kit.ending(pilot).status == "finished"
    assert kit.replays(pilot)
    assert max(filter(math.isfinite, kit.series(pilot, "grad_norm"))) > 1.5 * clip
    overflows = sum("overflow" in seen.facts for seen in kit.observed(pilot))
    assert (0 < overflows < 10) if precision == "fp16" else not overflows


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_sees_the_true_loss_and_the_norm_before_clipping(framework, precision):
    job = Job(8, 2, precision, clip=0.01, lr=0.0, dropout=0.0, data=kit.rows(2 * kit.ROWS, 0))
    callback = framework.Callback(QUIET)
    framework.train(job, callback)
    net = job.build()
    loss = net(**torch.utils.data.default_collate(job.data))["loss"]
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in net.parameters()])
    seen = kit.observed(callback.pilot)[-1].metrics
    assert seen["loss"] == pytest.approx(loss.item(), rel=2e-3)
    assert seen["grad_norm"] == pytest.approx(norm.item(), rel=2e-2)
    assert seen["clip_norm"] == 0.01


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_damaged_weights_are_rolled_back_and_the_cut_holds(framework, precision):
    rates = []

    class Spy(Job):
        def optimize(self, net):
            optimizer, scheduler = super().optimize(net)
            self.optimizer = optimizer
            return optimizer, scheduler

    def after_step(net, step):
        kit.ruin_at(40)(net, step)
        if step == 50:  # registered last, so it sees the rate that the update uses
            job.optimizer.register_step_pre_hook(
                lambda optimizer, *_: rates.append(
                    optimizer.param_groups[0]["lr"] / job.optimizer.defaults["lr"]
                )
            )

    job = Spy(60, 2, precision, after_step=after_step)
    policy = {"when": "nan", "do": ["rollback", {"scale_lr": 0.5}]}
    callback = framework.Callback(QUIET | {"policies": [policy]})
    net = framework.train(job, callback)
    pilot = callback.pilot
    assert kit.decided(pilot) == [(41, "nan", ["rollback", "scale_lr"])]
    assert pilot.decisions[0].restored_step == 25
    assert math.isnan(kit.series(pilot, "loss")[40])  # which the Trainer's own log hides
    assert rates == pytest.approx([0.5 * 0.945] * len(rates), rel=0.02)
    assert len(rates) >= 8
    assert kit.validation_loss(net) < 0.2
    assert kit.replays(pilot)


def test_overfitting_stops_the_run_with_the_best_weights(framework):
    callback = framework.Callback(QUIET | {"defaults": "bold"})
    net = framework.train(kit.overfitting(), callback)
    pilot = callback.pilot
    assert kit.decided(pilot) == [(framework.steps, "overfitting", ["restore_best", "stop"])]
    assert framework.steps < 100
    losses = kit.series(pilot, "val_loss", "eval")
    assert len(losses) == framework.steps // 4  # Lightning's sanity check is not among them
    assert kit.validation_loss(net) == pytest.approx(min(losses), rel=1e-5)
    assert losses[-1] > 1.05 * min(losses)
    assert kit.ending(pilot).status == "stopped"
    assert kit.replays(pilot)
