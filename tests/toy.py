"""Small real models and loops that many tests share."""

import copy
import ctypes
import itertools

import torch
import torch.nn.functional as F
from torch import nn

import autopilot
from autopilot import journal
from autopilot.journal.verify import replay
from autopilot.records import Note, Observation

QUIET = {"tracker": "none", "progress": "off", "report": False}


def network(seed=0, batch_norm=False, dropout=0.0):
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(24) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(8, 24), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(24, 3))


def batch(step, rows=32):
    """A learnable three-way task with some noise in its labels; the same for the same step."""
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(rows, 8, generator=generator)
    return x, (x[:, :3] + 0.3 * torch.randn(rows, 3, generator=generator)).argmax(1)


def loss_of(model):
    return lambda part: F.cross_entropy(model(part[0]), part[1])


def val_loss(model):
    model.eval()
    with torch.no_grad():
        loss = loss_of(model)(batch(10**6, rows=512)).item()
    model.train()
    return loss


def wrap(model, optimizer, scheduler=None, *, scaler=None, state=None, **config):
    return autopilot.wrap(
        model, optimizer, scheduler, scaler=scaler, state=state, config=QUIET | config
    )


def train(pilot, model, optimizer, steps, scheduler=None, before=None, style="own", first=1):
    """`before(step, x, y)` plants faults, and may return another batch."""
    for step in range(first, first + steps):
        data = batch(step)
        data = (before and before(step, *data)) or data
        if style == "step":
            pilot.step(loss_of(model), data)
        else:
            optimizer.zero_grad()
            loss = loss_of(model)(data)
            if pilot:
                pilot.observe(loss=loss)
            loss.backward()
            optimizer.step()
        if scheduler:
            scheduler.step()


def poison(model, *steps):
    def before(step, x, y):
        if step in steps:
            next(model.parameters()).data.view(-1)[0] = float("nan")

    return before


def damage(optimizer, write, update=1):
    """Calls `write` at the end of that update from now. Between two it would be the script's."""
    updates = itertools.count(1)

    def hook(*_):
        if next(updates) == update:
            with torch.no_grad():
                write()

    optimizer.register_step_post_hook(hook)


def corrupt(tensor, content, offset=0):
    """Overwrites raw memory with bytes, as failing hardware does."""
    assert offset + len(content) <= tensor.nbytes
    ctypes.memmove(tensor.data_ptr() + offset, content, len(content))


def bad_batches(*steps):
    return lambda step, x, y: (x * float("nan"), y) if step in steps else None


def weights(model):
    return copy.deepcopy(model.state_dict())


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def acts(pilot):
    return [(d.step, d.detector, d.actions) for d in pilot.decisions]


def logged(pilot, name):
    """A metric by step, from the closed run's journal."""
    return {
        record.step: record.metrics[name]
        for record in journal.read(pilot.run_dir)
        if isinstance(record, Observation) and name in record.metrics
    }


def warnings(pilot):
    records = journal.read(pilot.run_dir)
    return [r.message for r in records if isinstance(r, Note) and r.topic == "warning"]


def verified(pilot):
    return replay(journal.read(pilot.run_dir)).verified
