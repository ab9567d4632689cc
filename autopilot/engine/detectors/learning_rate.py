"""The detector of a learning rate that is far too low or too high, and the action that mends it."""

import math
from typing import NamedTuple

from pydantic import PositiveFloat

from autopilot.engine.actions import Action, ActionContext
from autopilot.engine.baseline import TIGHT_CLIP, WINDOW
from autopilot.engine.detectors.base import Detector
from autopilot.engine.registry import register
from autopilot.engine.thresholds import LASTING_CUT
from autopilot.records import Finding, Observation

_STRETCHES = 8  # a stretch of the path is about this many times shorter than the run so far
_EARLY = 2000  # updates that are judged in a run of unknown length

_STRAIGHT = 0.6  # a cosine; noise alone gives 0.3 under a momentum of 0.9
_GOOD_REACH = 20.0  # times their own size that well-tuned weights cover in a whole run
_SHORT_RUN, _LONG_RUN = 600, 2000  # an unknown length is taken to lie between these
_STEADY = 1.3  # a pace that grows by more in one stretch is still warming up
_MOST_RAISE = 30.0
_RAISE_STRETCHES = 4  # in its trial, which must be long enough to leave a plateau
_LOSS_LEFT = 0.25  # of the first loss; below it, the rate has done most of what any rate could

_SETTLING = 100  # updates, after which healthy weights drift off with the root of the time
_CHURNING = 0.12  # of the weights' size, in one stretch
_DEAD = 0.005  # the same
_FALLING = 0.1  # of the loss, from one window to the next
_LEAST_CUT, _MOST_CUT = 0.1, 0.01


class Path(NamedTuple):
    """How the typical weight matrix has moved, over the last two stretches of the run."""

    cosine: float  # between the two: 1 for a straight path, and about 0 for a random walk
    pace: float  # the distance in one update of the latest stretch, over the matrix's first size
    churn: float  # the length of that stretch, over the present size
    travel: float  # the distance from the first weights, over their size
    share_of_rate: float  # the loop's rate, over the full height of its schedule
    planned: float  # the length of the run by its scheduler, or 0


