"""Detectors of a run that does not learn: a flat or swinging loss, no gradient, dead units."""

import math

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.engine.baseline import WINDOW, Window
from autopilot.engine.detectors.base import Detector
from autopilot.engine.registry import register
from autopilot.records import Finding, Observation

_UNMISTAKABLE = 10  # times `clip_ratio`: too tight to be a choice, so it is reported sooner
_BELOW_EPSILON = 1e6  # clipped this much, even Adam stops moving
_MOMENTUM = 20  # how much longer than the rate it may make a step
_ROUNDING = 1e-7  # the spread that summing gives to equal values
_MOST_CLASSES = 1_000_000
_LAST_DIGIT = 1e-4  # of a loss as logs print it


def _fell(earlier: Window, later: Window) -> bool:
    return earlier.mean - later.mean > max(later.spread, 0.02 * abs(earlier.mean))


def _classes_guessed(loss: float) -> int | None:
    """The number of classes whose even guess has this cross-entropy, if there is one."""
    classes = round(math.exp(loss)) if 0 < loss < math.log(_MOST_CLASSES) else 0
    return classes if classes > 1 and abs(loss - math.log(classes)) < _LAST_DIGIT else None


@register
class Stall(Detector):
    """Reports a loss that is not falling although the run has not converged.

    The evidence `kind` gives the reason:

    - `clip_bound`: Every gradient is clipped at least `clip_ratio`-fold, and the run has learned
      little and is learning slowly. The updates must be measured to shrink with the clip, which
      Adam's usually do not.
    - `frozen`: The rate or the gradient is zero, the loss has never changed, or it has collapsed
      to exactly that of an even guess.
    - `never_learned`: After `patience` values and any warm-up, the loss is flat and has not fallen
      by 5%. A loss that keeps rising beyond its noise, as an RL agent's or a GAN's does, has a
      moving objective, and shows nothing about learning.
    - `plateau`: The loss has had no new best for `plateau_steps`. This is off by default, since
      every converged run is flat and many plateaus end by themselves.

    It gives a false alarm for fine-tuning that starts from converged weights, and for a task with a
    long flat start.
    """

    class Settings(Detector.Settings):
        patience: PositiveInt = 200
        """Loss values without learning before a report, and between reports."""
        clip_ratio: float = Field(10.0, gt=1)
        """How many times the clip norm the gradients must be for clipping to be blamed."""
        plateau_steps: PositiveInt | None = None
        """Also report a run that has learned, after this many steps without a new best."""
        min_progress: PositiveFloat = 0.01
        """The share of the loss by which a new best must improve to end a plateau."""

    name = "stall"
    sees = ("window", "sample")
    evidence = ("kind", "level", "clipped_by")
    wants_progress = True
    settings: Settings

    def reset(self) -> None:
        self.values = 0  # since the last report
        self.told = self.clip_bound = False
        self.mark: float | None = None
        self.mark_step = 0
        self.reach = 0.0  # the most by which clipped updates can have lowered the loss
        self.judged_window = 0
        # A recorded curve has no measurement, and is taken to be plain SGD's.
        self.update_gain = math.inf if "optimizer" in self.run.setup else 0.0
        self.moving_until = 0  # the last step with a rate above zero

    def check(self, seen: Observation) -> Finding | None:
        loss_stats = self.run.loss_stats
        if "update_gain" in seen.facts:
            self.update_gain = seen.facts["update_gain"]
        if not loss_stats.windows or loss_stats.windows[-1].last_step == self.judged_window:
            return None
        self.judged_window = loss_stats.windows[-1].last_step
        self.values += WINDOW
        if len(loss_stats.windows) < 2:
            return None
        before, now = loss_stats.windows[-2:]
        if now.lr != 0:
            self.moving_until = now.last_step
        if self._held_by_clip(before, now):
            self.clip_bound = True
            ratio = now.grad_norm / now.clip_norm
            finding = self._report(
                seen,
                "clip_bound",
                f"the loss is stuck near {self._shown(now.loss)} and every gradient is clipped "
                f"about {ratio:,.0f}-fold",
                f"Set clip_norm near the usual gradient norm, {now.grad_norm:.2g}, or to auto.",
                clipped_by=ratio,
                grad_norm=now.grad_norm,
            )
            finding.pace = now.lr * now.clip_norm * now.grad_norm if now.lr > 0 else 0.0
            return finding
        due = self.values >= self.settings.patience
        if (due or not self.told) and (cause := self._frozen(before, now)):
            advice = "Check the schedule, and that the loss depends on the trained parameters."
            return self._report(seen, "frozen", f"nothing is being learned: {cause}", advice)
        if self.run.lr.warming_up:
            return self._plateau(seen, now)
        judged = due and not (loss_stats.learned or loss_stats.objective_moves)
        if judged and self._flat_from_the_start(now):
            return self._report(
                seen,
                "never_learned",
                f"the loss is still {self._shown(now.mean)}; "
                f"it began at {self._shown(loss_stats.opening)}",
                "Run autopilot.preflight. Check the rate, and that inputs and labels match.",
            )
        return self._plateau(seen, now)

    def _flat_from_the_start(self, now: Window) -> bool:
        loss_stats = self.run.loss_stats
        fall, error = loss_stats.fall()
        little = 0.05 * abs(loss_stats.opening)
        if (
            error > little and loss_stats.losses_seen < 3 * self.settings.patience
        ):  # noise could hide a fall
            return False
        return fall < min(max(error, little), 2 * little) and not _fell(loss_stats.windows[0], now)

    def _held_by_clip(self, before: Window, now: Window) -> bool:
        loss_stats = self.run.loss_stats
        ratio = now.least_grad_norm / now.clip_norm
        if self.clip_bound:  # once blamed, it must be loosened properly
            return ratio >= 2 and not before.mean - now.mean > 0.05 * abs(before.mean)
        feels_clip = self.update_gain < 1
        limit = self.settings.clip_ratio if feels_clip else _BELOW_EPSILON
        steps = now.last_step - now.first_step + 1
        self.reach += steps * _MOMENTUM * now.lr * now.clip_norm * now.grad_norm
        gain = min(loss_stats.gain, self.reach) if feels_clip else loss_stats.gain
        if not ratio >= limit or (loss_stats.learned and gain > 0.25 * abs(loss_stats.start)):
            return False
        patient = self.values >= 5 * WINDOW and not self.run.lr.warming_up
        slow = before.mean - now.mean < max(0.03 * abs(before.mean), now.spread / 2)
        return slow and (patient or now.grad_norm / now.clip_norm >= _UNMISTAKABLE * limit)

    def _frozen(self, before: Window, now: Window) -> str | None:
        # Logs round small rates to zero, at the start of a schedule and at its end.
        falling = before.mean - now.mean > now.spread
        if before.lr == now.lr == 0 and not falling and self.moving_until < 0.9 * now.last_step:
            return "the learning rate is 0"
        spread = max(before.spread, now.spread)
        constant = before.loss == now.loss and spread <= _ROUNDING * abs(now.loss)
        if constant and (classes := _classes_guessed(now.loss)):
            return f"the loss stays at {now.loss:.4g}, that of an even guess among {classes:,}"
        if self.run.loss_stats.learned:
            return None
        if before.grad_norm == now.grad_norm == 0:
            return "the gradient is 0"
        if constant:
            return f"the loss is {self._shown(now.loss)} at every step"
        return None

    def _plateau(self, seen: Observation, now: Window) -> Finding | None:
        settings = self.settings
        if settings.plateau_steps is None:
            return None
        if self.mark is None or now.mean < self.mark - settings.min_progress * abs(self.mark):
            self.mark, self.mark_step = now.mean, seen.step
        if seen.step - self.mark_step < settings.plateau_steps:
            return None
        message = (
            f"the loss has not improved on {self._shown(self.mark)} since step {self.mark_step}"
        )
        self.mark_step = seen.step
        return self._report(seen, "plateau", message, "Lower the rate, or stop: it may be done.")

    def _shown(self, loss: float) -> str:
        return f"{self.run.loss_stats.sign * loss:.4g}"

    def _report(
        self, seen: Observation, kind: str, message: str, *advice: str, **more: float
    ) -> Finding:
        self.values, self.told = 0, True
        level = self.run.loss_stats.windows[-1].mean
        finding = self._finding(
            seen, message, *advice, evidence={"kind": kind, "level": level}, normal_loss=level
        )
        finding.evidence.update(more)
        return finding


