"""One run's row in `autopilot runs`, and the file that saves reading a long journal for it."""

import contextlib
import os
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import orjson
from pydantic import TypeAdapter

from autopilot.errors import AutopilotError
from autopilot.journal import FILE_NAME
from autopilot.journal.io import is_live
from autopilot.journal.run_facts import read_facts
from autopilot.records import to_plain
from autopilot.views import wording
from autopilot.views.verdict import NO_FAULT, Level, RunVerdict, judge

OVERVIEW_FILE = "overview.json"
_FORMAT = 3  # raised when the verdict's rules change, so that older runs are judged anew
_CHECKED_BYTES = 1 << 15  # at each end of the journal


@dataclass(frozen=True, slots=True)
class Overview:
    """A run at a glance. The fields are the keys of `autopilot runs --json`."""

    status: str  # a verdict's status, or `damaged`
    level: Level
    verdict: str
    reason: str
    cause: str
    steps: int = 0
    interventions: int = 0
    weights_step: int | None = None  # the step whose weights the run ended with
    validation_step: int | None = None  # earlier than that, if those weights were not validated
    validation: dict[str, float] = field(default_factory=dict)


_parse = TypeAdapter(Overview).validate_python


def save_overview(run_dir: Path, verdict: RunVerdict) -> None:
    """Stores the overview of a run that has ended. It is only a cache, so this never fails."""
    with contextlib.suppress(OSError, TypeError):
        stored = {
            "format": _FORMAT,
            "journal": _fingerprint(run_dir / FILE_NAME),
            "overview": to_plain(asdict(overview_of(verdict))),
        }
        (run_dir / OVERVIEW_FILE).write_bytes(orjson.dumps(stored))


def read_overview(run_dir: Path) -> Overview:
    """The overview of any folder. One that cannot be read gets the status `damaged`."""
    try:
        if not (run_dir / FILE_NAME).is_file():
            return _starting_or_damaged(run_dir, f"no {FILE_NAME}")
        return _stored(run_dir) or _from_journal(run_dir)
    except OSError as error:
        return _damaged(f"cannot be read: {error.strerror}")
    except AutopilotError as error:
        return _damaged(str(error))
    except Exception as error:  # whatever one folder holds, the others must still be listed
        return _damaged(f"cannot be summarised: {type(error).__name__}: {error}")


def _stored(run_dir: Path) -> Overview | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = orjson.loads((run_dir / OVERVIEW_FILE).read_bytes())
        if (stored["format"], stored["journal"]) == (_FORMAT, _fingerprint(run_dir / FILE_NAME)):
            return _parse(stored["overview"])
    return None


def _from_journal(run_dir: Path) -> Overview:
    # The lock is tested before and after, since a run may end or resume while it is being read.
    damage, was_live = list[str](), is_live(run_dir)
    facts = read_facts(run_dir, damage.append)
    if facts.start is None and not damage:
        return _starting_or_damaged(run_dir, "the journal has no start")
    facts.live = was_live or is_live(run_dir)
    verdict = judge(facts)
    if damage:
        return _damaged(f"journal {damage[0]}", facts.steps, verdict.interventions)
    return overview_of(verdict)


def overview_of(verdict: RunVerdict) -> Overview:
    validation = verdict.final.validation
    metrics = validation.metrics if validation else {}
    return Overview(
        status=verdict.status,
        level=verdict.level,
        verdict=verdict.label,
        reason=verdict.reason,
        cause=verdict.cause,
        steps=verdict.steps,
        interventions=verdict.interventions,
        weights_step=verdict.final.step,
        validation_step=validation.step if validation else None,
        validation={wording.clean(name): value for name, value in metrics.items()},
    )


def _starting_or_damaged(run_dir: Path, fault: str) -> Overview:
    if is_live(run_dir):
        return Overview("live", "good", NO_FAULT, "The run is starting.", "starting")
    return _damaged(fault)


def _damaged(fault: str, steps: int = 0, interventions: int = 0) -> Overview:
    fault = wording.clean(fault)
    reason = wording.sentence(f"the run folder is damaged: {fault}")
    return Overview("damaged", "bad", "Needs attention", reason, fault, steps, interventions)


def _fingerprint(journal: Path) -> list[int]:
    """A journal's size and the CRC of its two ends. Unlike its time, they survive a copy."""
    with journal.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(_CHECKED_BYTES)
        file.seek(max(size - _CHECKED_BYTES, 0))
        return [size, zlib.crc32(head + file.read(_CHECKED_BYTES))]
