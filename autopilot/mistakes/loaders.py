"""What the script's DataLoaders say about its batches."""

import contextlib
import gc
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from autopilot.state.live_objects import live_instances


def live_loaders() -> list[DataLoader[Any]]:
    """The loaders that the script still holds. The search is slow, so ask only on a suspicion."""
    gc.collect()
    return live_instances(DataLoader)


def batch_sizes() -> list[tuple[int | None, bool]]:
    """The size of each loader's batches, and whether it draws their samples at random."""
    held = [(batch_size(loader), not reads_in_order(loader)) for loader in live_loaders()]
    # Of a loader that is made in the `for` line, only the sampler lives on.
    lone = [vars(one) for one in live_instances(BatchSampler)]
    return held + [(v.get("batch_size"), isinstance(v.get("sampler"), RandomSampler)) for v in lone]


def batch_size(loader: DataLoader[Any]) -> int | None:
    return getattr(vars(loader).get("batch_sampler"), "batch_size", None)  # it may be half built


def sampler(loader: DataLoader[Any]) -> Any:
    return getattr(loader.batch_sampler, "sampler", None)


def reads_in_order(loader: DataLoader[Any]) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return True
    own = sampler(loader)
    return isinstance(own, SequentialSampler) or getattr(own, "shuffle", None) is False


def stored_labels(loader: DataLoader[Any]) -> list[torch.Tensor]:
    """The columns that may be a data set's labels, where they can be read without loading it."""
    held = getattr(loader.dataset, "__dict__", {})
    found = []
    for column in (*held.get("tensors", ()), held.get("targets"), held.get("labels")):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            found.append(torch.as_tensor(column).squeeze())
    return [column for column in found if column.ndim == 1]
