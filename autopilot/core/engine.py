"""Observations in, decisions out. Live runs, replays, scans and all ranks run this same code."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from autopilot.core.actions.base import Action, ActionContext
from autopilot.core.actions.recovery import Rollback, SkipStep, Stop
from autopilot.core.commands import Ruling
from autopilot.core.config.model import Config
from autopilot.core.config.policy import Policy, Trial
from autopilot.core.detector_set import DetectorSet
from autopilot.core.detectors.base import Detector
from autopilot.core.outcome_tracker import OutcomeTracker
from autopilot.core.outcomes import PendingOutcome
from autopilot.core.overrides import Overrides
from autopilot.core.records import Decision, Finding, Observation, Outcome, Verdict
from autopilot.core.run_state import RunState
from autopilot.core.snapshot_index import SnapshotEntry, SnapshotIndex
from autopilot.core.stateful import storable


class Engine:
    """`config` is resolved: its policies are all that are in force."""

    def __init__(self, config: Config, setup: dict[str, Any]) -> None:
        self.config = config
        self.panel = DetectorSet(config, setup)
        self.overrides = Overrides(config.clip_norm)
        self.standing = RunState()
        self.ledger = SnapshotIndex(config.snapshots.keep, config.snapshots.trust_after)
        self.review = OutcomeTracker(self.panel, self._undo)
        self.findings: list[Finding] = []  # of the latest observation
        self._monitor = config.settings_for("overfitting")
        if setup.get("snapshot"):
            self.ledger.add(0, 0, self.panel.remember())

    def lr_factor(self, rate: float) -> float:
        """What to multiply by in the coming update, for which the loop has set `rate`."""
        if self.overrides.undone_jump > 1 and self.panel.schedule.ends_jump(rate):
            return self.overrides.lr_factor * self.overrides.undone_jump
        return self.overrides.lr_factor

    def observe(self, seen: Observation) -> list[Ruling]:
        standing = self.standing
        rulings: list[Ruling] = []
        if self.findings:
            self.findings = []
        if standing.stop_reason is not None or seen.kind == "aside":
            return rulings
        standing.latest.update(seen.metrics)
        if seen.kind == "step":
            self._observe_step(seen, rulings)
            return rulings
        if seen.kind == "failed":
            return self.review.action_failed(seen)
        if seen.kind == "eval" and not seen.facts.get("damaged"):
            value = seen.metrics.get(self._monitor.monitor, math.nan)
            standing.note_validation(seen.step, value, self._monitor.sign)
        self._consult(self.panel.seeing.get(seen.kind, ()), seen, rulings)
        return rulings

    def finish(self, step: int, time: float) -> list[Ruling]:
        return self.review.finish(Observation("aside", step, time, {}))

    def _observe_step(self, seen: Observation, rulings: list[Ruling]) -> None:
        standing, panel, overrides, facts = self.standing, self.panel, self.overrides, seen.facts
        panel.schedule.add(seen)
        if overrides.undone_jump != panel.schedule.jump:  # that jump is over
            overrides.undone_jump = 1.0
        memory = panel.remember() if facts and facts.get("snapshot") else None
        withheld = self._consult(panel.seeing["step"], seen, rulings)
        if not withheld and self.review.watches and (trial := self.review.doubted()):
            withheld = self._wait_out(trial, seen, rulings)
        if not withheld and panel.loss_stats.add(seen):
            withheld = self._consult(panel.seeing["block"], seen, rulings)
        if not withheld and facts and "sampled" in facts:
            withheld = self._consult(panel.seeing["sample"], seen, rulings)
        if self.review.watches:
            rulings += self.review.follow(seen, withheld)
        if withheld or panel.suspicious():
            return
        standing.healthy += 1
        if overrides.loans:
            overrides.repay()
        if overrides.auto_clip:
            overrides.follow(seen.metrics.get("grad_norm", math.nan))
        if standing.healthy - standing.last_fault == self.config.renew_after:
            for ladder in panel.ladders.values():
                ladder.renew()
        if memory is not None and not rulings:
            self.ledger.add(seen.step - 1, standing.healthy, memory)

    def _consult(
        self, detectors: Sequence[Detector], seen: Observation, rulings: list[Ruling]
    ) -> bool:
        """True where the update in hand is withheld."""
        answered = False
        for detector in detectors:
            try:
                finding = detector.check(seen)
            except Exception as error:  # a faulty detector must not end the run
                self.panel.dismiss(detector, error)
                continue
            if finding is None:
                continue
            if "rank" in seen.facts:
                finding.evidence["rank"] = seen.facts["rank"]
                finding.message += f" (on rank {seen.facts['rank']})"
            if finding.detector in self.standing.muted:
                answered = True
                continue
            self.findings.append(finding)
            if not answered and self._answer(detector, finding, seen, rulings):
                if not self.config.dry_run:
                    return True
                answered = True  # the update goes ahead, so the other detectors must see it
        return False

    def _answer(
        self, detector: Detector, finding: Finding, seen: Observation, rulings: list[Ruling]
    ) -> bool:
        settled = self.review.claims(detector, finding, seen)
        if settled is not None:
            rulings += settled
            return bool(settled)
        relapses = self.standing.relapses(seen.step)
        jump = self.panel.schedule.jump_behind(finding.onset or seen.step, relapses > 0)
        blameable = self.panel.context.rate_was_working
        circumstances = {
            "step": seen.step,
            "learned": self.panel.loss_stats.learned,
            "relapses": relapses,
            "lr_jump": jump / self.overrides.undone_jump if blameable else 1.0,
        }
        choice = self.panel.ladders[finding.detector].climb(
            seen.step, circumstances | finding.evidence, self.standing.latest
        )
        if isinstance(choice, Policy):
            return self._decide(detector, finding, seen, choice.do, choice.trial, rulings)
        actions: tuple[Action, ...]
        if detector.fatal and choice == "spent":
            finding.message += ", and its policies are spent"
            actions = (Stop(),) if seen.kind == "oom" else (Rollback(), Stop())
        elif finding.detector == "nan" and seen.kind == "step":
            actions = (SkipStep(),)  # whatever the ladder is waiting for, NaN is never applied
        else:
            return False
        return self._decide(detector, finding, seen, actions, None, rulings)

    def _decide(
        self,
        detector: Detector,
        finding: Finding,
        seen: Observation,
        actions: tuple[Action, ...],
        trial: Trial | None,
        rulings: list[Ruling],
    ) -> bool:
        standing = self.standing
        standing.decisions += 1
        decision = Decision(
            standing.decisions,
            seen.step,
            finding.detector,
            [action.name for action in actions],
            finding.message,
            dict(finding.evidence),
            finding.advice,
            time=seen.time,
            intervention=any(action.intervenes for action in actions),
            dry_run=self.config.dry_run,
        )
        steps = trial.steps if trial else None
        watch = PendingOutcome.begin(
            decision, seen, self.panel.loss_stats, detector.wants_progress, steps
        )
        if trial and not seen.facts.get("damaged"):  # there is no going back to that
            watch.undo = self._before_trial(seen)
        context = self.panel.context
        turn = ActionContext(
            decision, seen, self.overrides, context, standing.best, lambda: self._rewind(finding)
        )
        turn.withhold = finding.detector == "nan"
        for action in actions:
            if not decision.gave_up:  # with nothing to go back to, the rest would be moot
                decision.changes.append(action.plan(turn))
        decision.gave_up = turn.stop and (decision.gave_up or detector.fatal)
        if decision.dry_run:
            standing.muted += [finding.detector] * turn.stop
            rulings.append(Ruling(decision))
            return turn.withhold
        if decision.restored_step is not None:
            watch.rolled_back, watch.discarded = True, seen.step - decision.restored_step
            watch.proven_rate = self.panel.loss_stats.proven_rate
        if decision.intervention:
            standing.last_fault = standing.healthy
            rulings += self.review.make_way(watch, seen, finding.message)
        rulings.append(Ruling(decision, actions, turn.withhold, trial=bool(watch.undo)))
        if turn.stop:
            rulings += self._stop(decision, seen)
        elif decision.intervention:
            self.review.watches.append(watch)
        return turn.withhold

    def _wait_out(self, trial: PendingOutcome, seen: Observation, rulings: list[Ruling]) -> bool:
        """Good weights do badly on this batch too. Bad data ends; a changed loss does not."""
        if seen.step >= trial.until or not self.panel.loss_stats.blocks:
            rulings.append(self.review.give_in(trial, seen))
            return True
        self.panel.recall(self.ledger.entries[-1].memory)
        message = "the restored weights do as badly on this batch"
        advice = ["Look at the data from here on, and at whether the loss has changed."]
        finding = Finding(trial.detector, seen.step, message, {"level": trial.normal}, advice)
        detector = self.panel.detectors[trial.detector]
        return self._decide(detector, finding, seen, (SkipStep(),), None, rulings)

    def _stop(self, decision: Decision, seen: Observation) -> list[Ruling]:
        self.standing.stop_reason = f"{decision.detector} at step {seen.step}: {decision.message}"
        self.standing.gave_up = decision.gave_up
        saved = decision.restored_step is not None and not decision.gave_up
        verdict: Verdict = "recovered" if saved else "no_effect"
        words = " and ".join(decision.changes)
        outcome = Outcome(decision.id, seen.step, verdict, words, time=seen.time)
        return [*self.review.finish(seen), Ruling(outcome)]

    def _rewind(self, finding: Finding) -> int | None:
        # Trouble cannot be older than the last rollback, whatever a detector's window spans.
        onset = max(finding.onset or finding.step, self.standing.rollback_step)
        relapses = self.standing.relapses(finding.step)
        # Bad batches that come again cast no doubt on the weights that were restored.
        damage = finding.evidence.get("lasting", True)
        further = self.standing.note_rollback(finding.step) and damage
        if self.panel.schedule.jump_behind(onset, further) > 1:  # then it began with that leap
            onset, further = self.panel.schedule.jump_step, False
        entry = self.ledger.target(onset, self.standing.healthy, relapses if further else 0)
        if entry is None:
            return None
        if not self.config.dry_run:
            self.ledger.forget_after(entry.step)
            self.panel.recall(entry.memory)
        return entry.step

    def _before_trial(self, seen: Observation) -> dict[str, Any]:
        return {
            "step": seen.step - (seen.kind != "eval"),
            "panel": self.panel.remember(),
            "controls": self.overrides.remember(),
            "rollbacks": self.standing.relapses(seen.step),
        }

    def _undo(self, before: dict[str, Any]) -> None:
        self.ledger.forget_after(before["step"])
        self.panel.recall(before["panel"])
        # Memory has not grown back meanwhile.
        self.overrides.recall(before["controls"] | {"micro_batch": self.overrides.micro_batch})
        self.standing.rollbacks = before["rollbacks"]

    def rebase(self, snapshots: list[int], trial_kept: bool, best_kept: bool) -> None:
        """After a resume: forgets the states that did not come through it."""
        known = {entry.step: entry for entry in self.ledger.entries}
        self.ledger.entries = [
            known.get(step) or SnapshotEntry(step, 0, self.panel.remember()) for step in snapshots
        ]
        if not trial_kept and (trial := self.review.trial):
            trial.undo = None
        if not best_kept:
            self.standing.best_step, self.standing.best_value = None, math.nan

    def state_dict(self) -> dict[str, Any]:
        """JSON-able, apart from non-finite numbers."""
        watches = [asdict(watch) for watch in self.review.watches]
        for watch in watches:
            if watch["undo"]:
                watch["undo"]["panel"] = _storable_parts(watch["undo"]["panel"])
        return {
            "panel": _storable_parts(self.panel.remember(everything=True)),
            "controls": storable(self.overrides.remember()),
            "standing": storable(self.standing.remember()),
            "ledger": [
                [entry.step, entry.trusted_at, _storable_parts(entry.memory)]
                for entry in self.ledger.entries
            ],
            "watches": watches,
            "clip_norm": self.config.clip_norm,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.panel.recall(state["panel"])
        self.standing.recall(state["standing"])
        overrides = dict(state["controls"])
        if state["clip_norm"] != self.config.clip_norm:  # the user has set a new one
            for name in ("auto_clip", "clip_base", "clip_scale"):
                del overrides[name]
        self.overrides.recall(overrides)
        self.ledger.entries = [SnapshotEntry(*entry) for entry in state["ledger"]]
        self.review.watches = [
            PendingOutcome(**{**watch, "losses": list(watch["losses"])})
            for watch in state["watches"]
        ]


def _storable_parts(parts: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: storable(state) for name, state in parts.items()}
