"""Checks that each decision is one that the recorded config allows, and that none is missing."""

import math
from typing import Any

from autopilot.core.records import Decision, End, Observation, Outcome, Start
from autopilot.history.audit.base import OPERATOR, Check, ViolationError, describe, stored_progress
from autopilot.history.audit.recorded_config import RecordedConfig
from autopilot.journal.timeline import end_status

_ONLY_REPORT = {"alert", "checkpoint", "diagnose", "load_policies"}
_INTERVENE = {
    *("skip_step", "rollback", "restore_best", "stop", "restart", "halve_batch", "reset_scaler"),
    *("scale_lr", "undo_lr_jump", "scale_clip_norm", "scale_dropout", "scale_weight_decay"),
    "cap_lr",
}
# The engine may act without a policy to keep the weights sound, but never tunes the run so.
_WITHOUT_A_POLICY = {"skip_step", "rollback", "restore_best", "stop", "alert"}


class Policies(Check):
    """A decision's actions are those of a recorded policy whose guards hold, and its flags fit."""

    name = "policies"
    claim = "the actions are those of a recorded policy whose guards hold"

    def start(self, start: Start) -> None:
        self._config, self._format = RecordedConfig(start), start.format
        self._asked: tuple[int, list[str]] | None = None  # the step and actions of a command

    def step(self, seen: Observation) -> None:
        if "steer" in seen.facts:
            command = seen.facts["steer"]
            names = [next(iter(do)) if isinstance(do, dict) else do for do in command["actions"]]
            self._asked = seen.step, ["load_policies"] if self._config.follow(command) else names

    def decision(self, decision: Decision) -> None:
        self._check_flags(decision)
        if decision.detector == OPERATOR and decision.policy is None and self._format >= 2:
            asked, self._asked = self._asked, None
            if asked != (decision.step, decision.actions):
                raise ViolationError(
                    decision.step, describe(decision), "a command that asks for it"
                )
            return
        if self._is_the_engines_own(decision):
            return
        candidates = self._config.candidates(decision)
        if not candidates:
            expected = "the actions of one of that detector's policies"
            raise ViolationError(decision.step, describe(decision), expected)
        # Format 1 has only the evidence, so guards on anything else get the benefit of the doubt.
        values: dict[str, Any] = {"step": decision.step} | decision.guard_inputs | decision.evidence
        failing = [policy.failing_guard(values, self._format >= 2) for policy in candidates]
        if None not in failing:
            key = str(failing[0])
            recorded = f"{describe(decision)}, with {key} {values.get(key, 'missing')}"
            expected = f"a value that passes the guard of policy {candidates[0].index}"
            raise ViolationError(decision.step, recorded, expected)

    def _is_the_engines_own(self, decision: Decision) -> bool:
        actions = decision.actions
        if self._format >= 2:
            return decision.policy is None and bool(actions) and set(actions) <= _WITHOUT_A_POLICY
        if not self._config.watches(decision.detector):
            return False
        if actions == ["skip_step"]:  # for NaN, or while a rollback on trial waits out bad data
            return decision.detector == "nan" or set(decision.evidence) <= {"level", "diagnosis"}
        return actions in (["stop"], ["rollback", "stop"]) and "are spent" in decision.message

    def _check_flags(self, decision: Decision) -> None:
        actions = set(decision.actions)
        expected = {"dry_run": self._config.dry_run}
        if actions <= _ONLY_REPORT or actions & _INTERVENE:  # else a user's action settles it
            expected["intervention"] = bool(actions & _INTERVENE)
        found_no_snapshot = "rollback" in actions and decision.restored_step is None
        if "stop" not in actions and not found_no_snapshot:
            expected["gave_up"] = False
        for flag, value in expected.items():
            if getattr(decision, flag) != value:
                recorded = f"{describe(decision)}, with {flag} {not value}"
                raise ViolationError(decision.step, recorded, f"{flag} {value}")


class NonFiniteSteps(Check):
    """While `nan` has a policy, every step that is not finite is answered."""

    name = "non_finite"
    claim = "no step that is not finite lacks a decision"

    def start(self, start: Start) -> None:
        progress = stored_progress(start)
        over = progress.get("stop_reason") or "nan" in progress.get("muted_detectors", ())
        self._config = RecordedConfig(start)
        self._watching = self._config.watches("nan") and not over
        self._unanswered: int | None = None  # a kill may come between a step and its decision

    def step(self, seen: Observation) -> None:
        if self._unanswered is not None:
            self._fail(self._unanswered)
        get, facts = seen.metrics.get, seen.facts
        if "steer" in facts and self._config.follow(facts["steer"]):
            self._watching = self._config.watches("nan")
        if self._watching and (
            not math.isfinite(get("loss", 0.0))
            or not (math.isfinite(get("grad_norm", 0.0)) or facts.get("overflow"))
            or (facts and facts.get("damaged"))
        ):
            self._unanswered = seen.step

    def decision(self, decision: Decision) -> None:
        self._unanswered = None
        if end_status(decision):  # a dry run goes on, but without the detector that stopped it
            self._watching &= decision.dry_run and decision.detector != "nan"

    def outcome(self, outcome: Outcome) -> None:
        if outcome.restored_step is not None:  # undoing a trial discards the update too
            self._unanswered = None

    def end(self, end: End) -> None:
        if self._unanswered is not None and end.status not in ("failed", "interrupted"):
            self._fail(self._unanswered)

    def _fail(self, step: int) -> None:
        raise ViolationError(step, "a step that is not finite", "a decision about it")
