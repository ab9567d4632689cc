"""Chooses the snapshot that one decision's `rollback` or `restore_best` goes back to."""

from autopilot.core.commands import Command, RestoreSnapshot, SaveSnapshot
from autopilot.core.engine_state import EngineState
from autopilot.core.records import Decision, Finding, Observation
from autopilot.core.snapshot_index import SnapshotEntry

_AS_GOOD = 0.02  # of the run's gain


class SnapshotRestorer:
    """Takes the engine back to a snapshot, and lists the `commands` for the live run to follow."""

    def __init__(
        self, state: EngineState, decision: Decision, finding: Finding, seen: Observation
    ) -> None:
        self.commands: list[Command] = []
        self._state, self._decision, self._finding, self._seen = state, decision, finding, seen

    def roll_back(self, rewind_schedule: bool) -> int | None:
        entry = self._target()
        returned = self._state.run.note_rollback(self._finding.step, not self._finding.unprovoked)
        untested = self._finding.lasting and self._finding.better_snapshot is None
        if entry and returned and untested and "stop" not in self._decision.actions:
            entry = self._one_further_back(entry)
        if entry is None:
            return None
        if not self._decision.dry_run:
            self._state.rewind_to(entry.step, entry.memory)
        self.commands.append(RestoreSnapshot(entry.step, self._decision.id, rewind_schedule))
        return entry.step

    def restore_best(self) -> tuple[int, float] | None:
        state, run, step = self._state, self._state.run, self._seen.updates_done
        if run.best_step is None:
            return None
        self.commands.append(RestoreSnapshot("best", self._decision.id))
        # Later snapshots hold the weights that were just discarded, so no rollback may use them.
        if not self._decision.dry_run:
            state.snapshots.forget_after(run.best_step)
            state.investigation = None
            if not self._seen.facts.get("damaged") and "stop" not in self._decision.actions:
                state.snapshots.restart(state.snapshot_entry(step))
                self.commands.append(SaveSnapshot(step))
        return run.best_step, run.best_value

    def _target(self) -> SnapshotEntry | None:
        """The snapshot that tested better, else the newest from before the trouble began."""
        state, finding = self._state, self._finding
        snapshots, run, lr = state.snapshots, state.run, state.stats.lr
        if "stop" in self._decision.actions and finding.lasting:  # these weights are the last word
            return snapshots.lowest_loss(run.healthy_steps)
        # Trouble cannot be older than the last rollback, whatever a detector's window spans.
        onset = max(finding.onset or finding.step, run.rollback_step)
        if state.investigation:  # it began with the rise that was being looked into
            onset = min(onset, max(state.investigation.suspicion.onset, run.rollback_step))
        if tested := snapshots.find(finding.better_snapshot):
            onset = tested.step + 1
        if lr.jump_behind(finding.onset or finding.step, run.relapses(finding.step) > 0) > 1:
            onset = min(onset, lr.jump_step)
        return snapshots.target(onset, run.healthy_steps)

    def _one_further_back(self, entry: SnapshotEntry) -> SnapshotEntry:
        """Damage that returns may lie in the last target, so an equally good older one serves."""
        older = self._state.snapshots.previous(entry)
        little = self._state.stats.loss_stats.share_of_progress(entry.loss, _AS_GOOD)
        return older if older and older.loss < entry.loss + little else entry
