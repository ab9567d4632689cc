"""What a user does to a model works the same while hooks are on it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from autopilot.diagnostics.layers import DeadUnitSampler
from autopilot.diagnostics.trace import Trace
from tests.diagnostics.kit import hook_count, mlp, rows


class OwnGELU(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


def saved(model, _x):
    file = io.BytesIO()
    torch.save(model, file)
    return b"autopilot" in file.getvalue()


USES = {
    "script": lambda model, x: torch.jit.script(model)(x).tolist(),
    "trace": lambda model, x: len(list(torch.jit.trace(model, x).inlined_graph.nodes())),
    "export": lambda model, x: len(torch.export.export(model, (x,)).graph.nodes),
    "fx": lambda model, x: torch.fx.symbolic_trace(model).code,
    "make_fx": lambda model, x: make_fx(model)(x).code,
    "vmap": lambda model, x: torch.vmap(model)(x.view(2, 32, 8)).tolist(),
    "deepcopy": lambda model, x: hook_count(copy.deepcopy(model)),
    "save": saved,
}


@pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("use", USES)
def test_hooks_neither_show_nor_suffer(use):
    if use in ("script", "trace") and not hasattr(torch.jit, use):
        pytest.skip("no TorchScript")
    model, (x, _) = mlp(act=OwnGELU()), rows(64)
    model.first.bias.data[:8] = -100
    sampler, trace = DeadUnitSampler(model), Trace(model)
    sampler.arm()
    watched = USES[use](model, x)
    model(x)
    assert sampler.collect() == (0.25, "act")
    assert trace.read()[-1].peak == model(x).abs().max().item()
    trace.close()
    assert watched == USES[use](model, x)
    assert not [module for module in model.modules() if vars(module._forward_hooks)]


def test_copies_of_a_watched_model_carry_the_users_hooks():
    model = mlp()
    Trace(model)
    model.act.register_forward_hook(print)
    assert list(model.act._forward_hooks.values()) == [print]
    assert hook_count(copy.deepcopy(model)) == hook_count(pickle.loads(pickle.dumps(model))) == 1
