"""Explains a decision when it is made, and saves the batch so that the fault can be reproduced."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopilot._torch.tensors import children, named_tensors
from autopilot.diagnostics.capture import StepCapture
from autopilot.diagnostics.causes import Cause, magnitudes
from autopilot.diagnostics.causes.non_finite import explain_non_finite
from autopilot.diagnostics.sandbox import LossFn
from autopilot.diagnostics.trace import Trace, can_trace
from autopilot.errors import AutopilotError
from autopilot.records import to_plain
from autopilot.redact import redact
from autopilot.state.objects import TrainingObjects
from autopilot.state.serialization import replacing

MAX_BATCH_BYTES = 64 * 2**20
MAX_BATCH_FILES = 5

TRACE_STEPS = 200
MAX_TRACES = 3  # hooks slow a step, so a rare fault must not keep them on for the whole run

_EXPLAINERS: dict[str, Callable[[StepCapture], Cause | None]] = {
    "nan": explain_non_finite,
    "gradient_explosion": magnitudes.explain_growth,
    "loss_spike": magnitudes.explain_growth,
    "divergence": magnitudes.explain_growth,
    "gradient_vanishing": magnitudes.explain_vanishing,
    "stall": magnitudes.explain_vanishing_with_depth,
    "dead_neurons": magnitudes.explain_dead_units,
}
_TRACED_DETECTORS = ("nan", "gradient_explosion")
_BATCH_SAVING_DETECTORS = ("nan", "gradient_explosion", "loss_spike")


class Diagnoser:
    """Finds the cause behind a decision. It costs nothing until asked, and changes nothing."""

    def __init__(self, objects: TrainingObjects, run_dir: Path) -> None:
        self._objects = objects
        self._run_dir = run_dir
        self._trace: Trace | None = None
        self._trace_until = 0
        self._traces = 0
        self._traced_fault: tuple[int, Cause] | None = None  # the latest in a backward operation

    @property
    def armed(self) -> bool:
        """Whether hooks are on, to trace the fault if it recurs. Then call `expire` each step."""
        return self._trace is not None

    def explain(
        self,
        detector: str,
        step: int,
        *,
        loss_fn: LossFn | None = None,
        batch: Any = None,
        grad_scale: float = 1.0,
        rng_state: Tensor | None = None,
        loss: float | None = None,
        norms_before_clip: dict[int, float] | None = None,
    ) -> dict[str, Any]:
        """The diagnosis of this step, as plain data. Call it before any action is taken.

        `grad_scale` is the factor still on the gradients, and `rng_state` the CPU generator's
        state before the forward pass. Without `loss_fn` the step cannot be run again.
        `loss` is the step's own, where it is known.
        """
        capture = StepCapture(
            self._objects.outer,
            self._objects.optimizer,
            batch,
            self._objects.backend,
            grad_scale=grad_scale or 1.0,
            norms_before_clip=norms_before_clip or {},
            reported_loss=loss,
        )
        notes: dict[str, Any] = {}
        if loss_fn is not None and detector != "oom":  # that batch has just failed to fit
            try:
                capture.rerun(loss_fn, rng_state)
            except Exception as error:  # the weights and gradients can still be examined
                notes["rerun_failed"] = redact(f"{type(error).__name__}: {error}")[:300]
        elif self._trace is not None:
            capture.events = self._trace.read()
        explainer = _EXPLAINERS.get(detector, magnitudes.overview)
        cause = explainer(capture) or magnitudes.overview(capture)
        if batch is not None and detector in _BATCH_SAVING_DETECTORS:
            try:
                notes["batch_file"] = str(_save_batch(self._run_dir, step, batch, rng_state))
            except (AutopilotError, OSError, RuntimeError) as error:
                notes["batch_not_saved"] = str(error)[:300]
        if loss_fn is None and detector in _TRACED_DETECTORS:
            in_backward = detector == "nan" and loss is not None and math.isfinite(loss)
            self._trace_if_inconclusive(cause, step, bool(capture.events), in_backward)
        named = {"source": cause.source, "where": cause.where} if cause.source else {}
        found = {"summary": cause.summary, "advice": cause.advice, **named, **cause.details}
        return dict(to_plain(found | notes))

    def expire(self, step: int) -> None:
        """Starts the trace of the next step, or removes the hooks after `TRACE_STEPS`."""
        if step >= self._trace_until:
            self.close()
        elif self._trace is not None:
            self._trace.next_step()

    def close(self) -> None:
        if self._trace is not None:
            self._trace.close()
            self._trace = None

    def _trace_if_inconclusive(
        self, cause: Cause, step: int, traced: bool, in_backward: bool
    ) -> None:
        if cause.conclusive:
            if traced:
                self.close()
                self._traced_fault = (step, cause) if "operation" in cause.details else None
            return
        if self._traced_fault and in_backward:
            when, known = self._traced_fault
            cause.summary += (
                f" When traced at step {when}, it began in {known.details['operation']}."
            )
            cause.advice = known.advice
            return
        model = self._objects.outer
        if not self.armed and self._traces < MAX_TRACES and can_trace(model):
            self._trace = Trace(model)
            self._trace.follow_backward_calls()
            self._trace_until = step + TRACE_STEPS
            self._traces += 1
        if self.armed:
            cause.details["watching_until"] = self._trace_until
        else:
            cause.advice.append("With pilot.step, the batch is run again to name the source.")


def _save_batch(run_dir: Path, step: int, batch: Any, rng_state: Tensor | None) -> Path:
    """Writes a file that loads with `weights_only=True`, or raises with the reason not to."""
    folder = run_dir / "batches"
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = f"-rank-{torch.distributed.get_rank()}" if distributed else ""
    path = folder / f"step-{step}{rank}.pt"
    if not path.exists() and len(list(folder.glob(f"step-*{rank}.pt"))) >= MAX_BATCH_FILES:
        raise AutopilotError(f"{MAX_BATCH_FILES} batches are saved already")
    _check_size(sum(t.nbytes for _, t in named_tensors(batch) if t.layout == torch.strided))
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        torch.save({"step": step, "batch": _plain(batch), "rng_state": rng_state}, draft)
        _check_size(draft.stat().st_size)
    return path


def _check_size(size: int) -> None:
    if size > MAX_BATCH_BYTES:
        raise AutopilotError(
            f"it takes {size / 2**20:.0f} MiB, over {MAX_BATCH_BYTES / 2**20:.0f} MiB"
        )


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        for _, tensor in named_tensors(value):
            # A copy, since saving a view would save the whole data set behind it.
            saved = tensor.detach().to("cpu", copy=True)
            return saved.as_subclass(Tensor) if saved.layout == torch.strided else saved
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    parts = children(value)
    if parts is None:
        return f"<{type(value).__name__}>"
    if isinstance(value, list | tuple):
        items = [_plain(part) for part in parts.values()]
        return items if isinstance(value, list) else tuple(items)
    return {k if type(k) in (str, int) else str(k): _plain(part) for k, part in parts.items()}
