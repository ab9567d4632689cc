"""The policies of one detector, in order, and the choice of the one that answers a finding."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from autopilot.config.conditions import MetricTest
from autopilot.config.policy import Policy
from autopilot.engine.stored_state import StoredPolicyUsage
from autopilot.records import read_metric

_CONDITION_COOLDOWN = 100  # a condition holds step after step; a cut at each would end learning


class NoPolicy(Enum):
    """Why no policy acts on a finding."""

    COOLING = "the first that matches is in its cooldown"
    SPENT = "all that match have reached their limits"
    UNMATCHED = "no guard holds"


class PolicyChain:
    """A detector's policies, with how often each has acted. The docs call this a ladder.

    `policies` maps each policy's index in the config to the policy.
    """

    def __init__(self, policies: dict[int, Policy], of_condition: bool) -> None:
        self._policies = policies
        self._cooldowns = [_cooldown(policy, of_condition) for policy in policies.values()]
        self._used = [0] * len(policies)
        self._ready_at = [0] * len(policies)

    def choose(
        self, step: int, facts: Mapping[str, Any], metrics: Mapping[str, float]
    ) -> int | NoPolicy:
        """Counts a use of the first policy that may act, and returns its index in the config."""
        reason = NoPolicy.UNMATCHED
        for place, (index, policy) in enumerate(self._policies.items()):
            if not _guards_hold(policy, facts, metrics):
                continue
            if step < self._ready_at[place]:
                return NoPolicy.COOLING
            if policy.limit is not None and self._used[place] >= policy.limit:
                reason = NoPolicy.SPENT
                continue
            self._used[place] += 1
            self._ready_at[place] = step + self._cooldowns[place]
            return index
        return reason

    def metrics_tested(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The values of those metrics that any guard of the chain reads."""
        names = (
            name
            for policy in self._policies.values()
            for guard in policy.if_
            for name in ([guard.metric] if isinstance(guard, MetricTest) else guard)
        )
        return {name: value for name in names if (value := read_metric(metrics, name)) is not None}

    def renew_limits(self) -> None:
        self._used = [0] * len(self._policies)

    def store(self) -> StoredPolicyUsage:
        return StoredPolicyUsage(used=self._used, ready_at=self._ready_at)

    def load(self, stored: StoredPolicyUsage) -> None:
        """A chain that has gained or lost a policy since it was stored starts afresh."""
        if len(stored.used) == len(stored.ready_at) == len(self._policies):
            self._used, self._ready_at = list(stored.used), list(stored.ready_at)


def _cooldown(policy: Policy, of_condition: bool) -> int:
    if policy.cooldown is not None:
        return policy.cooldown
    skips = any(action.name == "skip_step" for action in policy.do)
    return _CONDITION_COOLDOWN if of_condition and not skips else 0


def _guards_hold(policy: Policy, facts: Mapping[str, Any], metrics: Mapping[str, float]) -> bool:
    return all(
        guard.holds(read_metric(metrics, guard.metric))
        if isinstance(guard, MetricTest)
        else all(test.holds(facts.get(key, metrics.get(key))) for key, test in guard.items())
        for guard in policy.if_
    )
