"""What a release stored opens in every later one. Never rewrite a sample: add one for a new format.

python -m tests.samples.test_samples tests/samples/format-N
"""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.journal.verify import replay
from autopilot.state import checkpoint_folder
from autopilot.views.html import write_report
from autopilot.views.report import RunReport
from tests import toy

SAMPLES = sorted(Path(__file__).parent.glob("format-*"))
CONFIG = toy.QUIET | {"clip_norm": 1.0, "checkpoint": {"every_steps": 40, "keep": 1}}


def train(run_dir, until):
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50, 0.5)
    bad, poisoned = toy.bad_batches(10), toy.poison(model, 70)
    with autopilot.wrap(
        model, optimizer, scheduler, config=CONFIG, run_dir=run_dir, resume=True
    ) as pilot:
        for step in pilot.batches(range(pilot.steps + 1, until + 1)):
            toy.train(
                pilot,
                model,
                optimizer,
                1,
                scheduler,
                lambda *a: bad(*a) or poisoned(*a),
                first=step,
            )
            if step % 20 == 0:
                pilot.observe(val_loss=toy.val_loss(model))
    return pilot, model


def test_the_current_formats_have_a_sample():
    assert SAMPLES[-1].name == f"format-{max(journal.FORMAT, checkpoint_folder.FORMAT)}"


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_stored_run_is_read_whole(sample):
    summary = RunReport()
    result = replay(journal.read(sample), summary.add)
    assert [(d.step, d.actions, d.outcome) for d in result.decisions] == [
        (10, ["skip_step"], "recovered"),
        (70, ["rollback", "scale_lr"], "recovered"),
    ]
    assert result.verified and (summary.steps, summary.resumes) == (90, 1)
    write_report(summary, Path("report.html"))
    assert "rolled back to step 50" in Path("report.html").read_text()


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_stored_run_resumes_with_its_weights_and_its_cut(sample):
    pilot, model = train(shutil.copytree(sample, "run"), until=100)
    assert pilot.steps == 100 and len(pilot.decisions) == 2 and toy.warnings(pilot) == []
    # The scheduler's half, and the cut of a half with 9 of its 20 steps of return done.
    assert toy.logged(pilot, "lr")[100] == pytest.approx(0.01 * 0.5 * 0.5 ** (11 / 20))
    assert toy.val_loss(model) == pytest.approx(toy.val_loss(train("fresh", 100)[1]), abs=0.01)
    toy.network(batch_norm=True).load_state_dict(torch.load(sample / "best.pt", weights_only=True))


if __name__ == "__main__":
    train(sys.argv[1], until=45)
    train(sys.argv[1], until=90)
    Path(sys.argv[1], ".lock").unlink()
