"""Data sets with faults, and a loop that records what it is given."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests import toy

X, Y = toy.batch(0, rows=1000)
LOADERS = [DataLoader, StatefulDataLoader]


def happens(name, times):
    """True the first `times` times that any process asks."""
    with Path(f"count-{name}").open("a") as file:
        file.write(".")
        return file.tell() <= times


class Rows(Dataset):
    """Each sample is `(x, y, index)`, with noise from all three global generators.

    `faults` maps an index to `(what, times)`. The fault comes after the draws.
    """

    def __init__(self, faults=None, size=203):
        self.faults, self.size = faults or {}, size

    def __len__(self):
        return self.size

    def noise(self):
        return torch.randn(8) + random.random() + np.random.rand()

    def __getitem__(self, index):
        x = X[index] + 0.01 * self.noise()
        what, times = self.faults.get(index, (None, 0))
        if what and happens(index, times):
            if what == "raise":
                raise OSError(f"no record {index}")
            if what == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if what == "sleep":
                time.sleep(600)
            x = {"nan": x * torch.nan, "zero": x * 0, "short": x[:3]}[what]
        return x, Y[index], index


class InBatches(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Generated(IterableDataset):
    """A stream that is finished once it has raised."""

    def __init__(self, faults=None, size=203):
        self.rows = Rows(faults, size)

    def indices(self):
        info = torch.utils.data.get_worker_info()
        return range(info.id if info else 0, len(self.rows), info.num_workers if info else 1)

    def __iter__(self):
        for index in self.indices():
            yield self.rows[index]


class Mapped(Generated):
    """A stream that can go on after an error."""

    def __iter__(self):
        return map(self.rows.__getitem__, self.indices())


class Resumable(Generated):
    done = 0

    def __iter__(self):
        for index in self.indices()[self.done :]:
            row = self.rows[index]
            self.done += 1
            yield row
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Job:
    """A model with dropout, so that any stray draw changes its weights."""

    def __init__(self):
        self.model = toy.network(dropout=0.1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05)
        random.seed(0)
        np.random.seed(0)
        self.batches = []

    def wrap(self, **config):
        self.pilot = toy.wrap(self.model, self.optimizer, **config)
        return self.pilot

    def update(self, batch):
        x, y, indices = batch
        self.batches.append(indices.tolist())
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(x / x.norm(dim=1, keepdim=True)), y).backward()
        self.optimizer.step()

    def train(self, loader, epochs=1, wrapped=True, **config):
        with self.wrap(**config) if wrapped else contextlib.nullcontext():
            for _ in range(epochs):
                for batch in loader:
                    self.update(batch)
        return self

    def seen(self):
        return [index for batch in self.batches for index in batch]

    def found(self):
        return found(self.pilot.decisions)

    def equals(self, other):
        same_weights = toy.same(toy.weights(self.model), toy.weights(other.model))
        return self.batches == other.batches and same_weights


def found(decisions):
    return [
        (d.evidence["kind"], d.evidence["indices"], *d.actions)
        for d in decisions
        if d.detector == "data_error"
    ]


def loader_of(dataset, kind=DataLoader, workers=0, batch_size=16, **options):
    if not isinstance(dataset, IterableDataset):
        options.setdefault("shuffle", "sampler" not in options)
    if workers:
        options.setdefault("multiprocessing_context", "fork")
    return kind(dataset, batch_size, num_workers=workers, **options)


def bare(dataset, epochs=1, **options):
    job = Job()
    return job.train(loader_of(dataset, **options), epochs, wrapped=False)


def piloted(dataset, epochs=1, config=None, **options):
    job = Job()
    return job.train(loader_of(dataset, **options), epochs, **config or {})
