"""Decides when a checkpoint is due: by steps, by the clock, on request, or after a SIGTERM."""

import math
import time

from autopilot.config.model import Checkpoints
from autopilot.distributed.step_metrics import CheckpointRequest
from autopilot.loop.signals import Sigterm
from autopilot.state.live_run import LiveRun


class CheckpointSchedule:
    """The next checkpoint's step and time.

    Clocks and signals differ between ranks, so several ranks go by the request that they agreed
    on with the last update.
    """

    def __init__(
        self, settings: Checkpoints, live: LiveRun, sigterm: Sigterm, world_size: int, step: int
    ) -> None:
        self.due_step = math.inf
        self._due_time = math.inf
        self._settings, self._live, self._sigterm = settings, live, sigterm
        self._one_rank = world_size == 1
        self._agreed = CheckpointRequest.NONE
        self.restart(step)

    def may_be_due(self, step: int) -> bool:
        """False on nearly every step, when `take_request` need not be called."""
        asked = self._agreed or self._live.checkpoint_wanted or self._sigterm.received_at
        return bool(asked) or step >= self.due_step or time.monotonic() >= self._due_time

    def own_request(self) -> CheckpointRequest:
        if self._sigterm.received_at is not None:
            return CheckpointRequest.TERMINATE
        if self._live.checkpoint_wanted:
            return CheckpointRequest.NOW
        late = time.monotonic() >= self._due_time
        return CheckpointRequest.DUE if late else CheckpointRequest.NONE

    def agree_on(self, request: CheckpointRequest) -> None:
        self._agreed = request

    def take_request(self, step: int) -> CheckpointRequest:
        """The request that holds for all ranks. Any request makes a checkpoint due at `step`."""
        if self._one_rank:
            request = self.own_request()
        else:
            request, self._agreed = self._agreed, CheckpointRequest.NONE
        if request:
            self.due_step = min(self.due_step, step)
        return request

    def restart(self, step: int) -> None:
        """Counts from a checkpoint at `step`."""
        steps, minutes = self._settings.every_steps, self._settings.every_minutes
        self.due_step = (step // steps + 1) * steps if steps else math.inf
        self._due_time = time.monotonic() + 60 * minutes if minutes else math.inf
        self._live.checkpoint_wanted = False
