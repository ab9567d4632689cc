"""Remembers, in the run folder, which tracker runs hold how much of the journal."""

import threading
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, ValidationError

from autopilot.core.errors import AutopilotError

FILE_NAME = "trackers.json"
FORMAT = 1

Tracker = Literal["mlflow", "wandb"]


class SyncCursor(BaseModel):
    """One tracker run, and how far it has been filled."""

    tracker: Tracker
    address: str = ""  # MLflow's URI without credentials, or W&B's entity/project
    run_id: str | None = None  # unknown until the tracker has answered
    owned: bool = True  # false for the user's run, which is never ended
    slot: int = 1  # tells apart the pilots that share a run
    offset: int = 0  # the journal's bytes before this one have been sent
    newest: dict[str, int] = {}  # the last step sent of each metric
    complete: int = 0  # the journal's size when it was last published in full

    def forget_run(self) -> None:
        """For a run that the tracker no longer has: its successor needs everything."""
        self.run_id, self.offset, self.newest, self.complete = None, 0, {}, 0

    @property
    def prefix(self) -> str:
        """What the names of this pilot's metrics and files start with."""
        return prefix(self.slot)


def prefix(slot: int) -> str:
    return "autopilot/" if slot == 1 else f"autopilot/{slot}/"


class _Header(BaseModel):
    format: int


class _File(_Header):
    places: list[SyncCursor]


class SyncState:
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / FILE_NAME
        self._writing = threading.Lock()
        self.lock: BaseFileLock = FileLock(run_dir / ".trackers.lock", thread_local=False)
        self.places: list[SyncCursor] = []

    def load(self) -> None:
        if not self._path.exists():
            return
        text = self._path.read_bytes()
        try:
            if _Header.model_validate_json(text).format > FORMAT:
                raise AutopilotError(f"{self._path} is from a newer release of torch-autopilot")
            self.places = _File.model_validate_json(text).places
        except ValidationError:
            raise AutopilotError(
                f"{self._path} is damaged; delete it to publish the run afresh"
            ) from None

    def latest(self, tracker: Tracker) -> SyncCursor | None:
        return next((place for place in reversed(self.places) if place.tracker == tracker), None)

    def use(self, wanted: SyncCursor) -> SyncCursor:
        """The known place that `wanted` means, else `wanted`. It becomes the latest."""
        for place in reversed(self.places):
            same_store = (place.tracker, place.address) == (wanted.tracker, wanted.address)
            if same_store and (place.run_id == wanted.run_id if wanted.run_id else place.owned):
                wanted = place
                break
        self.places = [*(place for place in self.places if place is not wanted), wanted]
        return wanted

    def save(self) -> None:
        with self._writing:
            draft = self._path.with_suffix(".tmp")
            draft.write_text(_File(format=FORMAT, places=self.places).model_dump_json(), "utf-8")
            draft.replace(self._path)
