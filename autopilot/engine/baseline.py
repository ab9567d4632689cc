"""What is normal for this run: statistics of its loss and its rate, which all detectors share."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autopilot.engine.serialization import Stored
from autopilot.records import Observation

WINDOW = 20  # values to a window
TIGHT_CLIP = 5.0  # gradients this many times the clip norm make an update worth measuring
_WINDOWS_KEPT = 10
_LEARNED = 0.05  # a smaller share of the loss goes by fitting the prior alone
_RISE_SIGMAS = 4.0  # standard errors by which a window's mean must rise for that to be no chance
_MOVING_RISES = 2  # a single rise may be damage
_LONGEST = 2000  # steps to a window, where losses are scarce


class Window(NamedTuple):
    """`WINDOW` consecutive steps. What the run does not report is NaN, which fails every test."""

    first_step: int
    last_step: int
    loss: float  # the median, like `grad_norm` and `step_time`
    mean: float
    spread: float  # the loss's standard deviation
    autocorrelation: float  # of the loss, at lag one: 0 for noise, -1 for a sawtooth
    grad_norm: float
    least_grad_norm: float
    step_time: float
    lr: float
    clip_norm: float


@dataclass
class Baseline(Stored):
    """How far the loss has come. Without it, a resumed run would seem to have learned nothing."""

    start: float = math.nan  # the loss before any learning: the first, or a higher level since
    opening: float = math.nan  # the first window's mean
    opening_spread: float = math.nan
    best: float = math.nan  # the lowest median of a window
    best_step: int = 0
    learned: bool = False  # the loss has fallen by 5%, and by more than its noise
    signed: bool = False  # a loss was zero or less, so ratios mean nothing
    proven_rate: float = math.nan  # the highest at which the loss was at its best
    losses_seen: int = 0
    steps_kept: int = 0


@dataclass
class LossStats(Baseline):
    """The baseline and the loss's latest windows. Only the baseline outlasts a change of the rules.

    It goes back with the weights at a rollback, so it describes only the updates that were kept.
    """

    latest: float = math.nan
    sign: float = 1.0  # -1 under `maximize=True`: each loss here times this is the user's
    windows: tuple[Window, ...] = ()
    shifts: int = 0  # times that a higher loss was found to be the data's
    rises: int = 0  # times that the loss has clearly risen
    trough: float = math.nan  # the lowest mean of a window since the last of those
    trough_spread: float = math.nan
    unfrozen_step: int = 0  # when some parameters last had their first gradient
    first_step: int = 0  # of the open window, like the four below
    steps: int = 0
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    step_times: list[float] = field(default_factory=list)

    @property
    def gain(self) -> float:
        """How far the loss has come down, at its best."""
        return self.start - self.best if self.best < self.start else 0.0

    @property
    def level(self) -> float:
        """The latest window's median loss, or NaN before there is one."""
        return self.windows[-1].loss if self.windows else math.nan

    @property
    def objective_moves(self) -> bool:
        """Descent on a fixed objective does not raise the loss again and again."""
        return self.rises >= _MOVING_RISES

    def share_of_progress(self, level: float, share: float) -> float:
        """A rise from `level` that undoes this share of the gain, and is as much of the level."""
        # The first loss can be far above the rest, and would make every later rise look small.
        start = self.opening if self.opening < self.start and not self.shifts else self.start
        return share * max(start - level, abs(level))

    def add(self, seen: Observation) -> bool:
        """Returns whether the step completed a window."""
        metrics = seen.metrics
        loss = metrics.get("loss", math.nan)
        if math.isfinite(loss):
            self.sign = -1.0 if "maximize" in seen.facts else 1.0
            loss *= self.sign
            self.losses.append(loss)
            self.losses_seen += 1
            self.latest = loss
            if loss <= 0.0:
                self.signed = True
            if self.losses_seen == 1:
                self.start = loss
        norm = metrics.get("grad_norm", math.nan)
        if norm < math.inf:
            self.grad_norms.append(norm)
        self.steps_kept += 1
        if seen.facts and "unfrozen" in seen.facts:
            self.unfrozen_step = seen.step
        if "step_time" in metrics:
            self.step_times.append(metrics["step_time"])
        if not self.steps:
            self.first_step = seen.step
        self.steps += 1
        # A loss that is reported only now and then still gets whole windows.
        if self.steps < WINDOW or (
            self.losses_seen and len(self.losses) < WINDOW and self.steps < _LONGEST
        ):
            return False
        self._close_window(seen)
        return True

    def move_baseline(self, loss: float) -> None:
        """Takes a higher loss as the new normal."""
        if loss > self.start and math.isfinite(loss):
            self.start = loss
        self.shifts += 1
        self.best, self.windows, self.losses, self.steps = math.nan, (), [], 0

    def fall(self) -> tuple[float, float]:
        """The fall in the loss from the first window to the last few, and its standard error."""
        recent = self.windows[-5:]
        level = moments([window.mean for window in recent])[0]
        spread = moments([window.spread for window in recent])[0]
        variance = self.opening_spread * self.opening_spread + spread * spread / max(len(recent), 1)
        return self.opening - level, math.sqrt(variance / WINDOW)

    def _close_window(self, seen: Observation) -> None:
        mean, spread, autocorrelation = moments(self.losses)
        window = Window(
            self.first_step,
            seen.step,
            median(self.losses),
            mean,
            spread,
            autocorrelation,
            median(self.grad_norms),
            min(self.grad_norms, default=math.nan),
            median(self.step_times),
            seen.metrics.get("lr", math.nan),
            seen.metrics.get("clip_norm") or math.nan,
        )
        self.windows = (*self.windows[1 - _WINDOWS_KEPT :], window)
        self.steps, self.losses, self.grad_norms, self.step_times = 0, [], [], []
        noise = min(each.spread for each in self.windows)
        doing_well = not window.loss > self.best + max(
            noise, self.share_of_progress(self.best, 0.01)
        )
        if doing_well and not window.lr <= self.proven_rate:
            self.proven_rate = window.lr
        if math.isnan(mean):
            return
        if math.isnan(self.opening):
            self.opening, self.opening_spread = mean, spread
        error = math.hypot(spread, self.trough_spread) / math.sqrt(WINDOW)
        risen = mean - self.trough > _RISE_SIGMAS * error
        self.rises += risen
        if risen or not mean >= self.trough:
            self.trough, self.trough_spread = mean, spread
        if not window.loss >= self.best:
            self.best, self.best_step = window.loss, seen.step
        if not self.learned:
            fall, error = self.fall()
            # The first value has a whole spread of noise, but shows a fall within the first window.
            self.learned = fall > max(3 * error, _LEARNED * abs(self.opening)) or (
                self.start - mean > max(4 * spread, _LEARNED * abs(self.start))
            )


