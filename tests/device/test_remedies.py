"""Every action, a diagnosis, a checkpoint and a resume, with the state on a device."""

import math

import pytest
import torch
from torch import nn

from autopilot.engine.registry import ACTIONS
from autopilot.records import Observation
from tests import toy
from tests.device.job import Job, memory_limit, to_host
from tests.survival.launch import assert_same_bits, records

CPU = torch.device("cpu")
IN_TURN = [
    "alert",
    "diagnose",
    "skip_step",
    {"scale_lr": 0.5},
    {"tune_lr": {"factor": 1.1}},
    "undo_lr_jump",
    "cap_lr",
    {"scale_clip_norm": 0.5},
    {"scale_weight_decay": 2},
    {"scale_dropout": 2},
    "reset_scaler",
    "checkpoint",
    "rollback",
    "restore_best",
    "stop",
]


def name_of(action):
    return action if isinstance(action, str) else next(iter(action))


def test_no_built_in_action_is_left_out():
    built_in = {name for name, kind in ACTIONS.items() if kind.__module__.startswith("autopilot.")}
    off_the_device = {"mute", "retry", "leave_out", "replace_workers"}
    assert built_in == {*map(name_of, IN_TURN), "halve_batch", "restart", *off_the_device}


def one_action_after_another(device):
    policies = [
        {"when": {"metric": f"cue_{index}", "above": 0}, "do": [action], "limit": 1}
        for index, action in enumerate(IN_TURN)
    ]
    endings = []
    for where in (CPU, device):
        job = Job(where, dropout=1e-9)  # the two devices' generators differ

        def cue(step, x, y, job=job):
            job.pilot.observe(**{f"cue_{i}": float(step == 6 + i) for i in range(len(IN_TURN))})

        with job.wrap(policies=policies, clip_norm=1.0) as pilot:
            job.train(3, cue)
            pilot.observe(val_loss=job.loss)
            job.train(17, cue)
            rolled_back = job.state()
            job.train(30, cue)
        assert [d.actions for d in pilot.decisions] == [[name_of(action)] for action in IN_TURN]
        assert toy.warnings(pilot) == [] and toy.verified(pilot)
        endings.append([rolled_back, job.state()])
    for state in (*endings[0], *endings[1]):
        for part in ("model", "average"):  # Adam blows up the rounding noise in this gradient
            del state[part]["0.bias"], state[part]["1.running_mean"]
    torch.testing.assert_close(*endings, rtol=1e-3, atol=1e-4)


def test_each_action_does_on_a_device_what_it_does_on_the_cpu(on_device):
    on_device(one_action_after_another)


def nan_and_back(device, fused, memory_mb):
    job = Job(device, fused=fused, scaled=fused)
    snapshots = {"every_steps": 4, "trust_after": 1, "memory_mb": memory_mb}
    with job.wrap(snapshots=snapshots) as pilot:
        job.train(8, toy.bad_batches(3))
        then = job.state()
        job.train(11, toy.poison(job.model, 11))
        now = job.state()
    del then["average"], now["average"], then["scale"], now["scale"]  # the loop has moved them on
    assert_same_bits(now, then)
    skip, rollback = pilot.decisions
    assert "batch" in skip.evidence["diagnosis"]["summary"]
    assert rollback.restored_step == 8 and "0.weight" in rollback.evidence["diagnosis"]["summary"]
    assert toy.warnings(pilot) == [] and toy.verified(pilot)


@pytest.mark.parametrize(("fused", "memory_mb"), [(True, None), (False, 0)])
def test_a_nan_is_diagnosed_and_rolled_back_bit_for_bit(on_device, fused, memory_mb):
    on_device(nan_and_back, fused, memory_mb)


