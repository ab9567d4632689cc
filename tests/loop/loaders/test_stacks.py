"""The loader's seam under the trainers, on several ranks, and under `autopilot run`."""

from math import inf

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from autopilot import journal
from autopilot.records import Decision
from tests import toy
from tests.distributed import cluster
from tests.integrations import kit
from tests.integrations.script import launch
from tests.loop.loaders import rows
from tests.loop.loaders.rows import Mapped, Rows, found


class Records(Rows):
    def __getitem__(self, index):
        x, y, _ = super().__getitem__(index)
        return {"x": x, "labels": y % 2}


@pytest.mark.parametrize("framework", [kit.Lightning, kit.Transformers, kit.Accelerate])
def test_under_a_framework_each_bad_sample_is_named_once(framework):
    faults = {0: ("raise", inf), 30: ("raise", 1), 121: ("nan", inf)}
    callback = framework.Callback(kit.QUIET)
    framework().train(kit.Job(steps=28, accumulate=2, data=Records(faults, 208)), callback)
    decisions = callback.pilot.decisions
    assert sorted(found(decisions)) == [
        ("not_finite", [121], "leave_out"),
        ("passing", [30], "retry"),
        ("unreadable", [0], "leave_out"),
    ]
    assert sum(decision.detector == "nan" for decision in decisions) == 1
    assert toy.verified(callback.pilot)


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


SCRIPT = """
from math import inf
from tests.loop.loaders import rows

rows.bare(rows.Rows({0: ("raise", inf), 3: ("kill", 1)}), workers=1, shuffle=False)
"""


def test_under_autopilot_run_a_failure_before_the_first_update_is_journalled(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = launch.python(*launch.RUN, "--run-dir", "run", "train.py")
    assert done.returncode == 0, done.stderr
    (run,) = launch.journals("run")
    assert [action for *_, action in found(run.decisions)] == ["replace_workers", "leave_out"]
    assert len(run.steps) == 13
