import io
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import pytest
from tqdm import tqdm

from autopilot.records import End, Note, Observation, Outcome
from autopilot.views.console import ConsoleReporter, ProgressLine
from autopilot.views.report import RunReport
from autopilot.views.stderr_writer import StderrWriter
from tests.views.records import (
    decision,
    evaluation,
    hostile_run,
    rescued_run,
    start,
    step,
    steps,
    streak,
)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def ordinary_terminal_and_still_clock(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(tqdm, "_instances", WeakSet())  # trainers leave bars open in the process
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    for module in ("console", "repeats"):
        monkeypatch.setattr(f"autopilot.views.{module}.monotonic", lambda: 0.0)


def report_live(records, mode="plain", perplexity=False):
    run = RunReport()
    reporter = ConsoleReporter(run, Path("run"), mode, perplexity)
    reporter.banner(start(model="MLP"), ["a folder"])
    reporter.begin(None)
    for record in records:
        run.add(record)
        is_step = isinstance(record, Observation) and record.kind == "step"
        (reporter.tick if is_step else reporter.tell)(record)
    reporter.end()


def test_a_log_file_gets_plain_lines_on_stderr(capsys):
    report_live(rescued_run())
    out, err = capsys.readouterr()
    assert out == "" and "\r" not in err and "\x1b" not in err
    for expected in (
        "autopilot: watching MLP",
        "step 1  loss 10  lr 0.01  2 steps/s  no fault",
        "step 80: nan: loss is NaN",
        "fc1.weight holds NaN",
        "rolled back to step 50; rate x0.5",
        "step 150: recovered (nan at step 80)",
        "warning: the disk is nearly full",
        "val fell to 0.25 (best), accuracy 87.5%",
        "val rose to 0.3",
        "Finished after 200 steps, with 1 intervention",
    ):
        assert expected in err


def test_off_keeps_only_interventions_and_warnings(capsys):
    report_live(rescued_run(), "off")
    heads = [line for line in capsys.readouterr().err.splitlines() if line.startswith("autopilot")]
    assert [line.split(": ")[1] for line in heads] == ["step 80", "step 150", "warning"]


def test_repeats_do_not_flood_or_hide_other_news(capsys):
    records = []
    for n in range(1, 501):
        records += [decision(n, n), Outcome(n, n + 2, "recurred", ""), evaluation(n, 1.0)]
        records.append(Note("warning", n, 0, f"{n} metrics are waiting"))
    report_live([*records, decision(501, 501, "stall"), End(501, 0, "finished")])
    err = capsys.readouterr().err
    assert len(err.splitlines()) < 90
    assert "step 501: stall" in err and "Steps 1-500, nan, 500 times" in err


def test_outcomes_that_only_repeat_a_decision_are_not_printed(capsys):
    stop = [decision(4, 200, actions=["stop"]), Outcome(4, 200, "no_effect", "stopped the run")]
    report_live([*streak(1, 100, 2), *stop], "off")
    assert [line for line in capsys.readouterr().err.splitlines() if line[0] != " "] == [
        "autopilot: step 100: nan: NaN number 1",
        "autopilot: step 101: nan: NaN number 2",
        "autopilot: step 102: nan: NaN number 3",
        "autopilot: step 152: recovered (nan at step 102): fine",
        "autopilot: step 200: nan: loss is NaN",
    ]


def test_advice_is_given_once(capsys):
    report_live(
        [decision(n, n, actions=[f"cure {n}"], advice=["look at the data"]) for n in (1, 2)]
    )
    assert capsys.readouterr().err.count("look at the data") == 1


def test_a_rise_that_is_the_datas_is_noted_without_alarm(capsys):
    noted = decision(1, 1, "loss_spike", [], intervention=False, evidence={"cause": "data"})
    report_live([start(), noted, step(2, loss=1.0), End(2, 0, "finished")])
    err = capsys.readouterr().err
    assert "step 1: loss_spike" in err and "no fault" in err and "No fault found" in err


def test_validation_line_tells_trends_memory_and_checkpoints(capsys):
    records = [step(1, loss=2.0, host_memory=2.0**30), evaluation(1, 2.0)]
    records += [step(2, loss=1.0, host_memory=2.0**30), Note("checkpoint", 2, 0, "")]
    records += [evaluation(2, 1.0), step(3, loss=1.0, host_memory=2.0**31), evaluation(3, 1.0)]
    report_live(records, perplexity=True)
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "autopilot: step 2: loss fell to 1, val fell to 1 (ppl 2.718, best), memory stable, "
        "checkpoint saved",
        "autopilot: step 3: loss flat at 1, val flat at 1 (ppl 2.718), "
        "host memory rose to 2.00 GiB",
    ]


