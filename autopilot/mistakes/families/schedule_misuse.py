"""Mistakes with the learning-rate scheduler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from autopilot.engine.registry import register
from autopilot.mistakes.base import LoopCheck, Measurement, Mistake, MistakeDetector, Values
from autopilot.mistakes.lazy import lr_scheduler, torch

_MIN_GAP = 4  # updates between two looks, which then grow with the run's age
_GAPS_PER_AGE = 32
_GRACE = 16  # updates before a scheduler's count is held against it
_LOW = 1e-6  # of the peak; under it, the rate is followed at every update
_FIRST_REPORT = 10  # updates at a low rate; it is reported again each time that they double
_TAIL = 0.1  # the share of a run that a decay may spend near zero
_MIN_EPOCHS = 7  # a schedule is often held back for a few
_MAX_EPOCHS = 1000  # a longer one-cycle schedule counts updates
_NOTED_RATES = ("initial_lr", "max_lr")  # by a scheduler, in the parameter groups
_BY_EPOCH = "Call scheduler.step() once an epoch, or give the schedule its lengths in updates."


@dataclass
class SchedulePosition(Measurement):
    """Where the rate and the scheduler stand. Each kind of mistake adds to it."""

    scheduler: str | None
    stepped: int | None  # the scheduler's steps in this process, where they are a fair count
    updates: int  # in this process
    position: int  # updates over all resumes
    total_steps: int | None
    rate: float
    peak: float

    @property
    def stepped_each_update(self) -> bool:
        return (self.stepped or 0) > self.updates / 2


@dataclass
class Vanished(SchedulePosition):
    """The rate has been almost zero for `low_for` updates."""

    kind = "vanished"
    low_for: int

    def judge(self) -> Mistake | None:
        low_for, scheduler, total = self.low_for, self.scheduler, self.total_steps
        began_near_end = total and self.position - low_for > (1 - _TAIL) * total
        if low_for < _TAIL * self.position or began_near_end:
            return None
        if low_for > self.updates:  # it has been there from the start, as before a delayed warm-up
            if scheduler is None or self.stepped != 0:
                return None
            return Mistake(
                f"the learning rate is still {self.rate:.2g} after {low_for} updates, "
                f"and {scheduler} has not been stepped",
                "Call scheduler.step() after each optimizer.step().",
            )
        message = (
            f"the learning rate is {self.rate:.2g}, from a peak of {self.peak:.2g}, "
            f"so the last {low_for} updates have changed nothing"
        )
        if self.stepped_each_update:
            fix = f"{_BY_EPOCH} If it has them, the run has outlasted it."
            return Mistake(f"{message}; {scheduler} is stepped at every update", fix)
        if scheduler is None and not self.rate:  # that is one way to freeze a model
            return None
        return Mistake(message, "Check how often the schedule is stepped, and its length.")


@dataclass
class Overrun(SchedulePosition):
    """The scheduler has been stepped past its end."""

    kind = "overrun"
    horizon: int

    def judge(self) -> Mistake | None:
        if not self.stepped_each_update:
            return None
        return Mistake(
            f"{self.scheduler} ends after {self.horizon} steps but is stepped at every update, so "
            "the rate goes up and down again",
            _BY_EPOCH,
        )


@dataclass
class NeverStepped(SchedulePosition):
    """The scheduler has not been stepped so far."""

    kind = "never_stepped"
    horizon: int | None
    by_batch: bool  # it is of a class that is usually stepped at each update
    epochs: int
    validations: int

    def judge(self) -> Mistake | None:
        horizon, total = self.horizon or 0, self.total_steps
        too_long = self.by_batch and horizon > _MAX_EPOCHS
        counts_updates = too_long or (total and abs(horizon - total) <= 2 * _TAIL * total)
        epochs_passed = self.epochs >= _MIN_EPOCHS and self.validations > 1
        if not (counts_updates or epochs_passed):
            return None
        return Mistake(
            f"{self.scheduler} has not been stepped in {self.updates} updates, so the learning "
            f"rate is still {self.rate:.2g}",
            "Step it after each update; under Lightning, set its interval to 'step'."
            if counts_updates
            else "Call scheduler.step(), after each update or each epoch as the schedule counts.",
        )


@dataclass
class Restarted(SchedulePosition):
    """A new scheduler expects another rate than the one that a loaded optimizer has."""

    kind = "restarted"
    expected: float

    def judge(self) -> Mistake:
        return Mistake(
            f"the optimizer was resumed at a rate of {self.rate:.2g}, but {self.scheduler} starts "
            f"again, at {self.expected:.2g}",
            "Save scheduler.state_dict() with the checkpoint, and load it with the optimizer's.",
        )


def peak_rate(optimizer: torch.optim.Optimizer, keys: tuple[str, ...] = _NOTED_RATES) -> float:
    """The highest rate under these keys of the optimizer's groups, or else 0."""
    rates = [group.get(key) for group in optimizer.param_groups for key in keys]
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


