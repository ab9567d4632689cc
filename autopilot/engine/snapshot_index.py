"""The one list of the snapshots that exist, and the choice of which to keep and to restore."""

import math
from dataclasses import dataclass
from typing import Literal

from autopilot.engine.baseline import Baseline
from autopilot.engine.serialization import Attributes, Stored

SnapshotKey = int | Literal["best", "trial"]  # a number is the state after that many updates

_HORIZON = 8  # the oldest is kept until it is this many intervals old


@dataclass(slots=True)
class DetectorMemory(Stored):
    """A copy of what the detectors knew at one moment."""

    baseline: Baseline
    custom: Attributes  # of users' own detectors
    cache: Attributes  # of the built-in ones; dropped when the rules change


@dataclass(slots=True)
class SnapshotEntry(Stored):
    """A snapshot of the whole training state, and what the detectors knew when it was taken."""

    step: int
    detectors: DetectorMemory
    trusted_at: int = 0  # the count of healthy steps from which a rollback may use it
    updates: int = 0  # those that made these weights: `step`, less what was skipped or discarded
    loss: float = math.nan  # the level then; NaN where it is unknown or the data has changed since


class SnapshotIndex:
    """Lists the snapshots. The live run holds their tensors, and follows this list.

    Damage starts before it is seen, so a snapshot is trusted only after some healthy steps.
    """

    def __init__(self, keep: int, trust_after: int) -> None:
        self._keep = keep
        self._trust_after = trust_after
        self.entries: list[SnapshotEntry] = []
        self.named: set[SnapshotKey] = set()  # the best weights, and the state before a trial
        self.shift_step: int | None = None  # the snapshot from before the data last changed

    @property
    def steps(self) -> list[int]:
        return [entry.step for entry in self.entries]

    @property
    def keys(self) -> frozenset[SnapshotKey]:
        return frozenset((*self.steps, *self.named))

    def add(self, entry: SnapshotEntry, healthy_steps: int) -> bool:
        """Returns whether the snapshot is wanted."""
        entries = self.entries
        if entries and (entries[-1].step == entry.step or entries[-1].trusted_at > healthy_steps):
            return False  # one candidate at a time, or new ones could push out every trusted one
        entry.trusted_at = healthy_steps + self._trust_after if entries else 0
        entries.append(entry)
        if len(entries) > self._keep:
            entries.remove(self._least_useful(healthy_steps))
        return True

    def restart(self, entry: SnapshotEntry) -> None:
        """Makes `entry` the only snapshot, so that no rollback goes further back."""
        self.entries, self.shift_step = [entry], None

    def target(self, onset: int, healthy_steps: int) -> SnapshotEntry | None:
        """The newest trusted snapshot from before `onset`, or else the oldest."""
        good = [e for e in self.entries if e.step < onset and e.trusted_at <= healthy_steps]
        return good[-1] if good else next(iter(self.entries), None)

    def lowest_loss(self, healthy_steps: int) -> SnapshotEntry | None:
        """The trusted snapshot with the lowest training loss, or else the newest."""
        known = [
            e for e in self.entries if e.trusted_at <= healthy_steps and not math.isnan(e.loss)
        ]
        best = min(reversed(known), key=lambda entry: entry.loss, default=None)
        return best or self.target(2**62, healthy_steps)

    def find(self, step: int | None) -> SnapshotEntry | None:
        return next((entry for entry in self.entries if entry.step == step), None)

    def before_shift(self) -> SnapshotEntry | None:
        return self.find(self.shift_step)

    def previous(self, entry: SnapshotEntry) -> SnapshotEntry | None:
        return next((other for other in reversed(self.entries) if other.step < entry.step), None)

    def note_shift(self, step: int | None) -> None:
        """The data has changed since the snapshot of `step`, so older losses say nothing now."""
        self.shift_step = step
        for entry in self.entries:
            entry.loss = math.nan

    def forget(self, steps: list[int]) -> None:
        self.entries = [entry for entry in self.entries if entry.step not in steps]

    def forget_after(self, step: int) -> None:
        self.entries = [entry for entry in self.entries if entry.step <= step]

    def _least_useful(self, healthy_steps: int) -> SnapshotEntry:
        """Recent ones serve a sudden fault, and the best and an old one serve a slow fault."""
        *older, previous, newest = self.entries
        wanted = (self.lowest_loss(healthy_steps), self.before_shift())
        spare = [entry for entry in older if not any(entry is other for other in wanted)] or older
        aged = newest.step - spare[0].step > _HORIZON * (newest.step - previous.step)
        return spare[0] if aged or len(spare) < 3 else spare[1]
