"""Tensors that are measured together get the figures that each would get alone."""

import math

import pytest
import torch

from autopilot._torch.tensors import total_norm
from autopilot.diagnostics.tensor_stats import count_all_non_finite, measure_all


def mixed():
    torch.manual_seed(0)
    tensors = [torch.randn(shape) * 10**i for i, shape in enumerate([(3, 4), (5,)] * 3)]
    tensors[2][0, :2] = torch.tensor([math.nan, math.inf])
    tensors[3][1] = 0
    return tensors


def test_each_tensor_of_one_shape_has_its_own_statistics():
    tensors = mixed()
    for tensor, stats in zip(tensors, measure_all(dict(enumerate(tensors))).values(), strict=True):
        finite = tensor[tensor.isfinite()]
        assert (stats.count, stats.non_finite) == (tensor.numel(), tensor.numel() - len(finite))
        assert (stats.low, stats.high, stats.zeros) == (*finite.aminmax(), (finite == 0).sum())
        assert stats.norm == pytest.approx(float(finite.norm()), rel=1e-5)
    assert count_all_non_finite([torch.arange(3), *tensors]) == [0, 0, 0, 2, 0, 0, 0]


def test_the_norm_of_many_tiny_tensors_is_that_of_all_their_values():
    tensors = list(torch.randn(2100, 3))
    assert float(total_norm(tensors)) == pytest.approx(float(torch.stack(tensors).norm()), rel=1e-5)
