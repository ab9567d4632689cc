"""Run in a process of their own: in the test runner's, freed memory would absorb the leaks."""

from pathlib import Path

import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.journal.verify import replay
from autopilot.loop import memory
from tests import toy
from tests.survival import launch

ITEMS = 400
ITEM_FLOATS = 1 << 17  # half a megabyte


class Hoarding(torch.utils.data.Dataset):
    def __init__(self):
        self.held = []

    def __len__(self):
        return ITEMS

    def __getitem__(self, index):
        self.held.append(torch.ones(ITEM_FLOATS))
        return toy.batch(index)


class Reading(Hoarding):
    def __init__(self):
        self.held = torch.ones(ITEMS, ITEM_FLOATS)

    def __getitem__(self, index):
        self.held[index].sum()
        return toy.batch(index)


class Dirtying(Reading):
    """Writes to its parent's pages, as the reference counts of Python objects do."""

    def __getitem__(self, index):
        self.held[index] += 1
        return toy.batch(index)


def train(dataset):
    memory._SHARED_TIME_SHARE = 1.0  # the run is over in a second
    model = toy.network()
    loader = torch.utils.data.DataLoader(
        dataset(), batch_size=None, num_workers=1, multiprocessing_context="fork"
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with autopilot.wrap(model, optimizer, config=toy.QUIET, run_dir="run") as pilot:
        for batch in pilot.batches(loader):
            pilot.step(toy.loss_of(model), batch)


def leaks(dataset):
    assert launch.run(train, dataset) == 0
    result = replay(journal.read(Path("run")))
    assert result.verified
    return [decision for decision in result.decisions if decision.detector == "memory_growth"]


@pytest.mark.parametrize("dataset", [Hoarding, Dirtying])
def test_a_leak_in_a_loader_worker_is_found(dataset):
    leak = leaks(dataset)[0]
    assert leak.evidence["bytes_per_step"] == pytest.approx(4 * ITEM_FLOATS, rel=0.25)
    assert "Loader workers" in leak.advice[1]


def test_a_worker_that_only_reads_its_parents_memory_is_no_leak():
    assert leaks(Reading) == []
