"""Chooses the snapshot that one decision's `rollback` or `restore_best` goes back to."""

from autopilot.core.commands import Command, RestoreSnapshot, SaveSnapshot
from autopilot.core.engine_state import EngineState
from autopilot.core.records import Decision, Finding, Observation


class SnapshotRestorer:
    """Takes the engine back to a snapshot, and lists the `commands` for the live run to follow."""

    def __init__(
        self, state: EngineState, decision: Decision, finding: Finding, seen: Observation
    ) -> None:
        self.commands: list[Command] = []
        self._state, self._decision, self._finding, self._seen = state, decision, finding, seen

    def roll_back(self, rewind_schedule: bool) -> int | None:
        state, run, finding = self._state, self._state.run, self._finding
        # Trouble cannot be older than the last rollback, whatever a detector's window spans.
        onset = max(finding.onset or finding.step, run.rollback_step)
        relapses = run.relapses(finding.step)
        # Bad batches that come again cast no doubt on the weights that were restored.
        further = run.note_rollback(finding.step) and finding.lasting is not False
        if state.stats.lr.jump_behind(onset, further) > 1:  # then it began with that jump
            onset, further = state.stats.lr.jump_step, False
        entry = state.snapshots.target(onset, run.healthy_steps, relapses if further else 0)
        if entry is None:
            return None
        if not self._decision.dry_run:
            state.rewind_to(entry.step, entry.memory)
        self.commands.append(RestoreSnapshot(entry.step, self._decision.id, rewind_schedule))
        return entry.step

    def restore_best(self) -> tuple[int, float] | None:
        state, run = self._state, self._state.run
        if run.best_step is None:
            return None
        self.commands.append(RestoreSnapshot("best", self._decision.id))
        # Later snapshots hold the weights that were just discarded, so no rollback may use them.
        if not self._decision.dry_run:
            state.snapshots.forget_after(run.best_step)
            if not self._seen.facts.get("damaged") and "stop" not in self._decision.actions:
                state.snapshots.restart(self._seen.updates_done, state.detectors.memory())
                self.commands.append(SaveSnapshot(self._seen.updates_done))
        return run.best_step, run.best_value
