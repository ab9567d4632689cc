"""Reads a journal quickly, by leaving the step observations undecoded."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from autopilot.core.records import Record, Start
from autopilot.journal.codec import decode

_STEP = b'{"type":"observation","kind":"step"'
_BUFFER_BYTES = 1 << 20


def skim(
    path: Path, end: int | None = None, on_damage: Callable[[str], None] | None = None
) -> Iterator[Record]:
    """Every record before byte `end`, but of the steps only the last since the latest start.

    That step comes last. A damaged line is passed over, after a call of `on_damage` with its
    number and fault. Damage in the steps that are left out goes unnoticed.
    """
    last_step, position = None, 0
    with path.open("rb", buffering=_BUFFER_BYTES) as file:
        for number, line in enumerate(file, 1):
            if line[-1] != 10 or (end is not None and (position := position + len(line)) > end):
                break  # a line without its newline is still being written
            if line.startswith(_STEP):
                last_step = line
            elif line.strip():
                try:
                    record = decode(line)
                except ValueError as error:
                    if on_damage:
                        on_damage(f"line {number}: {error}")
                    continue
                if isinstance(record, Start):
                    last_step = None
                yield record
    if last_step:
        with contextlib.suppress(ValueError):
            yield decode(last_step)
