import contextlib
import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
)

# gloo's network thread spins whenever it has preempted the thread that holds its lock, which with
# few cores doubles the cost of a collective. Under this policy, a thread that wakes preempts none.
with contextlib.suppress(AttributeError, OSError):  # only Linux has it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# A shell's background jobs ignore Ctrl-C, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Started first, so that no worker ends up alone with one, and none of their fixtures is made twice.
LONGEST = ("tests/integrations/test_two_ranks", "tests/integrations/script/", "tests/backends/")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' imports make millions of objects, and hardly any garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Every run searches the interpreter's objects, and need not go through earlier tests'.

    No test may unfreeze them: one collection of all the libraries' objects takes a second or two.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Default run folders and tracker stores land in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_a_leftover_wandb_run():
    """W&B keeps its run in the process, where the next test's pilot would join it."""
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()
        wandb.run = None


@pytest.fixture(autouse=True)
def without_leftover_tracker_settings(monkeypatch):
    """Trainers' loggers leave their store, experiment and run in globals and the environment."""
    offline = {"MLFLOW_DISABLE_TELEMETRY", "WANDB_MODE", "WANDB_ERROR_REPORTING"}
    for name in os.environ.keys() - offline:
        if name.startswith(("MLFLOW_", "WANDB_")):
            monkeypatch.delenv(name)
    if fluent := sys.modules.get("mlflow.tracking.fluent"):
        monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
        monkeypatch.setattr(fluent, "_active_experiment_id", None)
        fluent._active_run_stack.set([])
