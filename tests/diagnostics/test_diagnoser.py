import dataclasses
import gc
import json
import weakref
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from autopilot.diagnostics.causes import diagnoser
from autopilot.diagnostics.layers import DeadUnitSampler
from tests.diagnostics.kit import (
    Apply,
    classify,
    diagnoser_of,
    fingerprint,
    hook_count,
    mlp,
    rows,
    stateful_mlp,
    untouched,
)


class Case:
    def __init__(self, model, loss_fn=None):
        self.model = model
        self.loss_fn = loss_fn or classify(model)
        self.optimizer = torch.optim.Adam(model.parameters())
        self.diagnoser = diagnoser_of(model, self.optimizer, Path("run"))

    def explain(self, detector="nan", batch=None, rerun=True, step=1, scale=1.0):
        batch = batch or rows()
        self.optimizer.zero_grad()
        rng_state = torch.get_rng_state()
        (self.loss_fn(batch) * scale).backward()
        given = {"loss_fn": self.loss_fn, "batch": batch, "rng_state": rng_state} if rerun else {}
        with untouched(self.model, self.optimizer):
            found = self.diagnoser.explain(detector, step, grad_scale=scale, **given)
        assert json.loads(json.dumps(found, allow_nan=False)) == found
        assert "rerun_failed" not in found
        assert self.diagnoser.armed == bool(hook_count(self.model))
        return found

    def blame(self, *args, **kwargs):
        found = self.explain(*args, **kwargs)
        return found.get("source"), found.get("where")


def bad_rows(value=torch.nan):
    x, y = rows()
    x[5, 2] = value
    return x, y


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner = nn.Linear(32, 32)
        self.function = function

    def forward(self, x):
        return self.inner(self.function(x))


def root_of_zero(x):
    return x + (x * 0).sqrt()


@pytest.fixture(params=["rerun", "next occurrence"])
def second_look(request):
    """Diagnoses a fault by running it again, or by watching it recur in the user's own loop."""

    def look(case, batch=None, detector="nan"):
        if request.param == "rerun":
            return case.explain(detector, batch)
        assert "watching_until" in case.explain(detector, batch, rerun=False)
        case.diagnoser.expire(1)
        found = case.explain(detector, batch, rerun=False, step=2)
        assert not case.diagnoser.armed
        return found

    return look


def test_a_bad_input_is_blamed_and_not_the_statistics_it_spoiled(second_look):
    found = second_look(Case(stateful_mlp()), bad_rows())
    assert found["source"] == "input" and found["where"] in ("batch[0]", "input")


@pytest.mark.parametrize(
    ("odd", "source", "words"),
    [
        (lambda: Apply(torch.log), "module", "odd (Apply) was the first"),
        (lambda: Apply(lambda x: (x * 0).log()), "module", "odd (Apply) was the first"),
        (lambda: Block(torch.log), "module", "just before it called odd.inner"),
        (lambda: Apply(root_of_zero), "gradient", "odd (Apply), in SqrtBackward0"),
        (lambda: Block(root_of_zero), "gradient", "odd (Block), in SqrtBackward0"),
    ],
)
def test_the_first_module_is_named(second_look, odd, source, words):
    found = second_look(Case(mlp(odd=odd(), norm=nn.BatchNorm1d(32), act=nn.ReLU(inplace=True))))
    assert (found["source"], found["where"]) == (source, "odd")
    assert words in found["summary"] and found["advice"]


def test_the_loss_is_blamed(second_look):
    model = mlp()
    assert second_look(Case(model, lambda b: model(b[0]).sqrt().mean()))["source"] == "loss"


def test_an_overflow_inside_a_module_with_a_float32_result_is_named(second_look):
    def attend(x):
        return (x.half() @ x.half().T).float().softmax(-1) @ x

    model = mlp(odd=Apply(attend))
    model.first.weight.data *= 500
    found = second_look(Case(model))
    assert found["where"] == "odd" and "bfloat16" in found["advice"][0]


def test_an_attention_mask_is_not_blamed(second_look):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation=Apply(torch.log))
    batch = torch.randn(2, 4, 8), nn.Transformer.generate_square_subsequent_mask(4)
    found = second_look(Case(layer, lambda b: layer(*b).square().mean()), batch)
    assert found["where"] == "activation"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_are_seen(second_look, reentrant):
    model = mlp(odd=Apply(torch.log), act=nn.Tanh())

    def loss_fn(batch):
        hidden = checkpoint(model[1:3], model.first(batch[0]), use_reentrant=reentrant)
        return F.cross_entropy(model.head(hidden), batch[1])

    assert second_look(Case(model, loss_fn))["where"] == "odd"


