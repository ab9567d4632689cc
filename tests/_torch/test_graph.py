"""The helpers that read an autograd graph, and the private torch names behind them."""

import torch
from torch import nn

from autopilot._torch import graph, private


def test_a_node_gives_the_shape_of_its_output():
    column = torch.ones(3, 1, requires_grad=True) * 2
    assert private.output_shape(column.grad_fn) == (3, 1)
    assert private.output_shape((column - torch.ones(3)).grad_fn) == (3, 3)


def test_the_scalers_factor_is_found_behind_a_division():
    layer, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    loss = scaler.scale(layer(torch.ones(4, 2)).mean()) / 4
    nodes = list(graph.rescalings(loss))
    assert [graph.operation(node) for node in nodes] == ["Div", "Mul", "Mean"]
    assert private.saved_factor(nodes[1]).data_ptr() == private.loss_scale(scaler).data_ptr()
    assert private.saved_factor(nodes[2]) is None
    assert set(graph.leaves(loss)) == set(layer.parameters())
