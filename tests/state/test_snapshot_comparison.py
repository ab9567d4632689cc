from operator import attrgetter

import pytest
import torch
from torch import nn

from autopilot._torch import tensors
from autopilot.state.compare import compare, relative_distance


@pytest.mark.parametrize("chunk", [7, 50, 1 << 20])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_sums_are_the_same_in_chunks_of_any_size(chunk, layout, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK_ELEMENTS", chunk)
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(4, 3, 3, 5).to(memory_format=layout))
    weight.grad, saved = torch.randn_like(weight), torch.randn(4, 3, 3, 5)
    moved = (weight - saved).detach()
    expected = [(weight.grad * moved).sum(), moved.square().sum(), saved.square().sum(), 180]
    expected = [float(value) for value in expected]
    assert list(compare({"w": weight}, {"w": saved}, attrgetter("grad"))["w"]) == pytest.approx(
        expected, rel=1e-4
    )


def test_a_sparse_gradient_gives_the_slope_of_its_dense_twin():
    torch.manual_seed(0)
    table, saved = nn.Embedding(9, 4, sparse=True), {"weight": torch.randn(9, 4)}
    table(torch.tensor([1, 1, 5])).square().sum().backward()
    sparse = compare(dict(table.named_parameters()), saved, attrgetter("grad"))["weight"]
    table.weight.grad = table.weight.grad.to_dense()
    assert sparse == pytest.approx(
        compare(dict(table.named_parameters()), saved, attrgetter("grad"))["weight"]
    )


def test_large_weights_and_zero_ones_do_not_hide_how_far_the_typical_one_has_moved():
    saved = {"table": torch.full((10,), 100.0), "layer": torch.ones(30), "bias": torch.zeros(90)}
    weights = {name: tensor + 3 for name, tensor in saved.items()}
    assert relative_distance(compare(weights, saved)) == pytest.approx(3)
