"""The verdict of real runs is true, and names the weights that the model really holds."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

import autopilot
from autopilot.cli import app
from autopilot.trackers.summary import TrackerSummary
from tests import toy


def in_every_view(run_dir):
    """The verdict's label, which the commands, the report and the trackers must agree on."""

    def command(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments))).output

    (row,) = json.loads(command("runs", run_dir, "--json"))["runs"]
    Path(run_dir, "overview.json").unlink(missing_ok=True)
    assert json.loads(command("runs", run_dir, "--json"))["runs"] == [row]
    replayed = json.loads(command("replay", run_dir, "--json"))["verdict"]
    assert replayed.items() <= row.items()
    command("report", run_dir, "-o", "page.html")
    assert f": {row['verdict']}</title>" in Path("page.html").read_text()
    assert row["verdict"] in command("replay", run_dir)
    tracked = TrackerSummary()
    tracked.live = False
    for record in autopilot.journal.read(run_dir):
        tracked.add(record)
    assert tracked.verdict().reason == row["reason"]
    return row["verdict"]


def trained(steps, before=None, model=None, rate=0.01, **config):
    model = model or toy.network()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    with toy.wrap(model, optimizer, **config) as pilot:
        toy.train(pilot, model, optimizer, steps, before=before)
    return pilot


def unlearnable(step, x, y):
    return x * (torch.nan if step == 30 else 1), torch.randint(3, y.shape)


def test_a_run_that_stays_at_chance_needs_attention_although_its_fault_was_repaired():
    pilot = trained(150, unlearnable, rate=0.001)
    assert pilot.decisions[0].outcome == "recovered"
    assert pilot.summary().verdict.cause == "loss at chance"
    assert in_every_view(pilot.run_dir) == pilot.summary().verdict.label == "Needs attention"


@pytest.mark.parametrize(("rate", "cause"), [(0.003, ""), (0.2, "loss rose")])
def test_a_fine_tune_that_ends_worse_than_it_began_is_worth_a_look(rate, cause):
    model = toy.network()
    toy.train(None, model, torch.optim.Adam(model.parameters(), 0.02), 300, first=1000)
    warm_up = lambda step: min((step / 100) ** 2, 1)  # noqa: E731
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
    with toy.wrap(model, optimizer, scheduler, defaults=False) as pilot:
        toy.train(pilot, model, optimizer, 120, scheduler)
    assert pilot.summary().verdict.cause == cause
    assert in_every_view(pilot.run_dir) == ("Worth a look" if cause else "No fault found")


def test_the_progress_line_is_not_healthy_at_chance(capsys, monkeypatch):
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr("autopilot.views.console.monotonic", lambda: next(clock))
    trained(25, unlearnable, rate=0.001, progress="plain")
    told = capsys.readouterr().err
    assert "at chance" in told and "healthy" not in told
    trained(60, progress="plain")
    assert "healthy" in capsys.readouterr().err


def test_an_empty_last_batch_is_no_fault():
    pilot = trained(40, lambda step, x, y: (x[:0], y[:0]) if step == 40 else None)
    assert math.isnan(toy.logged(pilot, "loss")[40]) and pilot.summary().verdict.level == "good"


def test_skips_have_worked_although_the_batches_after_them_are_harder():
    def harder_after_nans(step, x, y):
        if step > 100:
            return x * torch.nan if step < 110 else x + 0.8 * torch.randn_like(x), y
        return None

    pilot = trained(170, harder_after_nans)
    assert pilot.decisions[8].outcome in ("no_effect", "worse")
    assert pilot.summary().verdict.label == "Recovered"


def test_a_smoke_test_need_not_learn():
    assert trained(25, unlearnable).summary().verdict.level == "good"


def test_a_fine_tune_whose_loss_is_flat_is_only_told_of_its_low_rate():
    model = toy.network()
    toy.train(None, model, torch.optim.Adam(model.parameters(), 0.03), 150, first=1000)
    pilot = trained(640, model=model, rate=1e-6)
    assert [d.detector for d in pilot.decisions] == ["learning_rate"]
    assert in_every_view(pilot.run_dir) == "Worth a look"


def test_an_adversary_at_chance_is_not_accused():
    encoder, critic = torch.nn.Linear(8, 8), toy.network()
    optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in (critic, encoder)]
    with toy.wrap(critic, optimizers[0]) as pilot:
        for step in range(130):
            x, domain = toy.batch(step)[0], torch.randint(3, (32,))
            for optimizer, sign in zip(optimizers, (1, -1), strict=True):
                optimizer.zero_grad()
                features = encoder(x).detach() if sign == 1 else encoder(x)
                (sign * F.cross_entropy(critic(features), domain)).backward()
                optimizer.step()
    assert pilot.summary().verdict.level == "good"


