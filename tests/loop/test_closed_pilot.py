import gc
import weakref

import optuna  # noqa: F401 (`wrap` then looks for a trial, and must not hold our variables)
import pytest
import torch

import autopilot
from tests import toy


def test_a_closed_pilot_keeps_its_results_and_neither_the_model_nor_the_optimizer():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 5, before=toy.bad_batches(3), style="step")
        pilot.observe(val_loss=1.0)
    best = toy.weights(model)
    held = [weakref.ref(t) for t in (model[0].weight, optimizer.state[model[0].weight]["exp_avg"])]
    del model, optimizer
    gc.collect()
    assert [tensor() for tensor in held] == [None, None]
    assert (pilot.steps, pilot.state_dict()["step"], pilot.summary().status) == (5, 5, "finished")
    assert toy.acts(pilot) == [(3, "nan", ["skip_step"])]
    assert toy.same(pilot.best_state_dict(), best)
    with pytest.raises(autopilot.AutopilotError, match="closed"):
        pilot.observe(loss=1.0)