@register
class SlowConvergence(Detector):
    """Reports, once, a run that learns too slowly.

    The evidence `kind` is `slow` if the loss has fallen by less than `min_gain` after
    `after_steps`. It is `warmup` if the rate is still rising at that point, or is still rising
    after `warmup_share` of the planned steps.

    It gives a false alarm for fine-tuning in which a few percent is all there is to gain, and for a
    loss with a large constant part.
    """

    class Settings(Detector.Settings):
        after_steps: PositiveInt = 1000
        """The step at which progress is judged."""
        min_gain: PositiveFloat = 0.05
        """The share of the starting loss that should be gone by then."""
        warmup_share: float = Field(0.6, gt=0, le=1)
        """The share of `total_steps` that a warm-up may take."""

    name = "slow_convergence"
    sees = ("window",)
    evidence = ("kind", "gain")
    wants_progress = True
    rewinds = False
    settings: Settings

    def reset(self) -> None:
        self.told = False

    def check(self, seen: Observation) -> Finding | None:
        loss_stats, settings = self.run.loss_stats, self.settings
        if self.told or not abs(loss_stats.start) > 0:
            return None
        gain = loss_stats.gain / abs(loss_stats.start)
        fall, error = loss_stats.fall()
        planned = self.run.setup.get("total_steps")
        warming = self.run.lr.warming_up
        # A deliberate change starts the gain again, and so the steps that it has had.
        steps = loss_stats.steps_kept if self._is_live() else seen.step
        slow = steps >= settings.after_steps and gain < settings.min_gain
        if warming and (slow or (planned and seen.step > settings.warmup_share * planned)):
            kind, advice = "warmup", "Shorten the warm-up to a few percent of the run."
            message = f"the rate is still warming up, and the loss has fallen by {gain:.1%}"
        elif slow and fall > 3 * error and not loss_stats.objective_moves:
            kind, advice = "slow", "Try a rate three to ten times higher."
            message = f"the loss has fallen by only {gain:.1%} in {steps} steps"
        else:
            return None
        self.told = True
        return self.found(seen, message, advice, kind=kind, gain=gain)


