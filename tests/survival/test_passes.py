"""Several passes through `pilot.batches` that are open at once, or that the loop leaves."""

import shutil

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import autopilot
from tests import toy
from tests.survival.launch import checkpoints

EPOCHS, BATCHES = 3, 6


class Script:
    """Trains in one of the styles below, and keeps every checkpoint."""

    def __init__(self, run_dir, every_steps=4):
        self.model = toy.network(dropout=0.1)
        self.loader = DataLoader(TensorDataset(*toy.batch(0, 8 * BATCHES)), 8, shuffle=True)
        config = toy.QUIET | {"checkpoint": {"every_steps": every_steps, "keep": 100}}
        optimizer = torch.optim.SGD(self.model.parameters(), 0.05)
        self.optimizer, self.kept = optimizer, []
        self.pilot = autopilot.wrap(
            self.model, optimizer, config=config, run_dir=run_dir, resume=True
        )

    def update(self, batch):
        self.optimizer.zero_grad()
        toy.loss_of(self.model)(batch).backward()
        self.optimizer.step()

    def train(self):
        for _ in range(self.pilot.epoch, EPOCHS):
            for batch in self.pilot.batches(self.loader):
                self.update(batch)

    def validate(self):
        self.model.eval()
        for batch in self.pilot.batches([toy.batch(1), toy.batch(2)]):
            with torch.no_grad():
                toy.loss_of(self.model)(batch)
        self.model.train()

    def look_and_keep(self):
        self.kept.append(self.pilot.batches(self.loader))
        next(self.kept[-1])
        self.train()

    def look(self):
        next(self.pilot.batches(self.loader))
        self.train()

    def validate_first(self):
        self.validate()
        self.train()

    def validate_once(self):
        if not self.pilot.steps:
            self.validate()
        self.train()

    def validate_inside(self):
        for _ in range(self.pilot.epoch, EPOCHS):
            for batch in self.pilot.batches(self.loader):
                self.validate()
                self.update(batch)

    def zipped(self):
        for _ in range(self.pilot.epoch, EPOCHS):
            others = self.pilot.batches(range(100))
            for batch, _ in zip(self.pilot.batches(self.loader), others, strict=False):
                self.update(batch)

    def nested(self):
        for _ in range(self.pilot.epoch, EPOCHS):
            for _ in self.pilot.batches(range(2)):
                for index in self.pilot.batches(range(BATCHES // 2)):
                    self.update(toy.batch(index))


def run(style, run_dir):
    script = Script(run_dir)
    with script.pilot as pilot:
        getattr(script, style)()
    assert (pilot.epoch, pilot.steps) == (EPOCHS, EPOCHS * BATCHES)
    return toy.weights(script.model)


@pytest.mark.parametrize(
    "style",
    ["look_and_keep", "look", "validate_first", "validate_once", "validate_inside", "zipped"],
)
def test_the_pass_that_trains_is_counted_saved_and_resumed(style, tmp_path):
    expected = run(style, "run")
    assert checkpoints("run") == [4, 8, 12, 16, 18]
    for folder in sorted(tmp_path.glob("run/checkpoints/step-*"))[2:]:
        shutil.rmtree(folder)
    assert toy.same(run(style, "run"), expected)


def test_an_outer_pass_keeps_the_lead_over_those_inside_it(tmp_path):
    expected = run("nested", "run")
    assert checkpoints("run") == [6, 9, 12, 18]
    for folder in sorted(tmp_path.glob("run/checkpoints/step-*"))[2:]:
        shutil.rmtree(folder)
    assert toy.same(run("nested", "run"), expected)


def test_a_pass_that_trained_and_was_left_gives_way_to_the_next():
    script = Script("run")
    with script.pilot as pilot:
        left = pilot.batches(script.loader)
        for _ in range(2):
            script.update(next(left))
        for _ in range(2):
            for batch in pilot.batches(script.loader):
                script.update(batch)
    assert pilot.epoch == 3 and checkpoints("run") == [4, 8, 12, 14]


def test_a_plain_loop_after_a_half_read_pass_gets_its_checkpoints():
    script = Script("run", every_steps=30)
    with script.pilot as pilot:
        left = pilot.batches(script.loader)
        next(left)
        for step in range(100):
            script.update(toy.batch(step))
    assert checkpoints("run") == [50, 60, 90, 100]


def test_checkpoints_wait_for_the_next_batch_of_a_loop_with_many_updates_for_each():
    script = Script("run", every_steps=30)
    with script.pilot as pilot:
        for updates in pilot.batches([40, 100]):
            for step in range(updates):
                script.update(toy.batch(step))
    assert checkpoints("run") == [40, 140]
