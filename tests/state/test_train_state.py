"""Rollbacks and resumes of state that is more than plain, contiguous float tensors."""

import contextlib
from pathlib import Path

import pytest
import torch
from torch import nn

import autopilot
from autopilot.records import Start
from autopilot.state import train_state
from autopilot.state.host_memory import host_copy
from autopilot.state.objects import TrainingObjects
from tests import toy
from tests.survival.damage import sign
from tests.survival.launch import records


@pytest.fixture(autouse=True)
def without_compiling():
    """torchao compiles its update, which takes a minute and tests nothing of ours."""
    with torch.compiler.set_stance("force_eager"):
        yield


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def channels_last():
    layers = [nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 4, 3, padding=1), nn.Flatten()]
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return model, torch.optim.AdamW(model.parameters(), 0.01, fused=True)


def torchao_adamw(bits):
    from torchao import optim

    model = mlp()
    return model, getattr(optim, f"AdamW{bits}bit")(model.parameters())


def bnb_adamw():
    import bitsandbytes

    model = mlp()
    return model, bitsandbytes.optim.AdamW8bit(model.parameters())


def with_adapter(base):
    model = nn.Sequential(base.requires_grad_(False), nn.Linear(64, 64))
    return model, torch.optim.AdamW(model[1].parameters())


def qlora():
    from bitsandbytes.nn import Linear4bit

    settings = {"quant_type": "nf4", "compute_dtype": torch.float32}
    base = nn.Sequential(Linear4bit(64, 512, **settings), Linear4bit(512, 64, **settings))
    return with_adapter(base.to("cpu"))


def int8_base(width):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    base = nn.Sequential(nn.Linear(64, width), nn.Linear(width, 64)).requires_grad_(False)
    quantize_(base, Int8WeightOnlyConfig())
    return with_adapter(base)


def offloaded_base():
    from accelerate import cpu_offload

    return with_adapter(cpu_offload(nn.Linear(64, 64).requires_grad_(False), "cpu"))


SETUPS = {
    "channels_last": channels_last,
    "torchao 8-bit AdamW": lambda: torchao_adamw(8),
    "torchao 4-bit AdamW": lambda: torchao_adamw(4),
    "bitsandbytes 8-bit AdamW": bnb_adamw,
    "QLoRA": qlora,
    "int8 base": lambda: int8_base(512),
    "int8 layers small enough for snapshots": lambda: int8_base(16),
    "offloaded base": offloaded_base,
}


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def run(build, steps, run_dir=None, ruin_at=None, crash_at=None):
    """Without `run_dir` it is the bare loop."""
    torch.manual_seed(0)
    model, optimizer = build()
    config = toy.QUIET | {
        "checkpoint": {"every_steps": 4},
        "snapshots": {"every_steps": 3, "trust_after": 1},
        "policies": {"when": "nan", "do": "rollback"},
    }
    pilot = run_dir and autopilot.wrap(
        model, optimizer, config=config, run_dir=run_dir, resume=True
    )
    steps = range(1, steps + 1) if isinstance(steps, int) else steps
    with contextlib.suppress(KeyError), pilot or contextlib.nullcontext():
        for step in pilot.batches(steps) if pilot else steps:
            if step == crash_at:
                raise KeyError
            if step == ruin_at:
                trained(model)[-1].data[0] = torch.nan
            x = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
    return torch.cat([p.detach().flatten() for p in trained(model)]), pilot


@pytest.mark.parametrize("name", SETUPS)
def test_a_resume_and_a_rollback_have_the_bits_of_a_loop_without_the_lost_steps(name):
    run(SETUPS[name], 16, "run", crash_at=10)
    weights, pilot = run(SETUPS[name], 16, "run", ruin_at=12)
    (decision,) = pilot.decisions
    assert decision.restored_step > 0
    kept = [*range(1, decision.restored_step + 1), *range(13, 17)]
    assert torch.equal(weights, run(SETUPS[name], kept)[0])
    assert [start.step for start in records("run", Start)] == [0, 9]  # saved at the error
    assert toy.warnings(pilot) == []


