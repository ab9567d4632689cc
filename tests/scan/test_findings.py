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
