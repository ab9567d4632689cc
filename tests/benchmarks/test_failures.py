"""A slice of `benchmarks.failures`: the real command, a real death, and the undisturbed bits."""

import os
import runpy
import sys
from pathlib import Path

from benchmarks.failures.cases import JOB, Case, run
from tests.survival import launch


def undisturbed(case):
    """The bare job, in the folder where `run` looks for it before it starts an interpreter."""
    Path(case.name).mkdir()
    os.chdir(case.name)
    sys.path.insert(0, str(JOB.parent))
    sys.argv = [str(JOB), case.style]
    runpy.run_path(str(JOB), run_name="__main__")


def test_a_loop_that_is_killed_while_it_saves_ends_with_the_same_bits(tmp_path):
    assert launch.run(undisturbed, Case("loop")) == 0
    assert run(Case("loop", 1, "killed_while_saving"), tmp_path) is None
