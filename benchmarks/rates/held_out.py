"""A third of the sweep's jobs, which were not run under autopilot until the rules were settled.

`minilm` downloads all-MiniLM-L6-v2 from Hugging Face, once.
"""

import argparse
import functools
import inspect
import logging
import pathlib
from functools import partial

import torch
from torch import Generator, Tensor, nn
from torch.optim import SGD, Adam, AdamW, NAdam, RAdam

from benchmarks.faults.data import Diabetes, Digits, Friedman, SourceCode, Text
from benchmarks.faults.jobs import (
    CharacterModel,
    Job,
    Transformer,
    constant,
    one_cycle,
    perceptron,
    stairs,
)
from benchmarks.faults.quiet_jobs import pretrained, transformer_weights
from benchmarks.rates.jobs import Teacher, linear

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SNIPPET = 12  # tokens


class Snippets(Digits):
    """A few tokens of one of four modules of the standard library, to tell which."""

    def __init__(self) -> None:
        from transformers import AutoTokenizer

        tokenizer, rows = AutoTokenizer.from_pretrained(MINILM), 500
        texts = (inspect.getsource(module) for module in (argparse, inspect, logging, pathlib))
        tokens = [tokenizer.encode(text, verbose=False)[: rows * SNIPPET] for text in texts]
        labels = torch.arange(4).repeat_interleave(rows)
        self.split((torch.tensor(tokens).view(-1, SNIPPET), labels), train=1600, validation=400)


class MiniLm(nn.Module):
    """The first layer of a pretrained encoder, on its frozen embeddings, with a new head."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).train()
        del self.encoder.encoder.layer[1:]
        self.encoder.embeddings.requires_grad_(False)
        self.head = nn.Linear(384, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(tokens).last_hidden_state.mean(1))
        return logits


class Ratings(Diabetes):
    """Noisy entries of a matrix of rank 4."""

    size = 100

    def __init__(self) -> None:
        random = Generator().manual_seed(0)
        factors = torch.randn(2 * self.size, 4, generator=random)
        pairs = torch.cartesian_prod(torch.arange(self.size), self.size + torch.arange(self.size))
        noise = 0.3 * torch.randn(len(pairs), generator=random)
        self.split((pairs, (factors[pairs].prod(1).sum(1) + noise) / 2), 8000, 1000)


class Factorization(nn.Embedding):
    """A rating as the dot product of a user's vector and an item's."""

    def __init__(self) -> None:
        super().__init__(2 * Ratings.size, 8)
        nn.init.normal_(self.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        return super().forward(pairs).prod(1).sum(1, keepdim=True)


def row_attention() -> nn.Module:
    """torch's own encoder layer, which normalizes after the sum, over an image's rows."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Linear(8, 16), layer, nn.Flatten(), nn.Linear(128, 10))


def group_normalized() -> nn.Module:
    layers = nn.Conv1d(8, 16, 3), nn.GroupNorm(4, 16), nn.GELU(), nn.Conv1d(16, 16, 3), nn.GELU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))


_digits, _teacher, _friedman = map(functools.cache, (Digits, Teacher, Friedman))
_text, _code, _ratings, _snippets = map(functools.cache, (Text, SourceCode, Ratings, Snippets))
_momentum = partial(SGD, momentum=0.9)
_tuned = partial(pretrained, Transformer, transformer_weights)
_deep = perceptron(10, 24, 24, 24, 1, activation=nn.Tanh)
_wide = perceptron(16, 96, 10, norm=nn.BatchNorm1d, activation=nn.LeakyReLU)
HELD_OUT_JOBS = {
    "minilm": Job(_snippets, MiniLm, partial(AdamW, lr=1e-3, fused=True), 8, 200, 10, linear),
    "factorization": Job(_ratings, Factorization, partial(Adam, lr=0.3), 64, 800),
    "elman": Job(
        _text, partial(CharacterModel, nn.RNN), partial(RAdam, lr=3e-2), 8, 400, 0, constant
    ),
    "row_attention": Job(_digits, row_attention, partial(AdamW, lr=3e-2), 16, 400),
    "group_norm": Job(_digits, group_normalized, partial(_momentum, lr=0.03), 16, 500, 30, stairs),
    "deep_tanh": Job(_friedman, _deep, partial(_momentum, lr=3e-3), 16, 1500, 0, linear),
    "batch_norm": Job(_teacher, _wide, partial(NAdam, lr=1e-2), 64, 600, 0, one_cycle),
    "plain_sgd": Job(_teacher, perceptron(16, 64, 10), partial(SGD, lr=0.1), 32, 1000, 0, constant),
    "sgd_transformer": Job(_code, _tuned, partial(_momentum, lr=0.1), 8, 300, 20),
}
