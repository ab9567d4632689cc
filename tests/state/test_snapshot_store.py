import os
import shutil
import types
import weakref
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot.config.model import Snapshots
from autopilot.state import snapshot_plan
from autopilot.state.host_memory import HostBudget, HostBuffer
from autopilot.state.snapshot_plan import SnapshotSchedule, protection_line
from autopilot.state.snapshot_store import SnapshotStore
from tests import toy

SIZE = 1024


def state(value):
    return {"weights": {"w": torch.full((SIZE // 4,), float(value))}}


def new_store(memory, disk=10**6, warn=pytest.fail):
    return SnapshotStore(HostBudget(memory), disk, Path("held"), warn)


def values(store):
    return [store.get(step)["weights"]["w"][0] for step in store.steps]


def test_a_new_snapshot_is_written_into_the_buffers_of_the_one_it_replaces():
    store = new_store(10 * SIZE)
    with torch.inference_mode():
        store.put(1, state(1))
    address = store.get(1)["weights"]["w"].data_ptr()
    store.retain([])
    store.put(2, state(2))
    reused = store.get(2)["weights"]["w"]
    assert reused.data_ptr() == address and reused[0] == 2


@pytest.mark.parametrize(("limit", "alive"), [(100, [4, 8]), (10, [8])])
def test_spares_go_once_they_are_outgrown_or_in_the_way(limit, alive):
    budget, buffers = HostBudget(limit * SIZE), weakref.WeakSet()
    for size in (1, 2, 4, 8):
        buffers.add(buffer := budget.take(size * SIZE))
        budget.give_back(buffer)
    assert sorted(buffer.size // SIZE for buffer in buffers) == alive


def test_what_the_budget_cannot_hold_goes_to_disk():
    store = new_store(2.5 * SIZE)
    for step in range(4):
        store.put(step, state(step))
    assert store.memory.lent == 2 * SIZE and len(list(Path("held").iterdir())) == 2
    assert values(store) == [0, 1, 2, 3]


@pytest.mark.parametrize(("memory", "disk", "kept"), [(2, 0, [3, 4]), (1, 0, [4]), (0, 5, [3, 4])])
def test_where_nothing_has_room_the_oldest_make_way(memory, disk, kept):
    said = []
    store = new_store(memory * SIZE, disk * SIZE * 1.2, said.append)
    for step in range(5):
        store.put(step, state(step))
    assert values(store) == kept and "fewer snapshots" in said[0]
    assert sum(path.stat().st_size for path in Path().glob("held/*")) <= store.disk_limit


def test_a_temporary_copy_keeps_to_the_budgets_and_pushes_nothing_out():
    store = new_store(SIZE, 3 * SIZE)
    store.put(1, state(1))
    with store.temporary_copy(state(2)) as copy:
        assert copy["weights"]["w"][0] == 2 and store.memory.lent == SIZE
    assert not list(Path("held").iterdir())
    store.disk_limit = 0
    with pytest.raises(OSError, match="has room"), store.temporary_copy(state(2)):
        pass
    assert values(store) == [1]


def test_the_best_weights_never_push_out_the_last_snapshot():
    said = []
    store = new_store(SIZE, 0, said.append)
    store.put(1, state(1))
    store.put("best", state(2))
    assert values(store) == [1] and "best" not in store and "has room" in said[0]


@pytest.mark.parametrize(
    ("fixed", "size", "step", "seconds", "interval"),
    [
        (None, 1 << 30, 100, 2, 600),
        (None, 1 << 30, 100, 20, 1000),
        (None, 1 << 30, 100, 100, 3000),
        (None, 1 << 20, 100, 2, 25),
        (None, 1 << 20, 10**6, 2, 200),
        (7, 1 << 30, 1, 2, 7),
    ],
)
def test_snapshots_of_a_large_state_are_spaced_by_their_cost(fixed, size, step, seconds, interval):
    pace = SnapshotSchedule(fixed)
    pace.note_cost(seconds, size, on_disk=False)
    assert pace.interval(step, step_seconds=1.0) == interval


def test_snapshots_of_very_many_tiny_tensors_are_spaced_by_their_cost_too():
    pace = SnapshotSchedule(None)
    pace.note_cost(1, 1 << 20, on_disk=False, tensors=80_000)
    assert pace.interval(100, step_seconds=1.0) == 300


def test_snapshots_that_go_to_disk_count_at_their_own_cost():
    pace = SnapshotSchedule(None)
    for seconds, on_disk in ((1, False), (5, True), (3, True), (1, False)):
        pace.note_cost(seconds, 1 << 30, on_disk)
    assert pace.interval(100, step_seconds=1.0) == 600


def new_job(**config):
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    config = toy.QUIET | {"policies": [{"when": "nan", "do": "rollback"}]} | config
    return model, optimizer, autopilot.wrap(model, optimizer, config=config)


def train(pilot, model, until, before=None):
    for step in pilot.batches(range(pilot.steps + 1, until + 1)):
        if before:
            before(step, None, None)
        pilot.step(toy.loss_of(model), toy.batch(step))


def test_one_budget_covers_snapshots_the_best_a_trial_and_checkpoints(monkeypatch):
    alive, peaks, create = {}, [], HostBuffer.__init__

    def counted(buffer, size, *args):
        create(buffer, size, *args)
        alive[id(buffer)] = size
        peaks.append(sum(alive.values()))

    monkeypatch.setattr(HostBuffer, "__init__", counted)
    monkeypatch.setattr(HostBuffer, "__del__", lambda b: alive.pop(id(b), 0), raising=False)
    budget = 15_000  # for copies, which get half of so small a `memory_mb`
    when = {"metric": "loss", "above": -1, "after_step": 10}
    model, _, pilot = new_job(
        snapshots={"every_steps": 2, "trust_after": 1, "memory_mb": 2 * budget / 2**20},
        checkpoint={"every_steps": 3},
        policies=[{"when": when, "do": [{"scale_lr": 2}], "trial": 50, "limit": 1}],
    )
    with pilot:
        for until in range(4, 21, 4):
            train(pilot, model, until)
            pilot.observe(val_loss=1 / until)
        assert list(pilot.run_dir.glob("snapshots/*/*.pt"))
    assert budget / 2 < max(peaks) <= budget and not alive
    assert toy.warnings(pilot) == []


def test_the_first_snapshot_of_a_large_state_is_copied_once(monkeypatch):
    keys, put = [], SnapshotStore.put
    monkeypatch.setattr(snapshot_plan, "SMALL_BYTES", 0)
    monkeypatch.setattr(SnapshotStore, "put", lambda s, key, t: (keys.append(key), put(s, key, t)))
    model, _, pilot = new_job()
    model.load_state_dict(loaded := toy.weights(toy.network(seed=1, batch_norm=True)))
    with pilot:
        train(pilot, model, 3, toy.poison(model, 3))
    assert keys == [0] and torch.equal(model[0].weight, loaded["0.weight"])


@pytest.mark.parametrize(
    "room",
    [{}, {"memory_mb": 0}, {"memory_mb": 0, "disk_mb": 0}],
    ids=["in memory", "linked to its files", "in its files"],
)
def test_a_rollback_uses_a_checkpoint_that_is_newer_than_the_snapshots(room, monkeypatch):
    monkeypatch.setattr(SnapshotSchedule, "interval", lambda *_: 1000)
    model, optimizer, pilot = new_job(snapshots=room, checkpoint={"every_steps": 40})
    with pilot:
        train(pilot, model, 40)
        then = toy.weights(model), optimizer.state[model[0].weight]["exp_avg"].clone()
        train(pilot, model, 54)
        assert not list(pilot.run_dir.glob("snapshots/*/40.pt"))
        if room == {"memory_mb": 0}:
            shutil.rmtree(pilot.run_dir / "checkpoints")
        train(pilot, model, 55, toy.poison(model, 55))
    assert [d.restored_step for d in pilot.decisions] == [40]
    assert toy.same(toy.weights(model), then[0])
    assert torch.equal(optimizer.state[model[0].weight]["exp_avg"], then[1])
    assert toy.verified(pilot)


def test_a_checkpoint_does_not_stand_in_for_weights_that_have_changed_since(monkeypatch):
    monkeypatch.setattr(SnapshotSchedule, "interval", lambda *_: 1000)
    model, _, pilot = new_job(snapshots={"memory_mb": 0}, checkpoint={"every_steps": 40})
    with pilot:
        train(pilot, model, 40)
        model[0].weight.data[0, 0] += 1e-3
        then = [parameter.detach().clone() for parameter in model.parameters()]
        train(pilot, model, 55, toy.poison(model, 55))
    assert [d.restored_step for d in pilot.decisions] == [40]
    assert all(map(torch.equal, model.parameters(), then))


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("actions", [["rollback"], ["rollback", "stop"]])
def test_a_snapshot_that_cannot_be_read_falls_back_to_the_next(damage, actions):
    snapshots = {"memory_mb": 0, "every_steps": 5, "trust_after": 1}
    model, _, pilot = new_job(snapshots=snapshots, policies=[{"when": "nan", "do": actions}])
    with pilot:
        train(pilot, model, 5)
        then = toy.weights(model)
        train(pilot, model, 18)
        for step in (10, 15):
            damage(pilot.run_dir / f"snapshots/rank-0/{step}.pt")
        train(pilot, model, 19, toy.poison(model, 19))
        assert toy.same(toy.weights(model), then)
        assert pilot.should_stop == ("stop" in actions)
    *_, last = pilot.decisions
    assert [d.restored_step for d in pilot.decisions] == [15, 10, 5]
    assert "step 10 could not be read" in last.message and last.actions == actions
    assert pilot.summary().restored_step == 5 and toy.verified(pilot)


def test_with_room_for_one_snapshot_a_rollback_goes_to_it():
    model, _, pilot = new_job(snapshots={"memory_mb": 12_000 / 2**20, "disk_mb": 0})
    with pilot:
        train(pilot, model, 55, toy.poison(model, 55))
    assert [d.restored_step for d in pilot.decisions] == [50] and toy.verified(pilot)


@pytest.mark.parametrize(("memory_mb", "room"), [(40, 20), (64, 32), (900, 836)])
def test_part_of_the_budget_is_set_aside_for_autopilot_itself(memory_mb, room):
    with new_job(snapshots={"memory_mb": memory_mb})[2] as pilot:
        assert pilot.updates.snapshots.store.limits[0] == room * 2**20


def test_the_banner_says_what_snapshots_cost_and_how_far_back_they_go(capfd):
    with new_job(progress="plain", snapshots={"memory_mb": 0.02, "disk_mb": 1})[2]:
        pass
    said = " ".join(capfd.readouterr().err.split())
    assert "kB: 2 in memory (room for 10 kB) and 2 on disk (room for 1 MB)" in said
    assert "loses up to 210 steps" in said


@pytest.mark.parametrize(("megabytes", "is_said"), [(20, False), (30, True)])
def test_snapshots_get_a_line_only_if_they_take_much_of_their_budget(megabytes, is_said):
    store = types.SimpleNamespace(limits=(1000 * 2**20, 0), is_shared=False)
    assert bool(protection_line(store, Snapshots(), megabytes * 2**20)) == is_said
