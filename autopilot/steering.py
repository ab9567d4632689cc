"""Carries an operator's commands to a live run, through files in its folder or an MLflow tag.

The folder `steering` holds `live` for as long as the run is open. A command is written as
`TIME-ID@SECONDS.request`, where the seconds are how long it may wait. The run takes it by renaming
it, and the sender withdraws it by deleting it, so exactly one of the two happens. Whatever is taken
gets an `ID.answer`, from the next process of the run if need be.
"""

import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autopilot.config.loading import load_config, load_unresolved
from autopilot.config.steering import POLICY_KEYS, SteeringCommand, policy_keys
from autopilot.config.yaml_file import parse_value
from autopilot.engine.registry import is_built_in
from autopilot.errors import AutopilotError, ConfigError
from autopilot.journal.io import is_live

FOLDER = "steering"
_LIVE = "live"
_MAX_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_SIGN_OF_LIFE_SECONDS = 3.0  # the run looks for commands at least once a second
_ANSWER_SECONDS = 600.0  # once it has taken a command, which may restore a large snapshot
_DIED_WITH_IT = "it died before it answered; `autopilot replay` shows whether it was applied"

TAG = "autopilot.steer"
ANSWER_TAG = "autopilot.steer.answer"
_TAG_POLL_SECONDS = 10.0
_TAG_TIMEOUT_SECONDS = 3600.0  # nobody is waiting at a shell, so a long validation may pass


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
        for taken in self._folder.glob("*.taken"):
            self.answer(taken.stem, Answer(False, _DIED_WITH_IT))
        while request := self.take():  # a command to an earlier process is not for this one
            self.answer(request[0], Answer(False, "it ended first, and nothing was changed"))
        (self._folder / _LIVE).touch()

    def has_requests(self) -> bool:
        """Whether a command waits. If so, it touches `live` to show the sender a sign of life."""
        if not self._requests():
            return False
        with contextlib.suppress(OSError):
            os.utime(self._folder / _LIVE)
        return True

    def take(self) -> tuple[str, bytes] | None:
        """Returns the id and content of the oldest request, which can no longer be withdrawn.

        Those whose time is up are refused, since their sender may be gone.
        """
        for request in self._requests():
            command_id, _, seconds = request.stem.partition("-")[2].partition("@")
            with contextlib.suppress(OSError, ValueError):  # it has just been withdrawn
                patience = float(seconds or "inf")
                taken = request.rename(self._folder / f"{command_id}.taken")
                if _age(taken) <= patience:
                    with taken.open("rb") as file:
                        return command_id, file.read(_MAX_BYTES)
                self.answer(command_id, Answer(False, "its time was up, and nothing was changed"))
        return None

    def answer(self, command_id: str, answer: Answer) -> None:
        with contextlib.suppress(OSError):  # the journal has it, and the sender gives up in time
            _write(self._folder / f"{command_id}.answer", json.dumps(asdict(answer)))
            (self._folder / f"{command_id}.taken").unlink()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / _LIVE).unlink()
            self._folder.rmdir()  # else the last sender to read its answer removes it

    def _requests(self) -> list[Path]:
        try:
            return sorted(path for path in self._folder.glob("*.request") if path.is_file())
        except OSError:
            return []


def _age(file: Path) -> float:
    """The seconds since a file was written, by its disk's clock, since machines' clocks differ."""
    written = file.stat().st_mtime
    clock = file.with_suffix(".now")
    clock.touch()
    age = clock.stat().st_mtime - written
    clock.unlink()
    return age


def send(run_dir: Path, command: SteeringCommand, timeout: float) -> Answer:
    """Sends a command and waits for its answer. One that is not taken in time is withdrawn."""
    folder = run_dir / FOLDER
    not_live = SteeringError(f"the run in {run_dir} is not live, so nothing was changed")
    if (marked := _marked_at(folder)) is None:
        raise not_live
    request = folder / f"{time.time_ns():020}-{command.id}@{timeout:g}.request"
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
        raise ConfigError(f"{'.'.join(keys)}: {problem}" if keys else problem) from None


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


class TagWatcher:
    """A thread that passes the tag's value to the run, deletes the tag, and writes the answer.

    `find_run` returns an MLflow client and the run's id, or None while the run does not exist.
    Anyone who can edit that run can set the tag, so only built-in actions are accepted.
    """

    def __init__(
        self,
        find_run: Callable[[], tuple[Any, str] | None],
        run_dir: Path,
        warn: Callable[[str], None],
    ) -> None:
        self._find_run, self._run_dir, self._warn = find_run, run_dir, warn
        self._stopped = threading.Event()
        self._answering = threading.Lock()
        threading.Thread(target=self._run, name="autopilot-steer-tag", daemon=True).start()

    def stop(self, seconds: float) -> None:
        """Waits at most `seconds` for the answer to a command, such as the stop itself."""
        self._stopped.set()
        if self._answering.acquire(timeout=seconds):
            self._answering.release()

    def _run(self) -> None:
        found = None
        while not self._stopped.wait(_TAG_POLL_SECONDS):
            try:
                if found := found or self._find_run():
                    self._poll(*found)
            except Exception as error:
                self._warn(f"cannot read the MLflow tag {TAG} ({type(error).__name__})")

    def _poll(self, client: Any, run_id: str) -> None:
        text = client.get_run(run_id).data.tags.get(TAG)
        if not text or self._stopped.is_set():
            return
        with self._answering:
            client.delete_tag(run_id, TAG)  # first, so that no failure can apply it twice
            answer = self._send(text)
            with contextlib.suppress(Exception):  # the journal has the decision
                client.set_tag(run_id, ANSWER_TAG, f"{text[:200]}: {answer}"[:2000])

    def _send(self, text: str) -> str:
        try:
            command = parse_actions([text], source=f"the MLflow tag {TAG}")
            if not all(is_built_in(type(action)) for action in command.actions):
                raise ConfigError("a tag can name only built-in actions")
            answer = send(self._run_dir, command, _TAG_TIMEOUT_SECONDS)
        except AutopilotError as error:
            return f"refused: {error}"
        prefix = f"at step {answer.step}" if answer.applied else "refused:"
        return f"{prefix} {answer.message}"
