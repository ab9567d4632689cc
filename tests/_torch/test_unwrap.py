import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from autopilot._torch import wrappers


def test_names_are_those_of_the_plain_model():
    plain = nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2)), torch.compile(nn.Linear(2, 2)))
    model = torch.compile(nn.DataParallel(plain))
    assert list(wrappers.wrapper_chain(model))[-1] is plain
    assert list(wrappers.named_modules(model)) == ["", "0", "1"]
    names = [wrappers.plain_name(name) for name, _ in plain.named_parameters()]
    assert names == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert wrappers.is_compiled(plain) and not wrappers.is_sharded(plain)
