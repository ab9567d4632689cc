"""Helpers that the commands share: finding a live run, and output."""

import io
import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from autopilot import journal
from autopilot.errors import AutopilotError
from autopilot.journal.io import is_live
from autopilot.records import to_plain

_POLL_SECONDS = 0.05


def wait_for_journal(run: str, timeout: float) -> None:
    """Waits while `run` is starting: its folder is locked, and the journal is yet to be written."""
    folder = Path(os.path.expanduser(run))  # noqa: PTH111 (Path's raises on ~name)
    deadline = time.monotonic() + timeout
    while not (folder / journal.FILE_NAME).is_file() and is_live(folder):
        if time.monotonic() >= deadline:
            raise AutopilotError(f"the run in {folder} is still starting after {timeout:g} s")
        time.sleep(_POLL_SECONDS)


def print_json(data: dict[str, Any]) -> None:
    def expand(value: Any) -> Any:
        return to_plain(asdict(value)) if hasattr(value, "__dataclass_fields__") else str(value)

    print(json.dumps(to_plain(data), indent=2, default=expand, allow_nan=False))


def console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(markup=False, highlight=False, emoji=False)
