"""Helpers that the commands share: `--import`, JSON output and the console."""

import importlib
import json
import runpy
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from autopilot.core.errors import AutopilotError
from autopilot.core.json_numbers import to_plain


def import_all(modules: list[str] | None) -> None:
    """Imports the `--import` modules. Code that a journal names is never run."""
    for module in modules or ():
        sys.path.append(str(Path.cwd()))
        try:
            if module.endswith(".py"):
                runpy.run_path(module, run_name=Path(module).stem)
            else:
                importlib.import_module(module)
        except Exception as error:  # uncaught, it would exit with 1, which means "not verified"
            raise AutopilotError(f"--import {module}: {type(error).__name__}: {error}") from None


def print_json(data: dict[str, Any]) -> None:
    def expand(value: Any) -> Any:
        return to_plain(asdict(value)) if hasattr(value, "__dataclass_fields__") else str(value)

    print(json.dumps(to_plain(data), indent=2, default=expand, allow_nan=False))


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)
