import math

import pytest
import torch
import torch.nn.functional as F

from autopilot import journal
from tests import toy

GUESS = math.log(3)


def by_reward(logits, labels):
    return (F.cross_entropy(logits, labels, reduction="none") * torch.rand(len(labels))).mean()


def written_out(logits, labels):
    return (logits.logsumexp(1) - logits[torch.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize(
    ("loss_of", "passes", "expected"),
    [
        (F.cross_entropy, 1, GUESS),
        (F.cross_entropy, 4, 4 * GUESS),
        (lambda out, y: F.cross_entropy(out, y) / 4, 4, GUESS),
        (lambda out, y: F.cross_entropy(out, y, reduction="sum"), 1, 32 * GUESS),
        (lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1), 1, GUESS),
        (lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 5, 2])), 1, GUESS),
        (lambda out, y: F.nll_loss(out.T[None].log_softmax(1), y[None]), 1, GUESS),
        (lambda out, y: F.cross_entropy(out, y) * torch.rand(()), 1, None),
        (lambda out, y: F.cross_entropy(out, y) + out.square().mean(), 1, None),
        (lambda out, y: F.cross_entropy(out, torch.full_like(out, 1 / 3)), 1, None),
        (lambda out, y: out.square().mean(), 1, None),
        (by_reward, 1, None),
        (written_out, 1, GUESS),
        (lambda out, y: written_out(out, y) + out.square().mean(), 1, None),
        (lambda out, y: (out.logsumexp(1).square() - out[:, 0]).mean(), 1, None),
    ],
)
def test_chance_is_known_for_a_plain_cross_entropy_on_any_scale(loss_of, passes, expected):
    assert measured(loss_of, passes) == (expected and pytest.approx(expected, rel=1e-4))


def test_a_loss_that_is_maximized_has_no_chance_level():
    assert measured(F.cross_entropy, maximize=True) is None


def measured(loss_of, passes=1, **options):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, **options)
    with toy.wrap(model, optimizer) as pilot:
        for step in range(10):
            optimizer.zero_grad()
            for part in range(passes):
                x, y = toy.batch(step * passes + part)
                loss_of(model(x), y).backward()
            optimizer.step()
    *_, end = journal.read(pilot.run_dir)
    return end.learning.get("chance")
