"""Starts autopilot in each Python process under `autopilot run`, before the script's first line.

Python imports this module because the command has put its folder on PYTHONPATH. Any other Python
that the script starts imports it too, so it uses only the standard library and old syntax.
"""

import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def _start_autopilot() -> None:
    if "autopilot" not in sys.modules:  # the copy that the command came from, installed or not
        spec = importlib.util.spec_from_file_location("autopilot", _HERE.parents[2] / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["autopilot"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["autopilot"])
    from autopilot.integrations.script import hooks

    hooks.install()


def _run_the_hidden_sitecustomize() -> None:
    """The system or the user may have a module of this name, which this one has shadowed."""
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
try:
    if os.environ.get("AUTOPILOT_RUN_PREFIX") == sys.prefix:
        _start_autopilot()
finally:
    _run_the_hidden_sitecustomize()
