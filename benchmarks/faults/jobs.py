"""Four training recipes, each a second or two of one CPU core."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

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


def perceptron() -> nn.Module:
    return nn.Sequential(
        nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )


@dataclass(frozen=True)
class Job:
    data: Callable[[], Data]
    model: Callable[[], nn.Module]
    optimizer: Callable[..., Optimizer]
    batch_size: int
    steps: int
    warm_up: int = 0
    cosine: bool = True
    fp16: bool = False

    def schedule(self, updates: int) -> float:
        """The share of the peak rate to use after this many updates."""
        if updates < self.warm_up:
            return (updates + 1) / self.warm_up
        progress = (updates - self.warm_up) / (self.steps - self.warm_up)
        return (1 + math.cos(math.pi * progress)) / 2 if self.cosine else 1.0


JOBS = {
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
        cosine=False,
    ),
    "lstm": Job(
        cache(Digits), Recurrent, partial(AdamW, lr=1e-2), batch_size=32, steps=600, warm_up=40
    ),
    "regression": Job(
        cache(Diabetes),
        perceptron,
        partial(SGD, lr=3e-3, momentum=0.9),
        batch_size=4,
        steps=1000,
        fp16=True,
    ),
}
