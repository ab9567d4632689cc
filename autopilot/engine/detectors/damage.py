"""Detectors of damaged weights: a spike in the loss, a slow climb, and an exploding gradient."""

import math
from dataclasses import dataclass, replace

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.engine.baseline import WINDOW
from autopilot.engine.detectors.base import TESTED_EVIDENCE, Detector
from autopilot.engine.registry import register
from autopilot.engine.thresholds import (
    ABSURD,
    ALARM,
    LEAST_SHARE,
    MEMORY,
    NEVER_MEANT,
    OPENING_STEPS,
)
from autopilot.records import Finding, Observation, Suspicion

_SD_PER_MEAN_RISE = math.sqrt(math.pi)  # for independent normal values


@dataclass(slots=True)
class ChangeDetector:
    """A one-sided CUSUM test: it adds up how far each value lies above the running level.

    Each value counts by its standard deviations less one, so a small lasting rise raises the alarm
    after a while. One value can raise it alone only by setting a record, since some losses have
    heavy tails. An alarm is only a suspicion.
    """

    warm_up: int  # values before the first alarm
    follows_rises: bool = True  # false keeps the level at the lowest so far, for slow climbs
    count: int = 0
    level: float = math.nan
    noise: float = 0.0  # from the upward moves alone, so that a falling curve does not inflate it
    previous: float = math.nan
    score: float = 0.0
    record: float = 0.0  # the highest rise so far
    onset: int = 0  # the step at which the score left zero
    base: float = math.nan  # the level and the noise just before that
    base_noise: float = 0.0

    def __deepcopy__(self, memo: object) -> "ChangeDetector":
        return replace(self)  # it holds only numbers, and each snapshot copies several

    def add(self, step: int, value: float, least_rise: float) -> bool:
        """Returns whether the alarm is on. A rise below `least_rise` is no matter, however sure."""
        if not math.isfinite(value):
            return False
        self.count += 1
        if self.count == 1:
            self.level = self.previous = value
            return False
        if not self.score:
            self.onset, self.base, self.base_noise = step, self.level, self.noise
        unit = max(self.base_noise, least_rise, 1e-30)
        if self.count > self.warm_up:
            height = value - self.base
            most = ALARM if height > 1.5 * self.record else ALARM / 2.5
            if self.score or not height <= unit:  # otherwise the score stays at zero
                self.score = min(max(self.score + min(height / unit - 1, most), 0.0), ALARM)
            if height > self.record:
                self.record = height
            if value > (highest := self.level + 3 * unit):  # an outlier must not drag the level up
                value = highest
        settled = self.count > MEMORY
        memory, rises = (MEMORY, MEMORY) if settled else (self.count, self.count - 1)
        rise = value - self.previous if value > self.previous else 0.0
        self.noise += (_SD_PER_MEAN_RISE * rise - self.noise) / rises
        self.previous = value
        if self.follows_rises:
            self.level += (value - self.level) / memory
        else:
            self.level = min(self.level, value)
        return self.score == ALARM


