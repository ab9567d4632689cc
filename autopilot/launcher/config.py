"""The config under `autopilot run`, whose defaults suit a script that knows nothing of it."""

from typing import NamedTuple

from autopilot.config_loading import load_config
from autopilot.config_loading.yaml_file import YamlFile
from autopilot.core.config.model import Checkpoints, Config
from autopilot.core.config.policy import Policy
from autopilot.core.config.trackers import Trackers

_ONLY_ALERT = {"when": "overfitting", "do": "alert", "cooldown": 2000, "limit": 1}


class LaunchConfig(NamedTuple):
    """The session's config, and the trackers whose runs it joins when the script opens them."""

    config: Config
    trackers: Trackers


def launch_config(path: str | None) -> LaunchConfig:
    """The user's config, with three other defaults. What the file spells out holds.

    Overfitting only alerts, since the script cannot be asked to stop. Checkpoints and SIGTERM are
    left to the script, which could not resume from autopilot's. No tracker run is started, since
    that could race with the script's own first use of the same store.
    """
    given = _as_written(path)
    policies = given.policies
    if given.defaults and not given.guards("overfitting"):
        policies = (*policies, Policy.model_validate(_ONLY_ALERT))
    checkpoint = given.checkpoint
    spelled_out = checkpoint.model_dump(exclude_unset=True)
    if spelled_out or "checkpoint" not in given.model_fields_set:  # else `checkpoint: true`
        off = {"every_minutes": None, "on_sigterm": False}
        checkpoint = Checkpoints.model_validate(off | spelled_out)
    tracker = given.tracker.model_copy(update={"auto": False})
    changes = {"policies": policies, "checkpoint": checkpoint, "tracker": tracker}
    return LaunchConfig(given.model_copy(update=changes), given.tracker)


def _as_written(path: str | None) -> Config:
    if path is None:
        return Config()
    load_config(path, strict=False)  # for its errors, which name the line
    file = YamlFile(path)
    blank = file.blank_keys() if file.data else set()
    return Config.model_validate({k: v for k, v in (file.data or {}).items() if k not in blank})
