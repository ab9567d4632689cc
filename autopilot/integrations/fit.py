"""What the two trainers' callbacks share: one fit, from its run folder to its end record."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from torch import Tensor

from autopilot import journal
from autopilot._torch.batch_rows import count_rows
from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot._torch.patching import Patch
from autopilot.config.loading import ConfigSource, load_config
from autopilot.config.model import Checkpoints, Config
from autopilot.errors import AutopilotError
from autopilot.loop.oom.trainer_retry import TrainerMicroBatcher
from autopilot.loop.resume import RunOptions
from autopilot.loop.validation import add_validation
from autopilot.pilot import Pilot
from autopilot.records import MEASURED
from autopilot.state.objects import TrainingObjects
from autopilot.state.train_state import load_state, read_state

RunDir = str | os.PathLike[str] | None
# From `autopilot run`, a context around the opening of a fit. It is given the callback, the
# trainer's name and the optimizers.
Opening = Callable[[Any, str, Sequence[Any]], contextlib.AbstractContextManager[None]]

_VALIDATION_LOSS = re.compile(r"((val|valid|validation|eval|dev)[_/.-])?loss(/dataloader_idx_0)?")


class Fit:
    """One training by a trainer, under a pilot.

    `options.run_dir` is the folder that the user asked for, and `clip_norm` the trainer's own.
    """

    def __init__(
        self,
        objects: TrainingObjects,
        config: ConfigSource,
        options: RunOptions,
        clip_norm: float | None,
    ) -> None:
        # Each trainer adds up the shards' norms in its own order, so only its clip keeps the bits.
        taken_over = None if objects.sharded else clip_norm
        loaded = without_default_checkpoints(load_config(config, objects.lacks(), taken_over))
        self.replaces_clip = clip_norm is not None and loaded.clip_norm is not None
        asked = None if options.run_dir is None else Path(options.run_dir).expanduser().resolve()
        options.run_dir, options.resume = _folder(asked, options.saved)
        self.pilot = pilot = Pilot(objects, loaded, options)
        self._advice = options.oom_advice
        self._patches = contextlib.ExitStack()
        self._monitor = loaded.settings_for("overfitting").monitor
        self._wants_val_loss = loaded.guards("overfitting") and self._monitor == "val_loss"
        self.micro_batcher = TrainerMicroBatcher(pilot.updates, options.oom_advice)
        pilot.on_close.append(self._forget_model)
        if asked and not options.resume and asked != pilot.run_dir:
            pilot.updates.recorder.warn(
                f"{asked} holds another run, so this one is in {pilot.run_dir}"
            )

    @property
    def watched(self) -> frozenset[str]:
        return frozenset(self.pilot.updates.controller.engine.watched_metrics if self.open else ())

    @property
    def open(self) -> bool:
        return not self.pilot.closed

    def patch(self, owner: object, name: str, wrapper: Callable[[Any], Any], loses: str) -> None:
        """Applies a `Patch` to one of the trainer's objects until the fit ends."""
        self._patches.enter_context(Patch(owner, name, wrapper, loses))

    def report_batch(self, batch: Any, loss: Tensor | None) -> None:
        """Reports a training batch and its own loss, which is not divided for accumulation."""
        self.pilot.updates.meter.count_rows(count_rows(batch))
        if loss is not None:
            self.pilot.observe(loss=loss)

    def heartbeat(self) -> None:
        if self.open:
            self.pilot.updates.heartbeat.beat()

    def report_validation(self, metrics: Mapping[str, Any]) -> None:
        """Reports a validation that has ended. Every rank must call it."""
        if not self.open or self.pilot.should_stop:
            return
        named = {
            f"val_{name}" if name in MEASURED and name != "val_loss" else name: value
            for name, value in metrics.items()
            if _is_number(value)
        }
        if losses := [name for name in metrics if _VALIDATION_LOSS.fullmatch(name)]:
            named.setdefault("val_loss", metrics[losses[0]])
        elif self._wants_val_loss and self.pilot.steps:
            self.pilot.updates.recorder.warn(
                "a validation has no val_loss, so overfitting goes unseen there; log one, or set "
                f"detectors.overfitting.monitor to one of: {', '.join(named) or '(none logged)'}"
            )
        self.heartbeat()
        add_validation(self.pilot.updates, named, on_all_ranks=True)

    def must_stop(self) -> bool:
        """Whether the run has stopped. Giving up raises, so that it cannot pass for success."""
        if self.pilot.gave_up and self.open:
            self.pilot.updates.raise_if_stopped()
        return self.pilot.should_stop

    def state(self) -> str:
        """The state for the trainer's checkpoint, as JSON text, which survives any file format."""
        return json.dumps(self.pilot.state_dict())

    def close(self, error: BaseException | None = None) -> None:
        if self.open and error and is_out_of_memory(error) and not self.micro_batcher.has_advised:
            refusal = self.pilot.updates.memory.refusal
            error.add_note(f"autopilot: out of memory. {refusal or self._advice}")
        self._patches.close()
        self.pilot.close(error)

    def _forget_model(self) -> None:
        """The callback outlives the fit, and must not keep a finished trial's model alive."""
        del self.micro_batcher