def stretch_after(updates: int) -> int:
    """The updates until the next point of the path. Each point ends a window of the loss."""
    return max(updates // (_STRETCHES * WINDOW), 1) * WINDOW - updates % WINDOW


@register
class LearningRate(Detector):
    """Reports a [learning rate](judgement.md#a-wrong-learning-rate) far too low or too high.

    The evidence `kind` is `too_low` if the weights move in a straight line, at a pace that would
    cover under `least_reach` times their own size in the whole run. It is `too_high` if the
    first updates have thrown them `most_travel` times their own size and the loss has stuck, or
    beyond their own size and the loss is clearly higher than at first.
    `factor` is the suggested change, and `rate` is the loop's own highest rate.

    It judges the first half of the run, or 2,000 updates if the length is unknown. It is silent
    where the objective moves, as in reinforcement learning and GANs, and once the loss has been
    zero or less. It gives a false alarm for a rate that is kept low on purpose.
    """

    class Settings(Detector.Settings):
        least_reach: PositiveFloat = 6.0
        """Times their own size that weights on a straight path should cover in the whole run."""
        most_travel: PositiveFloat = 3.0
        """Times their own size that the weights may move in the first 100 updates."""

    name = "learning_rate"
    sees = ("sample",)
    evidence = ("kind", "factor", "rate", "cosine", "travel")
    wants_progress = True
    priority = 90
    settings: Settings

    def reset(self) -> None:
        self.fastest = 0.0  # the highest pace so far
        self.looked_low = False  # at the point before
        self.told_at = 0.0  # the factor that was in force on the rate at the last report

    def check(self, seen: Observation) -> Finding | None:
        losses, schedule = self.run.loss_stats, self.run.lr
        if "path" not in seen.facts or len(losses.windows) < 2 or not schedule.rate:
            return None
        path = Path(**seen.facts["path"])
        planned = self.run.setup.get("total_steps") or path.planned
        in_force = seen.metrics.get("lr", math.nan) / schedule.rate
        fastest, self.fastest = self.fastest, max(self.fastest, path.pace)
        early = seen.step <= planned / 2 if planned else losses.steps_kept <= _EARLY
        moves = losses.signed or losses.shifts or losses.objective_moves
        if moves or not early or math.isclose(in_force, self.told_at):
            return None
        low = path.pace < _STEADY * fastest and self._is_too_low(seen.step, path, planned)
        # A run that is settling can pass through a slow, straight stretch, so a near case waits.
        plain = self.fastest * (planned or _LONG_RUN) < self.settings.least_reach / 2
        confirmed, self.looked_low = low and (plain or self.looked_low), low
        if self._is_too_high(path):
            finding = self._too_high(seen, path)
        elif confirmed and _rounded(room := _room_to_raise(in_force)) > 1:
            finding = self._too_low(seen, path, planned, room)
        else:
            return None
        self.told_at = in_force
        better = schedule.peak * in_force * finding.evidence["factor"]
        finding.advice.append(
            f"Try a learning rate of {better:.2g} in place of {schedule.peak:.2g}."
        )
        finding.evidence.update(rate=schedule.peak, cosine=path.cosine, travel=path.travel)
        return finding

    def _is_too_high(self, path: Path) -> bool:
        losses = self.run.loss_stats
        drift = math.sqrt(max(losses.steps_kept / _SETTLING, 1.0))
        before, now = losses.windows[-2:]
        if path.travel > drift and now.loss > losses.start + now.spread:
            return True  # as when a fine-tune has thrown away what the model knew
        if not path.travel > self.settings.most_travel * drift:
            return False
        if losses.level >= losses.start:
            return True
        stuck = now.loss > max((1 - _FALLING) * before.loss, _LOSS_LEFT * losses.start)
        # Weights that have far to go keep their direction, and then they settle.
        churning = path.churn > _CHURNING and path.cosine < _STRAIGHT
        return stuck and (churning or path.churn < _DEAD)

    def _is_too_low(self, step: int, path: Path, planned: float) -> bool:
        losses, schedule = self.run.loss_stats, self.run.lr
        # A warm-up that rises once an epoch looks constant until then.
        may_rise = schedule.rate == schedule.peak and not 0 < planned < 4 * step
        lowered = schedule.rate < schedule.peak / 2 or (may_rise and path.share_of_rate < 0.5)
        if schedule.warming_up or lowered or losses.rises or self._held_by_clip():
            return False
        if losses.steps_kept < step / 2:  # since a change, trained weights have had little to learn
            return False
        reach = path.pace * (planned or max(_LONG_RUN, 2 * step))
        slow = 0 < reach < self.settings.least_reach and path.cosine > _STRAIGHT
        return slow and losses.level > _LOSS_LEFT * max(losses.start, losses.opening)

    def _held_by_clip(self) -> bool:
        """Then `stall` names the clip. An optimizer such as Adam undoes all but an extreme one."""
        window = self.run.loss_stats.windows[-1]
        limit = TIGHT_CLIP**4 if self.run.setup.get("adaptive") else TIGHT_CLIP
        return window.least_grad_norm > limit * window.clip_norm

    def _too_high(self, seen: Observation, path: Path) -> Finding:
        losses = self.run.loss_stats
        excess = max(path.travel / self.settings.most_travel, 1.0)
        factor = _rounded(max(_LEAST_CUT / excess, _MOST_CUT))
        message = (
            f"the rate looks about {_rounded(1 / factor):.0f} times too high: in "
            f"{losses.steps_kept - 1} updates the weights have moved {path.travel:,.1f} times "
            f"their own size, and the loss is at {losses.level:.4g}, from {losses.start:.4g}"
        )
        evidence = {"kind": "too_high", "factor": factor}
        return self._finding(seen, message, evidence=evidence, onset=1, normal_loss=losses.level)

    def _too_low(self, seen: Observation, path: Path, planned: float, room: float) -> Finding:
        steps = planned or max(_SHORT_RUN, 2 * seen.step)
        reach = path.pace * steps
        factor = _rounded(min(_GOOD_REACH / reach, room))
        message = (
            f"for the training loss, the rate looks about {factor:.0f} times too low: the weights "
            f"move in a straight line, and would cover only {reach:.2g} times their own size in "
            f"{steps:,.0f} steps"
        )
        # A curve flattens, so a trial must only outdo the share that went in a quarter as long.
        before, *_, now = self.run.loss_stats.windows[-3:]
        fall = now.mean * (1 - now.mean / before.mean) / (now.last_step - before.last_step)
        evidence = {"kind": "too_low", "factor": factor}
        return self._finding(
            seen,
            message,
            evidence=evidence,
            normal_loss=now.mean,
            pace=max(fall, 0.0) / _RAISE_STRETCHES,
        )


def _room_to_raise(in_force: float) -> float:
    """The highest factor to suggest. It stays well below a rate that had to be cut."""
    return min(LASTING_CUT / in_force, _MOST_RAISE) if 0 < in_force < 1 else _MOST_RAISE


def _rounded(factor: float) -> float:
    """The nearest of 0.1, 0.3, 1, 3, 10 and so on, since the estimate is no finer."""
    power, half = divmod(round(2 * math.log10(factor)), 2)
    return float(f"{3 if half else 1}e{power}")


@register
class TuneLr(Action):
    """Changes the learning rate by the `factor` that `learning_rate` suggests, as a trial.

    A higher rate must lower the loss beyond its noise, and beyond a flattening of its curve so far.
    With a lower one the run starts again from its earliest snapshot, and must do better in about as
    many updates. Otherwise the weights and the rate go back. A policy's `trial` sets the length.
    """

    name = "tune_lr"

    factor: PositiveFloat | None = None
    """The change to try instead. A detector other than `learning_rate` needs it."""

    def _factor(self, evidence: dict[str, object]) -> float:
        suggested = evidence.get("factor")
        return self.factor or (suggested if isinstance(suggested, float) else 1.0)

    def trial_steps(self, finding: Finding, updates: int) -> int:
        """It ends just before the path is next judged. Discarded steps are added to it."""
        stretches = _RAISE_STRETCHES if self._factor(finding.evidence) > 1 else 1
        return stretches * stretch_after(updates - updates % WINDOW) - 1

    def plan(self, context: ActionContext) -> str:
        factor, overrides = self._factor(context.decision.evidence), context.overrides
        if factor == 1:
            return "had no change of the learning rate to try"
        now = overrides.capped(context.stats.lr.rate) * overrides.lr_factor
        overrides.scale("lr", factor)
        words = f"{'raised' if factor > 1 else 'cut'} the learning rate"
        words += f" from {now:.3g} to {now * factor:.3g}, as a trial"
        # What a high rate has done to the weights does not heal at a lower one.
        if factor > 1 or (step := context.restorer.roll_back(rewind_schedule=False)) is None:
            return words
        context.skip_update, context.decision.restored_step = True, step
        return f"started again from step {step} and {words}"
