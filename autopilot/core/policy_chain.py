"""Picks the policy that answers a finding."""

from collections.abc import Mapping
from typing import Any, Literal

from autopilot.core.config.conditions import MetricTest
from autopilot.core.config.policy import Policy
from autopilot.core.detectors.condition import read_metric
from autopilot.core.stateful import Stateful

_CONDITION_COOLDOWN = 100  # a condition holds step after step; a cut at each would end learning


class PolicyChain(Stateful):
    constants = ("policies", "cooldowns")

    def __init__(self, policies: list[Policy], of_condition: bool) -> None:
        self.policies = policies
        self.cooldowns = [_cooldown(policy, of_condition) for policy in policies]
        self.used = [0] * len(policies)
        self.ready_at = [0] * len(policies)

    def climb(
        self, step: int, facts: Mapping[str, Any], metrics: Mapping[str, float]
    ) -> Policy | Literal["cooling", "spent", "unmatched"]:
        """The policy that acts now, or why none does. A cooling rung holds up those below it."""
        spent = False
        for rung, policy in enumerate(self.policies):
            if not _guard_holds(policy, facts, metrics):
                continue
            if step < self.ready_at[rung]:
                return "cooling"
            if policy.limit is not None and self.used[rung] >= policy.limit:
                spent = True
                continue
            self.used[rung] += 1
            self.ready_at[rung] = step + self.cooldowns[rung]
            return policy
        return "spent" if spent else "unmatched"

    def renew(self) -> None:
        self.used = [0] * len(self.policies)


def _cooldown(policy: Policy, of_condition: bool) -> int:
    if policy.cooldown is not None:
        return policy.cooldown
    skips = any(action.name == "skip_step" for action in policy.do)
    return _CONDITION_COOLDOWN if of_condition and not skips else 0


def _guard_holds(policy: Policy, facts: Mapping[str, Any], metrics: Mapping[str, float]) -> bool:
    return all(
        guard.holds(read_metric(metrics, guard.metric))
        if isinstance(guard, MetricTest)
        else all(test.holds(facts.get(key, metrics.get(key))) for key, test in guard.items())
        for guard in policy.if_
    )
