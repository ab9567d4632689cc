"""The one list of the snapshots that exist, and the choice of which to keep and to restore."""

from dataclasses import dataclass
from typing import Any, Literal

SnapshotKey = int | Literal["best", "trial"]  # a number is the state after that many updates
DetectorMemory = dict[str, dict[str, Any]]  # the state of each part that goes back with the weights

_HORIZON = 8  # the oldest is kept until it is this many intervals old
_FEW_STEPS = 100
_LAST_RESORT = 3  # relapses, after which most of the run may be given up


@dataclass(slots=True)
class SnapshotEntry:
    """A snapshot of the whole training state, and what the detectors knew when it was taken."""

    step: int
    trusted_at: int  # the count of healthy steps from which a rollback may use it
    memory: DetectorMemory


class SnapshotIndex:
    """Lists the snapshots. The live run holds their tensors, and follows this list.

    Damage starts before it is seen, so a snapshot is trusted only after some healthy steps.
    """

    def __init__(self, keep: int, trust_after: int) -> None:
        self._keep = keep
        self._trust_after = trust_after
        self.entries: list[SnapshotEntry] = []
        self.named: set[SnapshotKey] = set()  # the best weights, and the state before a trial

    @property
    def steps(self) -> list[int]:
        return [entry.step for entry in self.entries]

    @property
    def keys(self) -> frozenset[SnapshotKey]:
        return frozenset((*self.steps, *self.named))

    def add(self, step: int, healthy_steps: int, memory: DetectorMemory) -> bool:
        """Returns whether the snapshot is wanted."""
        entries = self.entries
        if entries and (entries[-1].step == step or entries[-1].trusted_at > healthy_steps):
            return False  # one candidate at a time, or new ones could push out every trusted one
        trusted_at = healthy_steps + self._trust_after if entries else 0
        entries.append(SnapshotEntry(step, trusted_at, memory))
        if len(entries) > self._keep:
            # Recent ones for a sudden fault, and one from further back for a slow one.
            aged = step - entries[0].step > _HORIZON * (step - entries[-2].step)
            del entries[0 if aged or len(entries) < 4 else 1]
        return True

    def restart(self, step: int, memory: DetectorMemory) -> None:
        """Makes `step` the only snapshot, so that no rollback goes further back."""
        self.entries = [SnapshotEntry(step, 0, memory)]

    def target(self, onset: int, healthy_steps: int, relapses: int) -> SnapshotEntry | None:
        """The newest trusted snapshot from before `onset`; after a relapse, the one before that."""
        good = [e for e in self.entries if e.step < onset and e.trusted_at <= healthy_steps]
        good = good or self.entries[:1]
        if not relapses or len(good) < 2:
            return good[-1] if good else None
        older, newest = good[-2:]
        cheap = newest.step - older.step <= max(_FEW_STEPS, older.step)
        return older if cheap or relapses >= _LAST_RESORT else newest

    def forget_after(self, step: int) -> None:
        self.entries = [entry for entry in self.entries if entry.step <= step]
