"""Remembers, in the run folder, which tracker runs hold how much of the journal."""

import contextlib
import threading
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from autopilot.errors import AutopilotError

FILE_NAME = "trackers.json"
FORMAT = 1


class SyncCursor(BaseModel):
    """One tracker run, and how much of the journal it has been sent. Its fields are stored."""

    tracker: str
    address: str = ""  # the store or project that holds the run, without credentials
    run_id: str | None = None  # unknown until the tracker has answered
    owned: bool = True  # false for the user's run, which is never ended
    slot: int = 1  # tells apart the pilots that share a run
    offset: int = 0  # the journal's bytes before this one have been sent
    newest: dict[str, int] = {}  # the last step sent of each metric
    complete: int = 0  # the journal's size when it was last published in full

    def forget_run(self) -> None:
        """Starts over, for a run that the tracker no longer has."""
        self.run_id, self.offset, self.newest, self.complete = None, 0, {}, 0

    @property
    def prefix(self) -> str:
        """What the names of this pilot's metrics and files start with."""
        return prefix(self.slot)


def prefix(slot: int) -> str:
    return "autopilot/" if slot == 1 else f"autopilot/{slot}/"


class _Header(BaseModel):
    """The part of the file that every format has."""

    format: int


class _File(_Header):
    """The file in format 1."""

    places: list[SyncCursor]


class SyncState:
    """A run's cursors, kept in `trackers.json`. Whoever publishes the run holds `lock`."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / FILE_NAME
        self._writing = threading.Lock()
        self.lock = FileLock(run_dir / ".trackers.lock", thread_local=False)
        self.cursors: list[SyncCursor] = []

    def load(self) -> None:
        if not self._path.exists():
            return
        text = self._path.read_bytes()
        try:
            if _Header.model_validate_json(text).format > FORMAT:
                raise AutopilotError(f"{self._path} is from a newer release of torch-autopilot")
            self.cursors = _File.model_validate_json(text).places
        except ValidationError:
            raise AutopilotError(
                f"{self._path} is damaged; delete it to publish the run afresh"
            ) from None

    def latest(self, tracker: str) -> SyncCursor | None:
        return next((one for one in reversed(self.cursors) if one.tracker == tracker), None)

    def use(self, wanted: SyncCursor) -> SyncCursor:
        """The known cursor for the same tracker run, else `wanted`. It becomes the latest."""
        for cursor in reversed(self.cursors):
            same_store = (cursor.tracker, cursor.address) == (wanted.tracker, wanted.address)
            if same_store and (cursor.run_id == wanted.run_id if wanted.run_id else cursor.owned):
                wanted = cursor
                break
        self.cursors = [*(cursor for cursor in self.cursors if cursor is not wanted), wanted]
        return wanted

    def save(self) -> None:
        with self._writing, contextlib.suppress(OSError):  # the journal reports a full disk
            draft = self._path.with_suffix(".tmp")
            draft.write_text(_File(format=FORMAT, places=self.cursors).model_dump_json(), "utf-8")
            draft.replace(self._path)
