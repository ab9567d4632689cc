"""The detector of a loss that climbs slowly, or that the first updates have made worse."""

import math
from dataclasses import replace

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.change_detector import ChangeDetector
from autopilot.core.detectors.base import TESTED_EVIDENCE, Detector
from autopilot.core.detectors.loss_spike import LEAST_SHARE
from autopilot.core.loss_stats import WINDOW
from autopilot.core.records import Observation, Suspicion
from autopilot.core.registry import register

OPENING_STEPS = 2 * WINDOW


@register
class Divergence(Detector):
    """Reports a loss that has climbed slowly, or that is far above its starting value.

    A rise is suspected when the loss is `ratio` times its starting value, or when the medians of
    `blocks` windows in a row have climbed away from the best one. The rise is then
    [tested](judgement.md) for `patience` steps, and reported with its `cause`.

    Two more cases are tested. If the loss has not halved after 40 steps, the rate may be far too
    high. If the validation loss stays high after the data has changed, that data may have been
    harmful.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(3.0, gt=1)
        """How many times the starting loss is far worse."""
        patience: PositiveInt = 6
        """Steps for which a rise is tested."""
        share: PositiveFloat = 0.25
        """The share of the run's gain, or of its level, that a serious rise undoes."""
        blocks: PositiveInt = 2
        """Windows in a row that must show a slow climb."""

    name = "divergence"
    sees = ("step", "window", "eval")
    evidence = TESTED_EVIDENCE
    fatal = True
    priority = 20
    settings: Settings

    def reset(self) -> None:
        self.validation = ChangeDetector(warm_up=1, follows_rises=False)
        self.judged_window = 0
        self.above_start = False
        self.move_baseline()

    def move_baseline(self) -> None:
        self.climb = ChangeDetector(warm_up=1, follows_rises=False)
        self.high_windows = 0
        self.tested_rise = 0.0  # a climb is tested again only when it has grown by half

    def check(self, seen: Observation) -> Suspicion | None:
        stats = self.run.loss_stats
        if seen.kind == "eval":
            return self._check_validation(seen)
        if stats.windows and stats.windows[-1].last_step == seen.step != self.judged_window:
            self.judged_window = seen.step
            return self._check_window(seen)
        was_above = self.above_start
        self.above_start = seen.minimized_loss > self.settings.ratio * stats.start > 0
        if not self.above_start or was_above or stats.signed:
            return None
        if stats.count < OPENING_STEPS:
            return self._against_start()
        return self._suspicion(seen.step, stats.level) if stats.learned else None

    def _check_window(self, seen: Observation) -> Suspicion | None:
        stats, climb = self.run.loss_stats, self.climb
        least = stats.share_of_progress(climb.level, LEAST_SHARE)
        climb.add(seen.step, stats.level, least)
        self.high_windows = self.high_windows + 1 if climb.score else 0
        rise = stats.level - climb.base
        if self.high_windows >= self.settings.blocks and rise > max(
            2 * least, 1.5 * self.tested_rise
        ):
            self.tested_rise = rise
            return replace(self._suspicion(climb.onset - WINDOW, climb.base), against_best=True)
        if stats.count == OPENING_STEPS:
            message = f"the loss is {stats.sign * stats.level:.4g} after {stats.count} updates"
            halved = stats.level < stats.start / 2
            return replace(
                self._against_start(), kind="opening", message=message, only_after_cut=halved
            )
        return None

    def _check_validation(self, seen: Observation) -> Suspicion | None:
        stats, change = self.run.loss_stats, self.validation
        value = seen.metrics.get("val_loss", math.nan)
        change.add(seen.step, value, stats.share_of_progress(change.level, LEAST_SHARE))
        # From where the run began: new training data moves its baseline, but not validation's.
        serious = self.settings.share / 2 * max(stats.opening - change.base, abs(change.base))
        # Wrong labels cannot be learned, so the training loss stays high too. A new task can.
        both_high = min(value, stats.level) - change.base > serious and stats.windows
        if not (stats.shifts and change.onset < seen.step and both_high):
            return None
        message = f"val_loss has gone from {change.base:.4g} to {value:.4g} since the data changed"
        suspicion = self._suspicion(change.onset, change.base)
        # On sound data, the training loss is no further above its old level than validation is.
        most = 1.5 * (value - change.base)
        return replace(suspicion, kind="harmful_data", message=message, least=serious, serious=most)

    def _against_start(self) -> Suspicion:
        """One batch's loss is no baseline, so the bar allows for the spread of those after it."""
        suspicion = self._suspicion(1, self.run.loss_stats.start)
        return replace(suspicion, one_batch=True)

    def _suspicion(self, onset: int, level: float) -> Suspicion:
        stats = self.run.loss_stats
        noise = min((window.spread for window in stats.windows), default=0.0)
        return Suspicion(
            self.name,
            onset,
            level=level,
            least=stats.share_of_progress(level, LEAST_SHARE),
            serious=max(stats.share_of_progress(level, self.settings.share), 2 * noise),
            patience=self.settings.patience,
            long_steps=WINDOW,
        )
