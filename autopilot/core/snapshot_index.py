"""Which snapshots to keep, which to trust, and which one a rollback goes to."""

from dataclasses import dataclass
from typing import Any

_HORIZON = 8  # the oldest is kept until it is this many intervals old
_FEW_STEPS = 100
_LAST_RESORT = 3  # relapses, after which most of the run may be given up


@dataclass(slots=True)
class SnapshotEntry:
    step: int  # the state after this many attempted updates
    trusted_at: int  # the count of healthy steps from which it is trusted
    memory: dict[str, Any]  # what the detectors knew then


class SnapshotIndex:
    """Damage starts before it is seen, so a snapshot is trusted only after healthy steps."""

    def __init__(self, keep: int, trust_after: int) -> None:
        self._keep = keep
        self._trust_after = trust_after
        self.entries: list[SnapshotEntry] = []

    @property
    def steps(self) -> list[int]:
        return [entry.step for entry in self.entries]

    def add(self, step: int, healthy: int, memory: dict[str, Any]) -> None:
        entries = self.entries
        if entries and (entries[-1].step == step or entries[-1].trusted_at > healthy):
            return  # one candidate at a time, or new ones could push out every trusted one
        entries.append(SnapshotEntry(step, healthy + self._trust_after if entries else 0, memory))
        if len(entries) > self._keep:
            # Recent ones for a sudden fault, and one from further back for a slow one.
            aged = step - entries[0].step > _HORIZON * (step - entries[-2].step)
            del entries[0 if aged or len(entries) < 4 else 1]

    def target(self, onset: int, healthy: int, relapses: int) -> SnapshotEntry | None:
        """The newest trusted snapshot from before `onset`; after a relapse, the one before that."""
        good = [e for e in self.entries if e.step < onset and e.trusted_at <= healthy]
        good = good or self.entries[:1]
        if not relapses or len(good) < 2:
            return good[-1] if good else None
        older, newest = good[-2:]
        cheap = newest.step - older.step <= max(_FEW_STEPS, older.step)
        return older if cheap or relapses >= _LAST_RESORT else newest

    def forget_after(self, step: int) -> None:
        self.entries = [entry for entry in self.entries if entry.step <= step]
