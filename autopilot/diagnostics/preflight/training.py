"""Preflight's checks that train on the batch for a few steps and then restore the weights."""

import inspect
import math
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from statistics import fmean

import torch
from torch import Tensor
from torch.optim import Optimizer

from autopilot._torch.wrappers import parameters_of
from autopilot.diagnostics.capture import StepCapture
from autopilot.diagnostics.causes.magnitudes import explain_vanishing_with_depth
from autopilot.diagnostics.gradients import gradients_of
from autopilot.diagnostics.layers import join_names
from autopilot.diagnostics.preflight.optimizer import rates_of
from autopilot.diagnostics.preflight.report import Check, Status, describe, failures
from autopilot.diagnostics.sandbox import (
    LossFn,
    clone_without_hooks,
    copy_batch,
    memo_sharing_parameters,
    sandbox,
)
from autopilot.diagnostics.tensor_stats import values
from autopilot.mistakes.base import Measurement
from autopilot.mistakes.detached import Cut, DetachFinder
from autopilot.mistakes.families.lost_updates import WeightMovement
from autopilot.mistakes.families.scaler_misuse import measure_eps
from autopilot.mistakes.families.untrained_parameters import Detached
from autopilot.state.objects import direction_of
from autopilot.views.wording import plural

FIT_RATES = (1e-3, 1e-2, 1e-4, 1e-1)
FIT_STEPS = 50
MIN_FIT_STEPS = 4  # a layer behind one that starts at zero, as in LoRA, gets its gradient late
RATE_STEPS = 8
_ADAPTIVE = (torch.optim.Adam, torch.optim.NAdam, torch.optim.RAdam, torch.optim.RMSprop)


