import json
from pathlib import Path

import pytest
import torch

import autopilot
from tests.diagnostics.kit import (
    Apply,
    classify,
    hook_count,
    mlp,
    rows,
    stateful_mlp,
    untouched,
)

both_styles = pytest.mark.parametrize("style", ["own loop", "pilot.step"])


def train(model, batches, style, **config):
    optimizer = torch.optim.AdamW(model.parameters())
    loss_fn = classify(model)
    config = {"tracker": "none", **config}
    with autopilot.wrap(model, optimizer, config=config, run_dir="run") as pilot:
        for batch in batches:
            if style == "pilot.step":
                pilot.step(loss_fn, batch)
                continue
            optimizer.zero_grad()
            loss = loss_fn(batch)
            pilot.observe(loss=loss)
            loss.backward()
            optimizer.step()
    assert hook_count(model) == 0
    return [d.evidence["diagnosis"] for d in pilot.decisions if "diagnosis" in d.evidence]


def batches_with(value, *steps, count=40):
    batches = [rows() for _ in range(count)]
    for step in steps:
        batches[step - 1][0][3, 1] = value
    return batches


def test_a_bad_batch_is_named_saved_and_journalled():
    model = stateful_mlp()
    [found] = train(model, batches_with(torch.nan, 5), "pilot.step")
    assert (found["where"], found["rows"]) == ("batch[0]", [3])
    assert classify(model)(torch.load(found["batch_file"], weights_only=True)["batch"]).isnan()
    assert json.dumps(found["summary"]) in Path("run/decisions.jsonl").read_text()


def test_in_the_users_loop_the_second_occurrence_is_named():
    first, second = train(stateful_mlp(), batches_with(torch.nan, 5, 25), "own loop")
    assert "reached norm" in first["summary"] and "watching_until" in first
    assert second["source"] == "input"


@both_styles
def test_a_module_that_fails_on_some_batches_is_named(style):
    model = mlp(odd=Apply(lambda x: (x + 10).log()))
    found = train(model, batches_with(1e3, 5, 25), style)[-1]
    assert (found["source"], found["where"]) == ("module", "odd")


@both_styles
def test_diagnose_looks_at_the_layers_on_demand(style):
    policies = [{"when": {"metric": "loss", "above": 0}, "do": ["diagnose"], "limit": 1}]
    [found] = train(mlp(), [rows() for _ in range(5)], style, policies=policies)
    assert {layer["name"] for layer in found["layers"]} == {"first", "head"}


def test_preflight_does_not_disturb_a_wrapped_optimizer():
    model = stateful_mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    config, batch = {"tracker": "none", "clip_norm": 1.0}, rows()
    with autopilot.wrap(model, optimizer, scheduler, config=config) as pilot:
        with untouched(model, optimizer, scheduler):
            report = autopilot.preflight(
                model, optimizer, classify(model), batch, scheduler=scheduler, config=config
            )
        assert pilot.steps == 0
    assert {check.name for check in report.checks if check.status != "ok"} == {"weight decay"}


@both_styles
def test_dead_units_are_sampled_and_explained(style):
    model = mlp()
    model.first.bias.data[:30] = -100
    detectors = {"dead_neurons": {"every_steps": 20}}
    [found] = train(model, [rows(64) for _ in range(45)], style, detectors=detectors)
    assert found["where"] == {"pilot.step": "act", "own loop": "first"}[style]


def test_an_outlier_is_named_as_the_cause_of_an_explosion():
    found = train(mlp(), batches_with(1e5, 110, count=115), "pilot.step")[0]
    assert (found["source"], found["where"]) == ("input", "batch[0]")


def test_a_root_at_zero_in_the_loss_is_named_and_remembered():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with autopilot.wrap(model, optimizer, config={"tracker": "none"}) as pilot:
        for step in range(1, 20):
            optimizer.zero_grad()
            (model(rows()[0]).square() * bool(step % 5)).sqrt().mean().backward()
            optimizer.step()
    first, second, third = (d.evidence["diagnosis"] for d in pilot.decisions)
    assert "backward pass" in first["summary"] and "missing values" not in str(first["advice"])
    assert second["operation"] == "SqrtBackward0" and "SqrtBackward0" in third["summary"]


def test_a_stall_names_a_vanishing_gradient():
    deep = (part for _ in range(12) for part in (torch.nn.ReLU(), torch.nn.Linear(32, 32)))
    model = mlp(body=torch.nn.Sequential(*deep))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with autopilot.wrap(model, optimizer, config={"tracker": "none"}) as pilot:
        while "stall" not in [d.detector for d in pilot.decisions] and pilot.steps < 400:
            pilot.step(classify(model), rows())
    assert "vanishes on its way to first" in pilot.decisions[-1].evidence["diagnosis"]["summary"]


@pytest.mark.parametrize(("grad", "words"), [(True, "but gradients on"), (False, "smaller batch")])
def test_running_out_of_memory_in_validation_is_named(grad, words):
    def allocate(x):
        if not model.training:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    model = mlp(odd=Apply(allocate))
    config = {"tracker": "none", "policies": {"when": "oom", "do": "alert"}}
    pilot = autopilot.wrap(model, torch.optim.AdamW(model.parameters()), config=config)
    with pytest.raises(torch.OutOfMemoryError), pilot:
        pilot.step(classify(model), rows())
        with torch.set_grad_enabled(grad):
            model.eval()(rows()[0])
    [advice] = pilot.decisions[0].advice
    assert "in validation" in advice and words in advice and "pilot.step" not in advice
