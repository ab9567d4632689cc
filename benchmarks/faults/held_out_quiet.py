"""Quiet faults that are kept out of view while rules are written. `--held-out` selects them."""

import torch
from torch import Tensor, nn

from benchmarks.faults.data import Batch
from benchmarks.faults.faults import Fault
from benchmarks.faults.quiet import matrices


class BitFlips(Fault):
    """An exponent bit flips in 64 small numbers of each matrix, which grow 256-fold."""

    window = (0.7, 0.88)
    jobs = ("lstm", "one_cycle", "heavy_ball", "heavy_tails")

    def damage(self, model: nn.Module) -> None:
        for weight in matrices(model):
            bits = weight.view(-1).view(torch.int32)
            clear = (bits & 1 << 26 == 0).nonzero()[:, 0]
            bits[clear[torch.randperm(len(clear), generator=self.noise)[:64]]] ^= 1 << 26


class SwappedShards(Fault):
    """The two halves of the largest matrix change places, so every norm stays as it was."""

    window = (0.75, 0.9)
    jobs = ("cnn", "gru", "lars", "heavy_tails")

    def damage(self, model: nn.Module) -> None:
        weight = max(matrices(model), key=Tensor.numel)
        weight.copy_(weight.roll(len(weight) // 2, 0))


class FlippedGradient(Fault):
    """For 50 steps, backward returns the gradient with the wrong sign."""

    window, duration = (0.68, 0.8), 50
    jobs = ("mlp_adam", "transformer", "lstm", "cancer")

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = super().loss(model, batch)
        if self.active and loss.requires_grad:
            loss.register_hook(torch.neg)
        return loss


class DeadUnits(Fault):
    """Over 60 steps, the first layer's units die one by one, until a tenth are left."""

    window, duration = (0.55, 0.75), 60
    jobs = ("mlp_adam", "mlp_sgd", "heavy_ball", "heavy_tails")

    def damage(self, model: nn.Module) -> None:
        bias = next(weight.data for weight in model.parameters() if weight.ndim == 1)
        bias[: round(0.9 * len(bias) * (self.step - self.start + 1) / self.duration)] = -20


class CoarseRounding(Fault):
    """Every matrix passes through a format of three levels, so that most of it rounds to zero."""

    window = (0.75, 0.9)
    jobs = ("lstm", "unshuffled", "lars", "regression")

    def damage(self, model: nn.Module) -> None:
        for weight in matrices(model):
            largest = weight.abs().max()
            weight.div_(largest).round_().mul_(largest)


FAULTS: dict[str, type[Fault]] = {
    "bit_flips": BitFlips,
    "swapped_shards": SwappedShards,
    "flipped_gradient": FlippedGradient,
    "dead_units": DeadUnits,
    "coarse_rounding": CoarseRounding,
}
