"""Reads the numbers out of a format-1 decision's `changes`, the only place where it has them.

Only release 0.1.0 wrote that format, so the wording here is fixed for good.
"""

import re

from autopilot.core.records import Decision
from autopilot.history.audit.multiplier import ANY, UNCHANGED, Interval

_ROUNDING = 0.011  # of a ratio of two numbers that have three digits each
_NUMBER = r"(\d[\d.]*(?:e[+-]\d+)?|inf)"


def restored_step(decision: Decision) -> int | None:
    step = None
    for action, words in zip(decision.actions, decision.changes, strict=False):
        if action in ("rollback", "restore_best") and (found := re.search(r"step (\d+)", words)):
            step = int(found[1])
    return step


def stated_factor(words: str) -> Interval | None:
    """The factor in the words of `scale_lr`, `scale_clip_norm` or `undo_lr_jump`."""
    if re.fullmatch("left the .* at its bound|found the rate back at its level", words):
        return UNCHANGED
    if found := re.search(f" from {_NUMBER} to {_NUMBER}", words):
        before, after = float(found[1]), float(found[2])
        return Interval.around(after / before, _ROUNDING) if before else ANY
    if found := re.search(f" by (?:a factor of )?{_NUMBER}", words):
        return Interval.around(float(found[1]), _ROUNDING)
    if found := re.match(f"cancelled the {_NUMBER}-fold jump", words):
        return -Interval.around(float(found[1]), _ROUNDING)
    return None


def stated_total(words: str) -> Interval | None:
    """The multiplier in force, in the words of `scale_dropout` or `scale_weight_decay`."""
    found = re.search(f" to {_NUMBER} times", words)
    return Interval.around(float(found[1]), _ROUNDING) if found else None


def stated_hold(words: str) -> int | None:
    """The `give_back` in the words of `scale_lr`."""
    found = re.search(r" for (\d+) healthy steps", words)
    return int(found[1]) if found else None


def stated_micro_batch(words: str) -> int | None:
    found = re.search(r" to (\d+) rows", words)
    return int(found[1]) if found else None