def test_a_checkpoint_with_contiguous_state_is_laid_out_like_the_parameters():
    run(channels_last, 12, "run", crash_at=10)
    path = Path("run/checkpoints/step-000000008")
    training = torch.load(path / "training.pt")
    for state in training["optimizer"]["state"].values():
        state.update({key: value.contiguous() for key, value in state.items()})
    torch.save(training, path / "training.pt")
    sign(path)
    assert torch.equal(run(channels_last, 12, "run")[0], run(channels_last, 12)[0])


@pytest.mark.parametrize("name", ["channels_last", "torchao 8-bit AdamW"])
def test_state_comes_back_in_its_own_form_after_a_rollback_to_the_start(name):
    def forms():
        return [(type(t), t.stride()) for s in optimizer.state.values() for t in s.values()]

    model, optimizer = SETUPS[name]()
    state = train_state.TrainState(TrainingObjects.of(model, optimizer, None, None), pytest.fail)
    first = host_copy(state.view())
    model(torch.randn(2, 64)).sum().backward()
    optimizer.step()
    later, expected = host_copy(state.view()), forms()
    state.load(first)
    assert forms() == []
    state.load(later)
    assert forms() == expected


def test_damage_to_quantized_state_is_found_in_its_scales():
    model, optimizer = torchao_adamw(8)
    model(torch.randn(2, 64)).sum().backward()
    optimizer.step()
    state = train_state.TrainState(TrainingObjects.of(model, optimizer, None, None), pytest.fail)
    assert state.damage() is None
    optimizer.state[model[2].weight]["exp_avg"].scale[0] = torch.nan
    assert state.damage() == "the optimizer's exp_avg for '2.weight'"


def test_a_resume_brings_back_a_quantized_base_or_says_that_it_differs():
    def other_base():
        torch.manual_seed(1)
        return qlora()

    run(qlora, 4, "run")
    with pytest.raises(autopilot.AutopilotError, match=r"quant_state|same base weights"):
        run(other_base, 8, "run")


def test_a_tensor_rate_stays_the_loops_own_after_a_resume():
    for expected in (0.01, 0.0025):
        model, rate = toy.network(), torch.tensor(0.01)
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        settings = {"config": toy.QUIET, "run_dir": "run", "resume": True}
        with autopilot.wrap(model, optimizer, scheduler, **settings) as pilot:
            assert optimizer.param_groups[0]["lr"] is rate
            assert float(rate) == pytest.approx(expected)
            toy.train(pilot, model, optimizer, 2, scheduler)


def test_a_check_that_fails_costs_a_snapshot_and_a_warning(monkeypatch):
    def fail(*_):
        raise NotImplementedError("no such operator")

    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer, snapshots={"every_steps": 5, "trust_after": 1}) as pilot:
        toy.train(pilot, model, optimizer, 8)
        with monkeypatch.context() as patch:
            patch.setattr(train_state, "total_norm", fail)
            toy.train(pilot, model, optimizer, 5, first=9)
        toy.train(pilot, model, optimizer, 1, first=14, before=toy.poison(model, 14))
    reference = toy.network()
    toy.train(None, reference, torch.optim.Adam(reference.parameters(), 0.01), 5)
    at_five = toy.weights(reference)
    assert toy.same(toy.weights(model), at_five)
    assert "NotImplementedError: no such operator" in "".join(toy.warnings(pilot))


def test_a_state_object_that_cannot_be_read_is_left_out():
    class Broken(nn.Module):
        def state_dict(self):
            raise OSError("not now")

    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer, state={"broken": Broken()}) as pilot:
        toy.train(pilot, model, optimizer, 30, before=toy.poison(model, 28))
    assert [d.actions[0] for d in pilot.decisions] == ["rollback"]
    assert "state['broken'] is left out of a snapshot: not now" in toy.warnings(pilot)


def test_an_expanded_buffer_ends_neither_a_skip_nor_a_rollback():
    def faults(step, x, y):
        return toy.poison(model, 4)(step, x, y) or toy.bad_batches(2)(step, x, y)

    model = toy.network()
    model.register_buffer("positions", torch.arange(4.0).expand(3, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 6, before=faults)
    assert [d.actions[0] for d in pilot.decisions] == ["skip_step", "rollback"]
    assert toy.warnings(pilot) == []