def test_an_outlier_behind_an_explosion_is_named(second_look):
    found = second_look(Case(mlp()), bad_rows(1e5), "gradient_explosion")
    assert found["source"] == "input" and "1e+05" in found["summary"]


def test_a_bad_target_and_a_huge_input_are_named():
    model = mlp()
    case = Case(model, lambda batch: F.mse_loss(model(batch["x"]), batch["y"]))
    target = torch.zeros(4, 3)
    assert case.blame(batch={"x": torch.full((4, 8), 1e30), "y": target})[1] == "batch['x']"
    target[2, 1] = torch.inf
    found = case.explain(batch={"x": torch.randn(4, 8), "y": target})
    assert (found["where"], found["rows"]) == ("batch['y']", [2])


@pytest.mark.parametrize("rerun", [True, False])
def test_weights_and_optimizer_state(rerun):
    case = Case(mlp())
    case.explain("diagnose")
    case.optimizer.step()
    weight = case.model.head.weight
    case.optimizer.state[weight]["exp_avg"][0, 0] = torch.nan
    assert case.blame(rerun=rerun) == ("optimizer_state", "head.weight")
    case.optimizer.step()
    assert "and so is the weight" in case.explain(rerun=rerun)["summary"]
    case.optimizer.state.clear()
    assert case.blame(rerun=rerun) == ("weight", "head.weight")
    weight.data.fill_(3e38)
    assert "finite but huge (head.weight" in case.explain(rerun=rerun)["summary"]
    assert not case.diagnoser.armed


def test_spoiled_statistics_are_the_cause_in_validation():
    case = Case(stateful_mlp())
    case.model(bad_rows()[0])
    found = case.diagnoser.explain("nan", 1)
    assert (found["source"], found["where"]) == ("buffer", "norm.running_mean")


def test_half_precision_overflow_gets_its_own_advice():
    model = mlp(odd=Apply(lambda x: x * 1e6))
    case = Case(model, torch.autocast("cpu", torch.float16)(classify(model)))
    found = case.explain()
    assert found["where"] == "odd" and "bfloat16" in found["advice"][0]


def test_the_rerun_repeats_the_random_draws(capsys):
    Case(mlp(odd=Apply(lambda x: print(torch.rand(1)) or x))).explain()
    first, again = capsys.readouterr().out.splitlines()
    assert first == again


def test_a_failing_rerun_falls_back_on_the_weights():
    case = Case(mlp())
    case.model.first.bias.data[0] = torch.inf
    found = case.diagnoser.explain("nan", 1, loss_fn=lambda batch: 1 / 0, batch=rows())
    assert found["where"] == "first.bias" and "ZeroDivisionError" in found["rerun_failed"]
    assert hook_count(case.model) == 0


def test_explosions_name_the_layer():
    case = Case(mlp(odd=Apply(lambda x: x * 1e4)))
    assert case.blame("gradient_explosion") == ("module", "odd")
    case = Case(mlp(odd=Apply(lambda x: x + (x - x.detach() + 1e-14).sqrt())))
    assert case.blame("gradient_explosion") == ("gradient", "odd")
    case = Case(mlp())
    case.model.head.weight.data *= 1000
    found = case.explain("divergence", rerun=False)
    assert (found["source"], found["where"], found["layers"][0]["name"]) == (
        ("weight", "head", "first")
    )


def test_a_frozen_layer_is_not_blamed_for_its_size():
    case = Case(mlp())
    case.model.head.weight.requires_grad_(False).mul_(1000)
    assert case.explain("divergence", rerun=False).get("source") != "weight"


def test_the_largest_gradient_alone_is_no_cause():
    found = Case(mlp()).explain("loss_spike")
    assert found["summary"].startswith("The cause is unknown")
    assert "source" not in found and found["advice"] == []


def test_another_optimizers_layer_is_not_blamed():
    case = Case(mlp())
    case.diagnoser = diagnoser_of(
        case.model, torch.optim.SGD(case.model.first.parameters()), Path()
    )
    assert [layer["name"] for layer in case.explain("loss_spike")["layers"]] == ["first"]


def test_the_loss_scale_is_taken_out():
    case, batch = Case(mlp()), rows()
    assert case.explain("stall", batch, scale=1024.0) == case.explain("stall", batch)


