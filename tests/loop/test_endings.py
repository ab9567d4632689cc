"""A run that stops or gives up says so at once, and its weights are on disk."""

import gc
import multiprocessing
import pickle
import threading

import optuna
import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.records import Decision, End
from tests import toy
from tests.survival import launch

EARLY_STOP = [{"when": {"metric": "loss", "above": 0, "after_step": 5}, "do": "stop"}]
ALWAYS_NAN = toy.bad_batches(*range(30, 10_000))


def setup(run_dir="run", **config):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return (
        autopilot.wrap(model, optimizer, config=toy.QUIET | config, run_dir=run_dir),
        model,
        optimizer,
    )


def train_until_stopped(pilot, model, optimizer, before=None):
    while not pilot.should_stop:
        toy.train(None, model, optimizer, 1, before=before, first=pilot.steps + 1)


def overfit(pilot, model, optimizer):
    """Returns the weights of the best validation, which is the fourth."""
    for epoch in range(30):
        toy.train(None, model, optimizer, 10, first=10 * epoch)
        pilot.observe(val_loss=1 + 0.1 * abs(epoch - 3))
        if epoch == 3:
            overfit.best = toy.weights(model)


@pytest.mark.parametrize("status", ["stopped", "gave_up"])
def test_the_status_and_the_weights_are_there_before_close(status):
    gave_up = status == "gave_up"
    pilot, model, optimizer = setup(policies=[] if gave_up else EARLY_STOP)
    assert (pilot.summary().status, pilot.gave_up) == ("running", False)
    train_until_stopped(pilot, model, optimizer, ALWAYS_NAN)
    assert (pilot.summary().status, pilot.gave_up) == (status, gave_up)
    assert toy.same(torch.load("run/last.pt", weights_only=True), toy.weights(model))
    with pytest.raises(autopilot.TrainingStopped, match=r"run.last\.pt") as raised:
        toy.train(None, model, optimizer, 1)
    pilot.close()
    assert raised.value.gave_up == gave_up and toy.verified(pilot)


def test_a_pilot_that_is_dropped_after_giving_up_records_that():
    train_until_stopped(*setup(), ALWAYS_NAN)
    gc.collect()

    def ends():
        return [record.status for record in journal.read("run") if isinstance(record, End)]

    launch.wait_until(ends)
    assert ends() == ["gave_up"]


def test_an_early_stop_names_the_file_with_the_best_weights():
    pilot, model, optimizer = setup(defaults="bold")
    with pytest.raises(autopilot.TrainingStopped, match=r"run.best\.pt"):
        overfit(pilot, model, optimizer)
    assert toy.same(torch.load("run/best.pt", weights_only=True), overfit.best)
    pilot.close()


def test_the_best_weights_can_be_had_where_overfitting_only_alerts():
    pilot, model, optimizer = setup(policies=[{"when": "overfitting", "do": "alert"}])
    with pilot:
        assert pilot.best_state_dict() is None
        overfit(pilot, model, optimizer)
        pilot.best_state_dict()["0.weight"].zero_()  # a copy
        assert toy.same(pilot.best_state_dict(), overfit.best)
    assert toy.same(pilot.best_state_dict(), overfit.best)
    assert toy.same(torch.load("run/best.pt", weights_only=True), overfit.best)
    assert not toy.same(toy.weights(model), overfit.best)


def test_a_hopeless_trial_ends_only_itself():
    errors, give_up = [], {"when": "nan", "do": "skip_step", "limit": 5}

    def objective(trial):
        pilot, model, optimizer = setup(f"trial-{trial.number}", policies=give_up)
        hopeless = toy.bad_batches(*range(999)) if trial.number == 0 else None
        try:
            with pilot:
                toy.train(None, model, optimizer, 300 if hopeless else 5, before=hopeless)
        except autopilot.TrainingStopped as error:
            errors.append(error)
            raise
        return toy.val_loss(model)

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE"]
    assert pickle.loads(pickle.dumps(errors[0])).gave_up


def test_a_rescued_trial_says_that_it_ran_at_another_rate_and_each_line_names_it(capsys):
    pilot, model, optimizer = setup("trial-7")
    with pilot:
        toy.train(None, model, optimizer, 45, before=toy.poison(model, 40))
    lines = capsys.readouterr().err.splitlines()
    assert any("5 updates ran at another learning rate than you set (0.5" in line for line in lines)
    assert len(lines) > 2 and all(line.endswith("[trial-7]") for line in lines)


def test_a_lone_run_in_the_default_folder_prints_no_name(capsys, monkeypatch):
    monkeypatch.setattr("autopilot.loop.recorder._RunName._runs", 0)
    pilot, model, optimizer = setup(None)
    with pilot:
        toy.train(None, model, optimizer, 2, before=toy.bad_batches(2))
    printed = capsys.readouterr().err
    assert "step 2: nan" in printed and f"[{pilot.run_dir.name}]" not in printed


def test_a_restart_for_a_mistake_waits_for_its_checkpoint():
    policy = {"when": "stale_gradients", "do": ["checkpoint", "restart"]}
    pilot, model, optimizer = setup(policies=[policy])
    with pytest.raises(SystemExit), pilot:
        for step in range(40):  # with no zero_grad
            toy.loss_of(model)(toy.batch(step)).backward()
            optimizer.step()
    assert launch.checkpoints("run") == [pilot.decisions[0].step]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("trains", "status"), [(True, "failed"), (False, "finished")])
def test_a_run_fails_with_the_thread_that_trains_it_and_no_other(trains, status):
    pilot, model, optimizer = setup()
    toy.train(pilot, model, optimizer, 3)

    def work():
        toy.train(pilot, model, optimizer, 3 * trains)
        raise ValueError("a bad record")

    (thread := threading.Thread(target=work)).start()
    thread.join()
    pilot.close()
    *_, end = journal.read("run")
    assert (end.status, "a bad record" in end.message) == (status, trains)


@pytest.mark.parametrize(("code", "status"), [(0, "finished"), (1, "failed"), (130, "interrupted")])
def test_an_exit_gives_the_status_that_its_code_means(code, status):
    with pytest.raises(SystemExit), setup()[0]:
        raise SystemExit(code)
    assert list(journal.read("run"))[-1].status == status


@pytest.mark.parametrize("ending", [SystemExit(0), optuna.TrialPruned(), GeneratorExit()], ids=repr)
def test_an_end_that_the_script_means_is_no_failure_and_gets_its_last_checkpoint(ending):
    pilot, model, optimizer = setup(checkpoint={"every_steps": 5})
    with pytest.raises(type(ending)), pilot:
        toy.train(pilot, model, optimizer, 7)
        raise ending
    end = launch.ending("run")
    assert (end.status, end.weights_finite) == ("finished", True)
    assert launch.checkpoints("run") == [5, 7] and toy.verified(pilot)


def test_a_forked_childs_updates_stay_out_of_the_parents_run():
    pilot, model, optimizer = setup()
    toy.train(pilot, model, optimizer, 5)
    arguments = None, model, optimizer, 20, None, toy.poison(model, 3)
    (child := multiprocessing.get_context("fork").Process(target=toy.train, args=arguments)).start()
    child.join()
    toy.train(pilot, model, optimizer, 5)
    pilot.close()
    assert child.exitcode == 0 and list(toy.logged(pilot, "loss")) == list(range(1, 11))
    assert toy.verified(pilot) and not any(isinstance(r, Decision) for r in journal.read("run"))