class OneBatchTrainer:
    """Trains on one batch for a few steps inside a sandbox, and notes which weights learn."""

    def __init__(self, capture: StepCapture, loss_fn: LossFn) -> None:
        self.capture = capture
        self.sign = direction_of(capture.optimizer).sign  # the losses it returns are times this
        self._loss_fn = loss_fn
        self.trainable = {name: p for name, p in capture.parameters.items() if p.requires_grad}
        self.partly_frozen = len(self.trainable) < len(capture.parameters)
        self.reached = set(capture.rerun_gradients)
        self.moved = {name for name, stats in capture.rerun_gradients.items() if stats.peak}

    def fit(self, rate: float, goal: float) -> list[float]:
        """The losses under a fresh Adam, so that a poor rate is not blamed on the model."""
        weights = list(self.trainable.values())
        half = any(weight.dtype == torch.float16 for weight in weights)
        adam = torch.optim.Adam(weights, rate, eps=1e-3 if half else 1e-8, maximize=self.sign < 0)
        losses = []
        with sandbox(self.capture.model, weights):
            for loss in islice(self._train(adam, None, dense=True), FIT_STEPS):
                losses.append(loss)
                if loss <= goal and len(losses) >= MIN_FIT_STEPS:
                    break
        adam.param_groups.clear()  # else it could pass for a second optimizer of the user's
        return losses

    def try_optimizer(
        self, rates: Sequence[float] = (), clip_norm: float | None = None, steps: int = RATE_STEPS
    ) -> tuple[list[float], Measurement | None]:
        """The losses under a copy of the optimizer, and how half-precision weights moved."""
        original = self.capture.optimizer
        optimizer = clone_without_hooks(original, memo_sharing_parameters(original))
        for group, rate in zip(optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        movement, losses = WeightMovement(self.trainable, optimizer), []
        with sandbox(self.capture.model, self.trainable.values()):
            for loss in islice(self._train(optimizer, clip_norm, dense=False), steps):
                losses.append(loss)
                movement.after_update()
                movement.before_update(lambda weight: weight.grad)
        counts = {name: pair.tolist() for name, pair in movement.counts().items()}
        return losses, movement.measure(counts, max(rates_of(optimizer))) if counts else None

    def find_cut(self, names: list[str]) -> Cut | None:
        """The `detach` that keeps the gradient from some of these parameters, if there is one."""
        batch = copy_batch(self.capture.batch)
        with (
            sandbox(self.capture.model),
            DetachFinder({n: self.trainable[n] for n in names}) as finder,
        ):
            self._loss_fn(batch)
        return next(iter(finder.cuts), None)

    def _train(self, optimizer: Optimizer, clip_norm: float | None, dense: bool) -> Iterator[float]:
        def closure() -> float:
            torch.clear_autocast_cache()  # it would serve the weights from before the update
            loss = self._loss_fn(copy_batch(self.capture.batch))
            found = gradients_of(loss, list(self.trainable.values()))
            present = [values(gradient) for gradient in found if gradient is not None]
            norm = float(torch.nn.utils.get_total_norm(present)) if clip_norm else 0.0
            factor = clip_norm / norm if clip_norm and norm > clip_norm else 1.0
            for (name, weight), gradient in zip(self.trainable.items(), found, strict=True):
                weight.grad = None
                if gradient is not None:
                    self._note(name, gradient)
                    weight.grad = (gradient.to_dense() if dense else gradient) * factor
            return float(loss.detach())

        argument = inspect.signature(optimizer.step).parameters.get("closure")
        needs_closure = argument is not None and argument.default is argument.empty
        loss = 0.0
        while math.isfinite(loss):
            loss = float(optimizer.step(closure)) if needs_closure else closure()
            yield self.sign * loss
            if not needs_closure:
                optimizer.step()

    def _note(self, name: str, gradient: Tensor) -> None:
        self.reached.add(name)
        if name not in self.moved and bool(values(gradient).nan_to_num().any()):
            self.moved.add(name)


def check_overfit(trial: OneBatchTrainer, first: float) -> Check:
    first *= (sign := trial.sign)
    goal = first - abs(first) / 2
    best, steady = first, False
    for rate in FIT_RATES:
        losses = trial.fit(rate, goal)
        if losses[-1] <= goal or abs(losses[-1]) < 1e-4:
            then, now = sign * first, sign * losses[-1]
            message = f"The loss went from {then:.3g} to {now:.3g} in {len(losses)} steps."
            return Check("overfit", "ok", message)
        if math.isfinite(losses[-1]):
            best = min(best, fmean(losses[-10:]))
            steady |= rate == max(FIT_RATES) and all(b < a for a, b in pairwise(losses))
    message = (
        f"On this one batch, {FIT_STEPS} steps of Adam at each of {len(FIT_RATES)} rates took "
        f"the loss from {sign * first:.3g} no further than {sign * best:.3g}."
    )
    enough = 0.01 if trial.partly_frozen else 0.05  # an adapter alone cannot do much
    if steady or best < first - abs(first) * enough:
        fix = "None if the model is small or the loss has a floor; else try a smaller batch."
        return Check("overfit", "warning", message, fix)
    fix = "Check that the targets belong to the inputs, and that the output depends on the input."
    return Check("overfit", "failed", message, fix)


def check_rate(
    trial: OneBatchTrainer | None, capture: StepCapture, peaks: list[float], clip_norm: float | None
) -> Check:
    """Judges each group's highest scheduled rate, by its size and by trying it."""
    optimizer = capture.optimizer
    kind = type(optimizer).__name__
    if any(g.get("lr") is None or g.get("relative_step") for g in optimizer.param_groups):
        return Check("rate", "ok", f"{kind} chooses its own rate.")
    rate = max(peaks)
    subject = f"The learning rate of {rate:g}"
    if not rate > 0:
        return Check("rate", "failed", f"{subject} changes nothing.", "Set a positive rate.")
    high = isinstance(optimizer, _ADAPTIVE) and rate > 0.05
    if underflow := failures("rate", measure_eps(capture.parameters, optimizer)):
        return underflow[0]
    try:
        losses, movement = trial.try_optimizer(peaks, clip_norm) if trial else ([], None)
    except Exception as error:
        message = f"A trial of {kind} raised {describe(error)}"
        if "does not support" in str(error):
            return Check("rate", "failed", message, "Use an optimizer that suits these weights.")
        return Check("rate", "skipped", message)
    if trial and losses:
        worst = max(losses) if high else min(losses[-3:])
        worst = worst if math.isfinite(losses[-1]) else losses[-1]
        if not worst <= 10 * max(abs(losses[0]), 1.0):
            then, now = trial.sign * losses[0], trial.sign * worst
            message = f"{subject} takes the loss from {then:.3g} to {now:.3g} on this batch."
            if max(rates_of(optimizer)) < rate:  # the trial had no warm-up, and the run has
                return Check("rate", "warning", message, "Lower it, unless the warm-up is long.")
            return Check("rate", "failed", message, "Lower it tenfold or more, or add a warm-up.")
    if rounded := failures("rate", movement):
        return rounded[0]
    if high or rate < 1e-7:
        message = f"{subject} is very {'high' if high else 'low'} for {kind}."
        usual = "1e-5 to 1e-2" if isinstance(optimizer, _ADAPTIVE) else "1e-4 to 1"
        return Check("rate", "warning", message, f"{usual} is usual.")
    if 0 in peaks:
        message = f"The learning rate of group {peaks.index(0)} is 0."
        return Check("rate", "warning", message, "Raise it, or freeze those parameters.")
    tried = f" was stable for {len(losses)} steps" if losses else ""
    return Check("rate", "ok", f"{kind} at {rate:g}{tried}.")


def check_gradients(trial: OneBatchTrainer) -> list[Check]:
    """Finds parameters without a gradient. Call it after the trials, whose steps count too."""
    optimizer = trial.capture.optimizer
    held = set(parameters_of(optimizer))
    names = [name for name, parameter in trial.trainable.items() if parameter in held]
    unreached = [name for name in names if name not in trial.reached]
    zero = [name for name in names if name in trial.reached and name not in trial.moved]
    found = [*_check_unreached(trial, unreached), *_check_zero(trial, zero)]
    if cause := explain_vanishing_with_depth(trial.capture):
        # An adaptive optimizer makes up for much of a gradient's scale.
        status: Status = "failed" if isinstance(optimizer, torch.optim.SGD) else "warning"
        found.append(Check("gradients", status, cause.summary, " ".join(cause.advice)))
    count = plural(len(names), "parameter")
    return found or [Check("gradients", "ok", f"Finite and non-zero for all {count}.")]


def _check_unreached(trial: OneBatchTrainer, names: list[str]) -> Iterator[Check]:
    if names and (cut := trial.find_cut(names)):
        yield from failures("gradients", Detached.behind(cut))
        names = [name for name in names if name not in cut.names]
    if names:
        fix = "None if they serve other batches or are not needed; else use them in the loss."
        yield Check("gradients", "warning", f"The loss does not use {join_names(names, 6)}.", fix)


def _check_zero(trial: OneBatchTrainer, names: list[str]) -> Iterator[Check]:
    learning = {name.rpartition(".")[0] for name in trial.moved}
    routed = any("expert" in layer for layer in learning)
    # Such as an expert that got no row, or a bias that cancels out of a ranking loss.
    idle = [n for n in names if (routed and "expert" in n) or n.rpartition(".")[0] in learning]
    if dead := [name for name in names if name not in idle]:
        message = f"The gradient stays zero for {join_names(dead, 6)}."
        fix = "Look after them for dead ReLUs, weights that all start at zero, round() or sign()."
        yield Check("gradients", "failed", message, fix)
    if idle:
        message = (
            f"The gradient stays zero for {join_names(idle, 6)}, though others beside them learn."
        )
        fix = "None if they serve other batches or cannot affect the loss; else check their input."
        yield Check("gradients", "warning", message, fix)
