import shutil
from pathlib import Path

import torch

import autopilot
from autopilot import journal
from autopilot.config.loading import load_config
from autopilot.journal.verify import replay
from autopilot.journal.what_if import what_if
from tests import toy

CONFIG = toy.QUIET | {"checkpoint": {"every_steps": 50}}


def train(steps, fault):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with autopilot.wrap(model, optimizer, config=CONFIG, run_dir="run", resume=True) as pilot:
        toy.train(pilot, model, optimizer, steps, before=fault(model), first=pilot.steps + 1)


def test_a_resumed_run_is_judged_on_the_steps_that_survived():
    train(60, lambda model: toy.bad_batches(20, 55))
    shutil.rmtree(max(Path("run/checkpoints").iterdir()))  # as if killed before it
    train(20, lambda model: toy.poison(model, 58))
    imagined = what_if(journal.read("run"), load_config(CONFIG), replay(journal.read("run")))
    assert [d.step for d in imagined.decisions if d.intervention] == [20, 58]
    assert imagined.parting is None
