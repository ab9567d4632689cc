"""The config under `autopilot run`, whose defaults suit a script that knows nothing of it."""

from typing import NamedTuple

from autopilot.config.loading import load_config
from autopilot.config.model import Config
from autopilot.config.trackers import Trackers
from autopilot.config.yaml_file import YamlFile
from autopilot.integrations._fit import without_default_checkpoints


class LaunchConfig(NamedTuple):
    """The session's config, and the trackers whose runs it joins when the script opens them."""

    config: Config
    trackers: Trackers


def launch_config(path: str | None) -> LaunchConfig:
    """The user's config, with two other defaults. What the file spells out holds.

    Checkpoints and SIGTERM are left to the script, which could not resume from autopilot's. No
    tracker run is started, since that could race with the script's own first use of the same store.
    """
    given = without_default_checkpoints(_as_written(path))
    tracker = given.tracker.model_copy(update={"auto": False})
    return LaunchConfig(given.model_copy(update={"tracker": tracker}), given.tracker)


def _as_written(path: str | None) -> Config:
    if path is None:
        return Config()
    load_config(path, strict=False)  # for its errors, which name the line
    file = YamlFile(path)
    blank = file.blank_keys() if file.data else set()
    return Config.model_validate({k: v for k, v in (file.data or {}).items() if k not in blank})