_JUMP = 3.0  # a rise by this factor past the peak is neither a warm-up nor a restart
_STAIR = 1.2  # the least rise in one step that can be part of a jump
_ONE_JUMP_STEPS = 5  # rises this close together are one jump
_BLAME_STEPS = 10  # a fault that begins this soon after a jump is blamed on it
_JUMP_MEMORY = 200  # steps for which a jump stays under suspicion
_RESTART_GRACE = 50


@dataclass(slots=True)
class LrHistory(Stored):
    """What the loop's own rate has done: warm-ups, restarts and jumps. A rollback leaves it."""

    rate: float = 0.0
    step: int = 0
    values: int = 0
    peak: float = 0.0
    peak_step: int = 0
    rising_steps: int = -1  # over which the peak has been rising
    trough: float = 0.0
    jump: float = 1.0  # how far the rate jumped past its peak; 1 once it has dropped back
    last_jump: float = 1.0  # the same, but kept after the drop
    jump_step: int = 0
    rate_before_jump: float = 0.0
    restart_until: int = 0

    def add(self, seen: Observation) -> None:
        step, metrics = seen.step, seen.metrics
        rate = metrics["scheduled_lr"] if "scheduled_lr" in metrics else metrics.get("lr", -1.0)
        if not 0.0 <= rate < 1e30:
            return
        previous, stride = self.rate, step - self.step
        dropped = self.jump > 1.0 and self.ends_jump(rate)
        self.rate, self.step = rate, step
        self.values += 1
        if rate > self.peak:
            sudden = stride == 1 and self.values > 3 and rate >= _STAIR * self.peak > 0.0
            if sudden and not seen.facts.get("unfrozen"):  # new parameters have a rate of their own
                self._note_step_up(rate / self.peak)
            elif self.jump == 1.0 and rate < 1.01 * self.peak and rate > 2 * self.trough:
                self.restart_until = step + _RESTART_GRACE
            self.rising_steps = self.rising_steps + step - self.peak_step if self.values > 1 else -1
            self.peak = self.trough = rate
            self.peak_step = step
        elif rate < previous:
            self.trough = rate
            if dropped:
                self.peak /= self.jump  # a surge proves nothing about the rates that are safe
                self.jump = 1.0
        elif rate > previous and rate > 2 * self.trough:
            self.restart_until = step + _RESTART_GRACE

    def _note_step_up(self, ratio: float) -> None:
        """A rise that comes well after another is a warm-up's next stair, and replaces it."""
        if self.step - self.jump_step <= _ONE_JUMP_STEPS:
            ratio = min(ratio * self.jump, 1e30)
        self.jump = self.last_jump = ratio if ratio >= _JUMP else 1.0
        self.rate_before_jump = self.rate / ratio
        self.jump_step = self.step

    def jump_behind(self, onset: int, relapse: bool) -> float:
        """The size of the jump that a fault began with, or that it has now followed twice."""
        return self.recent_jump if relapse or onset - self.jump_step <= _BLAME_STEPS else 1.0

    def ends_jump(self, rate: float) -> bool:
        """Whether `rate` takes the jump back. A much smaller drop is the schedule's own decay."""
        return self.jump > 1.0 and rate * max(_JUMP, math.sqrt(self.jump)) <= self.rate

    def note_jump_answered(self) -> None:
        """A jump that was cancelled or met with a lasting cut is not blamed for later faults.

        Cancelling it on top of a cut would leave a rate far below the one from before it.
        """
        self.last_jump = 1.0

    @property
    def recent_jump(self) -> float:
        return self.last_jump if self.step - self.jump_step <= _JUMP_MEMORY else 1.0

    @property
    def restarting(self) -> bool:
        """Whether the rate is climbing back to a height it has had, so the loss may rise."""
        return self.step < self.restart_until

    @property
    def warming_up(self) -> bool:
        """Whether the rate is still rising. It may pause: some warm-ups rise once an epoch."""
        return 0 < self.peak == self.rate and self.step - self.peak_step <= 0.1 * self.rising_steps


@dataclass(slots=True)
class RunStats:
    """What every detector may read about the run, up to the step before the one it is shown."""

    setup: dict[str, Any]  # as in the journal's `Start`
    loss_stats: LossStats = field(default_factory=LossStats)
    lr: LrHistory = field(default_factory=LrHistory)


def median(values: list[float]) -> float:
    """The middle value, or the higher of the two middle ones. NaN where there are none."""
    return sorted(values)[len(values) // 2] if values else math.nan


def moments(values: list[float]) -> tuple[float, float, float]:
    """Mean, standard deviation and lag-one autocorrelation."""
    if not values:
        return math.nan, math.nan, math.nan
    # Added in a loop: `sum` rounds differently from Python 3.12 on, and replays must agree.
    total = squares = lagged = previous = 0.0
    for value in values:
        total += value
    mean = total / len(values)
    for value in values:
        value -= mean
        squares += value * value
        lagged += value * previous
        previous = value
    return mean, math.sqrt(squares / len(values)), lagged / squares if squares else 0.0