@register
class LossSpike(Detector):
    """Reports a loss that has suddenly risen above its recent level, by more than its noise.

    The rise is first [tested](judgement.md) for `patience` steps, and is reported with its `cause`.

    One extreme value is reported at once, without a test and with `lasting` false. It must lie
    `sigmas` standard deviations above the level, undo `share` of the run's gain, and rise twice as
    far as any such value before it.
    """

    class Settings(Detector.Settings):
        sigmas: PositiveFloat = 10.0
        """Standard deviations that a single value must rise to be reported."""
        share: PositiveFloat = 0.2
        """The share of the run's gain, or of its level, that a serious rise undoes."""
        patience: PositiveInt = 8
        """Steps for which a rise is tested."""
        long_steps: PositiveInt = 30
        """Steps that a rise must last where the weights have not moved unusually far."""
        ratio: float | None = Field(None, gt=1)
        """Also report a loss this many times the step before's (2: the loss doubled)."""

    name = "loss_spike"
    evidence = TESTED_EVIDENCE
    priority = 30
    settings: Settings

    def reset(self) -> None:
        self.highest_blip = 0.0
        self.previous = math.nan
        self.move_baseline()

    def move_baseline(self) -> None:
        self.change = ChangeDetector(warm_up=5)

    def check(self, seen: Observation) -> Finding | Suspicion | None:
        loss, change, settings = seen.minimized_loss, self.change, self.settings
        if not math.isfinite(loss):
            return None
        previous, self.previous = self.previous, loss
        progress = self.run.loss_stats.share_of_progress(change.level, 1.0)
        suspicion = None
        if change.add(seen.step, loss, LEAST_SHARE * progress):
            suspicion = Suspicion(
                self.name,
                change.onset,
                level=change.base,
                least=max(LEAST_SHARE * progress, change.base_noise),
                serious=max(settings.share * progress, 3 * change.base_noise),
                patience=settings.patience,
                long_steps=settings.long_steps,
            )
            change.score = 0.0
            height = loss - change.base
            bar = max(settings.sigmas * change.base_noise, suspicion.serious, 2 * self.highest_blip)
            if height > bar and change.count > 10:
                self.highest_blip = height
                return self._single_value(seen, change.base, suspicion)
        if settings.ratio and loss > settings.ratio * previous > 0:
            return self._single_value(seen, previous, suspicion)
        return suspicion

    def _single_value(self, seen: Observation, level: float, follow: Suspicion | None) -> Finding:
        loss, sign = seen.minimized_loss, self.run.loss_stats.sign
        message = f"the loss jumped from about {sign * level:.4g} to {sign * loss:.4g}"
        advice = "look for outliers or wrong labels in that batch"
        remark = f"{message} at step {seen.step}, and fell back by itself: {advice}"
        return self._finding(
            seen,
            message,
            f"If it falls back by itself, {advice}.",
            evidence={"level": level, "height": loss - level, "lasting": False},
            onset=follow and follow.onset,
            normal_loss=level,
            rise=loss - level,
            lasting=False,
            suspicion=follow and replace(follow, remark=remark),
        )


