"""An uncaught error leaves the weights and a checkpoint, and the verdict says where it struck."""

import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import autopilot
from autopilot.loop import exit_status, late_errors
from autopilot.records import Note
from autopilot.views.overview import read_overview
from tests import toy
from tests.distributed import cluster
from tests.survival import job, launch
from tests.survival.launch import assert_same_bits, checkpoints, ending, records, verified


def setup(**config):
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    pilot = autopilot.wrap(model, optimizer, config=toy.QUIET | config, run_dir="run")
    return pilot, model, optimizer


def last():
    return torch.load("run/last.pt", weights_only=True)


def crash():
    return [note.crash for note in records("run", Note) if note.crash][-1]


@pytest.mark.parametrize("error", [KeyError("typo"), KeyboardInterrupt(), SystemExit(3)])
def test_the_weights_of_the_last_update_are_saved(error):
    pilot, model, optimizer = setup()
    with pytest.raises(type(error)) as raised, pilot:
        toy.train(pilot, model, optimizer, 7)
        trained = toy.weights(model)
        model(toy.batch(8)[0])  # which moves BatchNorm's statistics
        line = sys._getframe().f_lineno + 1
        raise error
    assert raised.value is error and toy.verified(pilot)
    assert toy.same(last(), trained) and checkpoints("run") == [7]
    assert crash()["line"].startswith(f"{__file__}:{line} ")
    verdict = pilot.summary().verdict
    assert f"{__file__}:{line}" in verdict.reason and "last.pt" in verdict.weights


@pytest.mark.parametrize("fault", ["nan", "half an update", "half a managed update"])
def test_a_state_that_is_not_sound_gives_way_to_a_snapshot(fault):
    pilot, model, optimizer = setup(snapshots={"every_steps": 5, "trust_after": 1})
    with pytest.raises(RuntimeError), pilot:
        toy.train(pilot, model, optimizer, 5)
        sound = toy.weights(model)
        toy.train(pilot, model, optimizer, 2, first=6)
        if fault == "nan":
            model[0].weight.data[0, 0] = torch.nan
            raise RuntimeError
        optimizer.state[model[4].bias]["exp_avg"] = torch.zeros(7)  # the last to be updated
        toy.train(pilot, model, optimizer, 1, style="step" if "managed" in fault else "own")
    assert toy.same(last(), sound) and crash()["snapshot_step"] == 5 and not checkpoints("run")


@pytest.mark.parametrize(
    ("config", "has_weights"),
    [
        ({"snapshots": {"disk_mb": 0.0001}}, False),
        ({"snapshots": {"disk_mb": 0.003}}, True),
        ({"checkpoint": False}, True),
    ],
)
def test_the_budget_and_the_config_hold(config, has_weights):
    pilot, model, optimizer = setup(**config)
    with pytest.raises(KeyError), pilot:
        toy.train(pilot, model, optimizer, 3)
        raise KeyError
    assert Path("run/last.pt").exists() == has_weights and not checkpoints("run")


def collate_badly(samples):
    raise KeyError("label")


def test_a_workers_error_is_given_with_its_own_line():
    pilot, model, optimizer = setup()
    loader = DataLoader(range(4), num_workers=1, collate_fn=collate_badly)
    with pytest.raises(KeyError), pilot:
        toy.train(pilot, model, optimizer, 3)
        list(loader)
    assert crash()["error"].startswith("KeyError: 'label'")
    assert crash()["line"].endswith(collate_badly.__name__)


def test_a_dropped_connection_is_not_taken_for_a_lost_rank():
    pilot, model, optimizer = setup()
    toy.train(pilot, model, optimizer, 3)
    pilot.close(error := RuntimeError("shard 7: Connection reset by peer"))
    assert crash()["error"] == f"RuntimeError: {error}"


def test_a_checkpoint_that_the_script_calls_last_is_not_overwritten():
    pilot, model, optimizer = setup()
    with pytest.raises(KeyError), pilot:
        toy.train(pilot, model, optimizer, 3)
        torch.save({"epoch": 1}, "run/last.pt")
        raise KeyError
    assert last() == {"epoch": 1}
    assert toy.same(torch.load("run/last-autopilot.pt"), toy.weights(model))


