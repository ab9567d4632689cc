"""What real runs print under the default `progress`."""

import pytest
import torch
from torch import nn

import autopilot
from tests import toy

NO_TRACKER = {"tracker": "none", "report": False}


class Actor(nn.Sequential):
    pass


def wrapped(kind=Actor, **config):
    model = kind(*toy.network())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return autopilot.wrap(model, optimizer, config=NO_TRACKER | config), model, optimizer


def test_a_healthy_run_prints_a_line_at_its_start_and_one_at_its_end(capsys):
    pilot, model, optimizer = wrapped()
    with pilot:
        for first in range(1, 100, 20):
            toy.train(None, model, optimizer, 20, first=first)
            pilot.observe(val_loss=toy.val_loss(model))
    first, last = capsys.readouterr().err.splitlines()
    assert "Actor" in first and f"autopilot-runs/{pilot.run_dir.name}" in first
    summary = pilot.summary()
    assert summary.verdict.label in last and f"{summary.best_val_loss:.4g}" in last


@pytest.mark.parametrize(("progress", "validations"), [("auto", 0), ("plain", 5)])
def test_a_loop_that_hands_over_its_batches_gets_progress(
    capsys, monkeypatch, progress, validations
):
    monkeypatch.setattr("autopilot.views.console.monotonic", lambda: 0.0)
    pilot, model, _ = wrapped(progress=progress)
    with pilot:
        for _ in range(5):
            for batch in pilot.batches([toy.batch(number) for number in range(4)]):
                pilot.step(toy.loss_of(model), batch)
            pilot.observe(val_loss=toy.val_loss(model))
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3 + validations and "  lr 0.01" in lines[1]


def test_runs_are_named_by_their_model(capsys):
    pilots = [wrapped(kind)[0] for kind in (Actor, Actor, type("Critic", (Actor,), {}))]
    for pilot in pilots:
        pilot.close()
    names = [pilot.run_dir.name for pilot in pilots]
    assert [name.split("-")[0] for name in names] == ["Actor", "Actor", "Critic"]
    assert len(set(names)) == 3 and capsys.readouterr().err.endswith(f"[{names[-1]}]\n")


def test_a_bad_batch_in_each_epoch_is_told_without_verdicts_that_alternate(capsys):
    pilot, model, optimizer = wrapped()
    with pilot:
        toy.train(None, model, optimizer, 170, before=toy.bad_batches(10, 80, 100))
    assert {decision.outcome for decision in pilot.decisions} == {"recovered", "recurred"}
    printed = capsys.readouterr().err
    told = [line.split(":")[1] for line in printed.splitlines() if line.startswith("autopilot: st")]
    assert told == [" step 10", " step 80", " step 100"]
    assert f"autopilot replay autopilot-runs/{pilot.run_dir.name}" in printed
