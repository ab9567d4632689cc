import json
import math
import sys
from pathlib import Path

import pytest

from autopilot.cli import scanning
from autopilot.errors import AutopilotError
from tests.engine.synthetic import curve


@pytest.fixture
def scan(capsys):
    def scan(config=None, only=None, as_json=True):
        scanning.scan("log.csv", config, [], only, as_json)
        out = capsys.readouterr().out
        return json.loads(out) if as_json else " ".join(out.split())

    return scan


def write(header, row):
    rows = (",".join(map(str, (step, *row(step)))) for step in range(1, 400))
    Path("log.csv").write_text("\n".join([f"step,{header}", *rows]))


def test_each_run_of_an_export_gets_its_own_findings(scan):
    healthy = curve()
    write("good - loss,bad - loss", lambda s: (healthy(s), math.nan if s > 300 else healthy(s)))
    data = scan()
    assert [(run["name"], len(run["findings"])) for run in data["runs"]] == [
        ("good", 0),
        ("bad", 1),
    ]
    assert [(found["run"], found["step"]) for found in data["findings"]] == [("bad", 301)]
    assert data["rows"] == 2 * 399
    text = scan(as_json=False)
    assert "good 399 nothing bad 399 nan at 301" in text and "live run would have tested" in text
    assert scan(only="good")["findings"] == []
    with pytest.raises(AutopilotError, match="its runs are 'good', 'bad'"):
        scan(only="ugly")


@pytest.mark.parametrize(
    ("header", "is_fault"),
    [
        ("loss,accuracy", True),
        ("loss,rewards/chosen", True),
        ("loss,rollout/ep_rew_mean", False),
        ("loss,reward", False),
        ("g_loss,d_loss", False),
        ("lossG,lossD", False),
    ],
)
def test_a_rising_loss_is_no_fault_beside_a_reward_or_in_a_gan(scan, header, is_fault):
    healthy = curve()
    write(header, lambda step: (healthy(step) * (30 if step > 300 else 1), step / 100))
    data = scan()
    assert bool(data["findings"]) == is_fault
    assert any("no measure of progress" in note for note in data["notes"]) != is_fault


def test_beside_a_reward_a_nan_and_the_users_own_policies_still_count(scan):
    healthy = curve()
    write(
        "loss,reward", lambda s: (math.nan if s > 390 else healthy(s) * (30 if s > 300 else 1), s)
    )
    assert [found["detector"] for found in scan()["findings"]] == ["nan"]
    Path("mine.yaml").write_text("policies: [{when: loss_spike, do: alert}]")
    assert scan(Path("mine.yaml"))["findings"][0]["detector"] == "loss_spike"


def test_a_name_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    Path("log.csv").write_text("step,loss_é\n1,2.5\n2,2.4\n", "utf-8")
    with Path("out").open("w", encoding="ascii") as out:
        monkeypatch.setattr(sys, "stdout", out)
        scanning.scan("log.csv", None, [], None, as_json=False)
    assert r"loss_\xe9" in Path("out").read_text()
