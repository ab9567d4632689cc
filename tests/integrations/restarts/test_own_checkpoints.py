"""A script that resumes by itself goes on with its run, and one that does not is told so."""

import signal
import sys
from pathlib import Path

import pytest
import torch

from autopilot.attempts import Job
from autopilot.config.model import Config
from autopilot.integrations.restarts.deaths import judge_death
from autopilot.integrations.script import runs
from tests import toy
from tests.survival.launch import verified, warnings

CUT = {"when": {"metric": "loss", "above": 0, "after_step": 3}, "do": {"scale_lr": 0.5}, "limit": 1}
CONFIG = Config.model_validate(toy.QUIET | {"policies": [CUT]})


@pytest.fixture
def start(monkeypatch):
    """Trains as a new process under `autopilot run` would, and saves after six steps."""

    def run(load=(), error=None, run_dir="run", optimizer_class=torch.optim.Adam):
        monkeypatch.setattr(runs, "_opened", set())
        model = toy.network()
        parts = {"model": model, "optimizer": optimizer_class(model.parameters(), 0.01)}
        for name in load:
            parts[name].load_state_dict(torch.load("own.pt")[name])
        pilot = runs.open_pilot(parts["optimizer"], None, CONFIG, run_dir, None)
        protected = runs.ProtectedRun(pilot, CONFIG.tracker)
        toy.train(None, model, parts["optimizer"], 6)
        protected.script_saves(saved := {name: one.state_dict() for name, one in parts.items()})
        torch.save(saved, "own.pt")
        toy.train(None, model, parts["optimizer"], 2 if error else 0)
        protected.close(error)
        return pilot

    return run


@pytest.mark.parametrize("run_dir", ["run", None])
def test_it_keeps_its_cuts_its_limits_and_its_journal(start, run_dir):
    first = start(error=OSError(), run_dir=run_dir)
    second = start(load=["model"], run_dir=run_dir)
    assert (second.run_dir, second.steps) == (first.run_dir, 12)
    assert toy.logged(second, "lr")[12] == 0.005 and len(verified(second.run_dir)) == 1


def test_one_that_starts_over_is_told_and_overwrites_nothing(start):
    start(error=OSError())
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    second = start(error=OSError())
    assert second.run_dir.name == "run-2" and "last.pt" in warnings(second.run_dir)
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(("load", "steps"), [(["model"], 6), (["model", "optimizer"], 12)])
def test_a_finished_run_goes_on_only_with_its_optimizer(start, load, steps):
    start()
    second = start(load)
    assert second.steps == steps and not warnings(second.run_dir)


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize(("load", "steps"), [(["model"], 6), (["model", "optimizer"], 12)])
def test_another_command_takes_over_an_interrupted_run_only_with_its_optimizer(
    start, monkeypatch, load, steps, optimizer_class
):
    start(error=KeyboardInterrupt(), optimizer_class=optimizer_class)
    monkeypatch.setattr(sys, "orig_argv", ["python", "finetune.py"])
    assert start(load, optimizer_class=optimizer_class).steps == steps


def test_a_restart_with_other_arguments_needs_no_optimizer(start, monkeypatch, tmp_path):
    monkeypatch.setattr(Job, "current", lambda: Job(tmp_path, 0))
    start(error=OSError())
    monkeypatch.setattr(sys, "orig_argv", [*sys.orig_argv, "--resume"])
    assert start(["model"]).steps == 12


def test_the_supervisor_has_a_beat_as_soon_as_a_run_is_open(monkeypatch, tmp_path):
    monkeypatch.setattr(Job, "current", lambda: Job(tmp_path, 0))
    model = toy.network()
    with toy.wrap(model, torch.optim.SGD(model.parameters())):
        assert len(Job(tmp_path, 0).beats()) == 1


def test_a_restart_is_a_decision_of_the_next_attempt_which_goes_on(start, monkeypatch, tmp_path):
    job = Job(tmp_path, 0)
    monkeypatch.setattr(Job, "current", lambda: job)
    start(error=OSError())
    death = judge_death(job, -signal.SIGKILL)
    (job := Job(tmp_path, 1)).add("restart", facts=death.facts(0))
    second = start(["model"])
    restart = second.decisions[-1]
    verified(second.run_dir)
    assert (restart.detector, restart.actions, restart.step) == ("job_died", ["restart"], 7)
    assert second.steps == 12 and restart.outcome is None and not job.take_deaths()
