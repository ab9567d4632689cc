import dataclasses
from collections import OrderedDict, namedtuple

import numpy as np
import torch
from torch.testing._internal.two_tensor import TwoTensor

from autopilot._torch import tensors

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    pair: Pair
    note: str


def nested():
    record = Record(Pair(torch.tensor(1.0), np.ones(2)), "text")
    return OrderedDict(a=[torch.tensor(0.0), None], b=record)


def test_every_walk_finds_the_same_tensors():
    value = nested()
    assert [float(t) for t in tensors.tensors_in(value)] == [0, 1]
    assert [path for path, _ in tensors.tensors_with_paths(value)] == [("a", 0), ("b", "pair", "x")]
    names = ["batch['a'][0]", "batch['b'].pair.x", "batch['b'].pair.y"]
    assert [name for name, _ in tensors.named_tensors(value)] == names


def test_mapping_keeps_each_containers_type_and_leaves_the_original():
    value = nested()
    mapped = tensors.map_tensors(lambda tensor: tensor + 5, value)
    assert (type(mapped), type(mapped["b"]), type(mapped["b"].pair)) == (OrderedDict, Record, Pair)
    assert [float(t) for t in tensors.tensors_in([mapped, value])] == [5, 6, 0, 1]


def test_size_counts_what_is_held():
    pair = TwoTensor(torch.zeros(2), torch.zeros(2))
    assert (
        tensors.size_of([pair, torch.zeros(3, dtype=torch.int8), torch.empty(9, device="meta")])
        == 19
    )
