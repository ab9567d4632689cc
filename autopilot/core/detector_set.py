"""The detectors that a config puts to work, each with its ladder."""

from collections import defaultdict
from typing import Any

from autopilot.core.config.conditions import MetricTest
from autopilot.core.config.model import Config
from autopilot.core.config.policy import Policy, trigger_name
from autopilot.core.detectors.base import Detector, RunStats
from autopilot.core.detectors.condition import ConditionDetector
from autopilot.core.loss_stats import LossStats
from autopilot.core.lr_tracker import LrTracker
from autopilot.core.policy_chain import PolicyChain
from autopilot.core.registry import DETECTORS
from autopilot.core.stateful import Stateful


class DetectorSet:
    def __init__(self, config: Config, setup: dict[str, Any]) -> None:
        self.loss_stats = LossStats(setup)
        self.schedule = LrTracker()
        self.failures: list[str] = []
        self.context = context = RunStats(self.loss_stats, self.schedule)
        self.detectors: dict[str, Detector] = {}
        policies: dict[str, list[Policy]] = defaultdict(list)
        for policy in config.policies:
            for trigger in policy.when:
                name = trigger_name(trigger)
                policies[name].append(policy)
                if isinstance(trigger, str):
                    self.detectors[name] = DETECTORS[name](config.settings_for(name), context)
                else:
                    self.detectors[name] = ConditionDetector(trigger, context)
        self.ladders = {
            name: PolicyChain(policies[name], isinstance(detector, ConditionDetector))
            for name, detector in self.detectors.items()
        }
        self.seeing: dict[str, list[Detector]] = {"step": [], "block": [], "sample": []}
        for detector in sorted(self.detectors.values(), key=lambda detector: detector.priority):
            for kind in detector.sees:
                self.seeing.setdefault(kind, []).append(detector)

        # The user's metrics that a decision can depend on.
        watched = {config.settings_for("overfitting").monitor}
        for detector in self.detectors.values():
            watched.update(detector.watches())
        for policy in config.policies:
            watched.update(guard.metric for guard in policy.if_ if isinstance(guard, MetricTest))
        self.watched = sorted(watched)

        self._rewinding: dict[str, Stateful] = {
            "takeoff": self.loss_stats.startup,
            "trend": self.loss_stats,
        }
        self._all: dict[str, Stateful] = self._rewinding | {"schedule": self.schedule}
        for name, detector in self.detectors.items():
            self._all[f"detector:{name}"] = detector
            # The count is in the key so that a ladder edited before a resume starts afresh.
            self._all[f"ladder:{name}:{len(policies[name])}"] = self.ladders[name]
            if detector.rewinds:
                self._rewinding[f"detector:{name}"] = detector

    def dismiss(self, detector: Detector, error: Exception) -> None:
        for kind, detectors in self.seeing.items():
            self.seeing[kind] = [other for other in detectors if other is not detector]
        self.failures.append(
            f"the detector {detector.name} failed ({type(error).__name__}: {error}) and is now off"
        )

    def suspicious(self) -> bool:
        for detector in self.seeing["step"]:  # noqa: SIM110 (a generator costs more, at each step)
            if detector.suspicious:
                return True
        return False

    def remember(self, everything: bool = False) -> dict[str, dict[str, Any]]:
        """What goes back with the weights, or all that must survive a restart."""
        parts = self._all if everything else self._rewinding
        return {name: part.remember() for name, part in parts.items()}

    def recall(self, memory: dict[str, dict[str, Any]]) -> None:
        for name, state in memory.items():
            if name in self._all:
                self._all[name].recall(state)
