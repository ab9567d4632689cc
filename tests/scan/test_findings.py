import math

import pytest

from autopilot.config.loading import load_config
from autopilot.scan.findings import scan


def test_a_monitored_loss_is_still_the_training_loss():
    rows = [(step, {"loss": 1 + step % 3 / 100 if step < 200 else 50.0}) for step in range(1, 230)]
    config = load_config({"detectors": {"overfitting": {"monitor": "loss"}}})
    assert [(f.step, f.detector) for f in scan(rows, config).findings] == [
        (f.step, f.detector) for f in scan(rows, load_config(None)).findings
    ]
    assert scan(rows, config).findings[0].detector == "loss_spike"


def test_a_value_loss_is_no_validation_metric(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "autopilot.scan.findings.RunReport.add", lambda _, record: seen.append(record)
    )
    scan([(1, {"loss": 1.0, "value_loss": 2.0, "Val/top1": 0.5})], load_config(None))
    assert {record.kind: list(record.metrics) for record in seen} == {
        "step": ["loss", "value_loss"],
        "eval": ["Val/top1"],
    }


def test_a_nan_in_the_validation_alone_is_an_alert():
    rows = [
        (n, {"loss": 5 / n, "val_loss": float("nan") if 3 < n < 7 else 6 / n}) for n in range(1, 20)
    ]
    decisions = scan(rows, load_config(None)).decisions
    assert decisions[0].step == 4 and {tuple(one.actions) for one in decisions} == {("alert",)}


@pytest.mark.parametrize(("floor", "found"), [(math.log(12), ["stall"]), (2.5, [])])
def test_a_loss_that_settles_at_an_even_guess_has_collapsed_and_not_converged(floor, found):
    rows = [(n, {"loss": round(floor + 0.6 * 0.7**n, 4)}) for n in range(1, 120)]
    assert [one.detector for one in scan(rows, load_config(None)).findings] == found


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"val_loss": v}
            for v in (1.9, 1.5, 1.3, 1.1, 0.9, 0.8, 0.7, 0.55, 0.46, 0.57, 0.68, 0.79)
        ],
        [
            {"loss": loss, "val_loss": v}
            for loss, v in zip(
                (7, 95, 52, 26, 15, 24, 22, 21), (95, 50, 30, 16, 24, 26, 25, 22), strict=True
            )
        ],
    ],
    ids=["a bump in the validation alone", "a hot start"],
)
def test_early_noise_is_no_overfitting(rows):
    settled = [{name: value / n for name, value in rows[-1].items()} for n in range(2, 20)]
    assert scan(enumerate(rows + settled), load_config(None)).findings == []


def test_overfitting_quotes_the_logs_own_training_losses():
    train = [0.9, 0.61, 0.43, 0.31, 0.22, 0.17, 0.12, 0.08, 0.06, 0.05]
    held_out = [0.8, 0.6, 0.63, 0.65, 0.66, 1.2, 1.3, 1.3, 1.4, 1.5]
    rows = [(n, {"loss": train[n], "val_loss": held_out[n]}) for n in range(10)]
    found = scan(rows, load_config(None)).findings[0]
    assert f"from {train[1]} to {train[found.step]}" in found.message
