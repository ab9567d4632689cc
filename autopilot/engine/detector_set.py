"""The detectors that a config puts to work, each with its policies and its stored state."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from autopilot.config.conditions import MetricTest
from autopilot.config.model import Config
from autopilot.config.policy import Policy, trigger_name
from autopilot.engine.baseline import Window
from autopilot.engine.detectors.base import Detector, RunStats
from autopilot.engine.detectors.condition import ConditionDetector
from autopilot.engine.policy_chain import PolicyChain
from autopilot.engine.registry import DETECTORS, is_built_in
from autopilot.engine.snapshots import DetectorMemory
from autopilot.engine.stateful import Stateful, copy_state, decode, encode_state, set_state
from autopilot.engine.stored_state import StoredDetectors

_LOSS_STATS = "(loss)"  # no detector can have this name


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
        self.chains = {
            name: PolicyChain(policies[name], isinstance(detector, ConditionDetector))
            for name, detector in self.by_name.items()
        }
        self.seeing: dict[str, list[Detector]] = defaultdict(list)
        for detector in sorted(self.by_name.values(), key=lambda detector: detector.priority):
            for kind in detector.sees:
                self.seeing[kind].append(detector)
        self.watched_metrics = _watched_metrics(config, self.by_name)
        self._loss_stats = stats.loss_stats
        shared: dict[str, Stateful] = {_LOSS_STATS: stats.loss_stats}
        self._parts: dict[str, Stateful] = shared | self.by_name
        self._rewinding = [*shared, *(name for name, d in self.by_name.items() if d.rewinds)]
        self._custom = {name for name, d in self.by_name.items() if not is_built_in(type(d))}

    def switch_off(self, detector: Detector) -> None:
        for kind, detectors in self.seeing.items():
            self.seeing[kind] = [other for other in detectors if other is not detector]

    def move_baseline(self) -> None:
        for name in self.by_name.keys() - self._custom:
            self.by_name[name].move_baseline()

    def start_again(self) -> None:
        """After a deliberate change, the built-in detectors forget what the run was like."""
        self._loss_stats.reset()
        for name, detector in self.by_name.items():
            if detector.rewinds and name not in self._custom:
                detector.reset()

    def memory(self, everything: bool = False) -> DetectorMemory:
        """A copy of the state that goes back with the weights, or of all of it."""
        names = self._parts if everything else self._rewinding
        return {name: copy_state(self._parts[name]) for name in names}

    def recall(self, memory: DetectorMemory) -> None:
        for name, state in memory.items():
            set_state(self._parts[name], state)
        self._loss_stats.windows = tuple(Window(*window) for window in self._loss_stats.windows)

    def store(self, memory: DetectorMemory, warn: Callable[[str], None]) -> StoredDetectors:
        """`warn` is told of each attribute that has no stored form."""

        def left_out(detector: str, attribute: str, kind: str) -> None:
            warn(
                f"the detector {detector} will not get its attribute '{attribute}' back after a "
                f"resume: a {kind} cannot be stored, so use numbers, strings and containers"
            )

        encoded = {
            name: encode_state(state, partial(left_out, name)) for name, state in memory.items()
        }
        return StoredDetectors(
            baseline=self._loss_stats.store_baseline(memory[_LOSS_STATS]),
            custom={name: state for name, state in encoded.items() if name in self._custom},
            cache={name: state for name, state in encoded.items() if name not in self._custom},
        )

    def fits(self, cache: dict[str, dict[str, Any]]) -> bool:
        """Whether a stored cache has the attributes that today's built-in classes have."""
        return _LOSS_STATS in cache and all(
            state.keys() == copy_state(self._parts[name]).keys()
            for name, state in cache.items()
            if name in self._parts and name not in self._custom
        )

    def read(self, stored: StoredDetectors, with_cache: bool) -> DetectorMemory:
        """Undoes `store`. It must come before any `recall`, since new state fills the gaps."""
        memory = self.memory()
        memory[_LOSS_STATS] |= self._loss_stats.read_baseline(stored.baseline)
        for name in self._parts:
            states = stored.custom if name in self._custom else stored.cache if with_cache else {}
            if name in states:
                memory[name] = decode(states[name])
        return memory


def _watched_metrics(config: Config, detectors: dict[str, Detector]) -> list[str]:
    """The metrics that a decision can depend on, which ranks must therefore share."""
    watched = {config.monitor[0]}
    for detector in detectors.values():
        watched.update(detector.watches())
    for policy in config.policies:
        watched.update(guard.metric for guard in policy.if_ if isinstance(guard, MetricTest))
    return sorted(watched)
