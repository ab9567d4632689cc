"""Faults of other sizes and kinds than the matrix's, and at more awkward moments."""

import ctypes
import sys

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.faults.data import Batch
from benchmarks.faults.faults import (
    BadShard,
    Fault,
    RateSurge,
    RuinedWeights,
    TightClip,
)


class RateTimes30(RateSurge):
    """The rate is 30 times too high from mid-run to the end."""

    duration, factor = sys.maxsize, 30.0


class RateTimes1000(RateSurge):
    """The rate is 1000 times too high from mid-run to the end."""

    duration, factor = sys.maxsize, 1000.0


class RateTimes300FromStart(RateSurge):
    """The rate is 300 times too high from the first step."""

    window, duration, factor = (0.0, 0.0), sys.maxsize, 300.0


class LongSurge(RateSurge):
    """The schedule gives 100 times the rate for 15 steps."""

    duration, factor = 15, 100.0


class EarlyRuin(RuinedWeights):
    """The weights are ruined in the first steps, before there is much history."""

    window = (0.01, 0.05)


class LateNoise(Fault):
    """Noise of standard deviation 0.5 is added to every weight, with little time left."""

    window = (0.85, 0.93)

    def damage(self, model: nn.Module) -> None:
        for weight in model.parameters():
            weight.data.add_(torch.randn(weight.shape, generator=self.noise), alpha=0.5)


class ZeroedWeights(Fault):
    """Every weight turns to zero."""

    def damage(self, model: nn.Module) -> None:
        for weight in model.parameters():
            weight.data.zero_()


class RuinedLayer(Fault):
    """The first parameter is replaced by noise of standard deviation 5."""

    def damage(self, model: nn.Module) -> None:
        next(model.parameters()).data.normal_(0, 5, generator=self.noise)


class FlippedTopBit(Fault):
    """Between two updates, the top bit of one weight's exponent flips in memory."""

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        weight = self.choices.choice(list(model.parameters()))
        address = weight.data_ptr() + 4 * self.choices.randrange(weight.numel())
        ctypes.c_uint32.from_address(address).value ^= 1 << 30


class Garbage(Fault):
    """Between two updates, 64 bytes of the largest tensor's memory turn random."""

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        weight = max(model.parameters(), key=torch.numel)
        address = weight.data_ptr() + self.choices.randrange(weight.nbytes - 64)
        ctypes.memmove(address, self.choices.randbytes(64), 64)


class TenOutliers(Fault):
    """Ten batches in a row are finite but absurd."""

    duration = 10

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        self.data.make_outlier(batch)


class FrequentNan(Fault):
    """One batch in ten has a row with a NaN loss."""

    window, duration = (0.0, 0.0), sys.maxsize

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        if self.choices.random() < 0.1:
            self.data.spoil(batch, 0)


class LongShard(BadShard):
    """60 batches in a row have a NaN loss."""

    window, duration = (0.2, 0.6), 60


class ClipAtOneHundredth(TightClip):
    """The user clips the gradient norm at 0.01."""

    clip_norm = 1e-2


WIDER_FAULTS: dict[str, type[Fault]] = {
    "rate_x30": RateTimes30,
    "rate_x1000": RateTimes1000,
    "rate_x300_from_start": RateTimes300FromStart,
    "long_surge": LongSurge,
    "early_ruin": EarlyRuin,
    "late_noise": LateNoise,
    "zeroed_weights": ZeroedWeights,
    "ruined_layer": RuinedLayer,
    "flipped_top_bit": FlippedTopBit,
    "garbage": Garbage,
    "ten_outliers": TenOutliers,
    "frequent_nan": FrequentNan,
    "long_shard": LongShard,
    "clip_0.01": ClipAtOneHundredth,
}
