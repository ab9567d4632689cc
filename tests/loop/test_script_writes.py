"""What the script writes to the weights stands. Corrupted memory and damaging updates do not."""

import gc
import math
import struct

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters

from autopilot import journal
from autopilot._torch import aliases
from autopilot.records import Observation
from tests import toy

EVENT = 90


def run(script, wrapped=True, steps=EVENT + 40, model=None, damage=None):
    """`script(model, optimizer)` returns what to call with the step, before each."""
    model = model or toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    before = script(model, optimizer)
    pilot = toy.wrap(model, optimizer) if wrapped else None
    if damage:
        toy.damage(optimizer, lambda: damage(model), EVENT)
    toy.train(pilot, model, optimizer, steps, before=lambda step, *_: (before(step), None)[1])
    if pilot:
        pilot.close()
        assert toy.warnings(pilot) == [] and toy.verified(pilot)
    return pilot, model


def at(steps, write):
    return lambda model, optimizer: lambda step: step in steps and write(model)


def changes(pilot):
    records = journal.read(pilot.run_dir)
    return [r.step for r in records if isinstance(r, Observation) and r.kind == "change"]


def restored(pilot):
    return [d.restored_step for d in pilot.decisions if d.restored_step is not None]


def keep_the_largest(model):
    for weight in model.parameters():
        weight.data[weight.abs() < weight.abs().quantile(0.9)] = 0


def assign(model):
    model[4].weight.data = torch.randn(3, 24)


def through_a_vector(model):
    vector_to_parameters(0.1 * parameters_to_vector(model.parameters()), model.parameters())


def through_numpy(model):
    model[4].weight.detach().numpy()[:] *= -5


def huge_and_tracked(model):
    with torch.no_grad():
        model[4].bias[2] = -1e9


WRITES = {
    "pruning": keep_the_largest,
    "a new head": lambda model: model[4].weight.data.uniform_(-0.1, 0.1),
    "the same norm": lambda model: model[4].weight.data.neg_(),
    "a large scale": lambda model: model[0].weight.data.mul_(1000),
    "assignment": assign,
    "a vector": through_a_vector,
    "numpy": through_numpy,
    "a mask": lambda model: prune.l1_unstructured(model[4], "weight", 0.9),
    "a forbidden class": lambda model: model[4].bias.data[2].fill_(-1e4),
    "huge and tracked": huge_and_tracked,
    "huge through data": lambda model: model[4].bias.data[2].fill_(-1e9),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_stands(name):
    script = at([EVENT], WRITES[name])
    pilot, model = run(script)
    assert changes(pilot) == [EVENT - 1]
    assert toy.same(model.state_dict(), run(script, wrapped=False)[1].state_dict())


def test_a_write_through_an_earlier_alias_stands():
    def script(model, optimizer):
        alias = model[4].weight.data
        return lambda step: step == EVENT and alias.mul_(-8)

    assert toy.same(run(script)[1].state_dict(), run(script, wrapped=False)[1].state_dict())


def rolled_back_after(writes, model=None):
    """Returns the state after the last write, and after a rollback three steps later."""
    written, last = {}, max(writes)

    def script(model, optimizer):
        def before(step):
            if step in writes:
                writes[step](model)
                written.update(toy.weights(model))
            toy.poison(model, last + 3)(step, None, None)

        return before

    pilot, model = run(script, steps=last + 3, model=model)
    assert restored(pilot) == [last - 1]
    return written, model.state_dict()


def test_no_rollback_undoes_a_write_to_one_weight_of_a_deep_model():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 40), *(nn.Linear(40, 40) for _ in range(9)), nn.Linear(40, 3)
    )
    assert toy.same(*rolled_back_after({8: lambda m: m[3].bias.data[-1].fill_(0.5)}, model))


@pytest.mark.parametrize("gap", [2, 30])
def test_no_rollback_undoes_a_second_round_of_pruning(gap):
    rounds = dict.fromkeys([40, 40 + gap], lambda m: prune.l1_unstructured(m[4], "weight", 0.5))
    written, now = rolled_back_after(rounds)
    assert toy.same(written, now) and now["4.weight_mask"].mean() == 0.25


def clamp(model):
    for weight in model.parameters():
        weight.data.clamp_(-0.6, 0.6)


