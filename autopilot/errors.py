"""The errors that autopilot raises on purpose."""

from autopilot.redact import printable, redact


def _safe(message: str) -> str:
    return "\n".join(map(printable, redact(message).split("\n")))


class AutopilotError(Exception):
    """Bad usage or input. The message names the cause; commands print it and exit with 2.

    Messages quote their input, so credentials are removed and control characters spelled out.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(_safe(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(AutopilotError, ValueError):
    """A config that cannot be read or cannot apply."""


class TrainingStopped(Exception):  # not an AutopilotError: nothing was misused
    """An update was attempted after a `stop`.

    `gave_up` is false after an early stop and true when a fault could not be repaired.
    """

    def __init__(self, reason: str, gave_up: bool = False) -> None:
        super().__init__(_safe(reason))
        self.gave_up = gave_up
