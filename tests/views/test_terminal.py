import io
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from autopilot.journal import Writer
from autopilot.records import End, Finding, Observation, Outcome
from autopilot.views import terminal
from autopilot.views.chart import print_chart
from autopilot.views.terminal import print_findings, print_timeline
from tests.views.records import (
    EPOCH,
    decision,
    hostile_run,
    rescued_run,
    start,
    step,
    steps,
    summary_of,
)


def printed(view, subject, encoding="utf-8", width=80):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    view(subject, Console(file=file, width=width, force_terminal=False))
    file.seek(0)
    text = file.read()
    assert max(map(len, text.splitlines())) <= width
    return text


def test_timeline_gives_evidence_cause_action_and_outcome():
    assert printed(print_timeline, summary_of(rescued_run())).splitlines() == [
        " step",
        "    0  started: MLP, 2.4k parameters, AdamW",
        "   80  nan: loss is NaN",
        "       evidence  steps in a row: 3",
        "       cause     fc1.weight holds NaN",
        "       action    rolled back to step 50; rate x0.5",
        "       outcome   recovered at step 150: the loss is back",
        "       advice    check the init",
        "       advice    lower the rate",
        "  150  warning: the disk is nearly full",
        "  200  finished",
    ]


@pytest.mark.parametrize(("detector", "raw"), [("divergence", False), ("my_own", True)])
def test_only_the_evidence_of_a_users_own_detector_keeps_its_names(detector, raw):
    evidence = {"slope": 82.5, "grad_norm": 7.25, "unprovoked": False}
    text = printed(print_timeline, summary_of([decision(1, 5, detector, evidence=evidence)]))
    assert "7.25" in text and all((name in text) == raw for name in evidence)


def test_timeline_collapses_repeats_and_accounts_for_all():
    text = printed(print_timeline, summary_of(decision(n, n) for n in range(1, 501)))
    assert text.count("loss is NaN") == 3
    assert "497 more in steps 4-500" in text


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_text_from_the_run_stays_text(encoding):
    run = summary_of([*hostile_run(), decision(2, 1, message="損失")])
    text = printed(print_timeline, run, encoding, width=200)
    assert "[bold red]x[/nope] \\x1b[2J" in text and "\x1b" not in text and "hunter2" not in text


def test_findings():
    spikes = [
        Finding("loss_spike", n, f"spike {n}", {"loss": 9.5}, ["clip"]) for n in range(10, 20)
    ]
    text = printed(print_findings, [Finding("stall", 50, "flat", onset=30), *spikes])
    assert "9.5" in text and text.count("clip") == 1 and "7 more in steps 13-19" in text
    assert text.index("spike 10") < text.index("flat") < text.index("at step 30")
    assert printed(print_findings, []) == "No detector fired.\n"


def test_chart_marks_the_intervention_where_it_happened():
    lines = printed(print_chart, summary_of(rescued_run())).splitlines()
    marks = lines[-3][10:]
    assert marks.index("░") == 50 * 69 // 200 and marks.index("▲") == 80 * 69 // 200
    assert sum(line.count("o") for line in lines[1:14]) == 3
    assert lines[1].split()[0] == "10" and float(lines[13].split()[0]) == pytest.approx(0.05, 0.01)


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "cp1252"])
def test_chart_without_unicode(encoding):
    text = printed(print_chart, summary_of(rescued_run()), encoding)
    assert text.isascii() and "^ intervention" in text and "***" in text


def test_a_spike_does_not_flatten_the_chart():
    text = printed(print_chart, summary_of([*steps(1, 99), step(100, loss=1e30), *steps(101, 200)]))
    assert "the peak of 1e30 is cut off" in text


@given(
    st.lists(st.tuples(st.sampled_from(["loss", "val_loss"]), st.floats()), max_size=8),
    st.sampled_from([0, 1, 10**9]),
    st.integers(30, 200),
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_chart_survives_any_values(readings, stride, width):
    records = [Observation("step", n * stride, 0, dict([one])) for n, one in enumerate(readings)]
    text = printed(print_chart, summary_of(records), width=width)
    assert ("└" in text) == any(math.isfinite(value) for _, value in readings)


def test_follow_prints_news_as_it_comes_and_returns_at_the_end(tmp_path, monkeypatch):
    path = tmp_path / "decisions.jsonl"
    writer = Writer(path, pytest.fail)
    stale = Observation("step", 4, EPOCH, {"loss": 1.0})
    for record in (start(), *steps(1, 3), End(3, 0, "interrupted"), start(3), stale):
        writer.write(record)
    writer.flush()
    news = [
        decision(1, 5, actions=["rollback"]),
        Outcome(1, 6, "recovered", "fine"),
        End(7, 0, "finished"),
    ]
    file, screens = io.StringIO(), []

    def train_on(seconds):
        screens.append(file.getvalue())
        writer.write(news.pop(0))

    monkeypatch.setattr(terminal, "is_live", lambda folder: None)
    monkeypatch.setattr(terminal, "sleep", train_on)
    monkeypatch.setattr(terminal, "time", lambda: EPOCH + 7200)
    run = terminal.follow(path, Console(file=file, width=80, force_terminal=False))
    writer.close()
    assert "resumed" in screens[0] and "last step 2h 00m ago  (busy, hung or killed?)" in screens[0]
    assert "loss is NaN" not in screens[0] and "loss is NaN" in screens[1]
    assert "recovered: nan at step 5: fine" in screens[2]
    assert run.end.step == 7 and "Finished after 7 steps" in file.getvalue()
