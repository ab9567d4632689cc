"""Statistics of the loss so far, worked out once for all detectors."""

import math
from typing import Any, NamedTuple

from autopilot.engine.stateful import Stateful
from autopilot.engine.stored_state import StoredBaseline
from autopilot.records import Observation

WINDOW = 20  # values to a window
TIGHT_CLIP = 5.0  # gradients this many times the clip norm make an update worth measuring
_WINDOWS_KEPT = 10
_LEARNED = 0.05  # a smaller share of the loss goes by fitting the prior alone
_RISE_SIGMAS = 4.0  # standard errors by which a window's mean must rise for that to be no chance
_MOVING_RISES = 2  # a single rise may be damage
_LONGEST = 2000  # steps to a window, where losses are scarce
# The keys of `StoredBaseline`, and the attributes that they hold.
_STORED_AS = {
    **{key: key for key in ("start", "opening", "opening_spread", "best", "best_step")},
    **{key: key for key in ("learned", "signed", "proven_rate")},
    **{"losses_seen": "count", "steps_kept": "kept"},
}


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


class LossStats(Stateful):
    """Where the loss began, how far it has come, and its latest windows.

    It goes back with the weights at a rollback, so it describes only the updates that were kept.
    """

    constants = ("setup",)

    def __init__(self, setup: dict[str, Any]) -> None:
        self.setup = setup  # as in the journal's `Start`
        self.reset()

    def reset(self) -> None:
        self.start = math.nan  # the loss before any learning: the first, or a higher level since
        self.kept = 0  # steps
        self.proven_rate = math.nan  # the highest at which the loss was at its best
        self.count = 0  # losses seen
        self.latest = math.nan
        self.sign = 1.0  # -1 under `maximize=True`: each loss here times this is the user's
        self.signed = False  # a loss was zero or less, so ratios mean nothing
        self.learned = False  # the loss has fallen by 5%, and by more than its noise
        self.opening = math.nan  # the first window's mean
        self.opening_spread = math.nan
        self.best = math.nan  # the lowest median of a window
        self.best_step = 0
        self.windows: tuple[Window, ...] = ()
        self.shifts = 0  # times that a higher loss was found to be the data's
        self.rises = 0  # times that the loss has clearly risen
        self.trough = self.trough_spread = math.nan  # of the lowest window since the last of those
        self.unfrozen_step = 0  # when some parameters last had their first gradient
        self.first_step = 0  # of the open window, like the four below
        self.steps = 0
        self.losses: list[float] = []
        self.grad_norms: list[float] = []
        self.step_times: list[float] = []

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
        loss = seen.minimized_loss
        if math.isfinite(loss):
            self.sign = -1.0 if "maximize" in seen.facts else 1.0
            self.losses.append(loss)
            self.count += 1
            self.latest = loss
            if loss <= 0.0:
                self.signed = True
            if self.count == 1:
                self.start = loss
        norm = metrics.get("grad_norm", math.nan)
        if norm < math.inf:
            self.grad_norms.append(norm)
        self.kept += 1
        if seen.facts and "unfrozen" in seen.facts:
            self.unfrozen_step = seen.step
        if "step_time" in metrics:
            self.step_times.append(metrics["step_time"])
        if not self.steps:
            self.first_step = seen.step
        self.steps += 1
        # A loss that is reported only now and then still gets whole windows.
        if self.steps < WINDOW or (
            self.count and len(self.losses) < WINDOW and self.steps < _LONGEST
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

    @staticmethod
    def store_baseline(state: dict[str, Any]) -> StoredBaseline:
        """The durable part of a copy of this object's state."""
        return StoredBaseline(**{key: state[name] for key, name in _STORED_AS.items()})

    @staticmethod
    def read_baseline(stored: StoredBaseline) -> dict[str, Any]:
        return {name: getattr(stored, key) for key, name in _STORED_AS.items()}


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
