"""A run that uses everything that a resume has to restore."""

import contextlib
import functools
import random
import tempfile
from unittest import mock

import numpy as np
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import autopilot
from tests import toy
from tests.survival.launch import verified

STEPS = 48  # four epochs
CONFIG = toy.QUIET | {
    "clip_norm": 0.5,
    "checkpoint": {"every_steps": 4},
    "snapshots": {"every_steps": 5, "trust_after": 3},
    "policies": [{"when": "nan", "do": ["rollback", {"scale_lr": 0.5}, {"scale_clip_norm": 0.7}]}],
}
NAN_AT = (19, 35)
SHORT_FROM = 6  # from this step on, no more than 8 rows fit


class CrashError(Exception):
    pass


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(len(self.rows)))


def make_loader(kind, rows):
    data = TensorDataset(*toy.batch(0, rows))
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    if kind == "stream":
        return DataLoader(Stream(data), 16)
    options = workers if "workers" in kind else {}
    if "generator" in kind:
        options["generator"] = torch.Generator().manual_seed(5)
    if "persistent" in kind:
        options["persistent_workers"] = True
    loader = StatefulDataLoader if "stateful" in kind else DataLoader
    return loader(data, 16, shuffle=True, **options)


def train(run_dir, loop="epochs", data="plain", steps=STEPS, resume=True, after=None, **config):
    """Returns all that it has learned. `after(pilot)` is called after each update."""
    random.seed(0)
    np.random.seed(0)
    model = toy.network(batch_norm=True, dropout=0.2)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS + 1)
    scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=7)
    loader = make_loader(data, rows=16 * 12 * (2 if loop == "accumulate" else 1))
    state = {"ema": ema} | ({"loader": loader} if "stateful" in data else {})

    def loss_fn(batch):
        x, y = batch
        if loop != "accumulate" and len(x) > 8 and pilot.steps + 1 >= SHORT_FROM:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return toy.loss_of(model)((x + 0.1 * (random.random() + np.random.rand()), y))

    def plant():
        if pilot.steps + 1 in NAN_AT:
            model[0].weight.data[0, 0] = torch.nan

    def updated():
        scheduler.step()
        ema.update_parameters(model)
        if after:
            after(pilot)

    def update(batch):
        plant()
        model[1].train(pilot.steps + 1 < SHORT_FROM)  # BatchNorm is split only in eval mode
        pilot.step(loss_fn, batch)
        updated()

    def accumulate():
        for index, batch in enumerate(pilot.batches(loader)):
            plant()
            loss = loss_fn(batch)
            pilot.observe(loss=loss)
            scaler.scale(loss / 2).backward()
            if index % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                updated()

    options = {"config": CONFIG | config, "run_dir": run_dir, "resume": resume}
    pilot = autopilot.wrap(model, optimizer, scheduler, scaler=scaler, state=state, **options)
    with contextlib.ExitStack() as stack, pilot:
        stack.callback(setattr, loader, "_iterator", None)  # ends its workers
        if loop == "range":
            for index in pilot.batches(range(pilot.steps, steps)):
                update(toy.batch(index, 16))
        elif loop == "while":
            while pilot.steps < steps:
                for batch in pilot.batches(loader):
                    update(batch)
                    if pilot.steps == steps:
                        break
        else:
            for _ in range(pilot.epoch, steps // 12):
                if loop == "accumulate":
                    accumulate()
                else:
                    for batch in pilot.batches(loader):
                        update(batch)
                pilot.observe(val_loss=toy.val_loss(model))
    return {
        "steps": pilot.steps,
        "model": model.state_dict(),
        "ema": ema.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "scaler": scaler.state_dict(),
        "rate": scheduler.get_last_lr(),
        "draws": [random.random(), np.random.rand(), torch.rand(1)],
    }


@functools.cache
def undisturbed(loop="epochs", data="plain"):
    """What the run learns, and its decisions."""
    with tempfile.TemporaryDirectory() as folder:
        return train(folder, loop, data, resume=False, checkpoint=False), verified(folder)


def crash(run_dir, step, **options):
    """Trains up to `step` and ends there, saving as little as a kill would."""

    def after(pilot):
        if pilot.steps == step:
            raise CrashError

    try:
        with mock.patch("autopilot.loop.shutdown.CrashSaver"):
            train(run_dir, after=after, **options)
    except CrashError:
        return
    raise AssertionError(f"the run never came to step {step}")
