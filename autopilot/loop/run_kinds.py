"""Recognises the two kinds of run that get fewer remedies: a search's trial, and a private one."""

import functools
import os
import sys
import traceback
from types import FrameType
from typing import Any

from autopilot.config.loading import RunKind
from autopilot.distributed.ranks import Ranks
from autopilot.errors import AutopilotError, TrainingStopped
from autopilot.state.live_objects import live_instances
from autopilot.state.objects import TrainingObjects

OPACUS = "opacus"  # no run is private before this module is imported
# The modules in which Optuna and Ray Tune call a trial.
_TRIAL_RUNNERS = ("optuna.study._optimize", "ray.tune.trainable.")


def kind_of_run(objects: TrainingObjects, ranks: Ranks, sees_trial: bool) -> RunKind | None:
    """The kind that narrows the default policies. Perhaps only one rank can see a search."""
    is_trial = any(ranks.gather(sees_trial))
    return "private" if is_private(objects) else "search" if is_trial else None


def may_become_private() -> bool:
    """Whether `make_private` can follow `wrap`."""
    return OPACUS in sys.modules


def is_private(objects: TrainingObjects) -> bool:
    """Each of Opacus's optimizers gives its parameters a `summed_grad` when it is built."""
    return may_become_private() and any(hasattr(p, "summed_grad") for p in objects.optimized())


def refuse_step_if_private(objects: TrainingObjects) -> None:
    if is_private(objects):
        raise AutopilotError(
            "pilot.step would leave out Opacus's clipping and noise; call backward() and the "
            "private optimizer's step() in your own loop"
        )


def in_trial() -> bool:
    """Whether the caller is a trial of a search, and not merely in a process that has one."""
    frames = _calling_frames()
    return (
        "WANDB_SWEEP_ID" in os.environ
        or _in_hydra_multirun()
        or _reports_to_ray_tune()
        or any(_module(frame).startswith(_TRIAL_RUNNERS) for frame in frames)
        or any(map(_fits_a_candidate, frames))
        or ("optuna" in sys.modules and _has_running_optuna_trial())
    )


def _calling_frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _in_hydra_multirun() -> bool:
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    return bool(hydra and hydra.initialized() and "num" in hydra.get().job)


def _reports_to_ray_tune() -> bool:
    """A Ray Train worker is another process than its trial, and knows only the run's callbacks."""
    try:
        reporter = sys.modules["ray.tune.integration.ray_train"].TuneReportCallback
        worker = sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
        callbacks = worker.train_run_context.run_config.callbacks or ()
    except (KeyError, AttributeError, RuntimeError):  # the last outside a worker
        return False
    return any(isinstance(callback, reporter) for callback in callbacks)


def _fits_a_candidate(frame: FrameType) -> bool:
    """scikit-learn's searches pass `parameters`, and its plain cross-validation does not."""
    scores = _module(frame) == "sklearn.model_selection._validation"
    return scores and bool(frame.f_locals.get("parameters"))


def _has_running_optuna_trial() -> bool:
    """Between `study.ask()` and `study.tell()`, none of Optuna's own code is on the stack.

    The callers' variables are not read, since that would keep them alive after a `del`.
    """
    optuna = sys.modules["optuna"]
    return any(
        running.number == trial.number
        for trial in live_instances(optuna.Trial)
        for running in trial.study.get_trials(False, [optuna.trial.TrialState.RUNNING])
    )


def stop_error_class() -> type[TrainingStopped]:
    """Optuna ends the whole study at any error but its own `TrialPruned`, so there it is both."""
    if any(_module(frame).startswith("optuna.") for frame in _calling_frames()):
        return _with_base(sys.modules["optuna"].TrialPruned)
    return TrainingStopped


@functools.cache
def _with_base(pruned: type[Exception]) -> type[TrainingStopped]:
    def pickled_as_plain(error: TrainingStopped) -> tuple[Any, ...]:
        return TrainingStopped, (str(error), error.gave_up)

    return type("TrainingStopped", (TrainingStopped, pruned), {"__reduce__": pickled_as_plain})
