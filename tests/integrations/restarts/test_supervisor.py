"""Which deaths `autopilot run --restarts` answers, and how. Most of these scripts load no torch."""

import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from tests.integrations.script.launch import ROOT, RUN, python
from tests.survival.launch import wait_until

SCRIPT = """
import json, os, signal, subprocess, sys, time
with open("starts", "a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
attempt = len(open("starts").readlines())
"""


@pytest.fixture(autouse=True)
def own_temporary_folder(monkeypatch, tmp_path):
    """A command that is killed cannot remove the job's folder."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))


def run(body, *options):
    Path("train.py").write_text(SCRIPT + body)
    done = python(*RUN, *options, "train.py", "--lr", "3")
    return done, starts()


def starts():
    return list(map(json.loads, Path("starts").read_text().splitlines()))


@pytest.mark.parametrize(
    ("body", "status", "attempts"),
    [
        ("if attempt < 2: import ctypes; ctypes.string_at(0)", 0, 2),
        ("if attempt < 2: sys.exit(75)", 0, 2),
        ("raise RuntimeError(f'CUDA error at {time.time()}')", 1, 2),
        ("sys.exit(3)", 3, 1),
        ("raise KeyboardInterrupt", -signal.SIGINT, 1),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, 1),
    ],
)
def test_only_a_death_that_may_pass_is_answered(body, status, attempts):
    done, seen = run(body, "--restarts", 5)
    assert (done.returncode, len(seen)) == (status, attempts), done.stderr
    assert not any(Path("tmp").iterdir())


@pytest.mark.parametrize(("death", "attempts"), [("os.kill(os.getpid(), 9)", 2), ("1 / 0", 1)])
def test_a_policy_says_which_deaths_are_answered(death, attempts):
    Path("only.yaml").write_text("policies: [{when: job_died, if: {kind: killed}, do: restart}]")
    _, seen = run(f"if attempt < 2: {death}", "--restarts", 5, "--config", "only.yaml")
    assert len(seen) == attempts


def test_a_restart_is_told_and_gets_the_arguments_as_text(monkeypatch):
    received, secret = [], "tok-8Hq2LmZ41x"

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AUTOPILOT_NOTIFY", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("HUB_TOKEN", secret)
        body = "if attempt == 2: raise OSError(sys.argv)\nos.kill(os.getpid(), signal.SIGKILL)"
        extra = f"--from 'a b' $HOME *.py {secret}"
        done, seen = run(body, "--restarts", 1, "--resume-args", extra)
        server.shutdown()
    assert seen == [["--lr", "3"], ["--lr", "3", "--from", "a b", "$HOME", "*.py", secret]]
    assert done.returncode == 1 and [one["event"] for one in received] == ["restarted", "crashed"]
    ours = [line for line in done.stderr.splitlines() if line.startswith("autopilot")]
    assert "SIGKILL" in received[0]["cause"] and secret not in str([received, ours])


def test_what_a_dead_attempt_leaves_running_is_ended_first():
    body = """
if attempt == 1:
    worker = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    open("worker", "w").write(str(worker.pid))
    os.kill(os.getpid(), signal.SIGKILL)
sys.exit(os.path.exists("/proc/" + open("worker").read()))
"""
    assert run(body, "--restarts", 1)[0].returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_command_ends_the_job(number):
    Path("train.py").write_text(SCRIPT + "print(os.getpid(), flush=True); time.sleep(600)")
    command = [sys.executable, *RUN, "--restarts", "3", "train.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as supervisor:
        script = psutil.Process(int(supervisor.stdout.readline()))
        supervisor.send_signal(number)
        assert supervisor.wait() == -number
    wait_until(lambda: not script.is_running() or script.status() == psutil.STATUS_ZOMBIE)
    assert len(starts()) == 1


AGENT = """
import subprocess, sys, time
while subprocess.run([sys.executable, *sys.argv[1:]]).returncode:
    time.sleep(2)  # the job's folder must outlast a time without any rank
"""


def test_under_torchrun_its_agent_restarts_and_nothing_is_left(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "2")
    Path("train.py").write_text(SCRIPT + "if attempt < 2: raise OSError")
    options = ("--restarts", 2, "--resume-args", "--resume")
    python("-c", AGENT, *RUN, *options, "train.py")
    assert starts() == [[], ["--resume"]]
    wait_until(lambda: not any(Path("tmp").iterdir()))
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "0")
    assert "--max-restarts 2" in run("", *options)[0].stderr


def test_a_job_whose_last_attempt_is_killed_has_a_report():
    Path("no.yaml").write_text("policies: [{when: job_died, if: {kind: hung}, do: restart}]")
    body = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
os.kill(os.getpid(), signal.SIGKILL)
"""
    done, _ = run(body, "--restarts", 1, "--config", "no.yaml")
    assert done.returncode == -signal.SIGKILL and list(Path().glob("autopilot-runs/*/report.html"))
