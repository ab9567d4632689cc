import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from autopilot.torch_utils import unwrap


def test_names_are_those_of_the_plain_model():
    plain = nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2)), torch.compile(nn.Linear(2, 2)))
    model = torch.compile(nn.DataParallel(plain))
    assert list(unwrap.wrapper_chain(model))[-1] is plain
    assert list(unwrap.named_modules(model)) == ["", "0", "1"]
    names = [unwrap.plain_name(name) for name, _ in plain.named_parameters()]
    assert names == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert unwrap.is_compiled(plain) and not unwrap.is_sharded(plain)
