"""What the engine asks of whoever drives it. A live run carries the commands out in order."""

from collections.abc import Iterable
from dataclasses import dataclass

from autopilot.engine.actions import Action
from autopilot.engine.snapshot_index import SnapshotKey
from autopilot.records import Decision, Outcome, Unprotected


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
class RunTest:
    """Compare the weights with a snapshot, and report it at once as a `test` observation.

    `reference` is an earlier snapshot, whose distance from the tested one shows how far the run
    usually moves. With `paired`, the snapshot is also evaluated on the batch in hand.
    """

    snapshot: int | None
    reference: int | None
    paired: bool


@dataclass(frozen=True, slots=True)
class Inform:
    """Put a remark into the journal and on the screen."""

    message: str


@dataclass(frozen=True, slots=True)
class Warn:
    """Tell the user something that no decision depends on."""

    message: str
    unprotected: Unprotected | None = None


Command = (
    WriteRecord
    | SaveSnapshot
    | RetainSnapshots
    | RestoreSnapshot
    | RunAction
    | SkipUpdate
    | RunTest
    | Inform
    | Warn
)


def records_in(commands: Iterable[Command]) -> list[Decision | Outcome]:
    """The decisions and outcomes, which is all that a replay needs of the commands."""
    return [command.record for command in commands if isinstance(command, WriteRecord)]