@register
class Divergence(Detector):
    """Reports a loss that has climbed slowly, or that is far above its starting value.

    A rise is suspected when the loss is `ratio` times its starting value, or when the medians of
    `blocks` windows in a row have climbed away from the best one. The rise is then
    [tested](judgement.md) for `patience` steps, and reported with its `cause`.

    Two more cases are tested. If the first 40 updates have not halved the loss, or followed a
    cut, the rate may be far too high. If the validation loss stays high after the
    data has changed, that data may have been harmful.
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
        if stats.losses_seen < OPENING_STEPS:
            return self._against_start()
        return self._suspicion(seen.step, stats.level) if stats.learned and stats.windows else None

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
            return replace(self._suspicion(climb.onset - WINDOW, climb.base), against="best")
        was_cut = seen.metrics.get("lr", math.nan) < self.run.lr.rate  # perhaps not far enough
        if stats.losses_seen == OPENING_STEPS and (was_cut or not stats.level < stats.start / 2):
            suspicion = self._against_start()
            if stats.level - stats.start > suspicion.serious and not stats.signed:
                return suspicion
            message = (
                f"the loss is {stats.sign * stats.level:.4g} after {stats.losses_seen} updates"
            )
            if was_cut:
                message = f"the rate still looks too high: {message}"
            return replace(suspicion, routine=True, serious=math.inf, message=message)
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
        return replace(
            self._suspicion(change.onset, change.base),
            against="before_shift",
            routine=True,
            message=message,
            least=serious,
            serious=math.inf,
            # On sound data, the training loss is no further above its old level than validation.
            most=1.5 * (value - change.base),
        )

    def _against_start(self) -> Suspicion:
        return replace(self._suspicion(1, self.run.loss_stats.start), against="first")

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


_BASELINE = 3  # norms before anything is judged


@register
class GradientExplosion(Detector):
    """Reports a gradient norm that is over `ratio` times the largest so far.

    The report comes at once, and the weights are then [tested](judgement.md) for `patience` steps.
    In a run that reports no loss, any clear rise in the norm starts such a test.

    The evidence `absurd` is true at a hundred times the largest norm. It is also true when the
    batch raises BatchNorm's running variance a hundredfold, since BatchNorm hides an outlier from
    the gradients. After `patience` absurd steps in a row, the finding is `lasting` if the weights
    have moved unusually far.

    Larger norms come to count as normal after 20 in a row. So do norms that keep returning, as a
    rare class's do, if they are under a thousand times the largest.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(10.0, gt=1)
        """How many times the largest norm so far is an explosion."""
        patience: PositiveInt = 4
        """Steps for which a rise is tested."""
        above: PositiveFloat | None = None
        """Also report every norm above this (the textbook value is 100)."""

    name = "gradient_explosion"
    evidence = ("peak", "streak", "absurd", *TESTED_EVIDENCE)
    priority = 10
    settings: Settings

    def reset(self) -> None:
        self.count = self.streak = 0
        self.peak = 0.0
        self.move_baseline()

    def move_baseline(self) -> None:
        self.change = ChangeDetector(warm_up=_BASELINE)

    def check(self, seen: Observation) -> Finding | Suspicion | None:
        norm, facts = seen.metrics.get("grad_norm", math.nan), seen.facts
        if not 0 <= norm < math.inf:
            return None
        if facts and facts.get("unfrozen"):  # more parameters make a new normal
            self.reset()
        self.count += 1
        # The loss is the better trigger, so the norm's own is for runs that report none.
        blind = not self.run.loss_stats.losses_seen and "loss" not in seen.metrics
        risen = blind and self.change.add(seen.step, math.log(norm or 1e-30), math.log(2))
        if norm <= self.peak and not (facts or risen or self.settings.above):
            self.streak = 0
            return None
        times = norm / self.peak if self.peak and self.count > _BASELINE else 0.0
        absurd = times > ABSURD or "variance_leap" in facts
        message = self._describe(seen, norm, times) if self.streak < WINDOW else None
        self.streak = self.streak + 1 if message else 0
        peak = self.peak
        if not (message and absurd):
            self.peak = max(peak, norm)
        elif self.streak == 1 and ABSURD < times < NEVER_MEANT:
            self.peak *= 2  # one that keeps coming, as a rare class's does, becomes normal
        if not message and not risen:
            return None
        evidence = {"grad_norm": norm, "peak": peak, "streak": self.streak, "absurd": absurd}
        suspicion = self._suspicion(self.change.onset if risen else seen.step, norm)
        if absurd and self.streak == self.settings.patience:
            # With no level, whatever the loss says: a saturated network's can be low.
            onset = seen.step - self.streak + 1
            suspicion = Suspicion(
                self.name, onset, message=message or "", evidence=suspicion.evidence
            )
        self.change.score = 0.0
        if not message:
            return suspicion
        return self._finding(
            seen,
            message,
            "Look for an outlier in this batch.",
            evidence=evidence | {"lasting": False},
            lasting=False,
            suspicion=suspicion,
        )

    def _describe(self, seen: Observation, norm: float, times: float) -> str | None:
        above = self.settings.above
        if above and norm > above:
            return f"the gradient norm is {norm:.4g}, above {above:g}"
        if leap := seen.facts.get("variance_leap"):
            return f"this batch raised BatchNorm's running variance {leap:,.0f}-fold"
        if times > self.settings.ratio:
            return f"the gradient norm is {norm:.4g}, {times:,.0f} times the largest so far"
        return None

    def _suspicion(self, onset: int, norm: float) -> Suspicion:
        stats = self.run.loss_stats
        level = stats.level if stats.windows else stats.start
        return Suspicion(
            self.name,
            onset,
            level=level,
            least=stats.share_of_progress(level, LEAST_SHARE),
            serious=stats.share_of_progress(level, 0.25),
            patience=self.settings.patience,
            long_steps=WINDOW,
            message=f"the gradient norm rose to {norm:.4g}",
            evidence={"grad_norm": norm},
        )
