"""Notices that two pilots' optimizers train one model on one loss, and so must be one run."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from autopilot._torch import loop_hooks
from autopilot.loop.loss_capture import Marks, gradient_marks
from autopilot.state.objects import TrainingObjects


class Joinable(Protocol):
    """What is needed here of a session."""

    objects: TrainingObjects
    closed: bool

    @property
    def steps(self) -> int: ...

    @property
    def awaits_optimizers(self) -> bool: ...

    def join(self, other: Any) -> None:
        """Takes over the optimizer of a session that was opened later, and closes that."""

    def warn(self, message: str) -> None: ...


_open: list["weakref.ref[Joinable]"] = []  # in the order in which they were opened


def register(session: Joinable) -> list[Joinable]:
    """Returns the open sessions of the same model, oldest first."""
    alive = [one for held in _open if (one := held()) is not None and not one.closed]
    _open[:] = map(weakref.ref, [*alive, session])
    return [one for one in alive if one.objects.model is session.objects.model]


class SiblingWatch(loop_hooks.LoopListener):
    """Watches the first update of a session that shares its model with older ones.

    It joins the oldest for which one backward pass filled both optimizers' gradients, and both
    then stepped. The networks of a GAN take turns, so they stay apart even inside one module.
    """

    def __init__(self, session: Joinable, older: list[Joinable]) -> None:
        self._session, self._older = session, older
        self._steps = [one.steps for one in (session, *older)]
        self._marks: list[Marks] = []
        self._filled: list[bool] = []  # for each session, by the latest backward pass
        loop_hooks.subscribe(self)

    def close(self) -> None:
        self._older, self._marks = [], []
        loop_hooks.unsubscribe(self)

    def before_backward(self, tensors: Sequence[Any]) -> None:
        # The joining waits for this moment, when no optimizer is running its hooks.
        session, older = self._session, self._older
        steps = [one.steps for one in (session, *older)]
        made = [now - before for now, before in zip(steps, self._steps, strict=True)]
        self._steps = steps
        if made[0] != 1 or not self._filled:
            self._marks = self._take_marks()
            return
        self.close()
        for index, other in enumerate(older, start=1):
            together = self._filled[0] and self._filled[index] and made[index] == 1
            if together and not other.closed:
                other.join(session)
                return

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        if self._marks:
            pairs = zip(self._take_marks(), self._marks, strict=True)
            self._filled = [now != before for now, before in pairs]

    def failed(self, error: Exception) -> None:
        self._session.warn(f"the optimizers of this model are guarded apart ({error})")

    def _take_marks(self) -> list[Marks]:
        sessions = (self._session, *self._older)
        return [gradient_marks(list(one.objects.optimized())) for one in sessions]
