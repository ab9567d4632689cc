"""The base class of the detectors that name a mistake."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autopilot.engine.detectors.base import Detector
from autopilot.records import Finding, Observation

Measured = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Mistake:
    """What is wrong with the script, and how to put it right."""

    message: str
    fix: str


class MistakeDetector(Detector):
    """Judges the `check` observations that bear its name, and reports each kind of mistake once.

    A finding's evidence is the whole measurement. `kind` says which mistake it is, `names` lists
    the parameters or modules, and `where` is the user's file and line, if they are known.
    """

    sees = ("check",)
    evidence = ("kind",)
    names_a_mistake = True
    rewinds = False  # a rollback does not change the script

    def reset(self) -> None:
        self.reported: list[str] = []

    def check(self, seen: Observation) -> Finding | None:
        measured = seen.facts["measured"]
        if seen.facts["check"] != self.name or measured["kind"] in self.reported:
            return None
        if (mistake := self.judge(measured)) is None:
            return None
        self.reported.append(measured["kind"])
        place = f" ({measured['where']})" if measured.get("where") else ""
        evidence = {k: v for k, v in measured.items() if v is not None}
        return self.found(seen, mistake.message + place, mistake.fix, **evidence)

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        """The mistake that a measurement shows, if any. `preflight` asks this too."""
        raise NotImplementedError


def named(measured: Measured, limit: int = 3) -> str:
    """The measurement's parameters or modules, as in `a, b, c and 4 more`."""
    names = [
        f"layer {name}" if name.isdigit() else name or "the model" for name in measured["names"]
    ]
    shown = names[:limit]
    if more := measured.get("count", len(names)) - len(shown):
        shown.append(f"{more} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
