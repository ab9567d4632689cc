"""Makes a steering command from what an operator typed, checking it as a policy is checked."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autopilot.config_loading import load_config, load_unresolved
from autopilot.config_loading.yaml_file import parse_value
from autopilot.core.config.steering import POLICY_KEYS, SteeringCommand, policy_keys
from autopilot.core.errors import ConfigError
from autopilot.core.redact import redact


def parse_actions(
    words: Sequence[str], trial: int | None = None, source: str | None = None
) -> SteeringCommand:
    """The command for these words. Each is YAML: an action such as `scale_lr: 0.5`, or a list."""
    actions: list[Any] = []
    for text in _rejoin(words):
        value = parse_value(text)
        for item in value if isinstance(value, list) else [value]:
            several = isinstance(item, dict) and len(item) > 1
            actions += [{name: given} for name, given in item.items()] if several else [item]
    fields: dict[str, Any] = {"actions": actions} | ({"source": source} if source else {})
    return _command(fields, trial)


def parse_policies(file: Path, trial: int | None = None) -> tuple[SteeringCommand, list[str]]:
    """The command that loads a file's policies, and the file's keys that a live run ignores."""
    load_config(file, strict=False)
    config = load_unresolved(file)
    ignored = sorted(config.model_fields_set - set(POLICY_KEYS))
    return _command({"policies": policy_keys(config)}, trial), ignored


def validate(data: Any) -> SteeringCommand:
    try:
        return SteeringCommand.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [str(part) for part in first["loc"] if part != "actions" and isinstance(part, str)]
        message = first["msg"].removeprefix("Value error, ")
        problem = message[:1].lower() + message[1:]
        raise ConfigError(redact(f"{'.'.join(keys)}: {problem}" if keys else problem)) from None


def _command(fields: dict[str, Any], trial: int | None) -> SteeringCommand:
    steps = None if trial is None else {"steps": trial}
    return validate({"id": uuid.uuid4().hex[:12], "trial": steps, **fields})


def _rejoin(words: Sequence[str]) -> list[str]:
    """Joins the two words into which a shell splits an unquoted `scale_lr: 0.5`."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].endswith(":"):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined
