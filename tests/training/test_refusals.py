import pytest
import torch

import autopilot
from tests import toy


def test_an_optimizer_that_takes_no_hooks_is_refused():
    class Standalone(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.param_groups = [{"params": list(parameters)}]

    model = toy.network()
    with pytest.raises(autopilot.AutopilotError, match=r"Standalone does not call .*__init__"):
        toy.wrap(model, Standalone(model.parameters()))


def test_a_model_that_is_not_materialized_is_refused():
    model = toy.network().to("meta")
    with pytest.raises(autopilot.AutopilotError, match="meta device"):
        toy.wrap(model, torch.optim.SGD(model.parameters()))


def test_capturing_the_update_in_a_cuda_graph_is_refused(monkeypatch):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters())
    with toy.wrap(model, optimizer), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(autopilot.AutopilotError, match="step outside the graph"):
            optimizer.step()
