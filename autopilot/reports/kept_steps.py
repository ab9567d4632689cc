"""Which steps made the model as it is now, and which were thrown away."""

import math
from collections import deque
from typing import NamedTuple

from autopilot.core.records import Decision, Outcome


class _Restore(NamedTuple):
    step: int
    restored: int
    decision: int
    undoes: bool  # it takes that decision back


class KeptSteps:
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

    def resume(self, step: int, decisions: int) -> None:
        """Forgets what followed a checkpoint, taken after so many steps and decisions."""
        while self._restores:
            last = self._restores[-1]
            if last.decision <= decisions and not (last.undoes and last.step > step):
                return
            self._restores.pop()

    def discarded(self) -> list[tuple[int, int]]:
        """Stretches (restored step, last step), in order and apart."""
        stretches: list[tuple[int, int]] = []
        undone = set()
        for step, restored, decision, undoes in reversed(self._restores):
            # A restore counts only if it came before the state that the next one went back to.
            went_back_to = stretches[-1][0] if stretches else math.inf
            if step > went_back_to or decision in undone:
                continue
            if undoes:
                undone.add(decision)
            if step == went_back_to:
                stretches[-1] = (restored, stretches[-1][1])
            elif restored < step:
                stretches.append((restored, step))
        return stretches[::-1]
