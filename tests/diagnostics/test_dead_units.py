import torch
from torch import nn

from autopilot.diagnostics.layers import DeadUnitSampler
from tests.diagnostics.kit import hook_count, mlp, rows


def sample(model, *inputs):
    sampler = DeadUnitSampler(model)
    sampler.arm()
    for x in inputs:
        model(x)
    found = sampler.collect()
    assert hook_count(model) == 0
    return found


def test_rows_add_up_over_passes():
    model = mlp(act=nn.ReLU(inplace=True))
    model.first.bias.data[:8] = -100
    assert sample(model, rows(40)[0]) is None
    assert sample(model, rows(40)[0], rows(40)[0]) == (0.25, "act")


def test_units_are_channels_after_a_convolution_and_features_after_a_linear_layer():
    convolution, linear = nn.Conv1d(8, 4, 1), nn.Linear(8, 4)
    for layer in (convolution, linear):
        layer.bias.data[:2] = -100
        assert sample(nn.Sequential(layer, nn.GELU()), torch.randn(16, 8, 8)) == (0.5, "1")


def test_a_shared_activation_is_counted_for_each_layer():
    relu = nn.ReLU()
    model = mlp(act=relu, second=nn.Linear(32, 32), again=relu)
    model.second.bias.data.fill_(-100)
    assert sample(model, rows(64)[0]) == (1.0, "act after second")


def test_nothing_is_measured_in_evaluation_or_where_units_cannot_die():
    assert sample(mlp().eval(), rows(64)[0]) is None
    assert sample(mlp(act=nn.LeakyReLU()), rows(64)[0]) is None
    assert DeadUnitSampler(mlp()).collect() is None


def test_fused_transformer_evaluation_is_unchanged():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=nn.GELU(), batch_first=True).eval()
    x = torch.randn(4, 9, 16)
    with torch.no_grad():
        expected = layer(x)
        DeadUnitSampler(layer).arm()
        assert torch.equal(layer(x), expected)