def test_no_rollback_undoes_a_write_in_the_midst_of_a_habit():
    writes = dict.fromkeys(range(1, EVENT), clamp) | {EVENT: WRITES["a new head"]}
    assert toy.same(*rolled_back_after(writes))


def test_a_habit_that_makes_the_loss_worse_stands():
    def decay(model):
        for weight in model.parameters():
            weight.data.mul_(0.93)

    script = at(range(EVENT, EVENT + 70), decay)
    pilot, model = run(script, steps=EVENT + 70)
    assert len(changes(pilot)) <= 2
    assert toy.same(model.state_dict(), run(script, False, EVENT + 70)[1].state_dict())


def lookahead(model, optimizer):
    slow = [weight.detach().clone() for weight in model.parameters()]

    def before(step):
        for weight, kept in zip(model.parameters(), slow, strict=True) if step % 5 == 3 else ():
            weight.data.copy_(kept.lerp_(weight.data, 0.5))

    return before


def rarely_binding_clamp(model, optimizer):
    return lambda step: model[4].weight.data.clamp_(-3, 3)


def noise(model, optimizer):
    return lambda step: model[0].weight.data.add_(torch.randn(24, 8), alpha=0.01)


@pytest.mark.parametrize("habit", [at([], None), lookahead, rarely_binding_clamp, noise])
def test_a_damaging_update_is_undone_whatever_the_scripts_habit(habit):
    pilot, _ = run(habit, damage=lambda model: model[4].weight.mul_(-20))
    assert restored(pilot) and restored(pilot)[0] < EVENT


def flip_the_top_bit(model):
    bits = model[4].weight.detach().view(torch.int32)[0, 0].item()
    toy.corrupt(model[4].weight, struct.pack("i", bits ^ 1 << 30))


def garbage(model):
    toy.corrupt(model[4].weight, struct.pack("4f", 3e11, -7e-20, -2e9, 5.0), offset=40)


def flip_through_numpy(model):
    model[4].weight.detach().numpy().view("int32")[0, 0] ^= 1 << 30


@pytest.mark.parametrize("corruption", [flip_the_top_bit, garbage, flip_through_numpy])
@pytest.mark.parametrize("habit", [False, True])
def test_corrupted_memory_is_undone(corruption, habit):
    def script(model, optimizer):
        def before(step):
            if step == EVENT:
                corruption(model)
            if habit:
                with torch.no_grad():
                    model[4].weight[2, :3] = 0

        return before

    pilot, model = run(script)
    assert restored(pilot)[0] < EVENT - 1 and EVENT - 1 not in changes(pilot)
    assert parameters_to_vector(model.parameters()).abs().max() < 5


@pytest.mark.parametrize("exact", [True, False])
def test_weights_that_are_swapped_out_and_back_are_not_written(exact):
    def swap(model):
        for weight in model.parameters():
            kept, other = weight.data.clone(), torch.randn_like(weight) / 10
            weight.data.add_(other)
            weight.data.copy_(kept) if exact else weight.data.sub_(other)

    assert changes(run(at([30, 60, 90], swap), steps=95)[0]) == []


def wide_network():
    """Its middle layer is too large to be copied whole."""
    torch.manual_seed(0)
    layers = nn.Linear(8, 70), nn.Tanh(), nn.Linear(70, 90), nn.Tanh(), nn.Linear(90, 3)
    return nn.Sequential(*layers)


def one_tracked_weight(model):
    with torch.no_grad():
        model[2].weight[3, 5] = 0.5


def assign_one_weight(model):
    changed = model[2].weight.detach().clone()
    changed[3, 5] = 0.9
    model[2].weight.data = changed


def broadcast(model):
    """Writes as a collective or a custom kernel does."""
    for weight in model.parameters():
        toy.corrupt(weight, (weight.detach() / 2).numpy().tobytes())


def flat_vector(weight):
    vector = parameters_to_vector([weight]).detach()
    vector_to_parameters(vector, [weight])
    return vector.view_as(weight)


WIDE_WRITES = {
    "a row": lambda model: model[2].weight.data[89].zero_(),
    "a column": lambda model: model[2].weight.data[:, 7].neg_(),
    "pruning": keep_the_largest,
    "one tracked weight": one_tracked_weight,
    "one weight": lambda model: model[2].weight.data[3, 5].fill_(0.9),
    "one in a state dict": lambda model: model.state_dict()["2.weight"].data[3, 5].fill_(0.9),
    "one through numpy": lambda model: model[2].weight.detach().numpy()[3, 5:6].fill(0.9),
    "one by assignment": assign_one_weight,
    "one under inference mode": torch.inference_mode()(lambda m: m[2].weight.data[3, 5].fill_(1)),
    "all, past every counter": broadcast,
    "a mask": lambda model: prune.l1_unstructured(model[2], "weight", 3),
}