def _horizon_of(scheduler: Any) -> int | None:
    """The number of its own steps after which a schedule is over, for the kinds that say so."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return scheduler.total_steps
    return scheduler.T_max if isinstance(scheduler, lr_scheduler.CosineAnnealingLR) else None


class ScheduleCheck(LoopCheck):
    """Reads the rate and the scheduler's count of its steps, both of which are on the host."""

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
        if on_plateau and (stepped or 0) * 2 < loop.age:
            stepped = None
        elif self._peak > 0 and loop.rate <= _LOW * self._peak:
            return self._follow_low_rate(stepped)
        self._low_for = 0
        if stepped is not None and loop.age:
            self._compare_with_horizon(stepped)
        return self.sleep(loop.step + max(_MIN_GAP, loop.age // _GAPS_PER_AGE))

    def _position(self, stepped: int | None) -> SchedulePosition:
        scheduler = self.objects.scheduler
        return SchedulePosition(
            scheduler=type(scheduler).__name__ if scheduler is not None else None,
            stepped=stepped,
            updates=self.loop.age,
            position=max(self.loop.step - 1, getattr(scheduler, "last_epoch", 0)),
            total_steps=self.loop.total_steps,
            rate=self.loop.rate,
            peak=self._peak,
        )

    def _follow_low_rate(self, stepped: int | None) -> None:
        self._low_for += 1
        doublings, rest = divmod(self._low_for, _FIRST_REPORT)
        if not rest and doublings.bit_count() == 1:
            self.report(Vanished(low_for=self._low_for, **vars(self._position(stepped))))

    def _compare_with_horizon(self, stepped: int) -> None:
        loop, scheduler = self.loop, self.objects.scheduler
        horizon = _horizon_of(scheduler)
        # A loop that sets the rate by hand, as in a warm-up, may step the scheduler later.
        if not stepped and not self._first_count and self._constant:
            # It is reported at the first look, and again with each pass over the data.
            if loop.age >= _GRACE and self._passes != (loop.epochs, loop.validations > 1):
                self._passes = (loop.epochs, loop.validations > 1)
                by_batch = lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR
                never_stepped = NeverStepped(
                    horizon=horizon,
                    by_batch=isinstance(scheduler, by_batch),
                    epochs=loop.epochs,
                    validations=loop.validations,
                    **vars(self._position(stepped)),
                )
                self.report(never_stepped)
        elif (
            horizon and scheduler.last_epoch > horizon + _GRACE / 2 and self._overrun_due <= stepped
        ):
            self._overrun_due = 2 * stepped
            self.report(Overrun(horizon=horizon, **vars(self._position(stepped))))

    def _look_for_restart(self) -> None:
        """A loaded optimizer brings its rate along, and a new scheduler does not know of it."""
        state, scheduler = self.objects.backend.optimizer_state, self.objects.scheduler
        on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        if on_plateau or not (state and hasattr(scheduler, "get_last_lr")):
            return
        expected = [rate for rate in scheduler.get_last_lr() if isinstance(rate, float)]
        steps = next(iter(state.values())).get("step", 1)  # Adagrad starts with a state
        if expected and max(expected) != self.loop.rate and steps > 0:
            self.report(Restarted(expected=max(expected), **vars(self._position(0))))


@register
class ScheduleMisuse(MistakeDetector):
    """The schedule does not fit the run.

    The rate stays under a millionth of its peak while the run goes on (`vanished`), a cosine that
    is stepped at each update is past its end (`overrun`), the scheduler is not stepped
    (`never_stepped`), or it starts again beside an optimizer that was resumed (`restarted`).

    A scheduler that could be one for epochs counts as never stepped only in the seventh pass
    through `pilot.batches`, after two validations.
    """

    name = "schedule_misuse"
    checks = (ScheduleCheck,)
    kinds = (Vanished, Overrun, NeverStepped, Restarted)
