"""Answers a detector's finding with the first of its policies that applies."""

from typing import Any

from autopilot.core.actions.base import Action
from autopilot.core.actions.recovery import Rollback, SkipStep, Stop
from autopilot.core.config.model import Config
from autopilot.core.decider import Decider
from autopilot.core.detectors.base import Detector
from autopilot.core.engine_state import EngineState
from autopilot.core.policy_chain import NoPolicy
from autopilot.core.records import Finding, Observation


class Responder:
    """Picks the actions for each finding, and hands them to the decider."""

    def __init__(self, config: Config, state: EngineState, decider: Decider) -> None:
        self.config = config
        self.findings: list[Finding] = []  # of the latest observation
        self._state, self._decider = state, decider

    def respond(self, detector: Detector, finding: Finding, seen: Observation) -> bool:
        """Completes a finding and has it answered. Returns whether to skip the update."""
        run = self._state.run
        if finding.detector in run.muted:
            return self.config.dry_run  # there, it stands for a stop
        if "rank" in seen.facts:
            finding.evidence.setdefault("rank", seen.facts["rank"])
            finding.message += f" (on rank {seen.facts['rank']})"
        if detector.names_a_mistake:
            run.mistakes += [finding.detector] * (finding.detector not in run.mistakes)
            run.damaging_mistake |= detector.causes_damage(finding)
        elif run.mistakes and (finding.lasting is not None or detector.wants_progress):
            named = " and ".join(run.mistakes)
            finding.advice.insert(0, f"First mend what {named} reported, which may be the cause.")
            finding.evidence.setdefault("known_mistakes", named)
        self.findings.append(finding)
        return self._answer(detector, finding, seen)

    def _answer(self, detector: Detector, finding: Finding, seen: Observation) -> bool:
        """Finds the policy for a finding and has it decided. Returns whether to skip the update."""
        outcomes, decider = self._state.outcomes, self._decider
        if (trial := outcomes.trial) and trial.wants_progress:
            if finding.lasting:  # a bold remedy has done damage, so it is undone at once
                decider.record_outcomes([outcomes.end_trial(trial, "worse", finding.message)], seen)
                return True
            if detector.wants_progress:
                return False
        chain, metrics = (
            self._state.detectors.chains[finding.detector],
            self._state.run.latest_metrics,
        )
        circumstances = self._circumstances(finding, seen)
        inputs = chain.metrics_tested(metrics) | circumstances
        choice = chain.choose(seen.step, circumstances | finding.evidence, metrics)
        if isinstance(choice, int):
            policy = self.config.policies[choice]
            return decider.decide(detector, finding, seen, policy.do, policy.trial, choice, inputs)
        actions: tuple[Action, ...]
        if detector.fatal and choice is NoPolicy.SPENT:
            finding.message += ", and its policies are spent"
            actions = (Stop(),) if seen.kind == "oom" else (Rollback(), Stop())
        elif detector.blocks_update and seen.kind == "step":
            actions = (SkipStep(),)
        else:
            return False
        return decider.decide(detector, finding, seen, actions, guard_inputs=inputs)

    def _circumstances(self, finding: Finding, seen: Observation) -> dict[str, Any]:
        """What any guard can test besides the finding's evidence and the metrics."""
        stats, relapses = self._state.stats, self._state.run.relapses(seen.step)
        jump = stats.lr.jump_behind(finding.onset or seen.step, relapses > 0)
        losses = stats.loss_stats
        # Before the loss has fallen, a jump may be the end of a warm-up from a useless rate.
        rate_worked = losses.learned or losses.best < 0.9 * losses.start
        return {
            "step": seen.step,
            "learned": losses.learned,
            "relapses": relapses,
            "mistake": self._state.run.damaging_mistake,
            "lr_jump": jump / self._state.overrides.cancelled_lr_jump if rate_worked else 1.0,
        }