@register
class Oscillation(Detector):
    """Reports a loss that swings without falling, for `blocks` windows in a row.

    The loss swings if it goes up and down on alternate steps (an autocorrelation below -0.6) by
    more than 5% of its level. It also swings if its level has risen and its spread is `ratio` times
    what it was some windows ago. In both cases the spread must be a tenth of the run's gain.
    Ordinary batch noise does neither.

    It gives a false alarm for a loop that alternates between two tasks or two batch sizes.
    """

    class Settings(Detector.Settings):
        blocks: int = Field(4, ge=2, le=7)
        """Windows in a row that must swing."""
        ratio: PositiveFloat = 5.0
        """How many times the earlier spread is a swing."""

    name = "oscillation"
    sees = ("window",)
    evidence = ("level", "spread")
    wants_progress = True
    settings: Settings

    def reset(self) -> None:
        self.streak = 0

    def check(self, seen: Observation) -> Finding | None:
        loss_stats = self.run.loss_stats
        window = loss_stats.windows[-1]
        saws = window.autocorrelation < -0.6 and window.spread > 0.05 * abs(window.mean)
        calm = max((earlier.spread for earlier in loss_stats.windows[:3]), default=math.inf)
        wide = window.spread > self.settings.ratio * calm and window.loss > loss_stats.best + calm
        swings = (saws or wide) and window.spread > 0.1 * loss_stats.gain
        self.streak = self.streak + 1 if swings else 0
        if self.streak < self.settings.blocks:
            return None
        self.streak = 0
        first = loss_stats.windows[-self.settings.blocks :][0]
        if first.mean - window.mean > window.spread / 2:
            return None
        return self._finding(
            seen,
            f"the loss swings by {window.spread:.3g} around "
            f"{self.run.loss_stats.sign * window.mean:.4g} without improving",
            "It overshoots at every step: halve the rate."
            if saws
            else "Lower the rate or the momentum, or raise the batch size.",
            evidence={"level": window.mean, "spread": window.spread},
            onset=first.first_step,
            normal_loss=window.mean,
        )


