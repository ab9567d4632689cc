"""Turns what the mistake detectors of a live run find into failed preflight checks."""

from collections.abc import Iterable, Iterator

from autopilot.diagnostics.preflight_checks.report import Check
from autopilot.engine.detectors.mistakes.base import Measured, MistakeDetector
from autopilot.views.wording import sentence


def failures(
    name: str, detector: type[MistakeDetector], measurements: Iterable[Measured | None]
) -> Iterator[Check]:
    """Yields a failed check for each of the measurements in which `detector` finds a mistake."""
    for measured in measurements:
        if measured and (mistake := detector.judge(measured)):
            place = f" ({measured['where']})" if measured.get("where") else ""
            yield Check(name, "failed", sentence(mistake.message + place), mistake.fix)