class FitCallback:
    """What the callbacks of both trainers have."""

    fit: Fit | None = None  # the present or the latest one

    @property
    def pilot(self) -> Pilot | None:
        """The pilot of the present or the latest training. It is None before the first."""
        return self.fit.pilot if self.fit else None


def run_options(
    run_dir: RunDir, state: str | None, steps_left: float, oom_advice: str, **tracker_runs: Any
) -> RunOptions:
    """The options of a fit. `state` is `Fit.state()` from the checkpoint that was resumed."""
    saved = json.loads(state) if state else None
    known = 0 < steps_left < float("inf")
    total = int(steps_left) + (saved["step"] if saved else 0) if known else None
    return RunOptions(
        run_dir, total_steps=total, saved=saved, tracker_runs=tracker_runs, oom_advice=oom_advice
    )


def without_default_checkpoints(config: Config) -> Config:
    """The config with only those `checkpoint` settings in force that the user has spelled out."""
    given = config.checkpoint.model_dump(exclude_unset=True)
    if "checkpoint" in config.model_fields_set and not given:  # `checkpoint: true`
        return config
    settings = Checkpoints.model_validate({"every_minutes": None, "on_sigterm": False} | given)
    return config.model_copy(update={"checkpoint": settings})


def unserved(what: str, why: str) -> AutopilotError:
    """The error for a set-up that a callback cannot guard."""
    return AutopilotError(f"AutopilotCallback cannot serve {what}: {why}")


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _folder(requested: Path | None, saved: dict[str, Any] | None) -> tuple[Path | None, bool]:
    """The run folder, and whether its journal goes on. Another run's is never written to."""
    if saved and (folder := folder_of_run(saved, requested)):
        return folder, True
    if requested is None:
        return None, False
    folders = chain([requested], (requested / f"fit-{number}" for number in count(2)))
    return next(f for f in folders if not (f / journal.FILE_NAME).exists()), False


def folder_of_run(saved: dict[str, Any], requested: Path | None) -> Path | None:
    """Where the run of a `Pilot.state_dict()` is, unless the user has asked for another place."""
    before = Path(saved["run_dir"])
    allowed = requested is None or requested in before.parents
    folders = filter(None, (requested, before if allowed else None))
    return next((folder for folder in folders if _run_id(folder) == saved["run_id"]), None)


def _run_id(folder: Path) -> str | None:
    with contextlib.suppress(OSError, AutopilotError):
        return getattr(next(journal.read(folder)), "run_id", None)
    return None


def read_states(objects: Mapping[str, Any] | None) -> dict[str, Any]:
    """The state of the objects of `AutopilotCallback(state=...)`, for a trainer's checkpoint."""
    return {name: read_state(item) for name, item in (objects or {}).items()}


def load_states(objects: Mapping[str, Any] | None, saved: Mapping[str, Any]) -> None:
    """An object that the checkpoint has nothing for is left as it is."""
    for name, item in (objects or {}).items():
        if name in saved:
            load_state(item, saved[name])
