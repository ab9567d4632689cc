"""What watching a healthy DataLoader adds to each fetch: `python -m benchmarks.fetch`.

Passes with and without an open run take turns, and each figure is the fastest pass. The samples are
64 numbers that cost next to nothing to read, so the share is far higher than on real data.
"""

import random
import tempfile
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import autopilot

ROUNDS, BATCHES, BATCH = 9, 150, 32
ROWS = torch.zeros(BATCHES * BATCH, 64)
CONFIG = {"progress": "off", "tracker": "none", "report": False}


class Plain(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


class Augmented(Plain):
    """It draws from all three global generators, whose states must then be kept."""

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(()) * random.random() * np.random.rand()


class Stream(IterableDataset):
    def __iter__(self):
        return (ROWS[index] for index in range(len(ROWS)))


def microseconds(loader: DataLoader) -> float:
    """For each fetch but the first, which waits for any workers to start."""
    batches = iter(loader)
    next(batches)
    began = time.perf_counter()
    for _ in range(BATCHES - 1):
        next(batches)
    return (time.perf_counter() - began) / (BATCHES - 1) * 1e6


def compare(dataset: Dataset, workers: int) -> tuple[float, float]:
    model, bare, watched = torch.nn.Linear(1, 1), [], []
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(ROUNDS):
        bare.append(microseconds(DataLoader(dataset, BATCH, num_workers=workers)))
        with (
            tempfile.TemporaryDirectory() as folder,
            autopilot.wrap(model, optimizer, config=CONFIG, run_dir=folder),
        ):
            watched.append(microseconds(DataLoader(dataset, BATCH, num_workers=workers)))
    return min(bare), min(watched)


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'data set':12}{'workers':>8}{'bare, µs':>10}{'added, µs':>11}")
    for workers in (0, 1):
        for dataset in (Plain(), Augmented(), Stream()):
            bare, watched = compare(dataset, workers)
            print(f"{type(dataset).__name__:12}{workers:8}{bare:10.0f}{watched - bare:11.0f}")


if __name__ == "__main__":
    main()
