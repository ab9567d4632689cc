import shutil
import signal
from pathlib import Path

import pytest
import torch

import autopilot
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job

CUT = {"policies": [{"when": "nan", "do": ["rollback", {"scale_lr": 0.5}]}]}


def test_scale_clip_norm_acts_on_the_trainers_clip_which_is_given_back(trainer):
    moves = []
    policy = {"when": {"metric": "loss", "above": 0}, "do": [{"scale_clip_norm": 4}], "limit": 1}
    job = Job(4, clip=0.01, lr=1.0, sgd=True)
    job.after_step = lambda net, step: moves.append(kit.weights(net))
    trainer.train(job, trainer.Callback(QUIET | {"policies": [policy]}))
    assert (moves[0] - kit.weights(job.build())).norm() == pytest.approx(0.01, rel=0.01)
    assert (moves[3] - moves[2]).norm() == pytest.approx(0.04, rel=0.01)
    assert trainer.clip == 0.01


def test_a_skip_does_not_run_the_optimizers_body(trainer, monkeypatch):
    bodies = []

    class Counting(torch.optim.SGD):
        def step(self, closure=None):
            bodies.append(None)
            return super().step(closure)

    monkeypatch.setattr(torch.optim, "SGD", Counting)
    job = Job(3, sgd=True, data=kit.rows(24, 0))
    job.data[0]["x"] = torch.full((8,), torch.nan)
    trainer.train(job, trainer.Callback(QUIET))
    assert len(bodies) == 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_sample_costs_one_update_or_under_accumulation_two(trainer, accumulate):
    job = Job(60 // accumulate, accumulate=accumulate)  # three epochs
    job.data[50]["x"] = torch.full((8,), torch.nan)
    callback = trainer.Callback(QUIET)
    net = trainer.train(job, callback)
    *skips, last = callback.pilot.decisions
    assert [d.actions for d in skips] in ([["skip_step"]], [["skip_step"]] * accumulate)
    assert (last.actions, last.evidence["indices"]) == (["leave_out"], [50])
    assert kit.validation_loss(net) < 0.5


def test_giving_up_raises_and_leaves_good_weights(trainer):
    def ruin(net, step):
        if step >= 3:
            net.first.weight.data[0, 0] = torch.nan

    callback = trainer.Callback(QUIET | {"policies": [CUT["policies"][0] | {"limit": 1}]})
    with pytest.raises(autopilot.TrainingStopped, match="nan at step 5") as raised:
        trainer.train(Job(clip=1.0, after_step=ruin), callback)
    assert raised.value.gave_up
    assert kit.weights(trainer.net).isfinite().all()
    assert kit.ending(callback.pilot).status == "gave_up"
    assert trainer.clip == 1.0


def test_the_users_own_error_passes_and_closes_the_run(trainer):
    callback = trainer.Callback(QUIET)
    with pytest.raises(ZeroDivisionError):
        trainer.train(Job(after_step=lambda net, step: 1 / (step - 3)), callback)
    end = kit.ending(callback.pilot)
    assert (end.step, end.status) == (3, "failed")


@pytest.mark.parametrize("run_dir", [None, "run"])
def test_state_and_journal_go_on_through_the_trainers_checkpoint(trainer, run_dir):
    job = Job(50, dropout=0.0, save_every=20, after_step=kit.ruin_at(5))
    first = trainer.Callback(QUIET | CUT, run_dir)
    whole = kit.weights(trainer.train(job, first))

    job.resume_from = 20
    second = trainer.Callback(QUIET | CUT, run_dir)
    assert torch.equal(kit.weights(trainer.train(job, second)), whole)
    pilot = second.pilot
    assert (pilot.run_dir, pilot.steps) == (first.pilot.run_dir, 50)
    assert kit.decided(pilot) == [(6, "nan", ["rollback", "scale_lr"])]
    assert [seen.step for seen in kit.observed(pilot)] == [*range(1, 51), *range(21, 51)]
    assert kit.replays(pilot)


def test_a_resume_can_roll_back_to_its_own_start(trainer):
    trainer.train(Job(20, save_every=20), trainer.Callback(QUIET))
    callback = trainer.Callback(QUIET | CUT, "elsewhere")
    net = trainer.train(Job(30, resume_from=20, after_step=kit.ruin_at(24)), callback)
    assert [d.restored_step for d in callback.pilot.decisions] == [20]
    assert kit.weights(net).isfinite().all()
    assert kit.replays(callback.pilot)


def test_a_checkpoint_made_without_autopilot_can_be_resumed(trainer):
    trainer.train(Job(20, save_every=20))
    callback = trainer.Callback(QUIET)
    trainer.train(Job(25, resume_from=20, save_every=5), callback)
    assert (trainer.steps, callback.pilot.steps) == (25, 5)


def test_restore_best_reaches_back_past_a_resume(trainer):
    job, first = kit.overfitting(save_every=4), trainer.Callback(QUIET | {"defaults": "bold"})
    best = kit.weights(trainer.train(job, first))
    (stop,) = first.pilot.decisions
    job.resume_from, job.save_every = stop.restored_step + 8, None
    assert job.resume_from < stop.step

    second = trainer.Callback(QUIET | {"defaults": "bold"})
    assert torch.equal(kit.weights(trainer.train(job, second)), best)
    assert [d.restored_step for d in second.pilot.decisions] == [stop.restored_step]
    assert kit.replays(second.pilot)

    shutil.rmtree(first.pilot.run_dir)
    third = trainer.Callback(QUIET | {"defaults": "bold"})
    trainer.train(job, third)
    assert f"the best weights, from step {stop.restored_step}, are not" in kit.warnings(third.pilot)
    assert third.pilot.decisions[0].restored_step >= job.resume_from


def test_a_run_that_was_stopped_stays_stopped_when_resumed(trainer):
    config = QUIET | {"policies": [{"when": {"metric": "loss", "below": 0.5}, "do": "stop"}]}
    stopped = kit.weights(trainer.train(Job(40, save_every=1), trainer.Callback(config)))
    steps = trainer.steps
    assert steps < 40
    net = trainer.train(Job(40, resume_from=steps), trainer.Callback(config))
    assert trainer.steps == steps
    assert torch.equal(kit.weights(net), stopped)


def test_a_second_fit_is_a_run_of_its_own(trainer):
    callback = trainer.Callback(QUIET, "run")
    assert callback.pilot is None
    trainer.train(Job(3), callback)
    first = callback.pilot
    trainer.train(Job(5), callback)
    assert callback.pilot.run_dir == Path("run/fit-2").resolve()
    assert "holds another run" in kit.warnings(callback.pilot)
    assert [len(kit.observed(pilot)) for pilot in (first, callback.pilot)] == [3, 5]


@pytest.mark.parametrize("asked", [{}, {"checkpoint": {"every_steps": 2}}])
def test_checkpoints_and_sigterm_are_the_trainers_unless_asked_for(trainer, asked):
    handlers = []
    job = Job(5, after_step=lambda *_: handlers.append(type(signal.getsignal(signal.SIGTERM))))
    trainer.train(job)
    callback = trainer.Callback(QUIET | asked)
    trainer.train(job, callback)
    assert handlers[0] is handlers[-1]
    assert any(callback.pilot.run_dir.glob("checkpoints/step-*")) == bool(asked)
    start = next(autopilot.journal.read(callback.pilot.run_dir))
    assert start.config["checkpoint"]["every_minutes"] is None


@pytest.mark.parametrize("progress", ["auto", "plain"])
def test_progress_is_left_to_the_trainers_bar(trainer, progress, capsys):
    trainer.train(Job(3), trainer.Callback(QUIET | {"progress": progress}))
    told = capsys.readouterr().err
    assert "journal in" in told
    assert ("  lr " in told) == (progress == "plain")
