"""What a channel needs from a tracker."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from autopilot.core.records import Start
from autopilot.trackers.feed import Batch
from autopilot.trackers.sync_state import SyncCursor
from autopilot.trackers.tracker_summary import TrackerSummary

REPORT = "report.html"

T = TypeVar("T")


class Retry(Protocol):
    """Makes one request, and repeats it while its failure is transient."""

    def __call__(self, request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...


class Sink(Protocol):
    """Built on the caller's thread without any request; the methods run on the channel's.

    After a failure a method is called again with the same arguments, so each must be repeatable.
    """

    place: SyncCursor
    thin: bool

    @property
    def destination(self) -> str:
        """A short phrase for people, without credentials."""

    def is_transient(self, error: BaseException) -> bool: ...

    def prepare(self) -> None:
        """Loads what is needed, without waiting for a server. A fork waits for this."""

    def open(self, start: Start, retry: Retry) -> None:
        """Finds or creates the run, and notes it in `place`."""

    def log(self, batch: Batch, retry: Retry) -> list[str]:
        """Returns the names of the metrics that the tracker refused."""

    def describe(self, story: TrackerSummary, retry: Retry) -> None: ...

    def attach(self, file: Path, retry: Retry) -> None: ...

    def finish(self, story: TrackerSummary, retry: Retry) -> None:
        """Ends the run if it is autopilot's own."""


@contextlib.contextmanager
def snapshot(file: Path) -> Iterator[Path]:
    """A copy that holds still: a file that grows during an upload breaks the request."""
    with tempfile.TemporaryDirectory(prefix="autopilot-") as folder:
        yield shutil.copyfile(file, Path(folder) / file.name)
