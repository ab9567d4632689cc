"""The engine: observations in, commands out.

Live runs, replays, scans and all ranks run this same code, which is why they agree.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from autopilot.config.model import Config
from autopilot.engine.baseline import TIGHT_CLIP
from autopilot.engine.blame import Investigator
from autopilot.engine.commands import (
    Command,
    RestoreSnapshot,
    RetainSnapshots,
    SaveSnapshot,
    Warn,
    records_in,
)
from autopilot.engine.decisions import Decider
from autopilot.engine.detectors.base import Detector
from autopilot.engine.overrides import Overrides
from autopilot.engine.snapshot_index import SnapshotKey
from autopilot.engine.state import EngineState
from autopilot.records import Finding, Observation, Suspicion


class Engine:
    """Shows each observation to the detectors, and answers their findings by the policies.

    `config` is resolved: its policies are all that are in force. `setup` is as in a `Start` record.
    """

    def __init__(self, config: Config, setup: dict[str, Any]) -> None:
        self._state = state = EngineState(config, setup)
        self.stats = state.stats
        self._decider = Decider(state)
        self._investigator = Investigator(state, self._decider)
        self._monitor, self._sign = config.monitor

    @property
    def config(self) -> Config:
        """The config in force, which has any policies that an operator has loaded."""
        return self._state.config

    @property
    def overrides(self) -> Overrides:
        return self._state.overrides

    @property
    def findings(self) -> list[Finding]:
        """Those of the latest observation."""
        return self._decider.findings

    @property
    def stop_reason(self) -> str | None:
        return self._state.progress.stop_reason

    @property
    def gave_up(self) -> bool:
        return self._state.progress.gave_up

    @property
    def best(self) -> tuple[int, float] | None:
        """The step and the value of the best validation."""
        progress = self._state.progress
        return None if progress.best_step is None else (progress.best_step, progress.best_value)

    @property
    def latest_metrics(self) -> dict[str, float]:
        return self._state.progress.latest_metrics

    @property
    def watched_metrics(self) -> list[str]:
        """The metrics that a decision can depend on."""
        return self._state.detectors.watched_metrics

    @property
    def suspicious(self) -> bool:
        """Whether a fault may be building, which makes this a bad moment for a checkpoint."""
        return self._state.investigation is not None

    @property
    def has_open_trial(self) -> bool:
        return self._state.outcomes.trial is not None

    @property
    def wants_paired_test(self) -> bool:
        """Whether the next step's batches will be needed for one."""
        return self._state.investigation is not None and self._state.investigation.pairing

    @property
    def held_by_clip(self) -> bool:
        """Whether a clip may be what keeps the loss up, so that an update is worth measuring."""
        windows = self.stats.loss_stats.windows
        return bool(windows) and windows[-1].least_grad_norm > TIGHT_CLIP * windows[-1].clip_norm

    @property
    def left_out(self) -> dict[str, Any]:
        """For each data set, the samples that have been left out, and why."""
        return getattr(self._state.detectors.by_name.get("data_error"), "left_out", {})

    @property
    def snapshot_steps(self) -> list[int]:
        return self._state.snapshots.steps

    def lr_factor(self, rate: float) -> float:
        """What to multiply by in the coming update, for which the loop has set `rate`."""
        overrides = self._state.overrides
        changed = overrides.groups or overrides.temporary_lr_scales
        factor = overrides.lr_factor if changed or overrides.cancelled_lr_jump != 1 else 1.0
        if overrides.cancelled_lr_jump > 1 and self.stats.lr.ends_jump(rate):
            factor *= overrides.cancelled_lr_jump
        if overrides.lr_cap is not None and rate > overrides.lr_cap:
            factor *= overrides.lr_cap / rate
        return factor

    def observe(self, seen: Observation) -> list[Command]:
        state, decider = self._state, self._decider
        if decider.findings:
            decider.findings = []
        if "lost_snapshots" in seen.facts:
            state.snapshots.forget(seen.facts["lost_snapshots"])
            if seen.kind == "failed":
                decider.roll_back_further(seen)
                return self._take_commands()
        if state.progress.stop_reason is not None:
            return []
        if seen.kind == "aside":
            if "ended" in seen.facts:
                decider.record_outcomes(state.outcomes.cut_trial_short(), seen)
            return self._take_commands() if state.commands else []
        state.progress.latest_metrics.update(seen.metrics)
        if seen.kind == "step":
            self._observe_step(seen, skipped="steer" in seen.facts and decider.obey(seen))
        elif seen.kind == "test":
            self._investigator.add_test(seen)
        elif seen.kind == "change":
            decider.accept_change(seen)
        elif seen.kind == "failed":
            decider.action_failed(seen)
        else:
            if seen.kind == "eval" and not seen.facts.get("damaged"):
                self._note_validation(seen)
            self._consult(state.detectors.seeing[seen.kind], seen)
        return self._take_commands() if state.commands else []

    def finish(self, step: int, time: float) -> list[Command]:
        """At the end of a run, judges the interventions that still await their outcome."""
        end = Observation("aside", step, time, {})
        self._decider.record_outcomes(self._state.outcomes.finish(), end)
        return self._take_commands() if self._state.commands else []

    def state_dict(self, retry: bool = False) -> dict[str, Any]:
        """The state as plain data. With `retry`, a stop is left out."""
        return self._state.dump(without_stop=retry)

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Takes a state of any released format. Returns whether its cache could be used too."""
        return self._state.load(state)

    def resume(self, held: Iterable[SnapshotKey]) -> None:
        """Goes on after `load_state_dict` with only the `held` snapshots.

        A give-up is retried, and a run that an operator stopped trains on.
        """
        self._state.keep_snapshots(set(held))
        progress = self._state.progress
        if progress.gave_up or progress.stopped_by_operator:
            progress.lift_stop()

    def _observe_step(self, seen: Observation, skipped: bool) -> None:
        state, stats, facts = self._state, self.stats, seen.facts
        progress, seeing = state.progress, state.detectors.seeing
        stats.lr.add(seen)
        if state.overrides.cancelled_lr_jump != stats.lr.jump:  # that jump is over
            state.overrides.cancelled_lr_jump = 1.0
        candidate = state.snapshot_entry(seen.step - 1) if facts and facts.get("snapshot") else None
        skipped = skipped or self._consult(seeing["step"], seen)
        if not skipped and stats.loss_stats.add(seen):
            skipped = self._consult(seeing["window"], seen)
        if not skipped and facts and ("sampled" in facts or "update_gain" in facts):
            skipped = self._consult(seeing["sample"], seen)
        if state.outcomes.pending:
            self._decider.record_outcomes(state.outcomes.follow(seen, skipped), seen)
            if seen.step == stats.setup.get("total_steps"):
                self._decider.record_outcomes(state.outcomes.cut_trial_short(), seen)
        if state.investigation and progress.stop_reason is None:
            self._investigator.add_step(state.investigation, seen)
            return
        if skipped:
            return
        progress.healthy_steps += 1
        overrides = state.overrides
        if overrides.temporary_lr_scales or overrides.configured_clip_norm == "auto":
            overrides.advance(seen.metrics.get("grad_norm", math.nan))
        since_fault = progress.healthy_steps - progress.healthy_steps_at_last_fault
        if since_fault == state.config.renew_after:
            for ladder in state.detectors.ladders.values():
                ladder.renew_limits()
        if candidate is None or records_in(state.commands):
            return
        if state.snapshots.add(candidate, progress.healthy_steps):
            state.emit(RetainSnapshots(state.snapshots.keys), SaveSnapshot(candidate.step))

    def _note_validation(self, seen: Observation) -> None:
        value = seen.metrics.get(self._monitor, math.nan)
        if self._state.progress.note_validation(seen.step, value, self._sign):
            self._state.snapshots.named.add("best")
            self._state.emit(SaveSnapshot("best"))

    def _consult(self, detectors: Sequence[Detector], seen: Observation) -> bool:
        """Asks each detector in turn. Returns whether the update is to be skipped."""
        answered = False
        for detector in detectors:
            try:
                found = detector.check(seen)
            except Exception as error:  # a faulty detector must not end the run
                self._state.detectors.switch_off(detector)
                cause = f"{type(error).__name__}: {error}"
                warning = f"the detector {detector.name} failed ({cause}) and is now off"
                self._state.emit(Warn(warning, unprotected="detector"))
                continue
            if found is None:
                continue
            suspicion = found if isinstance(found, Suspicion) else found.suspicion
            if suspicion:
                self._investigator.suspect(suspicion, seen.step)
            if isinstance(found, Suspicion):
                continue
            if answered:
                self.findings.append(found)
            elif self._decider.respond(detector, found, seen):
                if not self.config.dry_run:
                    return True
                answered = True  # the update goes ahead, so the other detectors must see it
        return False

    def _take_commands(self) -> list[Command]:
        """Hands the commands over, ending with one that frees the snapshots no longer needed."""
        state, snapshots = self._state, self._state.snapshots
        commands, state.commands = state.commands, []
        if "trial" in snapshots.named and state.outcomes.trial is None:
            snapshots.named.discard("trial")
            commands.append(RetainSnapshots(snapshots.keys))
        elif any(isinstance(command, RestoreSnapshot) for command in commands):
            commands.append(RetainSnapshots(snapshots.keys))
        return commands
