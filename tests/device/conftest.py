"""Each test here has a process of its own, on the pretend accelerator and on CUDA if present."""

import pytest
import torch

from tests.device import job, pretend
from tests.survival import launch


@pytest.fixture(params=[pretend.NAME, "cuda"])
def on_device(request):
    """Calls `case(device, *args)` in that process, and fails with its traceback."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")

    def run(case, *args):
        status = launch.run(job.enter, request.param, case, args)
        assert status == 0, job.FAILURE.exists() and job.FAILURE.read_text()

    return run
