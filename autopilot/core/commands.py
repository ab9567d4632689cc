"""What the engine asks of whoever drives it. A live run carries the commands out in order."""

from collections.abc import Iterable
from dataclasses import dataclass

from autopilot.core.actions.base import Action
from autopilot.core.records import Decision, Outcome
from autopilot.core.snapshot_index import SnapshotKey


@dataclass(frozen=True, slots=True)
class WriteRecord:
    """Put a decision or an outcome into the journal."""

    record: Decision | Outcome


@dataclass(frozen=True, slots=True)
class SaveSnapshot:
    """Keep a copy of the present state under `key`."""

    key: SnapshotKey


@dataclass(frozen=True, slots=True)
class RetainSnapshots:
    """Free every snapshot but these."""

    keys: frozenset[SnapshotKey]


@dataclass(frozen=True, slots=True)
class RestoreSnapshot:
    """Load a snapshot into the run, on behalf of the decision with the id `decision`."""

    key: SnapshotKey
    decision: int
    rewind_schedule: bool = False


@dataclass(frozen=True, slots=True)
class RunAction:
    """Call the action's `apply`."""

    action: Action
    decision: Decision


@dataclass(frozen=True, slots=True)
class SkipUpdate:
    """Do not apply the update whose gradients are in place."""


@dataclass(frozen=True, slots=True)
class Warn:
    """Tell the user something that no decision depends on."""

    message: str


Command = (
    WriteRecord | SaveSnapshot | RetainSnapshots | RestoreSnapshot | RunAction | SkipUpdate | Warn
)


def records_in(commands: Iterable[Command]) -> list[Decision | Outcome]:
    """The decisions and outcomes, which is all that a replay needs of the commands."""
    return [command.record for command in commands if isinstance(command, WriteRecord)]