def test_validation_line_ignores_steps_that_were_rolled_back(capsys):
    ruin = [step(2, loss=900.0), decision(1, 2, restored_step=1)]
    report_live(
        [step(1, loss=2.0), evaluation(1, 2.0), *ruin, step(3, loss=1.0), evaluation(3, 1.0)]
    )
    assert "step 3: loss fell to 1," in capsys.readouterr().err


def test_validation_line_after_a_resume_ignores_the_steps_before_it(capsys):
    report_live([start(), step(1, loss=900.0), start(1), step(2, loss=1.0), evaluation(2, 1.0)])
    assert "step 2: loss 1, val 1" in capsys.readouterr().err


def test_progress_shows_language_metrics_and_fits_its_width():
    seen = step(10, loss=1.0, lr=3e-4, tokens=4096.0, token_accuracy=0.5, step_time=0.5)
    progress = ProgressLine(perplexity=True)
    progress.total_steps = 250
    assert progress.line(seen, 0.0, "healthy") == (
        "step 10/250  loss 1  ppl 2.718  tok acc 50.0%  lr 3e-4  8.2k tok/s  ETA 2m 00s  healthy"
    )
    assert progress.line(seen, 0.0, "healthy", 45) == "step 10/250  loss 1  ETA 2m 00s  healthy"


def test_epoch_eta_learns_the_accumulation():
    progress = ProgressLine()
    progress.begin(0, 100)
    progress.end(25)
    progress.begin(25, 100)
    assert "epoch ETA 20 s" in progress.line(step(30, step_time=1.0), 0.0, "")


@pytest.mark.parametrize(("mode", "redrawn"), [("auto", True), ("plain", False)])
def test_only_auto_redraws_on_a_terminal(monkeypatch, mode, redrawn):
    monkeypatch.setattr(sys, "stderr", Terminal())
    report_live([start(total_steps=200), *steps(1, 3)], mode)
    assert "step 1/200" in sys.stderr.getvalue()
    assert ("\rstep 1/200" in sys.stderr.getvalue()) == redrawn


def test_a_message_does_not_run_on_from_a_bar_that_a_library_draws_itself(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    writer = StderrWriter()
    writer.say("step 1")
    padding, _, message = sys.stderr.getvalue().partition("\r")
    assert padding == " " * (writer.width() + 1) and "step 1" in message


def test_an_open_tqdm_bar_keeps_the_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with tqdm(total=3, desc="mine"):
        report_live([start(), *steps(1, 3), decision(1, 3)], "auto")
        written = sys.stderr.getvalue()
    assert "\rstep" not in written
    assert "mine" in written.split("skip_step\n")[1]


def test_a_print_replaces_the_progress_line_on_a_real_terminal():
    script = """
from autopilot.views.stderr_writer import StderrWriter
StderrWriter().status("step 1")
print("mine")
"""
    ours, theirs = pty.openpty()
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    subprocess.run(command, stdout=theirs, stderr=theirs, env=environment, cwd=root, check=True)
    seen = b""
    with suppress(OSError):
        while b"\n" not in seen:
            seen += os.read(ours, 1000)
    os.close(ours), os.close(theirs)
    assert seen.startswith(b"\rstep 1\x1b[K\r\x1b[Kmine\r\n")


def test_text_from_the_run_stays_text(capsys):
    report_live(hostile_run())
    err = capsys.readouterr().err
    assert "\x1b" not in err and "hunter2" not in err and r"[/nope] \x1b[2J" in err


def test_an_ascii_stream_still_gets_the_message(monkeypatch):
    raw = io.BytesIO()
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(raw, "ascii"))
    report_live([decision(1, 1, message="Größe")])
    assert rb"Gr\xf6\xdfe" in raw.getvalue()


def test_a_closed_broken_or_missing_stderr_is_passed_over(monkeypatch, capsys):
    closed = io.StringIO()
    closed.close()
    reader, writer = os.pipe()
    os.close(reader)
    with suppress(BrokenPipeError), os.fdopen(writer, "w") as broken:
        for stream in (closed, broken, None):
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stderr", stream)
                try:
                    report_live(rescued_run())
                except BrokenPipeError:
                    pytest.fail("a broken stderr reached the training loop")
    assert capsys.readouterr() == ("", "")


def test_a_run_with_a_mistake_never_reads_healthy_again(capsys):
    mistake = decision(1, 1, "stale_gradients", ["alert"], intervention=False)
    report_live([start(), mistake, step(5000, loss=1.0)])
    err = capsys.readouterr().err
    assert "reported stale_gradients" in err and "healthy" not in err
