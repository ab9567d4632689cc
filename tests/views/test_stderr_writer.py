import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import os, sys
from autopilot.views.stderr_writer import StderrWriter

if sys.argv[1] == "descriptor closed":
    os.close(2)
elif sys.argv[1] == "stream closed":
    sys.stderr.close()
writer = StderrWriter()
for _ in range(3):
    writer.say("step 1", [("cause", "x" * 10_000)])
    writer.say("step 2")
try:
    os.write(2, b"mine")
except OSError:
    print("still broken")
"""


@pytest.mark.parametrize("fault", ["no reader", "disk full", "descriptor closed", "stream closed"])
def test_a_stderr_that_cannot_be_written_changes_no_exit_status(fault):
    if fault == "disk full":
        if not Path("/dev/full").exists():
            pytest.skip("no /dev/full")
        stderr = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, stderr = os.pipe()
        os.close(reader)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, fault],
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        cwd=Path(__file__).parents[2],
    )
    os.close(stderr)
    assert (done.returncode, done.stdout) == (0, b"still broken\n")
