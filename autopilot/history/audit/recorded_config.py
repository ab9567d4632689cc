"""Reads the policies of a start record as plain data, whichever release wrote them."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from autopilot.core.records import Decision, Start

_BOUNDS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "above": (">", operator.gt),
    "at_least": (">=", operator.ge),
    "below": ("<", operator.lt),
    "at_most": ("<=", operator.le),
    "equals": ("=", operator.eq),
}


@dataclass(frozen=True, slots=True)
class RecordedPolicy:
    """One policy. `tests` holds each guard's key with its bounds, such as {"at_least": 3}."""

    index: int
    detectors: list[str]
    tests: list[tuple[str, Any]]
    actions: list[str]
    settings: list[dict[str, Any]]  # one for each action

    def failing_guard(self, values: Mapping[str, Any], complete: bool) -> str | None:
        """The key of a guard that does not hold. Unless `complete`, a missing value may pass."""
        for key, bounds in self.tests:
            if not (_holds(bounds, values[key]) if key in values else not complete):
                return key
        return None


class RecordedConfig:
    """The parts of a start record's config that the audit needs."""

    def __init__(self, start: Start) -> None:
        self.dry_run = bool(start.config.get("dry_run"))
        self.clip_norm = start.config.get("clip_norm")
        steered = (start.engine or {}).get("operator_policies")
        self._load(steered["loaded"] if steered else start.config)
        self._names_its_policy = start.format >= 2

    def follow(self, command: dict[str, Any]) -> bool:
        """Takes over the policies in an operator's command. Returns whether it has any."""
        if policies := command.get("policies"):
            self._load(policies)
        return bool(policies)

    def _load(self, config: dict[str, Any]) -> None:
        self.policies = [_policy(*each) for each in enumerate(config.get("policies", ()))]

    def watches(self, detector: str) -> bool:
        return any(detector in policy.detectors for policy in self.policies)

    def candidates(self, decision: Decision) -> list[RecordedPolicy]:
        """The policies with the decision's detector and actions. Format 2 names the one."""
        return [
            policy
            for policy in self.policies
            if decision.detector in policy.detectors
            and decision.actions == policy.actions
            and (policy.index == decision.policy or not self._names_its_policy)
        ]


def _policy(index: int, data: dict[str, Any]) -> RecordedPolicy:
    tests: list[tuple[str, Any]] = []
    for guard in data.get("if", ()):
        tests += [(str(guard["metric"]), guard)] if "metric" in guard else guard.items()
    steps: list[tuple[str, dict[str, Any]]] = [
        next(iter(do.items())) if isinstance(do, dict) else (do, {}) for do in data["do"]
    ]
    detectors = [when if isinstance(when, str) else _label(when) for when in data["when"]]
    return RecordedPolicy(index, detectors, tests, [s[0] for s in steps], [s[1] for s in steps])


def _label(condition: dict[str, Any]) -> str:
    """The name that a condition's decisions bear. It is part of the journal's format."""
    if condition.get("name"):
        return str(condition["name"])
    label = " and ".join(
        f"{condition.get('metric')} {sign} "
        + (f"{bound:g}" if isinstance(bound, float) else str(bound).lower())
        for key, (sign, _) in _BOUNDS.items()
        if (bound := condition.get(key)) is not None
    )
    label += f" after step {condition['after_step']}" if condition.get("after_step") else ""
    label += " after warm-up" if condition.get("after_warmup") else ""
    patience = condition.get("patience", 1)
    return label + (f" {patience} times in a row" if patience != 1 else "")


def _holds(bounds: dict[str, Any], value: Any) -> bool:
    for key, (_, compare) in _BOUNDS.items():
        bound = bounds.get(key)
        # The journal holds a user's NumPy scalar as its text, which cannot be compared.
        if bound is None or (isinstance(value, str) and not isinstance(bound, str)):
            continue
        if not compare(value if isinstance(value, int | float | str) else math.nan, bound):
            return False
    return True
