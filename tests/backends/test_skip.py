"""What a skipped update does, for optimizers that are not torch's own."""

import math
import threading
import warnings

import pytest
import torch

from tests import toy


class Foreign(torch.optim.Optimizer):
    """Takes no argument in `zero_grad`, needs every gradient, and moves by momentum alone."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})
        self.calls = 0

    def zero_grad(self):
        super().zero_grad()

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure() if closure else None
        self.calls += 1
        for group in self.param_groups:
            for p in group["params"]:
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                p.sub_(momentum.mul_(0.9).add_(p.grad), alpha=group["lr"])
        return loss


def backward(model, step, bad=False):
    x, y = toy.batch(step)
    loss = toy.loss_of(model)((x * math.nan if bad else x, y))
    loss.backward()
    return loss


@pytest.mark.parametrize("style", ["own", "step"])
def test_the_optimizers_body_does_not_run(style):
    model = toy.network()
    optimizer = Foreign(model.parameters())
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 5, style=style)
        before = toy.weights(model)
        toy.train(pilot, model, optimizer, 1, before=toy.bad_batches(6), style=style, first=6)
        assert toy.same(before, model.state_dict()) and optimizer.calls == 5
        assert not any(p.grad.any() for p in model.parameters())
        toy.train(pilot, model, optimizer, 1, style=style, first=7)
    assert optimizer.calls == 6


def test_each_optimizer_of_a_list_is_skipped():
    model = toy.network()
    optimizers = [Foreign(model[0].parameters()), Foreign(model[4].parameters())]
    with toy.wrap(model, optimizers) as pilot:
        toy.train(pilot, model, None, 4, before=toy.bad_batches(3), style="step")
    assert [one.calls for one in optimizers] == [3, 3]


@pytest.mark.parametrize("fault", ["batch", "weights"])
def test_gradients_that_a_graph_writes_in_place_stay_attached(fault):
    model = toy.network()
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 0.01)
    static = [torch.zeros_like(p) for p in parameters]
    for parameter, gradient in zip(parameters, static, strict=True):
        parameter.grad = gradient
    plant = toy.bad_batches(3) if fault == "batch" else toy.poison(model, 3)
    with toy.wrap(model, optimizer) as pilot:
        for step in range(1, 101):
            loss = toy.loss_of(model)(plant(step, *toy.batch(step)) or toy.batch(step))
            for into, gradient in zip(static, torch.autograd.grad(loss, parameters), strict=True):
                into.copy_(gradient)
            optimizer.step()
    assert [d.step for d in pilot.decisions] == [3] and toy.val_loss(model) < 0.6
    assert all(p.grad is gradient for p, gradient in zip(parameters, static, strict=True))


def test_a_first_step_that_was_bound_before_wrap_returns_its_closures_loss_and_warns_of_nothing():
    model = toy.network()
    optimizer = Foreign(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step, losses = optimizer.step, []
    with toy.wrap(model, optimizer, scheduler), warnings.catch_warnings(action="error"):
        returned = step(lambda: losses.append(backward(model, 1, bad=True)) or losses[0])
        scheduler.step()
    assert len(losses) == 1 and returned is losses[0] and optimizer.calls == 0


def test_a_compiled_step_is_skipped():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    moved = []
    with toy.wrap(model, optimizer):
        for step in range(1, 5):
            before = toy.weights(model)
            optimizer.zero_grad()
            backward(model, step, bad=step == 3)
            update()
            moved.append(not toy.same(before, model.state_dict()))
    assert moved == [True, True, False, True]


def test_another_optimizer_of_the_class_steps_during_a_skip():
    model, other_model = toy.network(), toy.network()
    optimizer, other = Foreign(model.parameters()), Foreign(other_model.parameters())

    def step_the_other(*_):
        thread = threading.Thread(target=other.step)
        thread.start()
        thread.join()

    backward(other_model, 1)
    with toy.wrap(model, optimizer):
        optimizer.register_step_pre_hook(step_the_other)
        backward(model, 1, bad=True)
        optimizer.step()
    assert (optimizer.calls, other.calls) == (0, 1)


def test_a_step_that_other_code_has_replaced_moves_nothing(monkeypatch):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    hidden = torch.optim.SGD.step
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: hidden(self))
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 2)
        before = toy.weights(model)
        toy.train(pilot, model, optimizer, 1, before=toy.bad_batches(3), first=3)
    assert toy.same(before, model.state_dict())
    assert not any(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("renewed", [False, True], ids=["one scaler", "one for each epoch"])
def test_a_scaler_that_wrap_was_not_given_is_found(renewed):
    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    bad, poisoned = toy.bad_batches(10), toy.poison(model, 70)
    with toy.wrap(model, optimizer) as pilot:
        for step in range(1, 121):
            if renewed and step % 30 == 0:
                scaler = torch.amp.GradScaler("cpu", 1024.0)
            data = toy.batch(step)
            data = bad(step, *data) or poisoned(step, *data) or data
            optimizer.zero_grad()
            scaler.scale(toy.loss_of(model)(data)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [(d.step, d.actions[0]) for d in pilot.decisions] == [
        (10, "skip_step"),
        (70, "rollback"),
    ]
    assert scaler.get_scale() == 1024.0 and "step" not in vars(scaler)
    assert toy.val_loss(model) < 0.45 and toy.verified(pilot)


@pytest.mark.parametrize("style", ["own", "step"])
def test_an_empty_batch_has_a_nan_loss_and_is_not_skipped(style):
    def empty(step, x, y):
        return (x[:0], y[:0]) if step % 3 == 0 or 40 < step < 50 else None

    model, twin = toy.network(), toy.network()
    optimizer = Foreign(model.parameters())
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 80, before=empty, style=style)
    toy.train(None, twin, Foreign(twin.parameters()), 80, before=empty)
    assert math.isnan(toy.logged(pilot, "loss")[3]) and pilot.decisions == []
    assert toy.same(model.state_dict(), twin.state_dict()) and toy.verified(pilot)


def test_a_batch_that_spoils_the_buffers_is_skipped_although_the_loop_mends_its_gradients():
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model.parameters():
        parameter.register_hook(torch.nan_to_num)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 5, before=toy.bad_batches(3))
    assert toy.acts(pilot) == [(3, "nan", ["skip_step"])] and math.isfinite(toy.val_loss(model))
