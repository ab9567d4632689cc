import pytest
from pydantic import ValidationError

from autopilot.config.trackers import Trackers
from autopilot.trackers.sinks import SINKS


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("auto", "auto"),
        ({}, "auto"),
        ("none", ""),
        (None, ""),
        ([], ""),
        ("MLflow", "mlflow"),
        (["auto", "wandb"], "auto wandb"),
        (["mlflow", {"wandb": {"project": "p"}}], "mlflow wandb"),
        ({"mlflow": None, "wandb": False}, "mlflow"),
        ({"mlflow": {"uri": "sqlite:///a.db"}}, "mlflow"),
    ],
)
def test_each_form_is_accepted_and_survives_a_dump(value, expected):
    settings = Trackers.model_validate(value)
    assert [name for name, setting in settings if setting] == expected.split()
    assert Trackers.model_validate(settings.model_dump(mode="json")) == settings


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("mlfow", "did you mean mlflow"),
        (["wandb", "wandb"], "twice"),
        (["none", "wandb"], "cannot be combined"),
        (3, "name or a mapping"),
        ("http://ann:hunter2@127.0.0.1", "goes under mlflow"),
        ({"mlflow": {"url": "http://ann:hunter2@127.0.0.1"}}, "mlflow.url"),
    ],
)
def test_a_mistake_is_named_without_echoing_credentials(value, cause):
    with pytest.raises(ValidationError, match=cause) as caught:
        Trackers.model_validate(value)
    assert "hunter2" not in str(caught.value)


def test_every_sink_has_its_key_in_the_config():
    keys = {name: field.annotation for name, field in Trackers.model_fields.items()}
    assert keys == {"auto": bool} | {kind.name: kind.settings_class | None for kind in SINKS}


def test_the_schema_lists_the_forms():
    forms = Trackers.model_json_schema()["anyOf"]
    assert [form["type"] for form in forms] == ["string", "object", "array", "boolean", "null"]
