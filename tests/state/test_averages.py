"""Weight averages are found and rolled back. Other copies of the model are left alone."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import autopilot
from autopilot._torch.tensors import tensors_in
from autopilot.state import averages, model_copies
from tests import toy

ROLLBACK = {"when": "nan", "do": "rollback"}


def averaged_model(model, decay=0.9):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=False)
    return average, lambda step: average.update_parameters(model)


def equal_weights_now_and_then(model):
    average = AveragedModel(model)
    return average, lambda step: step % 7 or average.update_parameters(model)


def frozen_module_with_buffers(model):
    average = copy.deepcopy(model).requires_grad_(False).double()

    def update(step):
        for name, value in average.state_dict().items():
            if value.is_floating_point():
                value.mul_(0.9999).add_(model.state_dict()[name], alpha=0.0001)

    return average, update


def shadow_list_with_warm_up(model):
    shadows = [p.detach().clone() for p in model.parameters()]

    def update(step):
        for shadow, p in zip(shadows, model.parameters(), strict=True):
            shadow.data.sub_((1.0 if step < 8 else 0.05) * (shadow - p.detach()))

    return shadows, update


def dict_of_new_tensors(model):
    average = dict(model.state_dict())

    def update(step):
        for name, value in model.state_dict().items():
            average[name] = 0.99 * average[name] + 0.01 * value

    return average, update


def one_layer(model):
    average = AveragedModel(model[0], multi_avg_fn=get_ema_multi_avg_fn(0.9))
    return average, lambda step: average.update_parameters(model[0])


AVERAGES = [
    averaged_model,
    equal_weights_now_and_then,
    frozen_module_with_buffers,
    shadow_list_with_warm_up,
    dict_of_new_tensors,
    one_layer,
]


def values(held):
    tensors = tensors_in(held.state_dict() if isinstance(held, nn.Module) else held)
    return [tensor.tolist() for tensor in tensors]


def same(one, other):
    return repr(one) == repr(other)  # NaN equals itself


def run(*makers, steps=70, ruin_at=70, made_at=0, guarded=True):
    """Returns the copies, and their values by step. Those of the last are from before they move."""
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    pilot = toy.wrap(model, optimizer, policies=ROLLBACK) if guarded else None
    made, history = [], {}
    for step in range(1, steps + 1):
        if step == made_at + 1:
            made = [make(model) for make in makers]
        toy.train(pilot, model, optimizer, 1, first=step)
        if step == ruin_at - 1:
            model[0].weight.data[5, 1] = torch.nan
        for _, update in made if step < steps else ():
            update(step)
        history[step] = [values(held) for held, _ in made]
    if pilot:
        pilot.close()
        assert toy.warnings(pilot) == []
    return model, history, pilot


@pytest.mark.parametrize("make", AVERAGES)
def test_an_average_goes_back_with_the_model(make):
    _, history, pilot = run(make)
    (decision,) = pilot.decisions
    assert decision.restored_step == 50 and same(history[70][0], history[50][0])


def test_a_slow_average_in_single_precision_and_a_second_one_go_back():
    _, history, _ = run(lambda model: averaged_model(model, 0.9999), averaged_model)
    assert all(map(same, history[70], history[50]))


def test_an_average_that_is_made_late_goes_back():
    gc.collect()  # tensors that are freed meanwhile would hide the new ones
    _, history, pilot = run(averaged_model, made_at=90, steps=170, ruin_at=170)
    assert pilot.decisions[0].restored_step == 150 and same(history[170][0], history[150][0])


@pytest.mark.parametrize("made_at, ruin_at", [(0, 2), (0, 12), (66, 70)])
def test_an_average_that_the_snapshot_lacks_starts_from_the_restored_weights(made_at, ruin_at):
    model, history, _ = run(averaged_model, made_at=made_at, steps=ruin_at, ruin_at=ruin_at)
    assert history[ruin_at][0][1] == model[0].weight.tolist()


def test_an_average_that_shows_itself_after_a_rollback_forgets_the_discarded_steps():
    def jump(model):
        def update(step):
            if step == 64:
                model[0].weight.data.add_(1000)

        return [], update

    def without_warm_up(model):
        average, update = averaged_model(model, 0.999)
        update(0)
        return average, lambda step: step > 70 and update(step)

    model, history, _ = run(jump, without_warm_up, made_at=63, steps=80)
    assert torch.allclose(torch.tensor(history[80][1][1]), model[0].weight, atol=0.5)


def test_the_average_of_the_best_validation_is_written_beside_its_weights():
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    average, update = averaged_model(model)
    policy = {"when": {"metric": "val_loss", "above": 2}, "do": ["restore_best", "stop"]}
    with toy.wrap(model, optimizer, policies=policy) as pilot:
        for step in range(1, 21):
            toy.train(pilot, model, optimizer, 1, first=step)
            update(step)
            if step == 10:
                pilot.observe(val_loss=1.0)
                validated = toy.weights(average.module)
        pilot.observe(val_loss=3.0)
    assert toy.same(toy.weights(average.module), validated)
    assert toy.same(torch.load(pilot.run_dir / "best-average.pt"), validated)


def test_an_average_goes_on_from_its_checkpoint():
    def train(steps, own=None):
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        average, update = averaged_model(model, 0.999)
        if own:
            average.load_state_dict(own.state_dict())
        options = {"config": toy.QUIET, "run_dir": "run", "resume": True}
        with autopilot.wrap(model, optimizer, **options) as pilot:
            for step in pilot.batches(range(pilot.steps + 1, steps + 1)):
                toy.train(pilot, model, optimizer, 1, first=step)
                update(step)
        return average, model[0].weight

    first, weight = train(60)
    second, _ = train(70)
    then, now = first.module[0].weight, second.module[0].weight
    assert (now - then).norm() < 0.02 * (weight - then).norm()
    assert train(80, own=second)[0].n_averaged == second.n_averaged + 10


def teacher(model):
    return copy.deepcopy(model), lambda step: None


def best_so_far(model, every=3):
    best = copy.deepcopy(model).bfloat16()
    return best, lambda step: step % every or step > 65 or best.load_state_dict(model.state_dict())


def best_average_so_far(model):
    average, update_average = averaged_model(model)
    best = copy.deepcopy(average.module.state_dict())

    def update(step):
        update_average(step)
        for name, value in average.module.state_dict().items() if step <= 65 else ():
            best[name].copy_(value)

    return best, update


def rival(model):
    other = copy.deepcopy(model)
    optimizer = torch.optim.SGD(other.parameters(), 0.025)
    return other, lambda step: toy.train(None, other, optimizer, 1, first=step)


def diverged_earlier(model):
    other = copy.deepcopy(model)
    other[0].weight.data.fill_(torch.inf)
    return other, lambda step: None


def summed_gradients(model):
    sums = [torch.zeros_like(p) for p in model.parameters()]

    def update(step):
        for total, p in zip(sums, model.parameters(), strict=True):
            total += p.grad + (torch.inf if step == 69 else 0)

    return sums, update


@pytest.mark.parametrize(
    "make", [teacher, best_so_far, best_average_so_far, rival, diverged_earlier, summed_gradients]
)
def test_a_copy_that_is_no_average_is_left_alone(make):
    _, history, pilot = run(make)
    assert pilot.decisions[0].restored_step == 50 and same(history[70][0], history[69][0])


def test_a_healthy_run_keeps_the_bits_of_every_copy():
    makers = (*AVERAGES, teacher, best_so_far)
    bare, expected, _ = run(*makers, ruin_at=0, guarded=False)
    model, history, _ = run(*makers, ruin_at=0)
    assert toy.same(toy.weights(model), toy.weights(bare))
    assert all(map(same, history[70], expected[70]))


def test_a_job_without_a_copy_is_searched_only_at_its_start(monkeypatch):
    searches, find = [], model_copies.find_copies
    monkeypatch.setattr(model_copies, "find_copies", lambda *a: searches.append(1) or find(*a))
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 200)
    assert len(searches) <= 2


@pytest.mark.parametrize("every", [1, 10])
def test_a_moving_copy_that_is_no_average_is_sampled_less_and_less(every, monkeypatch):
    def target_network(model):
        target = copy.deepcopy(model)
        return [], lambda step: step % every or target.load_state_dict(model.state_dict())

    steps, sample = [], averages._WatchedCopy.sample
    monkeypatch.setattr(
        averages._WatchedCopy, "sample", lambda *a: steps.append(a[1]) or sample(*a)
    )
    run(target_network, steps=600, ruin_at=0)
    assert 0 < sum(step > 200 for step in steps) < 150


def test_an_average_with_a_long_warm_up_is_recognized_as_it_begins():
    def late(model):
        shadows = [p.detach().clone() for p in model.parameters()]

        def update(step):
            for shadow, p in zip(shadows, model.parameters(), strict=True):
                shadow.copy_(p.detach() if step < 380 else shadow.lerp(p.detach(), 0.05))

        return shadows, update

    _, history, pilot = run(late, steps=470, ruin_at=470)
    assert pilot.decisions[0].restored_step == 450 and same(history[470][0], history[450][0])


@pytest.mark.parametrize("make", [averaged_model, shadow_list_with_warm_up])
def test_a_copy_that_the_script_drops_is_freed(make):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    held = make(model)[0]
    first = weakref.ref(held[0] if isinstance(held, list) else held)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 2)
        del held
        toy.train(pilot, model, optimizer, 1)
        assert first() is None
