"""What watching a healthy DataLoader adds to each fetch: `python -m benchmarks.fetch`.

Short passes with and without autopilot take turns, and the median difference counts. The figures
are processor time, in the loop's process and in the worker together. The samples are 64 numbers
that cost next to nothing to read, so the added share is far higher than on real data.
"""

import random
import time
from statistics import median

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from autopilot.config.loading import load_config
from autopilot.loop.loaders.data_errors import DataErrors

ROUNDS = {0: 61, 1: 9}  # by the number of workers
BATCHES, BATCH = 40, 32
ROWS = torch.zeros(BATCHES * BATCH, 64)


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


def with_readers_clock(samples):
    return default_collate(samples), time.process_time()


def microseconds(dataset: Dataset, workers: int) -> float:
    """The median fetch of one pass."""
    loader = DataLoader(dataset, BATCH, num_workers=workers, collate_fn=with_readers_clock)
    clocks = [time.process_time() + workers * readers for _, readers in loader]
    return float(np.median(np.diff(clocks))) * 1e6


def compare(dataset: Dataset, workers: int) -> tuple[float, float]:
    """A bare fetch, and what watching adds to it."""
    config, bare, added = load_config(None), [], []
    for _ in range(ROUNDS[workers]):
        bare.append(microseconds(dataset, workers))
        watch = DataErrors(lambda: config)  # as a run has, without the time to open one
        added.append(microseconds(dataset, workers) - bare[-1])
        watch.close()
    return median(bare), median(added)


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'data set':12}{'workers':>8}{'bare, µs':>10}{'added, µs':>11}")
    for workers in (0, 1):
        for dataset in (Plain(), Augmented(), Stream()):
            bare, added = compare(dataset, workers)
            print(f"{type(dataset).__name__:12}{workers:8}{bare:10.0f}{added:11.0f}")


if __name__ == "__main__":
    main()
