"""Finds where a history starts again: a restarted run, or another run appended to its file."""

import statistics
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import pairwise

from autopilot.history.readers.source import NoteCounter
from autopilot.history.readers.step_order import StepRow

_RECENT_ROWS = 20
_NOISE = 6.0  # median changes from row to row; about four standard deviations of such a change


class RestartFinder:
    """Sorts the places where the step goes back into three kinds.

    - Back to the first step, while the loss carries on: a counter that wraps, as a batch index
      does. The steps are counted on.
    - Back to the first step with any other loss, or, in rows known to be in order of time, to a
      step that was never logged: a restart. Its place is added to `restarts`.
    - Anything else is a resume or a row out of order, which `step_order` deals with.
    """

    def __init__(self, loss_column: str, chronological: bool, unit: str) -> None:
        self._loss_column, self._chronological = loss_column, chronological
        self.restarts: list[int] = []  # the place of each later attempt's first row
        self.wraps = NoteCounter(
            "Steps start again while the loss carries on, so they were counted on", unit
        )

    def follow(self, rows: Iterator[StepRow]) -> Iterator[StepRow]:
        """Yields the rows with wrapped steps counted on, and notes the restarts."""
        attempt: _Attempt | None = None
        # The same first step twice could be one stray row, so the row after it must agree.
        unconfirmed: tuple[int, _Attempt] | None = None
        since_loss: list[tuple[float, int]] = []  # the step and place of rows without a loss
        for step, place, values in rows:
            loss = values.get(self._loss_column)
            if loss is None:
                since_loss.append((step, place))
                yield step + (attempt.offset if attempt else 0), place, values
                continue
            if unconfirmed and attempt and step + attempt.offset <= attempt.steps[-1]:
                self.restarts.append(unconfirmed[0])
                attempt = unconfirmed[1]
            unconfirmed = None
            if attempt is None:
                attempt = _Attempt(step, loss)
            elif step + attempt.offset >= attempt.steps[-1]:
                attempt.add(step, loss)
            elif step == attempt.steps[0] and attempt.carries_on(loss):
                attempt.wrap(step, loss)
                self.wraps.add(place)
            else:
                # A new attempt may log its rate or a validation before its first loss.
                begins = next((at for early, at in since_loss if early <= step), place)
                if step == attempt.steps[0] and not self._chronological:
                    unconfirmed = (begins, _Attempt(step, loss))
                elif self._chronological and not attempt.resume(step, loss):
                    self.restarts.append(begins)
                    attempt = _Attempt(step, loss)
            since_loss.clear()
            yield step + attempt.offset, place, values
        if unconfirmed and attempt and unconfirmed[1].first_loss != attempt.first_loss:
            self.restarts.append(unconfirmed[0])


class _Attempt:
    """The steps and the latest losses of one attempt at a run."""

    def __init__(self, step: float, loss: float) -> None:
        self.steps = array("d", [step])  # increasing
        self.first_loss = loss
        self.offset = 0.0
        self._recent = deque([loss], maxlen=_RECENT_ROWS)

    def add(self, step: float, loss: float) -> None:
        if step + self.offset > self.steps[-1]:
            self.steps.append(step + self.offset)
        self._recent.append(loss)

    def carries_on(self, loss: float) -> bool:
        """Whether a loss is nearer the latest than the first, and no rise beyond the noise."""
        latest = self._recent[-1]
        noise = statistics.median(abs(after - before) for before, after in pairwise(self._recent))
        return abs(loss - latest) < abs(loss - self.first_loss) and loss - latest <= _NOISE * noise

    def wrap(self, step: float, loss: float) -> None:
        self.offset = self.steps[-1] + (0 if step else self.steps[-1] - self.steps[-2])
        self.add(step, loss)

    def resume(self, step: float, loss: float) -> bool:
        """Goes back to `step` if it was logged before and is not the first."""
        index = bisect_left(self.steps, step + self.offset)
        if not index or self.steps[index] != step + self.offset:
            return False
        del self.steps[index + 1 :]
        self._recent.append(loss)
        return True
