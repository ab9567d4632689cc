import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example as a script. Returns the figure that it prints last, and its replay."""

    def run(name, *arguments):
        Path("policies.yaml").write_text("tracker: none\n")
        monkeypatch.setattr(sys, "argv", [name, "--config", "policies.yaml", *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        figure = re.search(r"^Validation \w+: ([\d.]+)", capsys.readouterr().out, re.MULTILINE)
        (folder,) = (path for path in Path("autopilot-runs").iterdir() if path.is_dir())
        command = [Path(sys.executable).with_name("autopilot"), "replay", folder, "--json"]
        replay = subprocess.run(command, capture_output=True, check=True)
        return float(figure[1]), json.loads(replay.stdout)

    return run


def test_digits_learns_untouched_and_replays(run_example):
    accuracy, replay = run_example("digits.py", "--epochs", "3")
    assert accuracy > 90
    assert replay["verified"]
    assert replay["decisions"] == []


def test_gpt_learns_untouched_and_replays(run_example):
    loss, replay = run_example("gpt.py", "--steps", "60")
    assert loss < 3.0  # a uniform guess has 5.55, and letter frequencies alone about 3.1
    assert replay["verified"]
    assert replay["decisions"] == []
