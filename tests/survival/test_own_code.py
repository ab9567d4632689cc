"""autopilot beside a team's own checkpoints and signal handler."""

import os
import signal
from pathlib import Path

import pytest
import torch

import autopilot
from tests import toy
from tests.survival import launch

CUT = [{"when": "nan", "do": ["skip_step", {"scale_lr": 0.5}]}]


def setup(run_dir=None, resume=False, load=None, **config):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if load:
        load(model, optimizer)
    pilot = autopilot.wrap(
        model, optimizer, config=toy.QUIET | config, run_dir=run_dir, resume=resume
    )
    return pilot, model, optimizer


def save(pilot, model, optimizer):
    parts = {"model": model, "optimizer": optimizer, "pilot": pilot}
    torch.save({name: part.state_dict() for name, part in parts.items()}, "own.pt")


def load(**parts):
    saved = torch.load("own.pt", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(saved[name])


@pytest.mark.parametrize("run_dir", [None, "run"])
def test_cuts_and_the_step_count_come_through_the_scripts_own_checkpoint(run_dir):
    settings = {"policies": CUT, "checkpoint": False}
    pilot, model, optimizer = setup(run_dir, **settings)
    with pilot:
        toy.train(None, model, optimizer, 20, before=toy.bad_batches(10))
        save(pilot, model, optimizer)
        toy.train(None, model, optimizer, 20, first=21)
    expected = toy.weights(model)
    pilot, model, optimizer = setup(run_dir, resume=bool(run_dir), **settings)
    with pilot:
        load(pilot=pilot, model=model, optimizer=optimizer)
        assert pilot.steps == 20
        toy.train(None, model, optimizer, 20, first=21)
    assert toy.same(toy.weights(model), expected) and toy.verified(pilot)
    assert toy.logged(pilot, "lr")[40] == 0.005 and toy.warnings(pilot) == []
    assert len(pilot.decisions) == (1 if run_dir else 0)  # the same folder keeps its history


def test_no_rollback_goes_back_beyond_a_loaded_state():
    pilot, model, optimizer = setup()
    with pilot:
        toy.train(None, model, optimizer, 5)
        save(pilot, model, optimizer)
        saved = toy.weights(model)
        toy.train(None, model, optimizer, 40, first=6)
        load(pilot=pilot, model=model, optimizer=optimizer)
        toy.train(None, model, optimizer, 3, first=6, before=toy.poison(model, 8))
    assert pilot.steps == 8 and toy.same(toy.weights(model), saved) and toy.verified(pilot)


DAMAGES = {
    "not a list": lambda state: [state],
    "'step' is missing": lambda state: {"pilot": state},
    "before the first update": lambda state: state | {"step": 50},
    "state": lambda state: state | {"engine": state["engine"] | {"overrides": {}}},
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_bad_state_is_refused_and_changes_nothing(cause):
    pilot, model, optimizer = setup()
    with pilot:
        toy.train(None, model, optimizer, 3)
        before = pilot.state_dict()
        with pytest.raises(autopilot.AutopilotError, match=cause):
            pilot.load_state_dict(DAMAGES[cause](before))
        assert repr(pilot.state_dict()) == repr(before)


@pytest.mark.parametrize("loaded", [(), ("model",), ("model", "optimizer")])
def test_resume_warns_when_it_replaces_weights_that_the_script_loaded(loaded):
    pilot, model, optimizer = setup("run", checkpoint={"every_steps": 20, "on_error": False})
    with pytest.raises(MemoryError), pilot:
        toy.train(None, model, optimizer, 35)
        save(pilot, model, optimizer)
        raise MemoryError

    def load_own(model, optimizer):
        load(**{name: {"model": model, "optimizer": optimizer}[name] for name in loaded})

    with setup("run", resume=True, load=load_own)[0] as pilot:
        warnings = [text for text in pilot.summary().warnings if "has replaced" in text]
    assert len(warnings) == bool(loaded) and all("step-000000020" in text for text in warnings)
    assert any("was at step 35" in text for text in warnings) == ("optimizer" in loaded)


def test_a_preflight_is_not_taken_for_a_load():
    pilot, model, optimizer = setup("run", resume=True)
    with pilot:
        toy.train(None, model, optimizer, 5)

    def preflight(model, optimizer):
        autopilot.preflight(model, optimizer, toy.loss_of(model), toy.batch(0))

    with setup("run", resume=True, load=preflight)[0] as pilot:
        assert pilot.steps == 5 and not pilot.summary().warnings


def train_with_own_handler(run_dir, resume=False, **config):
    flag = []
    signal.signal(signal.SIGTERM, lambda *_: flag.append(1))
    pilot, model, optimizer = setup(run_dir, resume, **config)
    for step in range(20):
        if step == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        toy.train(None, model, optimizer, 1, first=step)
        if flag:
            Path(f"{run_dir}.saved").write_text(str(step))
            break
    pilot.close()


@pytest.mark.parametrize("config", [{}, {"dry_run": True}, {"dry_run": True, "checkpoint": True}])
def test_the_scripts_own_sigterm_handler_runs_at_once_and_decides_the_exit(config):
    own = signal.getsignal(signal.SIGTERM)
    try:
        train_with_own_handler("run", **config)
    finally:
        signal.signal(signal.SIGTERM, own)
    assert Path("run.saved").read_text() == "5" and not list(Path("run").glob("checkpoints/*"))


def test_with_resume_the_checkpoint_still_comes_first():
    assert launch.run(train_with_own_handler, "run", True) == 143
    assert Path("run/checkpoints/step-000000005").exists()


def test_a_dry_run_sets_no_signal_handler():
    before = signal.getsignal(signal.SIGTERM)
    with setup(dry_run=True)[0]:
        assert signal.getsignal(signal.SIGTERM) is before
