from autopilot.core.records import Decision, End, Outcome
from autopilot.core.registry import DETECTORS
from autopilot.notifications.messages import MessagePicker


def events(*records):
    picker = MessagePicker("run")
    return [(m.event, m.step) for record in records if (m := picker.pick(record))]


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
    assert "dry run" in MessagePicker("run").pick(stop).title


def test_each_mistake_is_named_once(monkeypatch):
    monkeypatch.setitem(DETECTORS, "slip", type("Slip", (), {"names_a_mistake": True}))
    first, again = (Decision(n, n, "slip", ["alert"], "", intervention=False) for n in (1, 2))
    assert events(first, again) == [("mistake", 1)]
