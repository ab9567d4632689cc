"""Checks that the weights went back only to states that the run can have kept."""

from autopilot.core.records import Decision, Observation, Start
from autopilot.history.audit import format_1
from autopilot.history.audit.base import Check, ViolationError, describe, stored_progress


class _StepSet:
    """A set of rising step numbers, held as ranges so that regular ones take no memory."""

    def __init__(self, steps: list[int]) -> None:
        self._ranges = [range(step, step + 1) for step in steps]

    def add(self, step: int) -> None:
        last = self._ranges[-1] if self._ranges else None
        if last and step == last[-1]:
            return
        if last and step > last[-1] and (len(last) == 1 or step - last[-1] == last.step):
            self._ranges[-1] = range(last.start, step + 1, step - last[-1])
        else:
            self._ranges.append(range(step, step + 1))

    def __contains__(self, step: int) -> bool:
        return any(step in steps for steps in reversed(self._ranges))


class RestoreTargets(Check):
    """A rollback goes to a snapshot, and `restore_best` to a step that was validated."""

    name = "rollbacks"
    claim = "each rollback went to a snapshot"

    def start(self, start: Start) -> None:
        self._format = start.format
        state = start.engine or {}
        held = [snapshot["step"] for snapshot in state.get("snapshots", ())]
        best = stored_progress(start).get("best_step")
        self._snapshots = _StepSet([*held, start.step] if start.setup.get("snapshot") else held)
        self._validated = _StepSet([] if best is None else [best])

    def step(self, seen: Observation) -> None:
        if seen.facts and seen.facts.get("snapshot"):
            self._snapshots.add(seen.step - 1)  # it is of the state before this update

    def observation(self, seen: Observation) -> None:
        if seen.kind == "eval":
            self._validated.add(seen.step)
        if seen.facts.get("snapshot"):
            self._snapshots.add(seen.updates_done)

    def decision(self, decision: Decision) -> None:
        target, actions = decision.restored_step, decision.actions
        if self._format == 1 and target != (stated := format_1.restored_step(decision)):
            self._fail(decision, f"{stated}, as its own words say")
        if target is None:
            if "rollback" in actions and not (decision.gave_up or decision.dry_run):
                self._fail(decision, "the step of a snapshot")
            return
        may_be_best = "restore_best" in actions or ("rollback" in actions and self._format >= 2)
        if not (
            ("rollback" in actions and target in self._snapshots)
            or (may_be_best and target in self._validated)
        ):
            self._fail(decision, "a state that was kept, and an action that restores it")
        if "restore_best" in actions:  # those weights become the snapshot from before this update
            self._snapshots.add(decision.step - 1)

    def _fail(self, decision: Decision, expected: str) -> None:
        recorded = f"{describe(decision)}, with restored_step {decision.restored_step}"
        raise ViolationError(decision.step, recorded, expected)
