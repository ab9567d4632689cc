"""The report that preflight returns, and its lines."""

import textwrap
from dataclasses import dataclass
from typing import Literal

from autopilot.mistakes.base import Measurement
from autopilot.redact import printable, redact
from autopilot.views.wording import plural, sentence

Status = Literal["ok", "warning", "failed", "skipped"]
_WIDTH = 80
_MARKS: dict[Status, str] = {"ok": "ok", "warning": "warn", "failed": "FAIL", "skipped": "skip"}


@dataclass(frozen=True, slots=True)
class Check:
    """One line of the report: what was checked, the result, and how to fix it."""

    name: str
    status: Status
    message: str
    fix: str = ""


@dataclass(frozen=True, repr=False)
class PreflightReport:
    """The results of preflight. Only a failure makes `ok` false; a warning does not."""

    checks: list[Check]

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status == "failed"]

    @property
    def warnings(self) -> list[Check]:
        return [check for check in self.checks if check.status == "warning"]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        counts = {
            "failure": len(self.failures),
            "warning": len(self.warnings),
            "skipped check": sum(check.status == "skipped" for check in self.checks),
        }
        tally = ", ".join(plural(count, noun) for noun, count in counts.items() if count)
        lines = [f"Preflight {'passed' if self.ok else 'failed'}{tally and ': '}{tally}", ""]
        for check in self.checks:
            head = f"{_MARKS[check.status]:<5} {check.name:<12} "
            lines += _wrap(check.message, head)
            lines += _wrap(check.fix and f"Fix: {check.fix}", " " * len(head))
        return "\n".join(lines)


def _wrap(text: str, head: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_on_hyphens=False,
    )


def describe(error: Exception) -> str:
    """The first line of an error, as a sentence."""
    return redact(f"{type(error).__name__}: {error}").split("\n")[0][:300].rstrip(".") + "."


def failures(name: str, *measurements: Measurement | None) -> list[Check]:
    """A failed check for each of the measurements that shows a mistake."""
    mistakes = (measured.mistake() for measured in measurements if measured)
    return [Check(name, "failed", sentence(one.message), one.fix) for one in mistakes if one]
