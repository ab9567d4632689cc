"""Takes steering commands from a tag on the MLflow run, so that a run can be stopped from its page.

Anyone who can edit that run can set the tag, so only built-in actions are accepted.
"""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot.core.errors import AutopilotError, ConfigError
from autopilot.core.registry import is_built_in
from autopilot.steering import mailbox
from autopilot.steering.parsing import parse_actions

TAG = "autopilot.steer"
ANSWER_TAG = "autopilot.steer.answer"
POLL_SECONDS = 10.0
_TIMEOUT_SECONDS = 3600.0  # nobody is waiting at a shell, so a long validation may pass


class TagWatcher:
    """A thread that passes the tag's value to the run, deletes the tag, and writes the answer.

    `find_run` returns an MLflow client and the run's id, or None while the run does not exist.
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
        while not self._stopped.wait(POLL_SECONDS):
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
            answer = mailbox.send(self._run_dir, command, _TIMEOUT_SECONDS)
        except AutopilotError as error:
            return f"refused: {error}"
        prefix = f"at step {answer.step}" if answer.applied else "refused:"
        return f"{prefix} {answer.message}"
