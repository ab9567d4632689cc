"""Training recipes, each a second or two of one CPU core."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from benchmarks.faults import data
from benchmarks.faults.data import Data, Diabetes, Digits, Text


def convolutional() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8)),
        nn.Conv2d(1, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(144, 10),
    )


class Transformer(nn.Module):
    """A language model of one causal attention block."""

    def __init__(self, width: int = 32, heads: int = 2) -> None:
        super().__init__()
        self.heads = heads
        self.tokens = nn.Embedding(Text.vocabulary, width)
        self.positions = nn.Parameter(torch.randn(Text.context, width))
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, Text.vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        logits: Tensor = self.head(x + self.mlp(x))
        return logits


class Recurrent(nn.Module):
    """Reads an image row by row."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(images)[0][:, -1])
        return logits


class CharacterModel(nn.Module):
    """A recurrent language model."""

    def __init__(self, layer: type[nn.GRU | nn.RNN] = nn.GRU) -> None:
        super().__init__()
        self.tokens = nn.Embedding(Text.vocabulary, 16)
        self.rnn = layer(16, 32, batch_first=True)
        self.head = nn.Linear(32, Text.vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.rnn(self.tokens(tokens))[0])
        return logits


def perceptron(
    *widths: int, activation: type[nn.Module] = nn.ReLU, norm: type[nn.Module] = nn.Identity
) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, outputs in pairwise(widths[:-1]):
            layers += [nn.Linear(inputs, outputs), norm(outputs), activation()]
        return nn.Sequential(*layers, nn.Linear(*widths[-2:]))

    return build


def constant(progress: float) -> float:
    return 1.0


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def one_cycle(progress: float) -> float:
    return 1 - 0.96 * cosine(progress / 0.3) if progress < 0.3 else cosine((progress - 0.3) / 0.7)


def stairs(progress: float) -> float:
    return 0.1 ** int(3 * progress)


def restarts(progress: float) -> float:
    return cosine(3 * progress % 1)


@dataclass(frozen=True)
class Job:
    """A recipe for one healthy run: its data, model, optimizer and schedule."""

    data: Callable[[], Data]
    model: Callable[[], nn.Module]
    optimizer: Callable[..., Optimizer]
    batch_size: int
    steps: int
    warm_up: int = 0
    decay: Callable[[float], float] = cosine
    fp16: bool = False

    def schedule(self, updates: int) -> float:
        """The share of the peak rate to use after this many updates."""
        if updates < self.warm_up:
            return (updates + 1) / self.warm_up
        return self.decay((updates - self.warm_up) / (self.steps - self.warm_up))


MATRIX_JOBS = {
    "cnn": Job(
        cache(Digits),
        convolutional,
        partial(SGD, lr=0.05, momentum=0.9, weight_decay=5e-4),
        batch_size=32,
        steps=600,
    ),
    "transformer": Job(
        cache(Text),
        Transformer,
        partial(AdamW, lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        batch_size=8,
        steps=600,
        warm_up=50,
        decay=constant,
    ),
    "lstm": Job(
        cache(Digits), Recurrent, partial(AdamW, lr=1e-2), batch_size=32, steps=600, warm_up=40
    ),
    "regression": Job(
        cache(Diabetes),
        perceptron(10, 32, 32, 1),
        partial(SGD, lr=3e-3, momentum=0.9),
        batch_size=4,
        steps=1000,
        fp16=True,
    ),
}

_digits = cache(Digits)
_momentum = partial(SGD, lr=0.1, momentum=0.9)
WIDER_JOBS = {
    "mlp_adam": Job(_digits, perceptron(64, 64, 10), partial(Adam, lr=2e-3), 32, 600, 0, constant),
    "mlp_sgd": Job(_digits, perceptron(64, 64, 10), partial(SGD, lr=0.1), 32, 600, 0, constant),
    "one_cycle": Job(
        _digits, perceptron(64, 48, 48, 10, norm=nn.BatchNorm1d), _momentum, 32, 500, 0, one_cycle
    ),
    "restarts": Job(
        _digits, perceptron(64, 32, 10, activation=nn.Tanh), _momentum, 16, 600, 0, restarts
    ),
    "autoencoder": Job(
        cache(data.DigitsToCopy),
        perceptron(64, 32, 8, 32, 64, activation=nn.GELU),
        partial(Adam, lr=5e-3),
        32,
        700,
        0,
        constant,
    ),
    "gru": Job(cache(Text), CharacterModel, partial(RMSprop, lr=5e-3), 8, 450, 0, stairs),
    "unshuffled": Job(cache(data.TextInOrder), Transformer, partial(AdamW, lr=3e-3), 8, 700, 30),
    "cancer": Job(
        cache(data.Cancer),
        perceptron(30, 16, 1, activation=nn.Tanh),
        partial(SGD, lr=0.02),
        4,
        600,
        0,
        constant,
    ),
    "friedman": Job(
        cache(data.Friedman), perceptron(10, 32, 32, 1), partial(AdamW, lr=1e-2), 16, 800
    ),
    "heavy_tails": Job(
        cache(data.HeavyTails), perceptron(10, 32, 1), partial(Adam, lr=3e-3), 2, 1200
    ),
}
