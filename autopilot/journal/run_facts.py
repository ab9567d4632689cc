"""What a journal says about its run as a whole: status, timeline and the weights it ended with."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autopilot.journal.codec import FILE_NAME
from autopilot.journal.io import skim
from autopilot.journal.timeline import DiscardedSteps, Timeline
from autopilot.records import Decision, End, Note, Observation, Outcome, Record, Start

# The kinds of observation whose metrics are charted. Others are for the engine alone.
CHARTED_KINDS = ("step", "eval", "aside")
_KEPT_VALIDATIONS = 2000


@dataclass(frozen=True, slots=True)
class Validation:
    """The validation metrics that were measured on the weights of one step."""

    step: int
    metrics: dict[str, float]

    def non_finite(self) -> list[str]:
        return [name for name, value in self.metrics.items() if not math.isfinite(value)]


@dataclass(frozen=True, slots=True)
class FinalWeights:
    """The weights that the model holds after the last record, and how they validated."""

    step: int  # the last update that they contain; 0 for the initial weights
    restored: bool  # a restore put them back, and no update was applied since
    skipped: int  # how many updates at the very end were skipped
    validation: Validation | None  # their own, else the newest of an earlier step that was kept

    @property
    def metrics(self) -> dict[str, float]:
        """The validation metrics of exactly these weights. Empty where none were measured."""
        own = self.validation and self.validation.step == self.step
        return dict(self.validation.metrics) if self.validation and own else {}


class RunFacts:
    """Folds records into the facts that every view shares, in bounded memory.

    It needs only the last of the step observations, so a reader may leave out the others.
    """

    def __init__(self) -> None:
        self.start: Start | None = None  # the latest; a scanned history has none
        self.end: End | None = None
        self.latest: Observation | None = None  # the newest step since the latest start
        self.live: bool | None = None  # whether its process is running, where that is known
        self.steps = 0
        self.resumes = 0
        self.checkpoint_step: int | None = None  # of the newest checkpoint that autopilot wrote
        self.weights_file: str | None = None  # where a stopped run saved its weights
        self.crash: dict[str, Any] = {}  # as in `Note`, of the error that ended this attempt
        self.timeline = Timeline()
        self._discarded = DiscardedSteps()
        self._validations: OrderedDict[int, dict[str, float]] = OrderedDict()  # by weights' step
        self._validated_at: int | None = None
        self._skipped = range(0)  # the latest steps in a row whose updates were skipped

    def add(self, record: Record) -> bool:
        """Adds a record. Returns False for a decision that a resumed run has only taken again."""
        if isinstance(record, Observation):
            if record.kind == "step":
                self.latest = record
                if record.step > self.steps:
                    self.steps = record.step
            elif record.kind in CHARTED_KINDS:  # other kinds can bear a step not yet taken
                self.steps = max(self.steps, record.step)
                if record.kind == "eval":
                    self._add_validation(record)
            elif record.kind == "failed" and _is_failed_restore(record):
                self._discarded.cancel(record.facts.get("decision"))
            return True
        if isinstance(record, Start):
            self._resume(record)
        elif isinstance(record, End):
            self.end, self.steps = record, max(self.steps, record.step)
        elif isinstance(record, Decision | Outcome):
            self._discarded.add(record)
            if isinstance(record, Decision):
                self._note_skip(record)
        elif isinstance(record, Note) and record.topic == "checkpoint":
            self.checkpoint_step = record.step
        elif isinstance(record, Note):
            self.weights_file = record.weights_file or self.weights_file
            self.crash = record.crash or self.crash
        return self.timeline.add(record)

    @property
    def status(self) -> str:
        """The end record's. Without one it is `live`, `died`, or `running` if that is unknown."""
        if self.end:
            return self.end.status
        return {True: "live", False: "died", None: "running"}[self.live]

    def notes(self) -> list[Note]:
        """The notes that still hold: a resume takes back those about the steps that it repeats."""
        notes: list[Note] = []
        for record in (event.record for event in self.timeline.in_order()):
            if isinstance(record, Start):
                notes = [note for note in notes if note.step <= record.step and record.step]
            elif isinstance(record, Note):
                notes.append(record)
        return notes

    def follows_from_dry_run(self, decision: Decision) -> bool:
        """Whether a real run, having acted earlier, would not have come to this decision."""
        if not (decision.dry_run and decision.intervention):
            return False
        counts = self.timeline.counts()
        return any(c.dry_run and c.intervention and c.first_step < decision.step for c in counts)

    @property
    def discarded(self) -> list[tuple[int, int]]:
        """Pairs (restored step, last discarded step), in order and without overlap."""
        return self._discarded.ranges()

    def final_weights(self) -> FinalWeights:
        applied, discarded = self._last_applied(self.steps), self.discarded
        step = self._weights_at(self.steps)
        kept = (
            validated
            for validated in self._validations
            if validated <= step and not any(low < validated <= high for low, high in discarded)
        )
        newest = max(kept, default=None)
        if self.end and self.end.weights_finite is False:  # so no validation was of these
            newest = None
        validation = None if newest is None else Validation(newest, self._validations[newest])
        return FinalWeights(step, step != applied, self.steps - applied, validation)

    def _last_applied(self, step: int) -> int:
        return max(self._skipped.start - 1, 0) if step in self._skipped else step

    def _weights_at(self, step: int) -> int:
        """The step whose weights the model holds after `step`, by the records so far."""
        applied, discarded = self._last_applied(step), self.discarded
        return discarded[-1][0] if discarded and discarded[-1][1] >= applied else applied

    def _note_skip(self, decision: Decision) -> None:
        # A decision on a validation finds no update to skip.
        if "skip_step" in decision.actions and decision.acted:
            if decision.step == self._validated_at or decision.step in self._skipped:
                return
            in_a_row = self._skipped and self._skipped.stop == decision.step
            first = self._skipped.start if in_a_row else decision.step
            self._skipped = range(first, decision.step + 1)

    def _add_validation(self, seen: Observation) -> None:
        weights, repeated = self._weights_at(seen.step), seen.step == self._validated_at
        self._validated_at = seen.step
        known = self._validations.get(weights, {})
        if known and repeated and weights != self._last_applied(seen.step):
            # A validation caused a restore. More metrics of that step may have been computed on
            # the weights that were then discarded, so they are credited to none.
            return
        # After a restore or a skip, both steps name the same weights.
        for step in {weights, seen.step}:
            self._validations[step] = known | seen.metrics
        while len(self._validations) > _KEPT_VALIDATIONS:
            self._validations.popitem(last=False)

    def _resume(self, start: Start) -> None:
        self.resumes += self.start is not None or start.step > 0
        self.start, self.end, self.latest, self.steps = start, None, None, start.step
        self._discarded.resume(start.step, start.decisions)
        self._skipped = range(self._skipped.start, min(self._skipped.stop, start.step + 1))
        self._validated_at = self.weights_file = None
        self.crash = {}
        for step in [step for step in self._validations if step > start.step]:
            del self._validations[step]
        if self.checkpoint_step is not None:
            self.checkpoint_step = min(self.checkpoint_step, start.step) or None


def read_facts(run_dir: Path, on_damage: Callable[[str], None] | None = None) -> RunFacts:
    """The facts of the run in a folder. Damaged lines are passed over, as in `skim`."""
    facts = RunFacts()
    for record in skim(run_dir / FILE_NAME, on_damage=on_damage):
        facts.add(record)
    return facts


def _is_failed_restore(failed: Observation) -> bool:
    """Whether it was the restore that failed, and not another action of the same decision."""
    return "lost_snapshots" in failed.facts or failed.facts.get("of_restore", False)
