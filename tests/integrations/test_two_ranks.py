import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from autopilot import journal
from autopilot.journal.verify import replay
from tests.integrations import kit

TRAINERS = ["Lightning", "Transformers"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tests.integrations.two_ranks", *TRAINERS]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("name", TRAINERS)
def test_two_ranks_act_as_one(folder, name):
    first, second = (json.loads((folder / name / f"rank-{r}.json").read_text()) for r in (0, 1))
    assert first == second
    assert first["healthy"]["weights"] == first["plain"]["weights"]
    assert first["healthy"]["decisions"] == []
    assert first["damaged"]["decisions"] == [[6, "nan", ["rollback", "scale_lr"]]]

    stopped = first["overfitting"]
    assert stopped["decisions"] == [[stopped["steps"], "overfitting", ["restore_best", "stop"]]]
    run = SimpleNamespace(run_dir=folder / name / "overfitting")
    losses = kit.series(run, "val_loss", "eval")
    assert stopped["val_loss"] == pytest.approx(min(losses), rel=1e-5)

    assert getattr(kit, name).batch_setting in first["oom"]
    for scenario in ("healthy", "damaged", "overfitting", "oom"):
        result = replay(journal.read(folder / name / scenario))
        assert result.verified
    assert kit.decided(result) == [(1, "oom", ["alert"])]


def test_lightning_with_sharded_weights(folder):
    found = json.loads((folder / "Lightning/rank-0.json").read_text())["sharded"]
    assert [actions[0] for *_, actions in found["decisions"]] == ["rollback", "restore_best"]
    losses = kit.series(SimpleNamespace(run_dir=folder / "Lightning/sharded"), "val_loss", "eval")
    assert found["val_loss"] == pytest.approx(min(losses), rel=1e-5)
