"""A healthy run ends with the same bits, and hardly notices that it is wrapped."""

import copy
import gc
import pickle
import random
import signal
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopilot
from autopilot.engine.detectors.damage import OPENING_STEPS
from tests import toy

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=1e-4),
    "adamw": lambda p: torch.optim.AdamW(p, 3e-3),
    "fused": lambda p: torch.optim.AdamW(p, 3e-3, fused=True),
}
TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def run(style, precision, optimizer_name, clip=None, accumulate=1, unscale=False):
    model = toy.network(batch_norm=True, dropout=0.1)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=70)
    # So high that the first steps overflow, and growing so that later ones do too.
    scaler = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=9, enabled=precision == "fp16")
    random.seed(0), np.random.seed(0)
    pilot = style and toy.wrap(model, optimizer, scheduler, scaler=scaler, clip_norm=clip)

    def loss_fn(data):
        with torch.autocast("cpu", TYPES[precision], enabled=precision != "fp32"):
            return toy.loss_of(model)(data)

    for step in range(60):
        if style == "step":
            pilot.step(loss_fn, toy.batch(step))
        else:
            for part in range(accumulate):
                loss = loss_fn(toy.batch(step + 1000 * part))
                if pilot:
                    pilot.observe(loss=loss)
                scaler.scale(loss / accumulate).backward()
            if unscale or (clip and not pilot):
                scaler.unscale_(optimizer)
            if clip and not pilot:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        scheduler.step()
        if step % 20 == 19:
            validation = toy.val_loss(model)
            pilot and pilot.observe(val_loss=validation)
    if pilot:
        pilot.close()
        assert pilot.decisions == [] and pilot.steps == 60 and toy.verified(pilot)
        assert toy.warnings(pilot) == []
    rest = (scaler.get_scale(), torch.rand(1).item(), random.random(), np.random.rand())
    return toy.weights(model), rest


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("clip", [None, 0.4])
def test_both_styles_end_with_the_bits_of_the_bare_loop(precision, optimizer, clip):
    bare, rest = run(None, precision, optimizer, clip)
    for style in ("own", "step"):
        wrapped, wrapped_rest = run(style, precision, optimizer, clip)
        assert toy.same(bare, wrapped) and rest == wrapped_rest


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("optimizer", ["adamw", "fused"])
@pytest.mark.parametrize("unscale", [False, True])
def test_accumulation_under_a_scaler_keeps_its_bits(optimizer, unscale):
    settings = {"clip": 0.4, "accumulate": 3, "unscale": unscale}
    bare, _ = run(None, "fp16", optimizer, **settings)
    assert toy.same(bare, run("own", "fp16", optimizer, **settings)[0])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_the_logged_norm_is_unscaled_and_unclipped(fused, unscale):
    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    toy.loss_of(model)(toy.batch(0)).backward()
    expected = nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    optimizer.zero_grad()
    with toy.wrap(model, optimizer, scaler=scaler, clip_norm=0.01) as pilot:
        scaler.scale(toy.loss_of(model)(toy.batch(0))).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
    assert toy.logged(pilot, "grad_norm") == {1: pytest.approx(expected)}
    assert toy.logged(pilot, "loss_scale") == {1: 1024.0}


def test_several_observations_in_one_update_are_averaged():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        for value in (torch.tensor(1.0), 2, np.float32(6.0)):
            pilot.observe(loss=value, tokens=torch.tensor([10]))
            value *= 100  # in place, for the tensor
        optimizer.step()
    assert toy.logged(pilot, "loss") == {1: 3.0} and toy.logged(pilot, "tokens") == {1: 10.0}


