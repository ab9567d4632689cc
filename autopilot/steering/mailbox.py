"""Carries steering commands to a live run, and its answers back, as files in the run folder.

The folder `steering` holds `live` for as long as the run is open. A command is written as
`TIME-ID.request`. The run takes it by renaming it, and the sender withdraws it by deleting it, so
exactly one of the two happens. The answer is `ID.answer`.
"""

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autopilot.core.config.steering import SteeringCommand
from autopilot.core.errors import AutopilotError
from autopilot.journal.io import is_live

FOLDER = "steering"
_LIVE = "live"
_MAX_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_SIGN_OF_LIFE_SECONDS = 3.0  # the run looks for commands at least once a second
_ANSWER_SECONDS = 600.0  # once it has taken a command, which may restore a large snapshot


class SteeringError(AutopilotError):
    """A command did not reach the run, or got no answer."""


@dataclass(slots=True)
class Answer:
    """What a run says about a command."""

    applied: bool
    message: str  # what was done, or why the command was refused
    step: int | None = None
    decision: int | None = None
    actions: list[str] = field(default_factory=list)


class Mailbox:
    """The run's side of the steering folder. Only rank 0 has one."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / FOLDER
        self._folder.mkdir(exist_ok=True)
        for stale in self._folder.iterdir():  # a command to an earlier process is not for this one
            stale.unlink(missing_ok=True)
        (self._folder / _LIVE).touch()

    def has_requests(self) -> bool:
        """Whether a command waits. If so, it touches `live` to show the sender a sign of life."""
        if not self._requests():
            return False
        with contextlib.suppress(OSError):
            os.utime(self._folder / _LIVE)
        return True

    def take(self) -> tuple[str, bytes] | None:
        """Returns the id and content of the oldest request, which can no longer be withdrawn."""
        for request in self._requests():
            with contextlib.suppress(OSError):  # it has just been withdrawn
                taken = request.rename(request.with_suffix(".taken"))
                with taken.open("rb") as file:
                    content = file.read(_MAX_BYTES)
                taken.unlink()
                return request.stem.partition("-")[2], content
        return None

    def answer(self, command_id: str, answer: Answer) -> None:
        with contextlib.suppress(OSError):  # the journal has it, and the sender gives up in time
            _write(self._folder / f"{command_id}.answer", json.dumps(asdict(answer)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / _LIVE).unlink()
            self._folder.rmdir()  # else the last sender to read its answer removes it

    def _requests(self) -> list[Path]:
        try:
            return sorted(path for path in self._folder.glob("*.request") if path.is_file())
        except OSError:
            return []


def send(run_dir: Path, command: SteeringCommand, timeout: float) -> Answer:
    """Sends a command and waits for its answer. One that is not taken in time is withdrawn."""
    folder = run_dir / FOLDER
    not_live = SteeringError(f"the run in {run_dir} is not live, so nothing was changed")
    if (marked := _marked_at(folder)) is None:
        raise not_live
    request = folder / f"{time.time_ns():020}-{command.id}.request"
    answer = folder / f"{command.id}.answer"
    _write(request, command.model_dump_json())
    began, silent_since = time.monotonic(), 0.0
    try:
        while not answer.exists():
            waited, now_marked = time.monotonic() - began, _marked_at(folder)
            if now_marked != marked:
                marked, silent_since = now_marked, waited
            silent = waited - silent_since >= min(_SIGN_OF_LIFE_SECONDS, timeout)
            # Some file systems show no lock to another machine, so a sign of life outweighs that.
            over = marked is None or (silent and is_live(run_dir) is False)
            if (over or waited > timeout) and _withdraw(request):
                if over:
                    raise not_live
                raise SteeringError(_unanswered(run_dir, timeout, silent))
            if (over or waited > timeout + _ANSWER_SECONDS) and not answer.exists():
                raise SteeringError(
                    f"the run in {run_dir} took the command but did not answer; "
                    "`autopilot replay` shows whether it was applied"
                )
            time.sleep(_POLL_SECONDS)
        return Answer(**json.loads(answer.read_bytes()))
    finally:  # also after Ctrl-C
        _withdraw(request)
        answer.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()  # it is empty only if the run has ended


def _unanswered(run_dir: Path, timeout: float, silent: bool) -> str:
    state = (
        "gave no sign of life, so it is suspended or not live"
        if silent
        else "is live but made no update, as in a long validation or a hang; try a longer --timeout"
    )
    return f"the command was withdrawn after {timeout:g} s: the run in {run_dir} {state}"


def _withdraw(request: Path) -> bool:
    try:
        request.unlink()
    except FileNotFoundError:
        return False
    return True


def _marked_at(folder: Path) -> int | None:
    try:
        return (folder / _LIVE).stat().st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return None


def _write(path: Path, text: str) -> None:
    """Writes a file so that the other side sees all of it or none."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, "utf-8")
    draft.replace(path)
