"""Preflight's probes for the mistakes in the model and the data that a live run also names."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

from torch import Tensor, nn

from autopilot._torch.tensors import tensors_in
from autopilot._torch.wrappers import wrapper_chain
from autopilot.diagnostics.capture import StepCapture
from autopilot.diagnostics.preflight.report import Check, failures
from autopilot.diagnostics.preflight.training import OneBatchTrainer
from autopilot.diagnostics.sandbox import LossFn, copy_batch, sandbox
from autopilot.mistakes.families.collapse import OutputSpread, SameOutput
from autopilot.mistakes.families.data_misuse import class_labels, measure_order, measure_shift
from autopilot.mistakes.families.input_leak import measure_leak
from autopilot.mistakes.model_calls import FinishedCall, ModelCalls
from autopilot.mistakes.probes import CallKeeper

_MANY_ROWS = 8  # of one class, which a shuffled batch rarely is
_GRACE = 20  # steps in which the spread of embeddings must halve, for the trial to go on
_STEPS = 200


def check_calls(capture: StepCapture, loss_fn: LossFn) -> Iterator[Check]:
    keeper = CallKeeper(capture.model)
    with sandbox(capture.model):
        heard_loss = _heard(capture.model, loss_fn, keeper.add_call, keeper.begin_call)
        loss = heard_loss(copy_batch(capture.batch))
        keeper.add_loss(loss)
        labelled = class_labels(loss)
    calls = keeper.kept
    del keeper, heard_loss, loss  # and with them the graph
    for kept in calls:
        yield from failures("input_leak", measure_leak(kept))
        yield from failures("data_misuse", measure_shift(kept))
    if labelled:
        yield from _check_order(*labelled, capture.batch)


def _check_order(labels: Tensor, classes: int, batch: Any) -> Iterator[Check]:
    if sorted_data := measure_order(labels, classes):
        yield from failures("data_misuse", sorted_data)
    elif len(labels) >= _MANY_ROWS and classes > 2 and bool((labels == labels[0]).all()):
        given = (t.flatten().tolist() for t in tensors_in(batch) if t.numel() == len(labels))
        if labels.tolist() not in given:  # the loss makes them up, as a contrastive one does
            return
        message = f"All {len(labels)} samples of the batch are of one class, out of {classes}."
        fix = "Shuffle the training data, if it is sorted by class."
        yield Check("data_misuse", "warning", message, fix)


def check_collapse(capture: StepCapture, loss_fn: LossFn) -> Iterator[Check]:
    """Trains embeddings on the batch, to see whether the loss is content with one for all."""
    spread = OutputSpread()
    heard_loss = _heard(capture.model, loss_fn, spread.add_call)
    latest: SameOutput | None = None
    spreads: list[float] = []

    def measured_loss(batch: Any) -> Any:
        nonlocal latest
        spread.add_loss(loss := heard_loss(batch))
        if "embedding" not in (measured := spread.take()):
            raise _StaysApart  # on one batch, targets keep the outputs apart
        latest = spread.judge({name: tensor.tolist() for name, tensor in measured.items()})
        spreads.append(float(measured["outputs"][0]))
        if len(spreads) > _GRACE and spreads[-1] > spreads[0] / 2:
            raise _StaysApart
        return loss

    with suppress(Exception):  # a probe that cannot run finds nothing
        OneBatchTrainer(capture, measured_loss).try_optimizer(steps=_STEPS)
        yield from failures("collapse", latest)


class _StaysApart(Exception):
    """Ends a trial whose outputs will not collapse."""


def _heard(
    model: nn.Module,
    loss_fn: LossFn,
    hear: Callable[[FinishedCall], None],
    begin: Callable[[nn.Module, Any], None] = lambda *_: None,
) -> LossFn:
    """`loss_fn`, with `hear` told of each call to the model, or else to its parts."""
    *_, plain = wrapper_chain(model)
    calls = ModelCalls(plain, begin, hear)

    def heard_loss(batch: Any) -> Any:
        with closing(calls):
            calls.hook_root_and_parts()
            return loss_fn(batch)

    return heard_loss
