"""Observations in, decisions out. Live runs, replays, scans and all ranks run this same code."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from autopilot.core.actions.base import Action, Turn
from autopilot.core.actions.course import Rollback, SkipStep, Stop
from autopilot.core.config.model import Config
from autopilot.core.config.policy import Policy
from autopilot.core.controls import Controls
from autopilot.core.detectors.base import Detector
from autopilot.core.ledger import Entry, Ledger
from autopilot.core.memory import Remembers, storable
from autopilot.core.outcomes import WATCH_STEPS, Watch
from autopilot.core.panel import Panel
from autopilot.core.records import Decision, Finding, Observation, Outcome, Verdict
from autopilot.core.trend import moments

_RELAPSE_STEPS = 300  # long enough for a cut rate to have been given back


@dataclass(slots=True)
class Ruling:
    """A decision or an outcome, with what a live run has to do about it."""

    record: Decision | Outcome
    actions: tuple[Action, ...] = ()
    withhold: bool = False  # do not apply the update in hand
    trial: bool = False  # keep the present state first; an `Outcome.restored_step` asks for it


class Standing(Remembers):
    """Where the run stands. A rollback does not change it."""

    def __init__(self) -> None:
        self.decisions = 0
        self.healthy = 0  # steps without a fault or a suspicion
        self.last_fault = 0  # `healthy` at the latest intervention
        self.rollbacks = 0  # in the present series
        self.rollback_step = 0
        self.rollback_healthy = 0
        self.best_step: int | None = None
        self.best_value = math.nan
        self.stop_reason: str | None = None
        self.gave_up = False
        self.muted: list[str] = []  # detectors that would have ended a dry run
        self.latest: dict[str, float] = {}  # the metrics that guards read


class Engine:
    """`config` is resolved: its policies are all that are in force."""

    def __init__(self, config: Config, setup: dict[str, Any]) -> None:
        self.config = config
        self.panel = Panel(config, setup)
        self.controls = Controls(config.clip_norm)
        self.standing = Standing()
        self.ledger = Ledger(config.snapshots.keep, config.snapshots.trust_after)
        self.findings: list[Finding] = []  # of the latest observation
        self._watches: list[Watch] = []
        self._monitor = config.settings_for("overfitting")
        if setup.get("snapshot"):
            self.ledger.add(0, 0, self.panel.remember())

    @property
    def in_trial(self) -> bool:
        return any(watch.undo for watch in self._watches)

    def lr_factor(self, rate: float) -> float:
        """What to multiply by in the coming update, for which the loop has set `rate`."""
        if self.controls.undone_jump > 1 and self.panel.schedule.ends_jump(rate):
            return self.controls.lr_factor * self.controls.undone_jump
        return self.controls.lr_factor

    def observe(self, seen: Observation) -> list[Ruling]:
        standing, panel = self.standing, self.panel
        rulings: list[Ruling] = []
        if self.findings:
            self.findings = []
        if standing.stop_reason is not None or seen.kind == "aside":
            return rulings
        if seen.kind == "failed":
            return self._action_failed(seen)
        standing.latest.update(seen.metrics)
        if seen.kind != "step":
            if seen.kind == "eval":
                self._note_best(seen)
            self._consult(panel.seeing.get(seen.kind, ()), seen, rulings)
            return rulings

        rate = seen.metrics.get("scheduled_lr", seen.metrics.get("lr"))
        if rate is not None:
            panel.schedule.add(seen.step, rate)
            self.controls.undone_jump = min(self.controls.undone_jump, panel.schedule.jump)
        memory = panel.remember() if seen.facts and seen.facts.get("snapshot") else None
        withheld = self._consult(panel.seeing["step"], seen, rulings)
        if not withheld and panel.trend.add(seen):
            withheld = self._consult(panel.seeing["block"], seen, rulings)
        if not withheld and seen.facts and "sampled" in seen.facts:
            withheld = self._consult(panel.seeing["sample"], seen, rulings)
        if self._watches:
            self._follow_watches(seen, withheld, rulings)
        if not withheld and not panel.suspicious():
            self._count_healthy(seen)
            if memory is not None and not rulings:
                self.ledger.add(seen.step - 1, standing.healthy, memory)
        return rulings

    def finish(self, step: int, time: float) -> list[Ruling]:
        """Verdicts on what the end of the run cut short, where there is something to go on."""
        last = Observation("aside", step, time, {})
        judged = [watch for watch in self._watches if watch.steps]
        return [self._close(watch, last, *watch.verdict(), undo=False) for watch in judged]

    def _count_healthy(self, seen: Observation) -> None:
        standing, controls = self.standing, self.controls
        standing.healthy += 1
        if controls.loans:
            controls.repay()
        if controls.auto_clip:
            controls.follow(seen.metrics.get("grad_norm", math.nan))
        if standing.healthy - standing.last_fault == self.config.renew_after:
            for ladder in self.panel.ladders.values():
                ladder.renew()

    def _note_best(self, seen: Observation) -> None:
        value = seen.metrics.get(self._monitor.monitor, math.nan)
        sign, standing = self._monitor.sign, self.standing
        usable = math.isfinite(value) and not seen.facts.get("damaged")
        if usable and not sign * value >= sign * standing.best_value:
            standing.best_step, standing.best_value = seen.step, value

    def _consult(self, detectors: Any, seen: Observation, rulings: list[Ruling]) -> bool:
        """True where the update in hand is withheld."""
        answered = False
        for detector in detectors:
            finding = detector.check(seen)
            if finding is None:
                continue
            if "rank" in seen.facts:
                finding.evidence["rank"] = seen.facts["rank"]
                finding.message += f" (on rank {seen.facts['rank']})"
            self.findings.append(finding)
            if not answered and self._answer(detector, finding, seen, rulings):
                if not self.config.dry_run:
                    return True
                answered = True  # the update goes ahead, so the other detectors must see it
        return False

    def _answer(
        self, detector: Detector, finding: Finding, seen: Observation, rulings: list[Ruling]
    ) -> bool:
        standing = self.standing
        if finding.detector in standing.muted:
            return True
        for watch in self._watches[:]:
            if watch.undo and self._settles_trial(watch, detector, finding, seen, rulings):
                return bool(rulings) and rulings[-1].withhold
        if seen.step - standing.rollback_step > _RELAPSE_STEPS:
            standing.rollbacks = 0
        circumstances = {
            "step": seen.step,
            "learned": self.panel.trend.learned,
            "relapses": standing.rollbacks,
            "lr_jump": self.panel.schedule.recent_jump / self.controls.undone_jump,
        }
        choice = self.panel.ladders[finding.detector].climb(
            seen.step, circumstances | finding.evidence, standing.latest
        )
        actions: tuple[Action, ...] = ()
        if isinstance(choice, Policy):
            actions = choice.do
        elif detector.fatal and choice == "spent":
            finding.message += ", and its policies are spent"
            actions = (Stop(),) if seen.kind == "oom" else (Rollback(), Stop())
        elif finding.detector == "nan" and seen.kind == "step":
            actions = (SkipStep(),)  # whatever the ladder is waiting for, NaN is never applied
        if not actions:
            return False
        trial = choice.trial.steps if isinstance(choice, Policy) and choice.trial else None
        return self._decide(detector, finding, seen, actions, trial, rulings)

    def _decide(
        self,
        detector: Detector,
        finding: Finding,
        seen: Observation,
        actions: tuple[Action, ...],
        trial_steps: int | None,
        rulings: list[Ruling],
    ) -> bool:
        standing, dry_run = self.standing, self.config.dry_run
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
            dry_run=dry_run,
        )
        watch = self._watch(decision, detector, seen, trial_steps)
        best = None if standing.best_step is None else (standing.best_step, standing.best_value)
        turn = Turn(
            decision, seen, self.controls, self.panel.schedule, best, lambda: self._rewind(finding)
        )
        decision.changes = [action.plan(turn) for action in actions]
        turn.withhold = turn.withhold or finding.detector == "nan"
        watch.rolled_back = decision.restored_step is not None
        if turn.stop:
            decision.gave_up = decision.gave_up or detector.fatal
        if dry_run:
            standing.muted += [finding.detector] * turn.stop
            rulings.append(Ruling(decision))
            return turn.withhold
        if decision.intervention:
            standing.last_fault = standing.healthy
            for old in self._watches[:]:
                if old.detector == watch.detector or (old.rolled_back and watch.rolled_back):
                    rulings.append(self._close(old, seen, "recurred", finding.message, undo=False))
            if turn.stop or watch.undo:  # one trial at a time
                for old in self._watches:
                    old.undo = None
        rulings.append(Ruling(decision, actions, turn.withhold, trial=bool(watch.undo)))
        if turn.stop:
            standing.stop_reason = f"{finding.detector} at step {seen.step}: {finding.message}"
            standing.gave_up = decision.gave_up
            rulings += self.finish(seen.step, seen.time)
            verdict: Verdict = "recovered" if watch.rolled_back else "no_effect"
            verdict = "no_effect" if decision.gave_up else verdict
            words = " and ".join(decision.changes)
            rulings.append(Ruling(Outcome(decision.id, seen.step, verdict, words, time=seen.time)))
        elif decision.intervention:
            self._watches.append(watch)
        return turn.withhold

    def _rewind(self, finding: Finding) -> int | None:
        standing = self.standing
        # With no healthy step since the last rollback, its target is not what is wrong.
        returned = standing.rollbacks > 0 and standing.healthy > standing.rollback_healthy
        standing.rollbacks += 1
        standing.rollback_step, standing.rollback_healthy = finding.step, standing.healthy
        entry = self.ledger.target(finding.onset or finding.step, standing.healthy, returned)
        if entry is None:
            return None
        if not self.config.dry_run:
            self.ledger.forget_after(entry.step)
            self.panel.recall(entry.memory)
        return entry.step

    def _watch(
        self, decision: Decision, detector: Detector, seen: Observation, trial_steps: int | None
    ) -> Watch:
        trend = self.panel.trend
        recent, noise, _ = moments(trend.losses)
        if trend.blocks:
            recent, noise = trend.blocks[-1].mean, trend.blocks[-1].spread
        normal = decision.evidence.get("level", recent)
        loss = seen.metrics.get("loss", math.nan)
        watch = Watch(
            decision.id,
            decision.detector,
            seen.step,
            seen.step + (trial_steps or WATCH_STEPS),
            detector.wants_progress,
            before=recent if detector.wants_progress or not math.isfinite(loss) else loss,
            normal=normal if isinstance(normal, float) else recent,
            noise=noise if noise == noise else 0.0,
            gain=trend.gain,
            rolled_back=False,
        )
        if trial_steps and not seen.facts.get("damaged"):  # there is no going back to that
            watch.undo = {
                "step": seen.step - (seen.kind != "eval"),
                "panel": self.panel.remember(),
                "controls": self.controls.remember(),
                "rollbacks": self.standing.rollbacks,
            }
        return watch

    def _settles_trial(
        self,
        watch: Watch,
        detector: Detector,
        finding: Finding,
        seen: Observation,
        rulings: list[Ruling],
    ) -> bool:
        """True where a finding during a trial is the trial's business and not the ladder's."""
        if not watch.wants_progress:
            if watch.steps or watch.detector != finding.detector or not watch.rolled_back:
                return False
            rulings.append(self._close(watch, seen, "no_effect", _OLDER_WEIGHTS_TOO))
            return True
        if finding.evidence.get("lasting"):
            rulings.append(self._close(watch, seen, "worse", finding.message))
            return True
        return detector.wants_progress

    def _follow_watches(self, seen: Observation, withheld: bool, rulings: list[Ruling]) -> None:
        for watch in self._watches[:]:
            if watch.step == seen.step and watch.detector != "oom":
                continue
            first = not watch.steps
            watch.add(math.nan if withheld else seen.metrics.get("loss", math.nan))
            if first and watch.undo and watch.rolled_back and self.panel.suspects(watch.detector):
                rulings.append(self._close(watch, seen, "no_effect", _OLDER_WEIGHTS_TOO))
            elif seen.step >= watch.until:
                rulings.append(self._close(watch, seen, *watch.verdict()))

    def _close(
        self, watch: Watch, seen: Observation, verdict: Verdict, words: str, undo: bool = True
    ) -> Ruling:
        self._watches.remove(watch)
        outcome = Outcome(watch.decision, seen.step, verdict, words, time=seen.time)
        if not (undo and watch.undo and verdict in ("no_effect", "worse")):
            return Ruling(outcome)
        outcome.restored_step = watch.undo["step"]
        outcome.message += "; the intervention was undone"
        self.ledger.forget_after(watch.undo["step"])
        self.panel.recall(watch.undo["panel"])
        micro_batch = self.controls.micro_batch  # memory has not grown back
        self.controls.recall(watch.undo["controls"])
        self.controls.micro_batch = micro_batch
        self.standing.rollbacks = watch.undo["rollbacks"]
        return Ruling(outcome, withhold=True)

    def _action_failed(self, seen: Observation) -> list[Ruling]:
        failed = [watch for watch in self._watches if watch.decision == seen.facts["decision"]]
        words = seen.facts["error"]
        return [self._close(watch, seen, "no_effect", words, undo=False) for watch in failed]

    def rebase(self, snapshots: list[int], trial_kept: bool, best_kept: bool) -> None:
        """After a resume: forgets the states that did not come through it."""
        known = {entry.step: entry for entry in self.ledger.entries}
        self.ledger.entries = [
            known.get(step) or Entry(step, 0, self.panel.remember()) for step in snapshots
        ]
        for watch in self._watches if not trial_kept else ():
            watch.undo = None
        if not best_kept:
            self.standing.best_step, self.standing.best_value = None, math.nan

    def state_dict(self) -> dict[str, Any]:
        """JSON-able, apart from non-finite numbers."""
        watches = [asdict(watch) for watch in self._watches]
        for watch in watches:
            if watch["undo"]:
                watch["undo"]["panel"] = _storable_parts(watch["undo"]["panel"])
        return {
            "panel": _storable_parts(self.panel.remember(everything=True)),
            "controls": storable(self.controls.remember()),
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
        controls = dict(state["controls"])
        if state["clip_norm"] != self.config.clip_norm:  # the user has set a new one
            for name in ("auto_clip", "clip_base", "clip_scale"):
                del controls[name]
        self.controls.recall(controls)
        self.ledger.entries = [Entry(*entry) for entry in state["ledger"]]
        self._watches = [
            Watch(**{**watch, "losses": list(watch["losses"])}) for watch in state["watches"]
        ]


_OLDER_WEIGHTS_TOO = "older weights did no better, so the cause is in the data or the loss"


def _storable_parts(parts: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: storable(state) for name, state in parts.items()}