def suspect_test_and_act(device):
    def run(where, fault):
        job = Job(where, dropout=0.0, scaled=False)
        if fault == "weights":
            toy.damage(job.optimizer, lambda: job.model[4].weight.mul_(-8), 59)

        def before(step, x, y):
            return (x, (y + 1) % 3) if fault == "data" and step >= 60 else None

        with job.wrap(snapshots={}) as pilot:
            job.train(70 if fault == "weights" else 100, before)  # a doubt takes longer to settle
        tests = [
            r.facts
            for r in records(pilot.run_dir, Observation)
            if r.kind == "test" and r.step >= 60
        ]
        assert any("paired_gain" in facts for facts in tests) and toy.warnings(pilot) == []
        return toy.acts(pilot), [tests[0][name] for name in ("slope", "distance")], job.state()

    acts, measured, _ = run(device, "weights")
    on_cpu = run(CPU, "weights")
    assert "rollback" in acts[0][2] and acts == on_cpu[0]
    assert measured == pytest.approx(on_cpu[1], rel=0.05)
    # Where the data has changed, the tests leave no trace in the weights.
    acts, _, tested = run(device, "data")
    untested = Job(device, dropout=0.0, scaled=False)
    with untested.wrap(defaults=False):
        untested.train(100, lambda step, x, y: (x, (y + 1) % 3) if step >= 60 else None)
    assert acts == []
    assert_same_bits(tested, untested.state())


def test_the_tests_against_a_snapshot_tell_damage_from_new_data(on_device):
    on_device(suspect_test_and_act)


def out_of_memory(device):
    rows = 1 << (18 if device.type == "cuda" else 8)  # CUDA reserves memory in large blocks
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    batch = tuple(part.to(device) for part in toy.batch(0, rows))
    toy.loss_of(model)(batch).backward()
    whole = to_host([p.grad for p in model.parameters()])
    split = []
    optimizer.zero_grad()
    with toy.wrap(model, optimizer) as pilot, memory_limit(device, extra=rows * 1024):
        optimizer.register_step_post_hook(
            lambda *_: split.extend(to_host([p.grad for p in model.parameters()]))
        )
        pilot.step(toy.loss_of(model), batch)
    assert {tuple(d.actions) for d in pilot.decisions} == {("halve_batch",)}
    torch.testing.assert_close(split, whole, rtol=1e-3, atol=1e-5)


def test_running_out_of_memory_halves_the_batch_and_keeps_the_gradient(on_device):
    on_device(out_of_memory)


def restart_and_resume(device, memory_mb):
    def run(run_dir, restart):
        job = Job(device, fused=memory_mb is None)
        when = {"metric": "cue", "above": 0}
        policies = [{"when": when, "do": ["checkpoint", "restart" if restart else "skip_step"]}]
        snapshots = {"every_steps": 4, "trust_after": 1, "memory_mb": memory_mb}

        def before(step, x, y):
            job.pilot.observe(cue=float(step == 7))
            toy.poison(job.model, 15)(step, x, y)

        config = {"policies": policies, "snapshots": snapshots, "checkpoint": {"every_steps": 5}}
        with job.wrap(run_dir, **config) as pilot:
            if not pilot.steps:
                job.train(2, before)
                pilot.observe(val_loss=job.loss)
            job.train(17, before)
        assert toy.warnings(pilot) == [] and toy.verified(pilot)
        assert math.isfinite(float(job.loss))
        return job.state(), dict(pilot.best_state_dict())

    expected = run("whole", restart=False)
    with pytest.raises(SystemExit):
        run("restarted", restart=True)
    found = run("restarted", restart=True)
    assert_same_bits(found[1], expected[1])
    if memory_mb is None:  # the snapshots came along, so the rollback is the same too
        assert_same_bits(found[0], expected[0])
    staged = torch.load("whole/checkpoints/step-000000017/model.pt", "cpu", weights_only=True)
    assert_same_bits(dict(staged), expected[0]["model"])


@pytest.mark.parametrize("memory_mb", [None, 0], ids=["staged", "in place"])
def test_a_restart_resumes_from_its_checkpoint_with_the_same_bits(on_device, memory_mb):
    on_device(restart_and_resume, memory_mb)
