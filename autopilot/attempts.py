"""What the attempts of a job that is restarted tell each other, and their supervisor.

It is imported before a script runs, so it loads nothing of weight.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple

_VARIABLE = "AUTOPILOT_JOB"

Event = Literal["start", "restart", "journalled", "run", "error", "fit", "checkpoint"]


class Job(NamedTuple):
    """One attempt's handle on the job's folder, which is private to the user and the machine."""

    folder: Path
    attempt: int  # 0 for the first

    @classmethod
    def current(cls) -> "Job | None":
        """None unless something starts this process again when it dies."""
        attempt, _, folder = os.environ.get(_VARIABLE, "").partition(":")
        return cls(Path(folder), int(attempt)) if folder else None

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: f"{self.attempt}:{self.folder}"}

    def add(self, event: Event, **fields: Any) -> None:
        """Any process may call it, since a line is appended in one write."""
        line = json.dumps({"event": event, "attempt": self.attempt} | fields)
        with contextlib.suppress(OSError), (self.folder / "events").open("ab", 0) as file:
            file.write(f"{line}\n".encode())

    def events(self, kind: Event) -> list[dict[str, Any]]:
        """Those of this kind, of all attempts, oldest first."""
        found = []
        with contextlib.suppress(OSError):
            for line in (self.folder / "events").read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    found.append(json.loads(line))
        return [one for one in found if one["event"] == kind]

    def take_deaths(self) -> list[Any]:
        """The `Facts` of each death that has led to a restart, and that no journal has yet."""
        taken = sum(one["count"] for one in self.events("journalled"))
        if deaths := [one["facts"] for one in self.events("restart")[taken:]]:
            self.add("journalled", count=len(deaths))
        return deaths

    def join(self, run_dir: Path, resumes: bool) -> Path | None:
        """Makes a run known to later attempts. This attempt's first gets the run before it."""
        earlier = [one for one in self.events("run")[-1:] if one["attempt"] < self.attempt]
        self.add("run", folder=str(run_dir), resumes=resumes)
        return Path(earlier[0]["folder"]) if earlier else None

    # A process that is frozen, or stuck with the interpreter lock held, cannot report its own hang.

    def beat(self, watcher: int, seconds: float) -> None:
        """Promises another beat within `seconds`, unless `end_beats` comes first."""
        draft = self.folder / f"draft-{os.getpid()}-{watcher}"  # it may freeze while it writes
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps([os.getpid(), seconds, time.time()]))
            draft.replace(self._beat_file(watcher))

    def end_beats(self, watcher: int) -> None:
        with contextlib.suppress(OSError):
            self._beat_file(watcher).unlink()

    def beats(self) -> list[tuple[int, float, float]]:
        """Each watcher's latest: its process, the seconds that it has promised, and the time."""
        found = []
        for path in self.folder.glob(f"beat-{self.attempt}-*"):
            with contextlib.suppress(OSError, ValueError):
                found.append(tuple(json.loads(path.read_text())))
        return found

    def _beat_file(self, watcher: int) -> Path:
        return self.folder / f"beat-{self.attempt}-{os.getpid()}-{watcher}"
