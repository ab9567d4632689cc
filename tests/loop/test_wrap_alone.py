"""`wrap` alone sees the loss that `backward` is called on."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.checkpoint import checkpoint

from autopilot._torch import loop_hooks
from tests import toy


def setup(**config):
    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    return model, optimizer, toy.wrap(model, optimizer, **config)


def as_logged(losses):
    return pytest.approx(dict(enumerate(losses, start=1)), rel=1e-6)


BACKWARDS = {
    "method": lambda loss: loss.backward(),
    "function": lambda loss: torch.autograd.backward(loss),
    "imported before wrap": torch.autograd.backward,
    "two roots": lambda loss: torch.autograd.backward([loss * 0.25, loss * 0.75]),
    "given a gradient": lambda loss: (-loss).backward(torch.tensor(-1.0)),
    "of shape (1,)": lambda loss: loss.double().view(1).backward(),
}


@pytest.mark.parametrize("backward", BACKWARDS)
def test_the_loss_is_seen_however_backward_is_called(backward):
    model, optimizer, pilot = setup()
    losses = []
    with pilot:
        for step in range(3):
            optimizer.zero_grad()
            loss = toy.loss_of(model)(toy.batch(step))
            losses.append(loss.item())
            BACKWARDS[backward](loss)
            loss *= 100  # in place, for the loop's own log
            optimizer.step()
    assert toy.logged(pilot, "loss") == as_logged(losses) and toy.warnings(pilot) == []


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("divide_after_scaling", [True, False])
def test_micro_batches_add_up_and_the_loss_scale_is_taken_out(given, divide_after_scaling):
    scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
    model, optimizer, pilot = setup(scaler=scaler if given else None)
    losses = []
    with pilot:
        for step in range(5):
            optimizer.zero_grad(set_to_none=False)
            parts = [toy.loss_of(model)(toy.batch(10 * step + part)) for part in range(3)]
            losses.append(sum(parts).item() / 3)
            for loss in parts:
                (
                    scaler.scale(loss) / 3 if divide_after_scaling else scaler.scale(loss / 3)
                ).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 4096 and toy.logged(pilot, "loss") == as_logged(losses)


def test_a_scaled_loss_that_overflows_is_a_routine_overflow():
    scaler = torch.amp.GradScaler("cpu", 2.0**17)
    model, optimizer, pilot = setup(scaler=scaler)
    with pilot:
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(toy.loss_of(model)(toy.batch(step)).half().view(1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**16 and pilot.decisions == []


@pytest.mark.parametrize("set_to_none", [True, False])
def test_each_network_of_a_gan_gets_its_own_loss(set_to_none):
    torch.manual_seed(0)
    generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
    for_generator, for_critic = (torch.optim.SGD(m.parameters(), 0.01) for m in (generator, critic))
    losses = {generator: [], critic: []}
    with toy.wrap(generator, for_generator) as one, toy.wrap(critic, for_critic) as other:
        for _ in range(4):
            critic.zero_grad(set_to_none)
            fake = generator(torch.randn(8, 2))
            real_loss, fake_loss = (
                critic(torch.randn(8, 4)).exp().mean(),
                critic(fake.detach()).mean(),
            )
            real_loss.backward(), fake_loss.backward()
            for_critic.step()
            generator.zero_grad(set_to_none)
            loss = -critic(fake).mean()
            loss.backward()  # which fills the critic's gradients too
            for_generator.step()
            losses[critic].append((real_loss + fake_loss).item())
            losses[generator].append(loss.item())
    assert toy.logged(one, "loss") == as_logged(losses[generator])
    assert toy.logged(other, "loss") == as_logged(losses[critic])


def test_other_backward_passes_do_not_count():
    model, optimizer, pilot = setup()
    bystander, losses = nn.Linear(8, 1), []
    with pilot:
        for step in range(3):
            x, y = toy.batch(step)
            toy.loss_of(model)((x.requires_grad_(), y)).backward()  # for an adversarial example
            optimizer.zero_grad()
            bystander(x).sum().backward()
            torch.autograd.grad(model(x).sum(), x)
            loss = nn.functional.cross_entropy(checkpoint(model, x, use_reentrant=True), y)
            loss.backward()
            losses.append(loss.item())
            optimizer.step()
    assert toy.logged(pilot, "loss") == as_logged(losses)


def test_a_reported_loss_overrides_it_for_good():
    model, optimizer, pilot = setup()
    with pilot:
        for step in range(3):
            toy.loss_of(model)(toy.batch(step)).backward()
            if step != 1:
                pilot.observe(loss=7.0)
            optimizer.step()
            optimizer.zero_grad()
    assert toy.logged(pilot, "loss") == {1: 7.0, 3: 7.0} and toy.warnings(pilot) == []


def test_it_says_once_where_it_cannot_tell():
    model, optimizer, pilot = setup()
    with pilot:
        for step in range(6):
            optimizer.zero_grad()
            model(toy.batch(step)[0]).backward(torch.ones(32, 3))
            optimizer.step()
    (warning,) = toy.warnings(pilot)
    assert "pilot.observe(loss=" in warning and toy.logged(pilot, "loss") == {}


def test_under_accelerate_the_loss_and_the_unclipped_norm_are_seen():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = toy.network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    losses, norms = [], []
    loosen = {"when": {"metric": "loss", "above": 0}, "do": {"scale_clip_norm": 2}, "limit": 1}
    with toy.wrap(model, optimizer, policies=[loosen]) as pilot:
        for step in range(4):
            with accelerator.accumulate(model):
                loss = toy.loss_of(model)(toy.batch(step))
                losses.append(loss.item())
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.01).item())
                optimizer.step()
                optimizer.zero_grad()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert toy.logged(pilot, "loss") == as_logged([sum(losses[:2]) / 2, sum(losses[2:]) / 2])
    assert toy.logged(pilot, "grad_norm") == as_logged(norms)
    assert toy.logged(pilot, "clip_norm") == {1: 0.01, 2: 0.02}


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_gets_no_more_graphs_and_its_loss_is_seen():
    def run(wrapped):
        torch.compiler.reset()
        model, graphs = toy.network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        pilot = wrapped and toy.wrap(model, optimizer)

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def forward_and_backward(data):
            loss = toy.loss_of(model)(data)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss.detach()

        losses = []
        for step in range(4):
            optimizer.zero_grad()
            losses.append(forward_and_backward(toy.batch(step)).item())
            optimizer.step()
        if pilot:
            pilot.close()
            assert toy.logged(pilot, "loss") == as_logged(losses)
        return losses, len(graphs)

    assert run(True) == run(False)


def test_trials_in_parallel_threads_each_get_their_own_loss():
    in_backward = threading.Barrier(2, timeout=60)

    def meet(parameter):
        in_backward.wait()

    def trial(factor):
        model, optimizer, pilot = setup()
        model[0].weight.register_post_accumulate_grad_hook(meet)
        losses = []
        with pilot:
            in_backward.wait()
            for step in range(3):
                optimizer.zero_grad()
                loss = factor * toy.loss_of(model)(toy.batch(step))
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return toy.logged(pilot, "loss") == as_logged(losses)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(trial, [1, 100])) == [True, True]


def hooked_functions():
    return [
        torch.autograd._engine_run_backward,
        torch.amp.GradScaler.scale,
        torch.nn.utils.clip_grad._get_total_norm,
        torch.nn.utils.clip_grad_value_,
    ]


def test_torch_is_put_back_by_the_last_pilot_to_close_or_be_dropped():
    gc.collect()
    if loop_hooks.listeners():
        pytest.skip("an earlier test's pilot is still open")
    before = hooked_functions()
    first, second = setup()[2], setup()[2]
    first.close()
    assert all(now is not was for now, was in zip(hooked_functions(), before, strict=True))
    second.close()
    assert hooked_functions() == before
    setup()
    gc.collect()
    assert hooked_functions() == before


def test_a_listener_that_raises_is_dropped_and_the_loop_goes_on():
    class Faulty(loop_hooks.LoopListener):
        errors = ()

        def before_backward(self, tensors):
            raise ValueError(len(tensors))

        def failed(self, error):
            self.errors += error.args

    listener, weight = Faulty(), torch.ones((), requires_grad=True)
    loop_hooks.subscribe(listener)
    for _ in range(2):
        (3 * weight).backward()
    assert listener.errors == (1,) and weight.grad == 6


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_the_step_by_which_a_distributed_checkpoint_builds_state_is_no_update(kind):
    model = toy.network()
    optimizer = kind(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        for first in (1, 31):  # SGD never has state, so it is stepped each time
            optimizer.zero_grad()
            get_state_dict(model, optimizer)
            toy.train(pilot, model, optimizer, 30, first=first, before=toy.poison(model, 33))
    assert list(toy.logged(pilot, "loss")) == list(range(1, 61))
    assert [d.restored_step for d in pilot.decisions] == [0] and toy.warnings(pilot) == []
