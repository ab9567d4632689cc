"""Real data that needs no download, and the ways in which each kind goes bad."""

import argparse
import inspect
from abc import ABC, abstractmethod
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from benchmarks.faults import cache

Batch = tuple[Tensor, ...]
Rows = int | slice


def take(batch: Batch, rows: Tensor | slice) -> Batch:
    return tuple(column[rows].clone() for column in batch)


def bundled() -> dict[str, Batch]:
    """scikit-learn's data sets. They are cached, because importing it takes longer than a job."""
    from sklearn import datasets

    sets = {
        "digits": datasets.load_digits(return_X_y=True),
        "diabetes": datasets.load_diabetes(return_X_y=True),
        "cancer": datasets.load_breast_cancer(return_X_y=True),
        "friedman": datasets.make_friedman1(4000, noise=1.0, random_state=0),
    }
    return {name: tuple(torch.tensor(part).float() for part in sets[name]) for name in sets}


class Data(ABC):
    """A training set, a validation set, and the loss that a model has on them."""

    train: Batch
    validation: Batch
    shuffled = True

    def split(self, columns: Batch, train: int, validation: int) -> None:
        order = torch.randperm(len(columns[0]), generator=Generator().manual_seed(0))
        self.train = take(columns, order[:train])
        self.validation = take(columns, order[train : train + validation])

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor: ...

    @abstractmethod
    def make_outlier(self, batch: Batch) -> None:
        """Make the batch finite, but unlike any other."""

    @abstractmethod
    def scarce(self, random: Generator) -> Batch:
        """A training set that a model can learn by heart."""

    def spoil(self, batch: Batch, rows: Rows) -> None:
        """Make the rows' loss NaN. By default, with a missing value among the inputs."""
        batch[0].flatten(1)[rows, 3] = torch.nan

    def sample(self, rows: int, random: Generator) -> Batch:
        return take(self.train, torch.randperm(len(self.train[0]), generator=random)[:rows])


class Digits(Data):
    """Handwritten digits of 8 by 8 pixels, to classify."""

    def __init__(self) -> None:
        pixels, labels = cache.tensors(bundled)["digits"]
        self.split((pixels.view(-1, 8, 8) / 16, labels.long()), train=1440, validation=357)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def make_outlier(self, batch: Batch) -> None:
        """16-bit pixels that were never normalised, with the labels out of line."""
        batch[0].mul_(65535)
        batch[1].copy_(batch[1].roll(1))

    def scarce(self, random: Generator) -> Batch:
        """160 images, 40% of them labelled at random."""
        images, labels = self.sample(160, random)
        labels[:64] = torch.randint(10, (64,), generator=random)
        return images, labels


class DigitsToCopy(Digits):
    """The digits as an autoencoder's data."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(batch[0]), batch[0].flatten(1))


class Text(Data):
    """Python's reference manual, as windows of characters with a loss mask."""

    context = 16
    vocabulary = 128

    def __init__(self) -> None:
        text = " ".join(self.corpus().split())
        characters = torch.tensor(list(text.encode("ascii", "ignore")))
        windows = characters.unfold(0, self.context + 1, self.context + 1)
        columns = windows[:, :-1], windows[:, 1:], torch.ones(len(windows), self.context)
        self.split(columns, train=1600, validation=128)

    def corpus(self) -> str:
        return " ".join(topics[name] for name in sorted(topics))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs, targets, mask = batch
        losses = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="none")
        return ((losses.view_as(mask) * mask).sum(1) / mask.sum(1)).mean()

    def spoil(self, batch: Batch, rows: Rows) -> None:
        """An empty document: its mean over no tokens is 0/0."""
        batch[2][rows] = 0

    def make_outlier(self, batch: Batch) -> None:
        """A file of zero bytes."""
        batch[0].zero_()
        batch[1].zero_()

    def scarce(self, random: Generator) -> Batch:
        return self.sample(96, random)


class SourceCode(Text):
    """A module of Python's standard library, as a second corpus."""

    def corpus(self) -> str:
        return inspect.getsource(argparse)


class TextInOrder(Text):
    """The whole manual as it is laid out, so that prose, code and tables come in stretches."""

    shuffled = False

    def __init__(self) -> None:
        text = "".join(topics[name] for name in sorted(topics))
        characters = torch.tensor(list(text.encode("ascii", "ignore")))
        windows = characters.unfold(0, self.context + 1, self.context + 1)
        self.train = windows[:, :-1], windows[:, 1:], torch.ones(len(windows), self.context)
        self.validation = take(self.train, slice(None, None, 200))


class Diabetes(Data):
    """A small, noisy regression on medical records."""

    def __init__(self) -> None:
        raw = cache.tensors(bundled)["diabetes"]
        standardised = tuple((part - part.mean(0)) / part.std(0) for part in raw)
        self.split(standardised, train=320, validation=122)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(batch[0]).squeeze(1), batch[1])

    def make_outlier(self, batch: Batch) -> None:
        """Targets in the wrong unit."""
        batch[1].mul_(1000)

    def scarce(self, random: Generator) -> Batch:
        return self.sample(32, random)


class Friedman(Diabetes):
    """A made-up regression whose targets are far from zero."""

    def __init__(self) -> None:
        self.split(cache.tensors(bundled)["friedman"], 3500, 500)


class HeavyTails(Diabetes):
    """A made-up regression with Student's t noise, of three degrees of freedom."""

    def __init__(self) -> None:
        x, noise = torch.randn(6000, 14, generator=Generator().manual_seed(0)).split((10, 4), 1)
        error = noise[:, 0] / noise[:, 1:].square().mean(1).sqrt()
        self.split((x, x[:, 0] * x[:, 1] / 2 + x[:, 2] + 0.3 * error), 5000, 1000)


class Cancer(Diabetes):
    """A binary classification of tumours from 30 measurements."""

    def __init__(self) -> None:
        x, y = cache.tensors(bundled)["cancer"]
        self.split(((x - x.mean(0)) / x.std(0), y), train=420, validation=149)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(1), batch[1])

    def make_outlier(self, batch: Batch) -> None:
        batch[0].mul_(1000)
        batch[1].copy_(1 - batch[1])
