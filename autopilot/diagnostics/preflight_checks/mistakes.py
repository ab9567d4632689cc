"""Turns what the mistake detectors of a live run find into failed preflight checks."""

from collections.abc import Iterable, Iterator

from autopilot.diagnostics.preflight_checks.report import Check
from autopilot.mistakes.base import Measurement
from autopilot.views.wording import sentence


def failures(name: str, measurements: Iterable[Measurement | None]) -> Iterator[Check]:
    """Yields a failed check for each of the measurements that shows a mistake."""
    for measured in measurements:
        if measured and (mistake := measured.mistake()):
            yield Check(name, "failed", sentence(mistake.message), mistake.fix)
