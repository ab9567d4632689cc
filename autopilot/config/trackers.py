"""The `tracker` key: where a run is published."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import ConfigDict, Field, GetJsonSchemaHandler, model_validator

from autopilot.config.settings import Settings


class TrackerSettings(Settings):
    """The settings that every tracker has."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    join: bool = True
    """Log into the run that is already open, if there is one. With false, autopilot always starts
    a run of its own."""
    thin: bool = True
    """Send only the lowest and highest value of each stretch of steps. With false every step is
    sent, which slows a fast loop."""


class MlflowSettings(TrackerSettings):
    """Publishes to MLflow."""

    uri: str | None = Field(None, repr=False)
    """Tracking URI. Default: the one MLflow is set to, else ./mlflow.db."""
    experiment: str | None = None
    """Of a new run, created if missing. Default: the one MLflow is set to, else `autopilot`."""
    run_name: str | None = None
    """Name of a new run. Default: the run folder's name."""
    tags: dict[str, str] = Field(default_factory=dict)
    """Tags to set on the run."""
    steer: bool = False
    """Take built-in actions, such as `stop`, from the run's tag `autopilot.steer`."""


class WandbSettings(TrackerSettings):
    """Publishes to Weights & Biases."""

    project: str | None = None
    """Project of a new run. Default: W&B's setting, else `autopilot`."""
    entity: str | None = None
    """User or team that owns a new run."""
    name: str | None = None
    """Name of a new run. Default: the run folder's name."""
    group: str | None = None
    """Group of a new run."""
    tags: tuple[str, ...] = ()
    """Tags of a new run."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """Mode of a new run. Default: W&B's setting (WANDB_MODE)."""
    dir: str | None = None
    """Where W&B keeps a new run's files. Default: W&B's setting."""
    alerts: bool = True
    """Raise a W&B alert for decisions."""
    commit: bool = False
    """In a joined run, write history rows of autopilot's own instead of adding to yours. Safe only
    if you never pass `step=` to `wandb.log`."""


class Trackers(Settings):
    """Where the run is published: a name, a list, or a mapping from names to settings."""

    auto: bool = True
    """Join the MLflow and W&B runs that are open. With none, start an MLflow run. Off by default
    once a tracker is named."""
    mlflow: MlflowSettings | None = None
    """Publish to MLflow."""
    wandb: WandbSettings | None = None
    """Publish to Weights & Biases."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, Trackers):
            return value
        if value is None or isinstance(value, bool):
            return {"auto": bool(value)}
        if isinstance(value, Mapping) and (not value or "auto" in value):
            return value  # the full form, as dumped: here null means off
        entries = value if isinstance(value, list | tuple) else [value]
        named: dict[str, Any] = {}
        for entry in entries:
            for name, settings in _as_mapping(entry).items():
                if name in named:
                    raise ValueError(f"the tracker {name} is given twice")
                named[name] = settings
        if named.get("none") is True:
            if len(named) > 1:
                raise ValueError("none cannot be combined with another tracker")
            del named["none"]
        for name in _TRACKERS:
            if isinstance(named.get(name, ...), bool | None):
                named[name] = None if named[name] is False else {}
        return {"auto": False, **named}

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        reference = handler(schema)
        definition = handler.resolve_ref_schema(reference)
        if "properties" in definition:
            keys = ("type", "properties", "additionalProperties")
            mapping = {key: definition.pop(key) for key in keys}
            for tracker in _TRACKERS:
                mapping["properties"][tracker]["anyOf"].append({"type": "boolean"})
            name = {"type": "string", "enum": list(_NAMES)}
            listed = {"type": "array", "items": {"anyOf": [name, mapping]}}
            definition["anyOf"] = [name, mapping, listed, {"type": "boolean"}, {"type": "null"}]
        return reference


_TRACKERS = tuple(name for name in Trackers.model_fields if name != "auto")
_NAMES = ("auto", *_TRACKERS, "none")


def tracker_in(reference: str) -> str | None:
    """The tracker in a reference to a run, such as `mlflow:RUN_ID`. A path has none."""
    return next((name for name in _TRACKERS if reference.startswith(f"{name}:")), None)


def _as_mapping(entry: Any) -> Mapping[str, Any]:
    if isinstance(entry, Mapping):
        return entry
    if not isinstance(entry, str):
        raise ValueError(f"expected a tracker's name or a mapping, not {type(entry).__name__}")
    name = entry.strip().lower()
    if name in _NAMES:
        return {name: True}
    if ":" in name:
        raise ValueError("a tracking URI goes under mlflow, as in {mlflow: {uri: ...}}")
    near = get_close_matches(name, _NAMES, n=1, cutoff=0.5)
    hint = f"did you mean {near[0]}?" if near else f"choose from {', '.join(_NAMES)}"
    raise ValueError(f"unknown tracker {entry!r}; {hint}")
