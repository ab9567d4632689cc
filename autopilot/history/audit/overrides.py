"""Checks that actions had the size that their policy gives, and that the run then obeyed them."""

import copy
import math
from typing import Any

from autopilot.core.records import Decision, Observation, Outcome, Start
from autopilot.history.audit import format_1
from autopilot.history.audit.base import OPERATOR, Check, ViolationError, describe
from autopilot.history.audit.multiplier import ANY, UNCHANGED, Interval, Multiplier
from autopilot.history.audit.recorded_config import RecordedConfig

# Each action that scales something, with that multiplier's name in `Decision.effects`.
_SCALES = {
    "scale_lr": "lr_factor",
    "scale_clip_norm": "clip_scale",
    "scale_dropout": "dropout_scale",
    "scale_weight_decay": "weight_decay_scale",
}
_A_CUT = Interval(ANY.low, 0.0)


class OverridesInForce(Check):
    """The rate and clip norm of each step are the loop's own, times the recorded changes."""

    name = "overrides"
    claim = "each action has its policy's size, and the rates and clips used follow from them"

    def __init__(self) -> None:
        # For each count of decisions, the permanent factors on the rate that a checkpoint can hold.
        self._lr_scales: dict[int, Interval] = {}

    def start(self, start: Start) -> None:
        self._config, self._format = RecordedConfig(start), start.format
        self._in_force = {name: Multiplier() for name in _SCALES.values()}
        self._before: dict[int, dict[str, Multiplier]] = {}  # for undoing each open intervention
        self._decisions = start.decisions
        self._clip_base = self._config.clip_norm if self._config.clip_norm != "auto" else None
        self._rate = math.nan  # the loop's own, at the latest step
        self._cap: float | None = start.engine["overrides"]["lr_cap"] if start.engine else None
        self._caps_before: dict[int, float | None] = {}
        self._rate_moved = True
        self._lost_track = False
        # The clip norm of the last step that passed at the loop's rate. Repeats are not checked.
        self._passed: tuple[float | None, ...] | None = None
        if start.engine and not self._config.dry_run:
            self._load(start.step, start.engine["overrides"])
        self._note_lr_scale()

    def _load(self, step: int, stored: dict[str, Any]) -> None:
        scale = Interval.around(stored["lr_scale"])
        if not (earlier := self._lr_scales.get(self._decisions, ANY)).overlaps(scale):
            recorded = f"a resume with the rate scaled by {scale}"
            raise ViolationError(step, recorded, f"{earlier}, from the decisions before it")
        lr = self._in_force["lr_factor"]
        lr.permanent, lr.jump = scale, -Interval.around(stored["cancelled_lr_jump"])
        for change in stored["temporary_lr_scales"]:
            lr.scale(Interval.around(change["factor"]), change["steps"], change["elapsed"])
        for name in ("clip_scale", "dropout_scale", "weight_decay_scale"):
            self._in_force[name].permanent = Interval.around(stored[name])

    def step(self, seen: Observation) -> None:
        if "steer" in seen.facts:
            self._config.follow(seen.facts["steer"])
        get = seen.metrics.get
        used, clip_norm = get("lr"), get("clip_norm")
        rate = get("scheduled_lr", used)
        if self._cap is not None and rate is not None and not self._config.dry_run:
            rate = min(rate, self._cap)
        if rate == used and self._passed == (clip_norm if self._clip_base else None,):
            self._rate = math.nan if rate is None else rate
            return
        if self._lost_track:
            return
        lr = self._in_force["lr_factor"]
        lr.allow_a_step()
        # The rules end a cancelled jump when the loop's rate moves, or one step after.
        moved_before, self._rate_moved = self._rate_moved, rate != self._rate
        if moved_before or self._rate_moved:
            lr.jump = lr.jump.hull(UNCHANGED)
        self._rate = math.nan if rate is None else rate
        if rate and used and min(rate, used) > 1e-300:
            self._require(seen.step, "lr_factor", used / rate, "the loop's rate times")
        if self._clip_base and clip_norm is not None:
            self._require(seen.step, "clip_scale", clip_norm / self._clip_base, "clip_norm times")
        if lr.bounds.overlaps(UNCHANGED) and lr.bounds.high - lr.bounds.low < 1e-9:
            self._passed = None if lr.temporary else (clip_norm if self._clip_base else None,)

    def decision(self, decision: Decision) -> None:
        self._decisions = decision.id
        if decision.acted and not self._lost_track:
            self._passed, self._rate_moved = None, True
            self._caps_before[decision.id] = self._cap
            self._before[decision.id] = copy.deepcopy(self._in_force)
            lr = self._in_force["lr_factor"]
            lr.allow_a_step()  # a validation is judged after its step was counted
            lr.jump = lr.jump.hull(UNCHANGED)
            for place in range(min(len(decision.actions), len(decision.changes))):
                self._apply(decision, place)
            for name in _SCALES.values():
                if (value := decision.effects.get(name)) is not None:
                    self._require(decision.step, name, value, f"{describe(decision)}, with {name}")
        self._note_lr_scale()

    def outcome(self, outcome: Outcome) -> None:
        before = self._before.pop(outcome.decision, None)
        cap = self._caps_before.pop(outcome.decision, None)
        if outcome.restored_step is not None:
            self._cap = cap
            self._passed, self._rate_moved = None, True
            # What was in force before a trial that began before the resume is not recorded here.
            self._lost_track |= before is None
            self._in_force = before or self._in_force
            self._note_lr_scale()

    def _apply(self, decision: Decision, place: int) -> None:
        action, words = decision.actions[place], decision.changes[place]
        if action == "halve_batch":
            self._check_halving(decision, words)
        elif action == "cap_lr":
            self._cap = decision.effects.get("lr_cap")
        elif action == "undo_lr_jump":
            stated = format_1.stated_factor(words) if self._format == 1 else None
            self._in_force["lr_factor"].jump = _A_CUT.within(stated or ANY)
        elif action in _SCALES:
            multiplier = self._in_force[_SCALES[action]]
            multiplier.scale(*self._size_of(decision, place))
            total = format_1.stated_total(words) if self._format == 1 else None
            if total and not multiplier.observe(total):
                raise ViolationError(decision.step, f"'{words}'", f"{multiplier.bounds} times")

    def _size_of(self, decision: Decision, place: int) -> tuple[Interval, int | None]:
        """Bounds on an action's factor, and the steps for which it is held, if not for good."""
        action, words = decision.actions[place], decision.changes[place]
        if decision.detector == OPERATOR:  # its settings are in no policy, so `effects` must tell
            return ANY, format_1.stated_hold(words)
        base = {"scale_lr": self._rate, "scale_clip_norm": self._clip_base}.get(action)
        now = Interval.around(base or 0.0).plus(self._in_force[_SCALES[action]].bounds)
        settings = [policy.settings[place] for policy in self._config.candidates(decision)]
        sizes = [(_bounded(each, now), each.get("give_back")) for each in settings]
        if self._format == 1 and action in ("scale_lr", "scale_clip_norm"):
            stated, hold = format_1.stated_factor(words), format_1.stated_hold(words)
            sizes = [
                (size.within(stated), hold)
                for size, allowed_hold in sizes
                if stated
                and size.overlaps(stated)
                and (hold == allowed_hold or stated == UNCHANGED)
            ]
        if not sizes:
            raise ViolationError(decision.step, f"'{words}'", "a change that its policy gives")
        size = Interval(min(s.low for s, _ in sizes), max(s.high for s, _ in sizes))
        return size, sizes[0][1]

    def _check_halving(self, decision: Decision, words: str) -> None:
        rows = decision.evidence.get("rows")
        if not (isinstance(rows, int) and rows > 1 and decision.evidence.get("can_split")):
            return
        size = decision.effects.get("micro_batch", format_1.stated_micro_batch(words))
        if size != (rows + 1) // 2:
            raise ViolationError(decision.step, f"a micro-batch of {size}", f"half of {rows} rows")

    def _require(self, step: int, name: str, factor: float, what: str) -> None:
        multiplier = self._in_force[name]
        if not multiplier.observe(Interval.around(factor)):
            expected = f"{multiplier.bounds}, from the recorded policies and decisions"
            raise ViolationError(step, f"{what} {factor:.4g}", expected)

    def _note_lr_scale(self) -> None:
        unknown = self._lost_track or self._config.dry_run
        scale = ANY if unknown else self._in_force["lr_factor"].permanent
        self._lr_scales[self._decisions] = scale.hull(self._lr_scales.get(self._decisions, scale))


def _bounded(settings: dict[str, Any], now: Interval) -> Interval:
    """The factors that an action with these settings can apply to a value within `now`."""
    factor = Interval.around(settings["factor"]).high
    least, most = settings.get("min"), settings.get("max")
    if factor < 0:
        size = Interval(factor, factor)
        if least:
            room = Interval.around(least).plus(-now)
            size = Interval(*(min(0.0, max(factor, end)) for end in room))
    elif most:
        room = ANY if isinstance(most, str) else Interval.around(most).plus(-now)
        size = Interval(*(max(0.0, min(factor, end)) for end in room))
    else:
        size = Interval(factor, factor)
    if now.low <= ANY.low / 2:  # bounds do not apply to a value that is zero or not yet known
        size = size.hull(Interval(factor, factor))
    return Interval(ANY.low, size.high) if settings.get("to_proven") else size
