"""The verdict of real runs names the weights that the model really holds."""

import pytest
import torch

import autopilot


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
    ("bad", "label"), [({40}, "Recovered"), ({39}, "Recovered"), ({39, 40}, "Needs attention")]
)
def test_bad_batches_at_the_very_end(bad, label):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    weights = {}
    with autopilot.wrap(model, optimizer, config={"tracker": "none", "report": False}) as pilot:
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

    monkeypatch.setattr("autopilot.training.live_run.LiveRun.restore", fail)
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


def test_advice_for_next_time_leaves_out_what_concerns_only_this_run():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with autopilot.wrap(model, optimizer, config={"tracker": "none", "report": False}) as pilot:
        for step in range(30):
            optimizer.zero_grad()
            (model(torch.ones(2, 2)).square().mean() * (torch.nan if step == 25 else 1)).backward()
            optimizer.step()
    assert "until step" in str(pilot.decisions[-1].evidence["diagnosis"]["advice"])
    assert "until step" not in str(advice := pilot.summary().verdict.advice) and advice
