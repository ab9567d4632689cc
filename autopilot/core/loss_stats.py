"""The shape of the run so far, worked out once for all detectors."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

from autopilot.core.records import Observation
from autopilot.core.startup_stats import StartupStats
from autopilot.core.state import StoredBaseline
from autopilot.core.stateful import Stateful

WINDOW = 20  # values to a block
_BLOCKS_KEPT = 10
_LEARNED = 0.05  # a smaller share of the loss goes by fitting the prior alone
_LONGEST = 2000  # steps to a block, where losses are scarce

# The keys of `StoredBaseline`, and the attributes that they hold.
_STORED_AS = {
    **{key: key for key in ("start", "opening", "opening_spread", "best", "best_step")},
    **{key: key for key in ("learned", "signed", "proven_rate")},
    **{"losses_seen": "count", "steps_kept": "kept"},
}


class Window(NamedTuple):
    """`BLOCK` consecutive steps. What the run does not report is NaN, which fails every test."""

    first_step: int
    last_step: int
    loss: float  # the median, like `grad_norm` and `step_time`
    mean: float
    spread: float  # the loss's standard deviation
    zigzag: float  # its lag-one autocorrelation: 0 for noise, -1 for a saw
    grad_norm: float
    least_grad_norm: float
    step_time: float
    lr: float
    clip_norm: float


class LossStats(Stateful):
    """Goes back with the weights at a rollback, so it only describes updates that were kept."""

    constants = ("setup", "startup")

    def __init__(self, setup: dict[str, Any]) -> None:
        self.setup = setup  # as in the journal's `Start`
        self.startup = StartupStats(setup)
        self.start = math.nan  # the loss before any learning: the first, or a higher level since
        self.kept = 0  # steps
        self.proven_rate = math.nan  # the highest that a block has ended on
        self.count = 0  # losses seen
        self.latest = math.nan
        self.signed = False  # a loss was zero or less, so ratios mean nothing
        self.learned = False  # the loss has fallen by 5%, and by more than its noise
        self.opening = math.nan  # the first block's mean
        self.opening_spread = math.nan
        self.best = math.nan  # the lowest median of a block
        self.best_step = 0
        self.familiar = -math.inf  # a level from which the loss has lately dropped all at once
        self.windows: tuple[Window, ...] = ()
        self.shifts = 0  # times that a higher loss was accepted
        self.first_step = 0
        self.steps = 0  # in the open block
        self.losses: list[float] = []
        self.grad_norms: list[float] = []
        self.step_times: list[float] = []

    @property
    def gain(self) -> float:
        """How far the loss has come down, at its best."""
        return self.start - self.best if self.best < self.start else 0.0

    @property
    def unprovoked(self) -> bool:
        """Nothing is learned yet, but the rate is not to blame for a fault that comes now."""
        return self.startup.gentle and not self.learned

    def add(self, seen: Observation) -> bool:
        """True where the step completed a block."""
        metrics = seen.metrics
        loss = metrics.get("loss", math.nan)
        if loss - loss == 0.0:  # finite
            self.losses.append(loss)
            self.count += 1
            self.latest = loss
            if loss <= 0.0:
                self.signed = True
            if self.start != self.start:
                self.start = loss
        norm = metrics.get("grad_norm", math.nan)
        if norm < math.inf:
            self.grad_norms.append(norm)
        self.kept += 1
        if not self.learned:
            self.startup.add(metrics, loss, norm)
        if "step_time" in metrics:
            self.step_times.append(metrics["step_time"])
        if not self.steps:
            self.first_step = seen.step
        self.steps += 1
        # A loss that is reported only now and then still gets whole blocks.
        if self.steps < WINDOW or (
            self.count and len(self.losses) < WINDOW and self.steps < _LONGEST
        ):
            return False
        self._close_block(seen)
        return True

    def accept(self, loss: float) -> None:
        """Takes a higher loss as the new normal."""
        if loss > self.start and math.isfinite(loss):
            self.start = loss
        self.shifts += 1
        self.best, self.familiar = math.nan, -math.inf
        self.windows, self.losses = (), []

    def _close_block(self, seen: Observation) -> None:
        mean, spread, zigzag = moments(self.losses)
        block = Window(
            self.first_step,
            seen.step,
            median(self.losses),
            mean,
            spread,
            zigzag,
            median(self.grad_norms),
            min(self.grad_norms, default=math.nan),
            median(self.step_times),
            seen.metrics.get("lr", math.nan),
            seen.metrics.get("clip_norm") or math.nan,
        )
        self.windows = (*self.windows[1 - _BLOCKS_KEPT :], block)
        losses = self.losses
        self.steps, self.losses, self.grad_norms, self.step_times = 0, [], [], []
        if not block.lr <= self.proven_rate:
            self.proven_rate = block.lr
        if mean != mean:
            return
        if self.opening != self.opening:
            self._open_with(block, losses)
        self.familiar = self._top_of_a_cliff()
        if self.best < self.familiar and block.loss > (self.best + self.familiar) / 2:
            # The easy stretch is over, and its level is no mark to hold the run to.
            self.best, self.best_step = min(block.loss, self.familiar), seen.step
        if not block.loss >= self.best:
            self.best, self.best_step = block.loss, seen.step
        if not self.learned:
            fall, error = self.fall()
            # The first value has a whole spread of noise, but shows a fall within the first block.
            self.learned = fall > max(3 * error, _LEARNED * abs(self.opening)) or (
                self.start - mean
                > max(4 * spread, 2 * self.opening_spread, _LEARNED * abs(self.start))
            )

    def _open_with(self, block: Window, losses: list[float]) -> None:
        self.opening, self.opening_spread = block.mean, block.spread
        if not self.startup.sure_start:
            self.start = max(self.start, block.loss)  # one batch can be lucky
        blip = self.startup.overshot and self.startup.peak > 10 * self.start > 0
        if blip or self.startup.sure_start:  # a blow-up is neither the level nor its noise
            self.opening = min(block.mean, self.start)
            self.opening_spread = 1.5 * median([abs(loss - block.loss) for loss in losses])

    def _top_of_a_cliff(self) -> float:
        """Learning slows down, so a fall that speeds up may be a stretch of easy data."""
        levels = [block.loss for block in self.windows]
        tops = (
            min(before, top)
            for index, (before, top) in enumerate(pairwise(levels[:-1]), start=2)
            if min(before, top) - min(levels[index : index + 2]) > 3 * max(before - top, 0.0)
            if top < self.start - self.gain / 4  # a plateau at the start is no good place
        )
        return max(tops, default=-math.inf)

    def fall(self) -> tuple[float, float]:
        """From the first block to the last few, and its standard error."""
        recent = self.windows[-5:]
        level = moments([block.mean for block in recent])[0]
        spread = moments([block.spread for block in recent])[0]
        variance = self.opening_spread * self.opening_spread + spread * spread / max(len(recent), 1)
        return self.opening - level, math.sqrt(variance / WINDOW)

    def after_recall(self, first: float, blew_up: bool) -> None:
        startup = self.startup
        self.windows = tuple(Window(*window) for window in self.windows)
        if math.isnan(startup.first):  # back at step 0, the first weights' loss is still known
            startup.first, startup.second_attempt = first, blew_up
        if math.isnan(self.start):
            self.start = startup.first

    @staticmethod
    def store_baseline(state: dict[str, Any]) -> StoredBaseline:
        """The durable part of a copy of this object's state."""
        return StoredBaseline(**{key: state[name] for key, name in _STORED_AS.items()})

    @staticmethod
    def read_baseline(stored: StoredBaseline) -> dict[str, Any]:
        return {name: getattr(stored, key) for key, name in _STORED_AS.items()}


def median(values: list[float]) -> float:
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
