"""Detectors of a loop that hangs, or that never steps its optimizer."""

from pydantic import PositiveFloat, PositiveInt

from autopilot.core.detectors.base import Detector
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register

_HANG_ADVICE = {
    "data": "Look for a deadlocked loader worker or a stalled file system; try num_workers=0.",
    "collective": "Another rank is stuck, dead or on a different code path: read its stacks.",
}


@register
class Hang(Detector):
    """Reports a loop in which no batch, update, metric or forward pass has come for too long.

    The timeout is `seconds` if that is set. Otherwise it is `factor` times the longest pause so
    far, and at least `min_seconds`. Compiling, saving and the time inside `pilot.long_phase()` do
    not count, and a model in eval mode gets five times as long.

    Every thread's stack is saved in the run folder, and `where` names what the loop is waiting for:
    `data`, `forward`, `backward`, `update`, `collective`, `between_epochs` or `loop`.

    The first long pause that does not call the model is reported, unless you declare it with
    `pilot.long_phase()`. Native code that hangs while it holds the interpreter lock is missed,
    because it stops the watchdog too.
    """

    class Settings(Detector.Settings):
        seconds: PositiveFloat | None = None
        """A fixed timeout."""
        factor: PositiveFloat = 10.0
        """How many times the longest pause so far is a hang."""
        min_seconds: PositiveFloat = 300.0
        """The shortest learned timeout."""

    name = "hang"
    sees = ("hang",)
    evidence = ("where", "seconds")
    rewinds = False

    def check(self, seen: Observation) -> Finding | None:
        facts = seen.facts
        where = facts["where"]
        finding = self.found(
            seen,
            f"nothing has moved for {facts['seconds']:.0f} s; the loop is waiting in: "
            + where.replace("_", " "),
            _HANG_ADVICE.get(where, "If this pause is meant, put it inside pilot.long_phase()."),
        )
        finding.evidence.update(facts)
        return finding


@register
class NoUpdates(Detector):
    """Reports a loop in which batches or losses keep coming and the optimizer does not step.

    It gives a false alarm if the first update accumulates more than `batches` batches. It sees
    nothing in a loop that uses neither `pilot.batches` nor `pilot.observe`.
    """

    class Settings(Detector.Settings):
        batches: PositiveInt = 200
        """Batches without an update; at least ten times the most that an update has taken."""

    name = "no_updates"
    sees = ("no_updates",)
    evidence = ("batches",)
    rewinds = False

    def check(self, seen: Observation) -> Finding | None:
        return self.found(
            seen,
            f"{seen.facts['batches']} batches have gone by without an update",
            "Check the accumulation condition, and any `continue` before optimizer.step()."
            if seen.step > 1
            else "Check that the loop steps the optimizer that was wrapped.",
            batches=seen.facts["batches"],
        )
