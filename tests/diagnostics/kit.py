"""Small real models, and a fingerprint of all that diagnosis must leave alone."""

import copy
import random
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from autopilot.diagnostics.causes.diagnoser import Diagnoser
from autopilot.state.objects import TrainingObjects


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(**middle):
    """`first`, then the given modules (a ReLU by default), then `head`."""
    model = nn.Sequential()
    parts = {"first": nn.Linear(8, 32), **(middle or {"act": nn.ReLU()}), "head": nn.Linear(32, 3)}
    for name, module in parts.items():
        model.add_module(name, module)
    return model


def stateful_mlp():
    return mlp(norm=nn.BatchNorm1d(32), act=nn.ReLU(inplace=True), drop=nn.Dropout(0.2))


def rows(count=32):
    return torch.randn(count, 8), torch.randint(3, (count,))


def classify(model):
    return lambda batch: F.cross_entropy(model(batch[0]), batch[1])


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def _bits(value):
    if isinstance(value, torch.Tensor):
        return (
            value.detach()
            .to_dense()
            .contiguous()
            .flatten()
            .view(torch.uint8)
            .clone()
            .numpy()
            .tobytes()
        )
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict):
        return {key: _bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_bits(item) for item in value]
    return copy.copy(value)


def fingerprint(model, *others):
    return _bits(
        {
            "state": model.state_dict(),
            "grads": [p.grad for p in model.parameters()],
            "identity": [(id(p.grad), p.data_ptr()) for p in model.parameters()],
            "modes": [m.training for m in model.modules()],
            "generators": [torch.get_rng_state(), random.getstate(), np.random.get_state()],
            "others": [x.state_dict() if hasattr(x, "state_dict") else x for x in others],
        }
    )


@contextmanager
def untouched(model, *others):
    before = fingerprint(model, *others)
    yield
    after = fingerprint(model, *others)
    assert [key for key in before if before[key] != after[key]] == []


def diagnoser_of(model, optimizer, run_dir):
    return Diagnoser(TrainingObjects.of(model, optimizer, None, None), run_dir)
