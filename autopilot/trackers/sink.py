"""The interface through which an upload worker writes to a tracker."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from autopilot.core.records import Start
from autopilot.trackers.batch_reader import Batch
from autopilot.trackers.sync_state import SyncCursor
from autopilot.trackers.tracker_summary import TrackerSummary

REPORT = "report.html"

T = TypeVar("T")


class Link(NamedTuple):
    """The address of a run's page in its tracker."""

    url: str
    server_command: str = ""  # for a local store, what must be running for `url` to answer

    def sentence(self) -> str:
        if self.server_command:
            return f"to view the run, start `{self.server_command}` and open {self.url}"
        return f"view the run at {self.url}"


class Retry(Protocol):
    """Makes one request, and repeats it while its failure is transient."""

    def __call__(self, request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...


class Sink(Protocol):
    """One run in one tracker. It is built on the caller's thread and used on the worker's.

    After a failure a method is called again with the same arguments, so each must be repeatable.
    """

    cursor: SyncCursor
    thin: bool

    @property
    def destination(self) -> str:
        """A short phrase for people, without credentials."""

    def is_transient(self, error: BaseException) -> bool: ...

    def open(self, start: Start, retry: Retry) -> None:
        """Finds or creates the run, and notes it in `cursor`."""

    def link(self) -> Link | None:
        """Where a browser shows the run, once it is open."""

    def log(self, batch: Batch, retry: Retry) -> list[str]:
        """Sends a batch, and returns the names of the metrics that the tracker refused."""

    def describe(self, summary: TrackerSummary, retry: Retry) -> None:
        """Publishes the verdict, the table of decisions and the final metrics."""

    def attach(self, file: Path, retry: Retry) -> None:
        """Uploads a file, in place of any earlier one of that name."""

    def set_end_status(self, summary: TrackerSummary, retry: Retry) -> None:
        """Marks autopilot's own run as ended, if the tracker still takes data afterwards."""

    def finish(self, summary: TrackerSummary, retry: Retry) -> None:
        """Ends the run if it is autopilot's own."""


@contextlib.contextmanager
def frozen_copy(file: Path) -> Iterator[Path]:
    """A temporary copy of `file`, since one that grows during an upload breaks the request."""
    with tempfile.TemporaryDirectory(prefix="autopilot-") as folder:
        yield shutil.copyfile(file, Path(folder) / file.name)