def test_sparse_frozen_tied_unused_and_late_parameters():
    def run_odd(wrapped):
        torch.manual_seed(0)
        model = nn.ModuleDict(
            {name: nn.Linear(4, 4) for name in ("frozen", "first", "tied", "unused", "late")}
            | {"table": nn.Embedding(10, 4, sparse=True)}
        )
        model["tied"].weight = model["first"].weight
        model["frozen"].requires_grad_(False)
        early = [p for name, p in model.named_parameters() if not name.startswith("late")]
        optimizer = torch.optim.SGD(early, 0.05)
        pilot = wrapped and toy.wrap(model, optimizer, clip_norm=1e6)
        for step in range(60):
            model["late"].requires_grad_(step >= 30)
            if step == 30:
                optimizer.add_param_group({"params": model["late"].parameters()})
            model.zero_grad()
            hidden = model["table"](torch.tensor([step % 10, 3, 3]))
            for name in ("frozen", "first", "tied", "late"):
                hidden = model[name](hidden)
            hidden.square().mean().backward()
            optimizer.step()
        if pilot:
            pilot.close()
            assert pilot.decisions == [] and toy.warnings(pilot) == []
        return toy.weights(model)

    assert toy.same(run_odd(False), run_odd(True))


def test_a_dry_run_records_and_changes_nothing():
    def run_dry(wrapped):
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        pilot = toy.wrap(model, optimizer, dry_run=True) if wrapped else None
        toy.damage(optimizer, lambda: model[0].weight.mul_(-50), 89)
        toy.train(pilot, model, optimizer, 130)
        pilot and pilot.close()
        return pilot, toy.weights(model)

    pilot, weights = run_dry(True)
    assert toy.same(weights, run_dry(False)[1])
    assert any("rollback" in d.actions for d in pilot.decisions) and toy.verified(pilot)
    assert all(decision.dry_run for decision in pilot.decisions)


def test_close_leaves_no_hook_and_wrapped_objects_can_be_copied():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu")
    handler = signal.getsignal(signal.SIGTERM)
    pilot = toy.wrap(model, optimizer, scaler=scaler)
    for thing in (model, optimizer, scaler):
        pickle.loads(pickle.dumps(copy.deepcopy(thing)))
    pilot.close()
    pilot.close()
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert "step" not in vars(scaler) and signal.getsignal(signal.SIGTERM) is handler
    with pytest.raises(autopilot.AutopilotError, match="closed"):
        pilot.observe(loss=1.0)
    toy.wrap(model, optimizer).close()


def test_a_run_that_is_dropped_without_close_is_freed_and_ends_its_journal():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run_dir = toy.wrap(model, optimizer).run_dir
    gc.collect()
    toy.train(None, model, optimizer, 3)  # the hooks alone keep it going
    alive = weakref.ref(model)
    del model, optimizer
    for _ in range(300):
        gc.collect()
        lines = (run_dir / "decisions.jsonl").read_text().splitlines()
        if '"end"' in lines[-1]:
            break
        time.sleep(0.1)
    assert alive() is None and '"type":"end","step":3' in lines[-1]


class Operations(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.model, self.walks = model, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        first = (
            args[0][0] if args and isinstance(args[0], list) and args[0] else args[:1] and args[0]
        )
        self.walks += "norm" in str(function) and first is self.model[0].weight.grad
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("style", ["own", "step"])
def test_a_healthy_step_walks_the_gradients_once(style):
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer, clip_norm=0.3) as pilot:  # a far tighter one is looked into
        toy.train(pilot, model, optimizer, 1)  # the first takes stock of the state
        for step in range(2, 61):  # with two snapshots
            with Operations(model) as operations:
                toy.train(pilot, model, optimizer, 1, style=style, first=step)
            if step != OPENING_STEPS:  # there the weights are tested against the first snapshot
                assert operations.walks == 1


def test_embeddings_that_begin_small_may_grow_before_the_loss_falls():
    """A matrix factorization, whose factors must first reach the size of the ratings."""
    torch.manual_seed(1)
    truth, table = torch.randn(200, 4), torch.nn.Embedding(200, 8)
    torch.nn.init.normal_(table.weight, std=0.1)
    optimizer = torch.optim.Adam(table.parameters(), 0.1)
    with toy.wrap(table, optimizer) as pilot:
        for _ in range(80):
            pairs = torch.randint(100, (64, 2)) + torch.tensor([0, 100])
            error = table(pairs).prod(1).sum(1) - truth[pairs].prod(1).sum(1) / 2
            optimizer.zero_grad()
            error.square().mean().backward()
            optimizer.step()
    assert not any(decision.intervention for decision in pilot.decisions)