def test_vanishing_names_the_layer():
    deep = [part for _ in range(12) for part in (nn.Linear(32, 32), nn.Sigmoid())]
    found = Case(mlp(body=nn.Sequential(*deep))).explain("gradient_vanishing", rerun=False)
    assert "reaches first, body.0" in found["summary"] and "sigmoid" in found["advice"][0]
    for activation, bias in ((nn.ReLU(), -100), (nn.Tanh(), 100)):
        case = Case(mlp(act=activation))
        case.model.first.bias.data.fill_(bias)
        assert case.blame("gradient_vanishing") == ("module", "act")


def test_dead_units_are_explained_in_both_loop_styles():
    case = Case(mlp())
    case.model.first.bias.data[:24] = -100
    assert "24 of 32 units of act" in case.explain("dead_neurons", rows(128))["summary"]
    assert "75% of the units of first" in case.explain("dead_neurons", rows(128), False)["summary"]


def test_sparse_frozen_and_unused_parameters():
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4, sparse=True), "unused": nn.Linear(2, 2)})
    model["frozen"] = nn.Linear(4, 1).requires_grad_(False)
    case = Case(model, lambda batch: model["frozen"](model["embed"](batch[1])).mean())
    for detector in ("stall", "gradient_explosion", "gradient_vanishing", "dead_neurons"):
        assert [layer["name"] for layer in case.explain(detector)["layers"]] == ["embed"]


Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    pair: Pair
    extras: dict


def test_the_saved_batch_loads_safely_and_leaves_its_data_set_behind():
    x, y = rows(10_000)
    x[1] = torch.nan
    extras = {"text": ["a", "b"], "array": np.arange(3), "weight": np.float32(2), "path": Path()}
    model = mlp()
    case = Case(model, lambda record: classify(model)(record.pair))
    found = case.explain(batch=Record(Pair(x[:4], y[:4]), extras))
    assert found["where"] == "batch.pair.x"
    assert Path(found["batch_file"]).stat().st_size < 20_000
    saved = torch.load(found["batch_file"], weights_only=True)["batch"]
    assert classify(model)(saved["pair"]).isnan() and saved["extras"]["text"] == ["a", "b"]


def test_saved_batches_are_capped(monkeypatch):
    case = Case(mlp())
    found = [
        case.explain(batch=bad_rows(), step=step) for step in range(diagnoser.MAX_BATCH_FILES + 1)
    ]
    assert "saved already" in found[-1]["batch_not_saved"]
    monkeypatch.setattr(diagnoser, "MAX_BATCH_BYTES", 100)
    assert "MiB" in case.explain(batch=bad_rows(), step=0)["batch_not_saved"]
    assert len(list(Path("run/batches").iterdir())) == diagnoser.MAX_BATCH_FILES


def armed(model):
    case = Case(model)
    case.explain(batch=bad_rows(), rerun=False)
    assert case.diagnoser.armed
    return case


def test_watches_are_bounded_in_length_and_number():
    case = Case(mlp())
    for _ in range(diagnoser.MAX_TRACES):
        until = case.explain(batch=bad_rows(), rerun=False)["watching_until"]
        case.diagnoser.expire(until - 1)
        assert case.diagnoser.armed
        case.diagnoser.expire(until)
        assert hook_count(case.model) == 0
    assert "watching_until" not in case.explain(batch=bad_rows(), rerun=False)


def test_hooks_read_nothing_and_keep_no_activation():
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(str(func))
            return func(*args, **(kwargs or {}))

    seen, outputs = set(), []
    case = armed(mlp())
    sampler = DeadUnitSampler(case.model)
    sampler.arm()
    case.model.act.register_forward_hook(
        lambda _module, _args, out: outputs.append(weakref.ref(out.untyped_storage()))
    )
    gc.disable()
    try:
        with Operations():
            case.loss_fn(rows()).backward()
        assert outputs[0]() is None
    finally:
        gc.enable()
    assert {"aten.aminmax.default", "aten.amax.default"} <= seen
    assert not [name for name in seen if "local_scalar" in name or "nonzero" in name]


def test_training_under_hooks_is_bit_for_bit_the_same():
    def train(watched):
        torch.manual_seed(1)
        case = armed(stateful_mlp())
        sampler = DeadUnitSampler(case.model)
        sampler.arm() if watched else case.diagnoser.close()
        for _ in range(3):
            case.optimizer.zero_grad()
            case.loss_fn(rows()).backward()
            case.optimizer.step()
        return fingerprint(case.model)["state"]

    assert train(watched=True) == train(watched=False)
