import pytest
import torch

import autopilot
from autopilot.records import Start
from tests import toy
from tests.survival import job
from tests.survival.job import undisturbed
from tests.survival.launch import assert_same_bits, checkpoints, records, verified, warnings


@pytest.mark.parametrize(
    ("loop", "data"),
    [
        ("epochs", "plain"),
        ("epochs", "generator"),
        ("epochs", "workers"),
        ("epochs", "persistent workers"),
        ("epochs", "stream"),
        ("epochs", "stateful"),
        ("epochs", "stateful workers"),
        ("accumulate", "plain"),
        ("while", "generator"),
        ("range", "plain"),
    ],
)
def test_a_run_that_fails_again_and_again_ends_with_the_same_bits(loop, data):
    expected, decisions = undisturbed(loop, data)
    assert [step for step, detector, _ in decisions if detector == "nan"] == list(job.NAN_AT)
    assert loop == "accumulate" or (job.SHORT_FROM, "oom", ["halve_batch"]) in decisions
    # At an epoch's last batch, with a decision since the checkpoint, and between two rollbacks.
    for step in (14, 20, 34):
        job.crash("run", step, loop=loop, data=data)
    assert_same_bits(job.train("run", loop, data), expected)
    assert verified("run") == decisions
    starts = records("run", Start)
    assert [start.step for start in starts] == [0, 12, 16, 32]
    assert len({start.run_id for start in starts}) == 1


@pytest.mark.parametrize(
    ("loop", "data", "first"),
    [
        ("epochs", "generator", 24),
        ("epochs", "persistent workers", 24),
        ("epochs", "stateful", 24),
        ("while", "generator", 22),
        ("range", "plain", 22),
    ],
)
def test_a_finished_run_can_be_made_longer(loop, data, first):
    job.train("run", loop, data, steps=first)
    assert checkpoints("run")[-1] == first
    assert_same_bits(job.train("run", loop, data), undisturbed(loop, data)[0])
    assert_same_bits(job.train("run", loop, data), undisturbed(loop, data)[0])  # nothing is left


def test_snapshots_over_the_memory_budget_roll_back_from_disk(tmp_path):
    on_disk = []
    found = job.train(
        "run",
        snapshots=job.CONFIG["snapshots"] | {"memory_mb": 0},
        after=lambda _: on_disk.extend(tmp_path.glob("run/snapshots/*/*.pt")),
    )
    assert on_disk
    assert_same_bits(found, undisturbed()[0])


def small(resume=True, **config):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    config = toy.QUIET | {"checkpoint": {"every_steps": 1}} | config
    return model, autopilot.wrap(model, optimizer, config=config, run_dir="run", resume=resume)


def test_a_pass_that_the_loop_breaks_out_of_counts_as_an_epoch():
    model, pilot = small()
    with pilot:
        for _ in range(3):
            for index in pilot.batches(range(10)):
                pilot.step(toy.loss_of(model), toy.batch(index))
                if index == 1:
                    break
    with small()[1] as pilot:
        assert (pilot.epoch, pilot.steps) == (2, 6)


def test_a_batch_that_was_fetched_and_not_trained_on_comes_again():
    model, pilot = small()
    with pilot:
        for index in pilot.batches(range(10)):
            if pilot.steps == 3:
                break
            pilot.step(toy.loss_of(model), toy.batch(index))
    with small()[1] as pilot:
        assert list(pilot.batches(range(10))) == list(range(3, 10))


def test_an_iterator_is_taken_from_where_it_stands_with_a_warning():
    model, pilot = small()
    with pilot:
        for index in pilot.batches(iter(range(10))):
            pilot.step(toy.loss_of(model), toy.batch(index))
            if index == 2:
                break
    with small()[1] as pilot:
        assert list(pilot.batches(iter(range(pilot.steps, 6)))) == [3, 4, 5]
    assert "start it at pilot.steps" in warnings("run")


def test_a_spent_ladder_stays_spent():
    policies = [
        {"when": "nan", "do": "skip_step", "limit": 1},
        {"when": "nan", "do": ["skip_step", {"scale_lr": 0.5}]},
    ]
    for _ in range(2):
        model, pilot = small(policies=policies)
        with pilot:
            x, y = toy.batch(0)
            pilot.step(toy.loss_of(model), (x * torch.nan, y))
            pilot.step(toy.loss_of(model), (x, y))
    assert [d.actions for d in pilot.decisions] == [["skip_step"], ["skip_step", "scale_lr"]]


def test_restart_after_checkpoint_exits_at_the_clean_point():
    policies = [{"when": "nan", "do": ["rollback", "checkpoint", "restart"]}]
    for step in job.NAN_AT:
        with pytest.raises(SystemExit) as exit_:
            job.train("run", policies=policies)
        assert (exit_.value.code, checkpoints("run")[-1]) == (75, step)
    expected = job.train("whole", policies=[{"when": "nan", "do": "rollback"}])
    assert_same_bits(job.train("run", policies=policies), expected)
    verified("run")
