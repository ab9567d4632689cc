import contextlib
import io
import os
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def isolated_globals():
    """Registered classes, and what trainers put in the environment, end with the test."""
    import autopilot

    autopilot.Config()  # registers the built-in classes
    with (
        mock.patch.dict("autopilot.engine.registry.DETECTORS"),
        mock.patch.dict("autopilot.engine.registry.ACTIONS"),
        mock.patch.dict(os.environ),
    ):
        yield


@pytest.fixture
def cli():
    """Runs `python -m autopilot ARGS` in this process, and returns its `status` and `out`."""

    def run(*args):
        out, status = io.StringIO(), 0
        with mock.patch.object(sys, "argv", ["autopilot", *map(str, args)]):
            try:
                with contextlib.redirect_stdout(out):
                    runpy.run_module("autopilot", run_name="__main__")
            except SystemExit as exit_:
                status = exit_.code or 0
        return SimpleNamespace(status=status, out=out.getvalue())

    return run
