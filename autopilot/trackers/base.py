"""The base class of a tracker, and what its methods take and return."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from autopilot.config.trackers import TrackerSettings
from autopilot.records import Start
from autopilot.redact import redact
from autopilot.trackers.points import Batch
from autopilot.trackers.summary import TrackerSummary
from autopilot.trackers.sync_state import SyncCursor, SyncState
from autopilot.views import wording

REPORT = "report.html"
PRIVATE = "private.txt"  # a run folder with this file is never published

T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound=TrackerSettings)
Rows = defaultdict[int, dict[str, float]]  # each step's metrics


class Link(NamedTuple):
    """The address of a run's page in its tracker."""

    url: str
    server_command: str = ""  # for a local store, what must be running for `url` to answer
    troubled: str = ""  # a page that lists the runs whose verdict is not good

    def sentence(self) -> str:
        if self.server_command:
            return f"to view the run, start `{self.server_command}` and open {self.url}"
        return f"view the run at {self.url}"


class Retry(Protocol):
    """Makes one request, and repeats it while its failure is transient."""

    def __call__(self, request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...


class Sink(ABC, Generic[SettingsT]):
    """One run in one tracker. It is built on the caller's thread and used on the upload's.

    After a failure a method is called again with the same arguments, so each must be repeatable.
    It imports the tracker's client inside its methods, so that only those who use it pay for it.
    """

    name: ClassVar[str]  # its key under `tracker` in the config
    title: ClassVar[str]  # its name for people
    settings_class: type[SettingsT]
    run_form: ClassVar[str] = "RUN_ID"  # what follows `name:` in a reference to a run
    takes_uri: ClassVar[bool] = False  # whether `autopilot sync --uri` applies
    reopens_users_run: ClassVar[bool] = False  # whether `sync` can add to a run that was joined

    def __init__(self, settings: SettingsT, cursor: SyncCursor, run_dir: Path) -> None:
        self.settings = settings
        self.cursor = cursor
        self.run_dir = run_dir

    # Choosing the run

    @staticmethod
    @abstractmethod
    def users_run() -> Any:
        """The run that the user has open, if any. This must not import the client."""

    @classmethod
    def can_share(cls, settings: SettingsT, run: Any) -> bool:
        """Whether the settings allow logging into that run of the user's."""
        return settings.join

    @classmethod
    @abstractmethod
    def for_training(cls, settings: SettingsT, run: Any, state: SyncState, run_dir: Path) -> Self:
        """The sink of a live run. `run` is the user's to log to, or None for one of autopilot's."""

    @classmethod
    @abstractmethod
    def for_sync(
        cls, settings: SettingsT, uri: str | None, state: SyncState, run_dir: Path
    ) -> Self:
        """The sink that `autopilot sync` brings up to date."""

    # Starting

    def needs_helper(self) -> bool:
        """Whether `load` is so slow that the sink should be pickled to a helper process."""
        return False

    def load(self) -> None:
        """Imports the client, without waiting for any server.

        In the training process this runs on the caller's thread, since a loader's fork would
        inherit the import locks of another.
        """

    def before_finish(self, callback: Callable[[], None]) -> None:
        """Calls back just before someone else finishes the run, which then takes nothing more."""

    @abstractmethod
    def open(self, start: Start, retry: Retry) -> None:
        """Finds or creates the run, and notes it in `cursor`."""

    # Writing

    @abstractmethod
    def log(self, batch: Batch, retry: Retry) -> list[str]:
        """Sends a batch, and returns the names of the metrics that the tracker refused."""

    @abstractmethod
    def describe(self, summary: TrackerSummary, retry: Retry) -> None:
        """Publishes the verdict, the table of decisions and the final metrics."""

    @abstractmethod
    def attach(self, file: Path, retry: Retry) -> None:
        """Uploads a file, in place of any earlier one of that name."""

    def set_end_status(self, summary: TrackerSummary, retry: Retry) -> None:
        """Marks autopilot's own run as ended, if the tracker still takes data afterwards."""

    def finish(self, summary: TrackerSummary, retry: Retry) -> None:
        """Ends the run if it is autopilot's own."""
        self.set_end_status(summary, retry)

    @abstractmethod
    def is_transient(self, error: BaseException) -> bool:
        """Whether a request that failed so is worth repeating at once."""

    # Telling where the run is

    @property
    @abstractmethod
    def destination(self) -> str:
        """A short phrase for people, without credentials."""

    @property
    def reference(self) -> str:
        """What `autopilot replay` takes for this run."""
        return f"{self.name}:{self.cursor.run_id}"

    @abstractmethod
    def link(self) -> Link | None:
        """Where a browser shows the run, once it is open."""

    def left_to_do(self) -> str | None:
        """What the user must still do after a `sync` for the run to reach the tracker."""
        return None

    def connection(self) -> tuple[Any, str] | None:
        """A new client and the run's id, for use on another thread, once the run exists."""
        return None

    # Reading back

    @classmethod
    @abstractmethod
    def download(cls, run: str, name: str, folder: Path) -> Path | None:
        """Downloads the run's file `name` into `folder`. Returns None if it has no such file."""

    @classmethod
    @abstractmethod
    def read_metrics(cls, run: str) -> Rows:
        """The metrics of any run, also of one that never used autopilot."""


def once(request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """A `Retry` that tries once, for where the next round will try again anyway."""
    return request(*args, **kwargs)


def error_text(error: BaseException | None) -> str:
    """One short line without credentials. A network error is named by its root cause."""
    cause = error
    while cause is not None:
        if isinstance(cause, ConnectionError | TimeoutError):
            return redact(cause.strerror or str(cause)) or type(cause).__name__
        cause = cause.__cause__ or cause.__context__
    return wording.shorten(" ".join(str(error).split()).rstrip("."), 300) or type(error).__name__
