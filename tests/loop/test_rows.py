"""Whether a model treats each row on its own, and how its parts' outputs are joined."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopilot.loop.oom.rows import Call, RowTests, measure_rows

X = torch.randn(8, 6, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(48).reshape(8, 6) % 4
LABELS[2, 2:] = LABELS[5, 1:] = LABELS[6] = -100


class Net(nn.Module):
    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.finish = nn.Linear(4, 4), finish
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, labels=None):
        return self.finish(self, self.layer(x), labels)


def call_of(finish):
    return Call(Net(finish), (X,), {"labels": LABELS})


@pytest.mark.parametrize(
    "finish",
    [
        lambda net, h, y: (h.flatten(0, 1), h.transpose(0, 1), None, net.layer.bias.detach()),
        lambda net, h, y: {"loss": F.cross_entropy(h.mT, y), "logits": h},
        lambda net, h, y: F.cross_entropy(h[:, :-1].mT, y[:, 1:]),
        lambda net, h, y: [F.cross_entropy(h.mT, y, reduction="sum"), h.square().mean()],
    ],
    ids=["layouts", "mean over labels", "shifted labels", "sum and mean"],
)
def test_independent_rows_join_to_the_whole_output(finish):
    call = call_of(finish)
    found = measure_rows(call)
    parts = [call.take(span) for span in (range(3), range(3, 6), range(6, 7), range(7, 8))]
    torch.testing.assert_close(found.join([part.run() for part in parts], parts), call.run())


@pytest.mark.parametrize(
    "finish",
    [
        lambda net, h, y: h.softmax(0),
        lambda net, h, y: h + h.mean(0) - h.mean(0).detach(),
        lambda net, h, y: h + 0 * net.count.add_(1),
        lambda net, h, y: setattr(net, "penalty", h.abs().mean()) or h,
        lambda net, h, y: h[:, 0] @ h[:, 1].T,
        lambda net, h, y: (h[:, 0] @ h[:, 1].T).logsumexp(1).mean(),
        lambda net, h, y: h * 0,
        lambda net, h, y: (h, h.sum().item()),
    ],
)
def test_rows_that_are_not_shown_to_be_independent_leave_no_trace(finish):
    call = call_of(finish)
    generator = torch.get_rng_state()
    assert measure_rows(call) is None
    assert call.module.count == 0 and call.module.layer.weight.grad is None
    assert torch.equal(generator, torch.get_rng_state())


def test_dropout_leaves_rows_independent():
    assert measure_rows(call_of(lambda net, h, y: F.dropout(h))).draws


def test_a_frozen_batch_norm_that_thaws_is_no_longer_split():
    model, tests = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(6).eval()), RowTests()
    assert tests.of(Call(model, (X,), {}))
    assert tests.of(Call(model.train(), (X,), {})) is None