@pytest.mark.parametrize("step", [8, 70])
@pytest.mark.parametrize("name", WIDE_WRITES)
def test_no_rollback_undoes_a_write_to_a_part_of_a_large_tensor(name, step):
    assert toy.same(*rolled_back_after({step: WIDE_WRITES[name]}, wide_network()))


ALIASES = {
    "data": lambda weight: weight.data,
    "a view of data": lambda weight: weight.data[2:],
    "numpy": lambda weight: weight.detach().numpy()[2:],
    "a flat vector": flat_vector,
}


@pytest.mark.parametrize("taken", [0, 45])
@pytest.mark.parametrize("name", ALIASES)
def test_no_rollback_undoes_a_write_to_one_weight_through_an_old_alias(name, taken):
    model, held = wide_network(), []

    def take(model):
        held.append(ALIASES[name](model[2].weight))

    def write(model):
        held[0][3, 5] = 0.9

    if not taken:
        take(model)
    assert toy.same(*rolled_back_after({taken: take, 70: write}, model))


def test_reading_through_aliases_is_no_write():
    def read(model):
        for weight in model.parameters():
            assert weight.data.norm() > 0 and weight.detach().numpy().any()

    assert changes(run(at(range(70), read), steps=70, model=wide_network())[0]) == []


def test_a_buffer_that_comes_late_is_no_write():
    script = at([60], lambda model: model.register_buffer("cache", torch.ones(3)))
    assert changes(run(script, steps=65)[0]) == []


def test_tensors_are_as_torch_made_them_after_the_run():
    with toy.wrap(model := toy.network(), optimizer := torch.optim.SGD(model.parameters(), 0.1)):
        toy.train(None, model, optimizer, 2)
        assert torch.Tensor.data is torch._C.TensorBase.data  # which `__torch_function__` gets
        doubled = torch.compile(lambda: 2 * model[0].bias.data, backend="eager", fullgraph=True)
        assert torch.equal(doubled(), 2 * model[0].bias)
    gc.collect()
    assert ("data" in vars(torch.Tensor)) == bool(aliases.watchers.held)


def test_corruption_of_an_ordinary_size_is_undone():
    def corrupt(model):
        toy.corrupt(model[4].weight, struct.pack("48f", *[30.0, -30.0, 9.0] * 16))

    pilot, model = run(at([EVENT], corrupt))
    assert restored(pilot)[0] < EVENT and model[4].weight.abs().max() < 5


def test_corruption_outside_the_sample_is_not_taken_for_a_part_of_a_write():
    def write(model):
        toy.corrupt(model[2].weight, struct.pack("f", 3e11))
        model[4].weight.data.neg_()

    pilot, model = run(at([EVENT], write), model=wide_network())
    assert EVENT - 1 not in changes(pilot)
    assert restored(pilot) and parameters_to_vector(model.parameters()).abs().max() < 5


def test_corruption_outside_the_sample_is_undone_and_not_blamed_on_an_update():
    model = wide_network()
    model[3] = nn.Identity()
    script = at([EVENT], lambda model: toy.corrupt(model[2].weight, struct.pack("f", 3e11)))
    pilot, _ = run(script, model=model)
    tests = [r for r in journal.read(pilot.run_dir) if getattr(r, "kind", None) == "test"]
    assert restored(pilot)[0] < EVENT and tests[0].facts["outside_write"]


def test_a_weight_that_is_minus_infinity_by_design_is_no_write():
    model = toy.network()
    model.mask = nn.Parameter(torch.tensor([0.0, -math.inf]))
    pilot, _ = run(at([20], WRITES["a new head"]), steps=30, model=model)
    assert changes(pilot) == [19]


def test_a_large_model_can_be_offloaded_between_updates():
    freed = []

    def offload(model):
        storage = StorageWeakRef(model[2].weight.untyped_storage())
        model[2].weight.data = model[2].weight.data.clone()
        freed.append(storage.expired())

    pilot, _ = run(at([5], offload), steps=8, model=wide_network())
    assert freed == [True] and changes(pilot) == []
