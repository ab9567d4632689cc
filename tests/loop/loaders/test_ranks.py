"""The loader's seam on several ranks, which import this file, so it imports no trainer."""

from math import inf

from torch.utils.data import DataLoader, DistributedSampler

from autopilot import journal
from autopilot.records import Decision
from tests import toy
from tests.distributed import cluster
from tests.loop.loaders import rows
from tests.loop.loaders.rows import Mapped, Rows, found


def on_two_ranks():
    job = cluster.Job("ddp")
    faults = {1: ("raise", inf), 121: ("nan", inf), 203: ("kill", 1), 399: ("raise", inf)}
    dataset = Rows(faults, 400)
    sampler = DistributedSampler(dataset, shuffle=False)
    loaders = [rows.loader_of(dataset, workers=1, sampler=sampler, batch_size=25)] * 2
    loaders.append(DataLoader(Mapped({40: ("raise", inf)} if job.rank else {}, size=50), 8))
    sizes = []
    with job.wrap("run") as pilot:
        for loader in loaders:
            for x, y, _ in loader:
                sizes.append(len(x))
                job.optimizer.zero_grad()
                job.loss_fn((x, y)).backward()
                job.optimizer.step()
        assert cluster.gather(sizes) == [sizes] * 2
        assert cluster.gather(found(pilot.decisions)) == [found(pilot.decisions)] * 2
    if job.rank == 0:
        assert toy.verified(pilot)


def test_ranks_stay_in_step_and_the_journal_has_the_other_ranks_faults():
    assert cluster.run(2, on_two_ranks) == [0, 0]
    decisions = [one for one in journal.read("run") if isinstance(one, Decision)]
    named = [
        (d.evidence["rank"], *d.evidence["indices"]) for d in decisions if "leave_out" in d.actions
    ]
    assert named == [(1, 1), (1, 121), (1, 399), (1, 40)]
    assert sum(d.actions == ["replace_workers"] for d in decisions) == 1
