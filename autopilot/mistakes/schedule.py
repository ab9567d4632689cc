"""Measures the learning rate, and the scheduler's progress against the run's."""

from typing import Any

from torch.optim import Optimizer, lr_scheduler

from autopilot.mistakes.base import LoopCheck, Values

_MIN_GAP = 4  # updates between two looks, which then grow with the run's age
_GAPS_PER_AGE = 32
_GRACE = 16  # updates before a scheduler's count is held against it
_LOW = 1e-6  # of the peak; under it, the rate is followed at every update
_FIRST_REPORT = 10  # updates at a low rate; it is reported again each time that they double


def peak_rate(optimizer: Optimizer) -> float:
    """The highest rate that a scheduler has noted in the optimizer's groups, or else 0."""
    rates = [group.get(key) for group in optimizer.param_groups for key in ("initial_lr", "max_lr")]
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


def horizon_of(scheduler: Any) -> int | None:
    """The number of its own steps after which a schedule is over, for the kinds that say so."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return scheduler.total_steps
    return scheduler.T_max if isinstance(scheduler, lr_scheduler.CosineAnnealingLR) else None


class ScheduleCheck(LoopCheck):
    """Reads the rate and the scheduler's count of its steps, both of which are on the host."""

    detector = "schedule_misuse"

    def setup(self) -> None:
        self._peak = 0.0
        self._constant = True  # the rate has been the same at every look
        self._low_for = 0
        self._first_count = 0
        self._passes: tuple[int, bool] | None = None
        self._overrun_due = 0

    def after_read(self, values: Values) -> None:
        loop, scheduler = self.loop, self.objects.scheduler
        count = getattr(scheduler, "last_epoch", None)
        if loop.step == loop.first_step:
            self._peak, self._first_count = peak_rate(self.objects.optimizer), count or 0
            self._first_rate = loop.rate
            if count == 0:
                self._look_for_restart()
        self._peak = max(self._peak, loop.rate)
        self._constant = self._constant and loop.rate == self._first_rate
        # A plateau scheduler lowers the rate only once the run has stopped improving.
        on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        stepped = None if count is None else count - self._first_count
        if on_plateau and (stepped or 0) * 2 < self._age:
            stepped = None
        elif self._peak > 0 and loop.rate <= _LOW * self._peak:
            return self._follow_low_rate(stepped)
        self._low_for = 0
        if stepped is not None and self._age:
            self._compare_with_horizon(stepped)
        return self.sleep(loop.step + max(_MIN_GAP, self._age // _GAPS_PER_AGE))

    @property
    def _age(self) -> int:
        return self.loop.step - self.loop.first_step

    def _describe(self, stepped: int | None) -> dict[str, Any]:
        scheduler = self.objects.scheduler
        return {
            "scheduler": type(scheduler).__name__ if scheduler is not None else None,
            "stepped": stepped,
            "updates": self._age,
            "position": max(
                self.loop.step - 1, getattr(scheduler, "last_epoch", 0)
            ),  # over resumes
            "total_steps": self.loop.total_steps,
            "rate": self.loop.rate,
            "peak": self._peak,
        }

    def _follow_low_rate(self, stepped: int | None) -> None:
        self._low_for += 1
        doublings, rest = divmod(self._low_for, _FIRST_REPORT)
        if not rest and doublings.bit_count() == 1:
            self.report("vanished", low_for=self._low_for, **self._describe(stepped))

    def _compare_with_horizon(self, stepped: int) -> None:
        loop, scheduler = self.loop, self.objects.scheduler
        horizon = horizon_of(scheduler)
        # A loop that sets the rate by hand, as in a warm-up, may step the scheduler later.
        if not stepped and not self._first_count and self._constant:
            # It is reported at the first look, and again with each pass over the data.
            if self._age >= _GRACE and self._passes != (loop.epochs, loop.validations > 1):
                self._passes = (loop.epochs, loop.validations > 1)
                passes = {"epochs": loop.epochs, "validations": loop.validations}
                by_batch = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
                described = self._describe(stepped) | passes
                self.report("never_stepped", horizon=horizon, by_batch=by_batch, **described)
        elif (
            horizon and scheduler.last_epoch > horizon + _GRACE / 2 and self._overrun_due <= stepped
        ):
            self._overrun_due = 2 * stepped
            self.report("overrun", horizon=horizon, **self._describe(stepped))

    def _look_for_restart(self) -> None:
        """A loaded optimizer brings its rate along, and a new scheduler does not know of it."""
        optimizer, scheduler = self.objects.optimizer, self.objects.scheduler
        on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        if on_plateau or not (optimizer.state and hasattr(scheduler, "get_last_lr")):
            return
        expected = [rate for rate in scheduler.get_last_lr() if isinstance(rate, float)]
        steps = next(iter(optimizer.state.values())).get("step", 1)  # Adagrad starts with a state
        if expected and max(expected) != self.loop.rate and steps > 0:
            self.report("restarted", expected=max(expected), **self._describe(0))