@register
class GradientVanishing(Detector):
    """Reports gradients that have vanished before the run has converged.

    The median gradient norm of a window must have fallen to `ratio` of the highest such median,
    while the loss is still above half of its starting value. Each fall is reported once.

    It sees only the total norm, so it misses early layers whose gradients vanish while the last
    layer's do not. `preflight` and the `diagnose` action look at each layer.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(1e-4, gt=0, lt=1)
        """The share of the highest norm that counts as vanished."""
        below: PositiveFloat | None = None
        """Also report every median below this (the textbook value is 1e-7)."""

    name = "gradient_vanishing"
    sees = ("window",)
    evidence = ("peak",)
    wants_progress = True
    settings: Settings

    def reset(self) -> None:
        self.peak = 0.0
        self.told = False

    def check(self, seen: Observation) -> Finding | None:
        loss_stats = self.run.loss_stats
        window = loss_stats.windows[-1]
        norm = window.grad_norm
        self.peak = max(self.peak, norm)
        unconverged = loss_stats.start - window.loss < 0.5 * abs(loss_stats.start)
        vanished = norm < (self.settings.below or 0.0) or (
            unconverged and norm <= self.settings.ratio * self.peak
        )
        told, self.told = self.told, vanished
        if told or not vanished:
            return None
        return self._finding(
            seen,
            f"the gradient norm is {norm:.3g}, from a peak of {self.peak:.3g}",
            "Exactly zero: look for a detached graph, dead ReLUs or an underflow."
            if norm == 0
            else "Look for saturated activations; add normalisation or residual connections.",
            evidence={"grad_norm": norm, "peak": self.peak},
            onset=window.first_step,
        )


@register
class DeadNeurons(Detector):
    """Reports a layer in which `share` of the units never fired during a few sampled steps.

    It cannot sample a compiled model, or an activation that is called as a function and not as a
    module. It also reports layers that are sparse by design.
    """

    class Settings(Detector.Settings):
        share: float = Field(0.8, gt=0, le=1)
        """The share of a layer's units that must be dead."""
        every_steps: PositiveInt = 500
        """How often activations are sampled."""

    name = "dead_neurons"
    sees = ("sample",)
    evidence = ("share", "layer")
    wants_progress = True
    settings: Settings

    def reset(self) -> None:
        self.told = False

    def check(self, seen: Observation) -> Finding | None:
        share = seen.metrics.get("dead_fraction")
        if share is None:
            return None
        told, self.told = self.told, share >= self.settings.share
        if told or not self.told:
            return None
        layer = seen.facts.get("dead_layer", "a layer")
        return self.found(
            seen,
            f"{share:.0%} of the units in {layer} never fire",
            "Units die when a large update pushes them below zero: lower the rate, or warm up.",
            share=share,
            layer=layer,
        )
