"""Works out which updates the model no longer holds, after rollbacks and undone trials."""

import math
from collections import deque
from typing import NamedTuple

from autopilot.core.records import Decision, Outcome


class _Restore(NamedTuple):
    """At `step`, the weights of step `restored` were loaded."""

    step: int
    restored: int
    decision: int
    undoes: bool  # it takes that decision back, instead of carrying it out


class DiscardedSteps:
    """Collects a run's restores, and gives the ranges of steps that they threw away."""

    def __init__(self) -> None:
        self._restores: deque[_Restore] = deque(maxlen=10_000)

    def add(self, record: Decision | Outcome) -> None:
        if record.restored_step is None:
            return
        if isinstance(record, Outcome):
            self._restores.append(
                _Restore(record.step, record.restored_step, record.decision, True)
            )
        elif not record.dry_run:
            self._restores.append(_Restore(record.step, record.restored_step, record.id, False))

    def cancel(self, decision_id: int | None) -> None:
        """Forgets the latest restore if it was that decision's, since it could not be loaded."""
        if self._restores and self._restores[-1].decision == decision_id:
            self._restores.pop()

    def resume(self, step: int, decisions: int) -> None:
        """Forgets what followed a checkpoint, taken after so many steps and decisions."""
        while self._restores:
            last = self._restores[-1]
            if last.decision <= decisions and not (last.undoes and last.step > step):
                return
            self._restores.pop()

    def ranges(self) -> list[tuple[int, int]]:
        """Pairs (restored step, last discarded step), in order and without overlap."""
        ranges: list[tuple[int, int]] = []
        undone = set()
        for step, restored, decision, undoes in reversed(self._restores):
            # A restore counts only if it came before the state that the next one went back to.
            went_back_to = ranges[-1][0] if ranges else math.inf
            if step > went_back_to or decision in undone:
                continue
            if undoes:
                undone.add(decision)
            if step == went_back_to:
                ranges[-1] = (restored, ranges[-1][1])
            elif restored < step:
                ranges.append((restored, step))
        return ranges[::-1]
