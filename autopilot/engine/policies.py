"""The detectors that a config's policies put to work, each with its ladder of policies."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

from autopilot.config.model import Config
from autopilot.config.policy import MetricTest, Policy, trigger_name
from autopilot.engine.baseline import Baseline, LossStats, RunStats, Window
from autopilot.engine.detectors.base import ConditionDetector, Detector
from autopilot.engine.registry import DETECTORS, is_built_in
from autopilot.engine.serialization import Stored, copy_state, set_state
from autopilot.engine.snapshot_index import DetectorMemory
from autopilot.records import read_metric

_LOSS_STATS = "(loss)"  # their key in a memory's cache; no detector can have this name
_BASELINE_FIELDS = [field.name for field in fields(Baseline)]
_CONDITION_COOLDOWN = 100  # a condition holds step after step; a cut at each would end learning


class NoPolicy(Enum):
    """Why no policy acts on a finding."""

    COOLING = "the first that matches is in its cooldown"
    SPENT = "all that match have reached their limits"
    UNMATCHED = "no guard holds"


@dataclass(slots=True)
class PolicyUsage(Stored):
    """For each of a detector's policies, how often it has acted and when it may act again."""

    used: list[int]
    ready_at: list[int]


class Ladder:
    """A detector's policies in order, of which the first that may act answers a finding.

    `policies` maps each policy's index in the config to the policy.
    """

    def __init__(self, policies: dict[int, Policy], of_condition: bool) -> None:
        self._policies = policies
        self._cooldowns = [_cooldown(policy, of_condition) for policy in policies.values()]
        self.usage = PolicyUsage([0] * len(policies), [0] * len(policies))

    def choose(
        self, step: int, facts: Mapping[str, Any], metrics: Mapping[str, float]
    ) -> int | NoPolicy:
        """Counts a use of the first policy that may act, and returns its index in the config."""
        reason = NoPolicy.UNMATCHED
        for place, (index, policy) in enumerate(self._policies.items()):
            if not _guards_hold(policy, facts, metrics):
                continue
            if step < self.usage.ready_at[place]:
                return NoPolicy.COOLING
            if policy.limit is not None and self.usage.used[place] >= policy.limit:
                reason = NoPolicy.SPENT
                continue
            self.usage.used[place] += 1
            self.usage.ready_at[place] = step + self._cooldowns[place]
            return index
        return reason

    def metrics_tested(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The values of those metrics that any guard of the ladder reads."""
        names = (
            name
            for policy in self._policies.values()
            for guard in policy.if_
            for name in ([guard.metric] if isinstance(guard, MetricTest) else guard)
        )
        return {name: value for name in names if (value := read_metric(metrics, name)) is not None}

    def renew_limits(self) -> None:
        self.usage.used = [0] * len(self._policies)

    def resume(self, usage: PolicyUsage) -> None:
        """A ladder that has gained or lost a policy since its usage was stored starts afresh."""
        if len(usage.used) == len(usage.ready_at) == len(self._policies):
            self.usage = usage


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


class DetectorSet:
    """Builds the detectors, lists which see each kind of observation, and copies their state."""

    def __init__(self, config: Config, stats: RunStats) -> None:
        self.by_name: dict[str, Detector] = {}
        policies: dict[str, dict[int, Policy]] = defaultdict(dict)
        for index, policy in enumerate(config.policies):
            for trigger in policy.when:
                name = trigger_name(trigger)
                policies[name][index] = policy
                if isinstance(trigger, str):
                    self.by_name[name] = DETECTORS[name](config.settings_for(name), stats)
                else:
                    self.by_name[name] = ConditionDetector(trigger, stats)
        self.ladders = {
            name: Ladder(policies[name], isinstance(detector, ConditionDetector))
            for name, detector in self.by_name.items()
        }
        self.seeing: dict[str, list[Detector]] = defaultdict(list)
        for detector in sorted(self.by_name.values(), key=lambda detector: detector.priority):
            for kind in detector.sees:
                self.seeing[kind].append(detector)
        self.watched_metrics = _watched_metrics(config, self.by_name)
        self._loss_stats = stats.loss_stats
        self._custom = {name for name, d in self.by_name.items() if not is_built_in(type(d))}
        self._new = {name: copy_state(d) for name, d in self.by_name.items() if d.rewinds}

    def switch_off(self, detector: Detector) -> None:
        for kind, detectors in self.seeing.items():
            self.seeing[kind] = [other for other in detectors if other is not detector]

    def move_baseline(self) -> None:
        for name in self.by_name.keys() - self._custom:
            self.by_name[name].move_baseline()

    def start_again(self) -> None:
        """After a deliberate change, the built-in detectors forget what the run was like."""
        set_state(self._loss_stats, vars(LossStats()))
        for name, detector in self.by_name.items():
            if detector.rewinds and name not in self._custom:
                detector.reset()

    def memory(self, everything: bool = False) -> DetectorMemory:
        """A copy of the state that goes back with the weights, or of all of it."""
        loss_stats = copy_state(self._loss_stats)
        baseline = Baseline(*map(loss_stats.pop, _BASELINE_FIELDS))
        memory = DetectorMemory(baseline, {}, {_LOSS_STATS: loss_stats})
        for name, detector in self.by_name.items():
            if everything or detector.rewinds:
                states = memory.custom if name in self._custom else memory.cache
                states[name] = copy_state(detector)
        return memory

    def recall(self, memory: DetectorMemory) -> None:
        """Undoes `memory`. What goes back with the weights, and is not in it, starts afresh."""
        stats = self._loss_stats
        set_state(stats, memory.cache.get(_LOSS_STATS, vars(LossStats())) | vars(memory.baseline))
        stats.windows = tuple(Window(*window) for window in stats.windows)
        for name, detector in self.by_name.items():
            states = memory.custom if name in self._custom else memory.cache
            set_state(detector, states.get(name, self._new.get(name, {})))

    def fits(self, memory: DetectorMemory) -> bool:
        """Whether a stored cache has the attributes that today's built-in classes have."""
        today = self.memory(everything=True).cache
        return _LOSS_STATS in memory.cache and all(
            state.keys() == today[name].keys()
            for name, state in memory.cache.items()
            if name in today
        )


def _watched_metrics(config: Config, detectors: dict[str, Detector]) -> list[str]:
    """The metrics that a decision can depend on, which ranks must therefore share."""
    watched = {config.monitor[0]}
    for detector in detectors.values():
        watched.update(detector.watches())
    for policy in config.policies:
        watched.update(guard.metric for guard in policy.if_ if isinstance(guard, MetricTest))
    return sorted(watched)
