from autopilot.engine.registry import DETECTORS
from autopilot.records import Decision, End, Note, Outcome
from autopilot.views.notify import MessagePicker
from autopilot.views.report import RunReport


def messages(*records):
    run = RunReport()
    picker = MessagePicker("run", run)
    return [m for record in records if run.add(record) and (m := picker.pick(record))]


def events(*records):
    return [(message.event, message.step) for message in messages(*records)]


def test_a_run_that_finishes_badly_is_told_with_its_verdict():
    (message,) = messages(End(9, 0.0, "finished", weights_finite=False))
    assert (message.event, message.level) == ("needs_attention", "bad")


def test_a_dry_run_tells_only_its_first_intervention():
    first = Decision(1, 10, "nan", ["rollback"], "", dry_run=True)
    later = Decision(2, 20, "nan", ["stop"], "", dry_run=True, gave_up=True)
    assert events(first, later) == [("intervention", 10)]


def test_an_episode_is_told_once_and_the_next_one_again():
    assert events(
        Decision(1, 10, "nan", ["skip_step"], ""),
        Outcome(1, 11, "recurred", ""),
        Decision(2, 11, "nan", ["rollback"], ""),
        Outcome(2, 61, "recovered", ""),
        Decision(3, 90, "nan", ["skip_step"], ""),
        End(100, 0.0, "finished"),
    ) == [("intervention", 10), ("intervention", 90)]


def test_alerts_a_change_of_data_and_an_operators_changes_are_not_told():
    assert not events(
        Decision(1, 10, "stall", ["alert"], "", intervention=False),
        Decision(2, 20, "loss_spike", ["alert"], "", {"cause": "data"}, intervention=False),
        Decision(3, 30, "operator", ["scale_lr"], ""),
        End(40, 0.0, "interrupted"),
    )


def test_a_stop_is_told_when_it_is_decided_and_not_again_at_the_end():
    stop = Decision(1, 10, "overfitting", ["restore_best", "stop"], "")
    assert events(stop, End(10, 0.0, "stopped")) == [("stopped", 10)]


def test_a_stop_in_a_dry_run_does_not_hide_the_crash_after_it():
    stop = Decision(1, 10, "overfitting", ["stop"], "", dry_run=True)
    assert events(stop, End(20, 0.0, "failed")) == [("stopped", 10), ("crashed", 20)]
    assert "dry run" in messages(stop)[0].title


def test_each_mistake_is_named_once(monkeypatch):
    monkeypatch.setitem(DETECTORS, "slip", type("Slip", (), {"names_a_mistake": True}))
    first, again = (Decision(n, n, "slip", ["alert"], "", intervention=False) for n in (1, 2))
    assert events(first, again) == [("mistake", 1)]


def test_a_wrong_rate_is_told_once_and_so_is_its_cure():
    first, again = (Decision(n, n, "learning_rate", [], "", intervention=False) for n in (1, 2))
    cure = Decision(3, 3, "learning_rate", ["tune_lr"], "")
    assert events(first, again, cure) == [("mistake", 1), ("intervention", 3)]


def test_a_crash_is_told_with_the_file_that_holds_its_weights():
    saved = Note("info", 9, 0.0, "", weights_file="run/last.pt", crash={"error": "OSError"})
    (message,) = messages(saved, End(9, 0.0, "failed", "OSError"))
    assert message.event == "crashed" and "run/last.pt" in message.action
