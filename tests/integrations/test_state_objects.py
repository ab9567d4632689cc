"""The objects in `AutopilotCallback(state=...)` come through the trainer's own checkpoints."""

import pytest
import torch

from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


@pytest.mark.parametrize("framework", [kit.Lightning, kit.Transformers])
def test_they_are_resumed(framework):
    torch.manual_seed(1)
    saved, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    framework().train(Job(2, save_every=2), framework.Callback(QUIET, state={"ema": saved}))
    framework().train(Job(3, resume_from=2), framework.Callback(QUIET, state={"ema": fresh}))
    assert torch.equal(fresh.weight, saved.weight)
