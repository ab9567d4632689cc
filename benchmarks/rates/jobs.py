"""The sweep's jobs, each at the rate that gave the lowest validation loss on a grid of 1, 3, 10."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Generator, Tensor, nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.faults.data import Diabetes, Digits, Friedman, Text
from benchmarks.faults.jobs import (
    MATRIX_JOBS,
    WIDER_JOBS,
    Job,
    constant,
    one_cycle,
    perceptron,
    stairs,
)
from benchmarks.faults.quiet_jobs import QUIET_JOBS


class Teacher(Digits):
    """Ten classes that a random network assigns, with more rows than a small model can memorise."""

    def __init__(self) -> None:
        draw = partial(torch.randn, generator=Generator().manual_seed(0))
        inputs = draw(42_000, 16)
        labels = ((inputs @ draw(16, 48) / 2).tanh() @ draw(48, 10)).argmax(1)
        self.split((inputs, labels), train=40_000, validation=2000)


class Surface(Diabetes):
    """A smooth function without noise, small enough to be one batch."""

    def __init__(self) -> None:
        points = 2 * torch.rand(512, 2, generator=Generator().manual_seed(0)) - 1
        self.split((points, (4 * points[:, 0]).sin() * (3 * points[:, 1]).cos()), 256, 256)


def at_rate(job: Job, rate: float) -> Job:
    return replace(job, optimizer=partial(job.optimizer, lr=rate))


def rate_of(job: Job) -> float:
    assert isinstance(job.optimizer, partial)
    return float(job.optimizer.keywords["lr"])


_KNOWN = MATRIX_JOBS | WIDER_JOBS | QUIET_JOBS
_long = Job(
    cache(Teacher), perceptron(16, 64, 64, 10), partial(SGD, momentum=0.9), 32, 3000, 0, stairs
)
_full_batch = Job(
    cache(Surface), perceptron(2, 32, 32, 1, activation=nn.Tanh), Adam, 256, 600, 0, constant
)
_long_adam = Job(
    cache(Teacher), perceptron(16, 48, 48, 48, 10, norm=nn.LayerNorm), Adam, 16, 2000, 0, constant
)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + super().forward(x)
        return output


def residual() -> nn.Module:
    block = Residual(nn.LayerNorm(32), nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32))
    return nn.Sequential(nn.Linear(16, 32), block, nn.Linear(32, 10))


def plain_convolutional() -> nn.Module:
    layers = nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 10))


def bigrams() -> nn.Module:
    size = Text.vocabulary
    return nn.Sequential(nn.Embedding(size, 16), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, size))


def linear(progress: float) -> float:
    return 1 - progress


JOBS = {
    "cnn": at_rate(_KNOWN["cnn"], 0.03),
    "transformer": at_rate(_KNOWN["transformer"], 1e-2),
    "mlp_sgd": at_rate(_KNOWN["mlp_sgd"], 1.0),
    "friedman": at_rate(_KNOWN["friedman"], 3e-2),
    "fine_tune": at_rate(_KNOWN["tuned_transformer"], 3e-2),
    "autoencoder": at_rate(_KNOWN["autoencoder"], 1e-2),
    "long_sgd": at_rate(_long, 0.03),
    "full_batch": at_rate(_full_batch, 1e-2),
    "lstm": at_rate(_KNOWN["lstm"], 3e-2),
    "gru": at_rate(_KNOWN["gru"], 1e-2),
    "lora": at_rate(_KNOWN["lora_transformer"], 3e-2),
    "long_adam": at_rate(_long_adam, 1e-3),
    "residual": Job(cache(Teacher), residual, partial(AdamW, lr=1e-2), 32, 500, 25, linear),
    "plain_cnn": Job(
        cache(Digits), plain_convolutional, partial(Adam, lr=3e-2), 16, 400, 0, constant
    ),
    "bigrams": Job(cache(Text), bigrams, partial(SGD, lr=0.3, momentum=0.9, nesterov=True), 4, 400),
    "rmsprop": Job(
        cache(Friedman), perceptron(10, 48, 1), partial(RMSprop, lr=3e-2), 16, 500, 0, one_cycle
    ),
    "sgd_fine_tune": replace(_KNOWN["tuned_mlp"], optimizer=partial(SGD, lr=3e-2, momentum=0.9)),
    "lora_mlp": at_rate(_KNOWN["lora_mlp"], 1e-2),
}
