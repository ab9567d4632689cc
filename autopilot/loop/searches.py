"""What a run does differently when it is one trial of a hyperparameter sweep."""

import functools
import math
import os
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from autopilot.errors import TrainingStopped
from autopilot.state.run_folder import DEFAULT_PARENT
from autopilot.views.wording import plural

# The modules in which Optuna and Ray Tune call a trial.
_TRIAL_RUNNERS = ("optuna.study._optimize", "ray.tune.trainable.")


def in_trial() -> bool:
    """Whether the caller is a trial of a search, and not merely in a process that has one."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    return (
        "WANDB_SWEEP_ID" in os.environ
        or _in_hydra_multirun()
        or any(_module(frame).startswith(_TRIAL_RUNNERS) for frame in frames)
        or any(map(_fits_a_candidate, frames))
        or ("optuna" in sys.modules and any(map(_holds_running_trial, frames)))
    )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _in_hydra_multirun() -> bool:
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    return bool(hydra and hydra.initialized() and "num" in hydra.get().job)


def _fits_a_candidate(frame: FrameType) -> bool:
    """scikit-learn's searches pass `parameters`, and its plain cross-validation does not."""
    scores = _module(frame) == "sklearn.model_selection._validation"
    return scores and bool(frame.f_locals.get("parameters"))


def _holds_running_trial(frame: FrameType) -> bool:
    """Between `study.ask()` and `study.tell()`, none of Optuna's own code is on the stack."""
    optuna = sys.modules["optuna"]
    return any(
        running.number == value.number
        for value in list(frame.f_locals.values())
        if issubclass(type(value), optuna.Trial)
        for running in value.study.get_trials(False, [optuna.trial.TrialState.RUNNING])
    )


class RunName:
    """A run's name for its console output, which needs one once there are several runs."""

    _runs = 0  # in this process so far

    def __init__(self, run_dir: Path) -> None:
        RunName._runs += 1
        self._name = run_dir.name
        # The first of several runs cannot know of the others, but may have been given a name.
        self._always = in_trial() or run_dir.parent.name != DEFAULT_PARENT

    def shown(self) -> str:
        return self._name if self._always or RunName._runs > 1 else ""


class ChangedRates:
    """Counts the updates whose rate was not the loop's own, which makes a sweep unfair."""

    def __init__(self) -> None:
        self._updates, self._lowest, self._highest = 0, math.inf, 0.0

    def add(self, metrics: dict[str, float]) -> None:
        if own := metrics["scheduled_lr"]:
            factor = metrics["lr"] / own
            self._updates += 1
            self._lowest, self._highest = min(self._lowest, factor), max(self._highest, factor)

    def in_words(self) -> str | None:
        if not self._updates:
            return None
        factors = " to ".join(dict.fromkeys(f"{x:.3g}" for x in (self._lowest, self._highest)))
        return (
            f"{plural(self._updates, 'update')} ran at another learning rate than you set "
            f"({factors} times it), so the result is not that of your rate alone"
        )


def stop_error_class() -> type[TrainingStopped]:
    """Optuna ends the whole study at any error but its own `TrialPruned`, so there it is both."""
    return _with_base(sys.modules["optuna"].TrialPruned) if _in_optuna_trial() else TrainingStopped


def _in_optuna_trial() -> bool:
    frames = traceback.walk_stack(None) if "optuna" in sys.modules else ()
    return any(_module(frame).startswith("optuna.") for frame, _ in frames)


@functools.cache
def _with_base(pruned: type[Exception]) -> type[TrainingStopped]:
    def pickled_as_plain(error: TrainingStopped) -> tuple[Any, ...]:
        return TrainingStopped, (str(error), error.gave_up)

    return type("TrainingStopped", (TrainingStopped, pruned), {"__reduce__": pickled_as_plain})
