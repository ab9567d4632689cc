from pathlib import Path

import pytest
import torch

from autopilot.training import snapshot_store
from autopilot.training.snapshot_store import SnapshotInterval, SnapshotStore


def state(value):
    return {"weights": {"w": torch.full((250,), float(value))}}  # 1,000 bytes


def test_a_new_snapshot_is_written_into_the_buffers_of_the_one_it_replaces():
    store = SnapshotStore(10_000, Path("held"), pytest.fail)
    store.put(1, state(1))
    address = store.get(1)["weights"]["w"].data_ptr()
    store.retain([])
    store.put(2, state(2))
    reused = store.get(2)["weights"]["w"]
    assert reused.data_ptr() == address and reused[0] == 2


def test_what_the_budget_cannot_hold_goes_to_disk():
    store = SnapshotStore(2500, Path("held"), pytest.fail)
    for step in range(4):
        store.put(step, state(step))
    assert store.bytes_in_memory == 2000 and len(list(Path("held").iterdir())) == 2
    assert [store.get(step)["weights"]["w"][0] for step in store.steps] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("fixed", "size", "step", "interval"),
    [
        (None, 1 << 30, 100, 600),
        (None, 1 << 20, 100, 25),
        (None, 1 << 20, 10**6, 200),
        (7, 1 << 30, 1, 7),
    ],
)
def test_snapshots_of_a_large_state_are_spaced_by_their_cost(
    fixed, size, step, interval, monkeypatch
):
    pace = SnapshotInterval(fixed)
    with monkeypatch.context() as patch:
        patch.setattr(snapshot_store.time, "perf_counter", iter([0.0, 2.0]).__next__)
        pace.start()
        pace.stop(size)
    assert pace.interval(step, step_seconds=1.0) == interval
