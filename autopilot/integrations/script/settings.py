"""The options of `autopilot run`, which reach the script's processes through the environment."""

import json
import os
import sys
from typing import NamedTuple

_VARIABLE = "AUTOPILOT_RUN"
_PREFIX_VARIABLE = "AUTOPILOT_RUN_PREFIX"  # sitecustomize.py acts only in this Python environment


class LaunchSettings(NamedTuple):
    """What the command was given. Paths are absolute, since the script may change directory."""

    config: str | None
    run_dir: str | None
    marker: str  # a file that any process creates once it has found training
    parent_pid: int  # of the script's first process, which tells it from the ones that it starts

    @classmethod
    def from_environment(cls) -> "LaunchSettings":
        return cls(**json.loads(os.environ[_VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self._asdict()), _PREFIX_VARIABLE: sys.prefix}
