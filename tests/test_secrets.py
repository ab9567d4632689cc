"""Credentials and control characters in what a user gives reach no file, tracker or message."""

import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.loop import hangs

ERROR = (
    "mssql://127.0.0.1?odbc_connect=UID%3Du%3BPWD%3DFAKEodbc "
    "https://127.0.0.1/cb#access_token=FAKEfragment mysql://u:123/FAKEdigits@127.0.0.1/db"
)


def uri(route):
    return f"https://u:FAKE{route}@127.0.0.1/x"


def holding_secrets():
    """The files in the working directory that hold one, the trackers' own included."""
    return [str(f) for f in Path().rglob("*") if f.is_file() and b"FAKE" in f.read_bytes()]


@pytest.mark.parametrize("error", [ERROR, "x" * 975 + f" {uri('cut')}"], ids=["whole", "cut"])
def test_no_route_stores_or_shows_a_secret(error, capfd):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    alert = {"when": {"metric": "loss", "above": -1}, "do": {"alert": {"message": uri("alert")}}}
    wandb = {"name": uri("name"), "group": uri("group"), "tags": [uri("tag")]}
    config = {"tracker": {"wandb": wandb}, "policies": [alert], "checkpoint": {"every_steps": 2}}
    with pytest.raises(OSError), autopilot.wrap(model, optimizer, config=config) as pilot:
        for _ in range(5):
            pilot.observe(**{f"rows/{uri('metric')}": 1.0})
            pilot.step(lambda x: model(x).square().mean(), torch.ones(2, 2))
            pilot.observe(val_loss=1.0, **{f"val_{uri('validation')}": 1.0})
        raise OSError(error)
    assert pilot.decisions and list(Path().rglob("manifest.json")) and list(Path().rglob("*.wandb"))
    assert holding_secrets() == []
    assert "FAKE" not in "".join(capfd.readouterr()) + str(pilot.summary())


@pytest.mark.parametrize(
    "error",
    [
        "429 for url: http://127.0.0.1:9/services/T0/FAKEhook",
        "Max retries exceeded with url: /services/T0/FAKEhook",
        "services at 127.0.0.1 refused the key FAKEvariable",
    ],
)
def test_a_known_secret_is_removed_by_its_value(error, monkeypatch, capfd):
    monkeypatch.setenv("SOME_API_KEY", "FAKEvariable")
    monkeypatch.setattr("requests.Session.send", lambda *_, **__: Mock(status_code=200))
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    config = {"tracker": "none", "notify": "http://127.0.0.1:9/services/T0/FAKEhook"}
    with pytest.raises(OSError), autopilot.wrap(model, optimizer, config=config) as pilot:
        pilot.step(lambda x: model(x).square().mean(), torch.ones(2, 2))
        raise OSError(error)
    *_, end = journal.read(pilot.run_dir)
    assert end.message == "OSError: " + re.sub(r"FAKE\w+", "***", error)
    assert holding_secrets() == [] and "FAKE" not in "".join(capfd.readouterr())


def test_a_source_line_in_a_stack_dump_loses_its_secret():
    dump = (lambda url: hangs.dump_all())("https://u:FAKEsource@127.0.0.1/x")
    assert "https://127.0.0.1/x" in dump and "FAKE" not in dump


@pytest.mark.parametrize("command", ["validate", "replay"])
def test_a_command_quotes_bad_input_as_text(command):
    hostile = "\x1b[2J\x1b]0;title\a\r\nautopilot: forged"
    Path("keys.yaml").write_text('"\\e[2J\\e]0;title\\a\\r\\nautopilot: forged": 1\n')
    argument = "keys.yaml" if command == "validate" else f"{uri('argument')}{hostile}"
    done = subprocess.run(
        [sys.executable, "-m", "autopilot", command, argument], capture_output=True
    )
    lines = done.stderr.decode().removesuffix("\n").split("\n")
    assert done.returncode == 2 and "\\x1b[2J" in lines[0] and "FAKE" not in str(lines)
    assert all(line.isprintable() for line in lines)
    assert not any(line.startswith("autopilot") for line in lines[1:])
