"""Faults that stay finite and barely show in the loss, yet leave a worse model.

Each names the jobs that meet it. Sizes and moments were set by the unprotected runs alone, so that
most of those are harmed, and the weights from before the fault are good enough for a rescue.
"""

import sys

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.faults.data import Batch
from benchmarks.faults.faults import Fault, RateSurge


def matrices(model: nn.Module) -> list[Tensor]:
    return [weight.data for weight in model.parameters() if weight.ndim > 1]


class SlowNoise(Fault):
    """For 80 steps, each weight matrix takes noise of a fifth of its first spread."""

    window, duration = (0.6, 0.75), 80
    jobs = ("cnn", "mlp_sgd", "autoencoder", "transformer")

    def damage(self, model: nn.Module) -> None:
        if self.step == self.start:
            self.spreads = [weight.std().item() for weight in matrices(model)]
        for weight, spread in zip(matrices(model), self.spreads, strict=True):
            weight.add_(torch.randn(weight.shape, generator=self.noise), alpha=spread / 5)


class SlowDecay(Fault):
    """For 80 steps, every weight shrinks by 3%."""

    window, duration = (0.65, 0.8), 80
    jobs = ("mlp_adam", "mlp_sgd", "friedman", "gru")

    def damage(self, model: nn.Module) -> None:
        for weight in model.parameters():
            weight.data.mul_(0.97)


class TinyBatchDamage(Fault):
    """Noise of three times its spread hits each matrix, in runs with batches of 2 or 4."""

    window = (0.75, 0.9)
    jobs = ("regression", "cancer", "heavy_tails")

    def damage(self, model: nn.Module) -> None:
        for weight in matrices(model):
            weight.add_(torch.randn(weight.shape, generator=self.noise) * 3 * weight.std())


class RateCreep(Fault):
    """The rate grows by the same share every step, to 300 times the schedule's at the end."""

    window, duration = (0.2, 0.4), sys.maxsize
    jobs = ("mlp_adam", "mlp_sgd", "autoencoder", "transformer")

    def rate_factor(self) -> float:
        return float(300 ** (max(self.step - self.start, 0) / (self.job.steps - self.start)))


class FineTuneAtTimes100(RateSurge):
    """Trained weights are fine-tuned at 100 times the rate."""

    window, duration, factor = (0.0, 0.0), sys.maxsize, 100.0
    jobs = ("tuned_mlp", "tuned_transformer", "lora_mlp", "lora_transformer")


class WrongLabels(Fault):
    """For 75 late steps, each row has its neighbour's label. Some 50 sound steps follow."""

    duration = 75
    jobs = ("mlp_adam", "cnn", "lstm", "transformer")
    window = (0.76, 0.8)

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        batch[1].copy_(batch[1].roll(1, 0))


class CustomOptimizerClip(Fault):
    """The user clips the gradient norm at 1e-3, under an optimizer that is not torch's."""

    window = (0.0, 0.0)
    clip_norm = 1e-3
    jobs = ("heavy_ball", "lars")


class ZeroedLayer(Fault):
    """One weight matrix turns to zeros."""

    window = (0.8, 0.9)
    jobs = ("cnn", "lstm", "autoencoder", "friedman")

    def damage(self, model: nn.Module) -> None:
        self.choices.choice(matrices(model)).zero_()


class RescaledLayer(Fault):
    """The first weight matrix is multiplied by 8."""

    window = (0.6, 0.85)
    jobs = ("lstm", "gru", "unshuffled", "restarts")

    def damage(self, model: nn.Module) -> None:
        matrices(model)[0].mul_(8)


class DamagedMoments(Fault):
    """The optimizer's first moments are replaced by noise of 300 times their size."""

    window = (0.7, 0.85)
    jobs = ("mlp_adam", "autoencoder", "transformer", "restarts")

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        for state in optimizer.state.values():
            moment = state.get("exp_avg", state.get("momentum_buffer")).data
            moment.mul_(300 * torch.randn(moment.shape, generator=self.noise))


QUIET_FAULTS: dict[str, type[Fault]] = {
    "slow_noise": SlowNoise,
    "slow_decay": SlowDecay,
    "tiny_batch_damage": TinyBatchDamage,
    "rate_creep": RateCreep,
    "fine_tune_x100": FineTuneAtTimes100,
    "wrong_labels": WrongLabels,
    "custom_optimizer_clip": CustomOptimizerClip,
    "zeroed_layer": ZeroedLayer,
    "rescaled_layer": RescaledLayer,
    "damaged_moments": DamagedMoments,
}