@pytest.mark.parametrize("nested", [False, True])
def test_the_scripts_own_best_weights_are_not_overwritten(nested):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with autopilot.wrap(model, optimizer, config=toy.QUIET, run_dir="run", resume=True) as pilot:
        torch.save({"model": model.state_dict()} if nested else model.state_dict(), "run/best.pt")
        own = Path("run/best.pt").read_bytes()
        toy.train(pilot, model, optimizer, 3)
        pilot.observe(val_loss=1.0)
    assert Path("run/best.pt").read_bytes() == own
    assert toy.same(torch.load("run/best-autopilot.pt"), toy.weights(model))


def train_by_epochs(run_dir, per, fail=None):
    model = toy.network(batch_norm=True, dropout=0.2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(TensorDataset(*toy.batch(0, 64)), 16, shuffle=True)
    options = {"config": toy.QUIET, "run_dir": run_dir, "resume": True}

    def reach(place):
        if (place, pilot.steps) == fail:
            raise job.CrashError

    with autopilot.wrap(model, optimizer, scheduler, **options) as pilot:
        for _ in range(pilot.epoch, 3):
            for batch in pilot.batches(loader):
                optimizer.zero_grad()
                toy.loss_of(model)(batch).backward()
                reach("backward")
                optimizer.step()
                reach("update")
                if per == "step":
                    scheduler.step()
            reach("validation")
            if per == "epoch":
                scheduler.step()
            reach("saving")
    return model.state_dict()


@pytest.mark.parametrize("per", ["step", "epoch"])
@pytest.mark.parametrize(
    "fail", [("backward", 4), ("backward", 6), ("update", 6), ("validation", 8), ("saving", 8)]
)
def test_a_resume_from_the_error_keeps_the_bits(per, fail):
    with pytest.raises(job.CrashError):
        train_by_epochs("run", per, fail)
    assert checkpoints("run") == [fail[1]]
    expected = train_by_epochs("undisturbed", per)
    assert_same_bits(train_by_epochs("run", per), expected)
    assert_same_bits(last(), expected)
    verified("run")


@pytest.mark.parametrize("keeps_optimizer", [True, False])
def test_an_error_after_the_run_has_closed_saves_it_too(keeps_optimizer, monkeypatch):
    pilot, model, optimizer = setup()
    with pilot:
        toy.train(pilot, model, optimizer, 4)
    if not keeps_optimizer:
        del optimizer
        gc.collect()
    assert not Path("run/last.pt").exists()
    monkeypatch.setattr(exit_status, "process_error", lambda: NameError("modle"))
    late_errors._at_exit()
    assert toy.same(last(), toy.weights(model)) and checkpoints("run") == [4] * keeps_optimizer
    assert read_overview(Path("run")).status == "failed" and "modle" in ending("run").message
    verified("run")


def fails(kind, how):
    one = cluster.Job(kind)

    def before(step, x, y):
        if step == 8 and how == "killed" and one.rank:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 8 and (how == "all" or (how == "one" and one.rank)):
            raise KeyError("typo")

    with one.wrap("run"):
        one.train(7)
        torch.save(one.weights(), f"trained-{one.rank}.pt")
        one.train(9, before)


@pytest.mark.parametrize("how", ["killed", "one"])
def test_a_rank_saves_without_the_others(how):
    assert 0 not in cluster.run(2, fails, "ddp", how)
    assert_same_bits(
        {name: last()[name] for name in torch.load("trained-0.pt")}, torch.load("trained-0.pt")
    )
    assert checkpoints("run") == [7] and ending("run").status == "failed"
    if how == "one":
        assert (crash()["rank"], crash()["error"]) == (1, "KeyError: 'typo'")
    launch.verified("run")


def test_ranks_that_fail_together_save_their_shards():
    assert cluster.run(2, fails, "fsdp", "all") == [1, 1]
    assert Path("run/last-sharded").is_dir() and checkpoints("run") == [7]
