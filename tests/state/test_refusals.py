import pytest
import torch

import autopilot
from autopilot import journal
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


ENGINE = """
class Engine(torch.nn.Module):
    def __init__(self, module, optimizer):
        super().__init__()
        self.module, self.optimizer = module, optimizer

    def step(self):
        self.optimizer.step()
"""


def engine_from(package, model, optimizer):
    """A stand-in for a library's wrapper, since none of them is installed."""
    namespace = {"__name__": package, "torch": torch}
    exec(ENGINE, namespace)
    return namespace["Engine"](model, optimizer)


@pytest.mark.parametrize("package", ["megatron.core.optimizer.optimizer", "torch_xla.core"])
def test_an_engine_is_refused_at_wrap_or_else_before_its_first_update(package):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine, before = engine_from(package, model, optimizer), toy.weights(model)
    for given in ((engine, optimizer), (model, engine)):
        with pytest.raises(autopilot.AutopilotError, match="cannot serve"):
            toy.wrap(*given)
    toy.loss_of(model)(toy.batch(0)).backward()
    with toy.wrap(model, optimizer) as pilot, pytest.raises(autopilot.AutopilotError):
        engine.step()
    assert any(getattr(record, "unprotected", None) for record in journal.read(pilot.run_dir))
    assert toy.same(toy.weights(model), before)