def test_weights_that_turn_nan_after_the_last_update_need_attention():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 10)
        model[0].weight.data[0, 0] = torch.nan
    assert in_every_view(pilot.run_dir) == "Needs attention"


def test_a_loop_that_leaves_on_a_nan_before_its_update_ended_on_a_fault():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 10)
        pilot.observe(loss=torch.nan)
    assert pilot.summary().verdict.cause == "ended on nan"


def test_a_detector_that_failed_has_left_the_run_partly_unprotected(monkeypatch):
    monkeypatch.setattr("autopilot.engine.detectors.damage.LossSpike.check", None)
    assert in_every_view(trained(5).run_dir) == "Worth a look"


def test_a_killed_run_has_one_verdict():
    Path("killed").mkdir()
    journal = Path(shutil.copy(trained(10).run_dir / "decisions.jsonl", "killed"))
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-1]))
    assert in_every_view("killed") == "Needs attention"
    assert CliRunner().invoke(app, ["replay", "killed", "--follow"]).exit_code == 0


def test_a_dry_run_describes_its_first_decision(capsys):
    model = toy.network()
    pilot = trained(150, toy.poison(model, 30), model, dry_run=True)
    assert any(decision.gave_up for decision in pilot.decisions)
    told = [*pilot.summary().verdict.happened, capsys.readouterr().err]
    assert len(told) == 2 and all("rolled back" in text and "stopped" not in text for text in told)


def test_an_early_stop_is_judged_at_once_and_names_its_weights_and_their_file():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stop = {"when": {"metric": "val_loss", "above": 0.7}, "do": ["restore_best", "stop"]}
    config = {"tracker": "none", "defaults": False, "policies": [stop]}
    weights = {}
    with autopilot.wrap(model, optimizer, config=config, run_dir="run") as pilot:
        assert pilot.summary().verdict.label == "No fault found"
        for value in pilot.batches([0.6, 0.52, 0.55, 0.81, 0.9]):
            pilot.step(lambda x: model(x).square().mean(), torch.ones(2, 2))
            weights[pilot.steps] = model.weight.detach().clone()
            pilot.observe(val_loss=value)
        assert pilot.summary().verdict.label == "Stopped by policy"
    verdict = pilot.summary().verdict
    assert verdict.weights == (
        "The model holds the weights of step 2, restored in place of those of step 4, with "
        "val_loss 0.52. The final weights are saved as best.pt in the run folder."
    )
    assert torch.equal(model.weight, weights[2])
    assert torch.equal(torch.load("run/best.pt")["weight"], weights[2])


@pytest.mark.parametrize(
    ("bad", "planned", "label"),
    [
        ({40}, 40, "Recovered"),
        ({40}, 350, "Needs attention"),
        ({40}, None, "Needs attention"),
        ({39}, None, "Recovered"),
        ({39, 40}, 40, "Needs attention"),
    ],
)
def test_bad_batches_at_the_very_end(bad, planned, label):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    weights = {}
    with autopilot.wrap(model, optimizer, config=toy.QUIET, total_steps=planned) as pilot:
        for step in range(1, 41):
            batch = torch.randn(8, 2) * (torch.nan if step in bad else 1)
            pilot.step(lambda x: model(x).square().mean(), batch)
            weights[step] = model.weight.detach().clone()
    verdict = pilot.summary().verdict
    assert verdict.label == label and verdict.final.step not in bad
    assert torch.equal(model.weight, weights[verdict.final.step])


def test_a_restore_that_failed_is_not_believed(monkeypatch):
    def fail(*arguments):
        raise OSError("the disk is gone")

    monkeypatch.setattr("autopilot.state.snapshots.SnapshotManager.restore", fail)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stop = {"when": {"metric": "val_loss", "above": 0.7}, "do": ["restore_best", "stop"]}
    config = {"tracker": "none", "defaults": False, "policies": [stop], "report": False}
    with autopilot.wrap(model, optimizer, config=config) as pilot:
        for value in pilot.batches([0.52, 0.81, 0.9]):
            pilot.step(lambda x: model(x).square().mean(), torch.ones(2, 2))
            pilot.observe(val_loss=value)
    final = pilot.summary().verdict.final
    assert (final.step, final.metrics) == (2, {"val_loss": 0.81})


def test_a_state_loaded_from_before_a_cut_takes_the_cut_out_of_the_summary():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 20)
        state = pilot.state_dict()
        toy.train(pilot, model, optimizer, 20, before=toy.poison(model, 30), first=21)
        assert pilot.summary().interventions
        pilot.load_state_dict(state)
        toy.train(pilot, model, optimizer, 20, first=21)
    verdict = pilot.summary().verdict
    assert (verdict.label, verdict.happened) == ("No fault found", [])
