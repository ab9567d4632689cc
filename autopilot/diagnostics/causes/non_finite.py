"""Finds where a NaN or an infinity came from."""

import math
from itertools import compress

from torch import Tensor, nn

from autopilot._torch.tensors import named_tensors
from autopilot._torch.wrappers import buffers_by_name
from autopilot.diagnostics.capture import StepCapture
from autopilot.diagnostics.causes import LOWER_RATE, Cause
from autopilot.diagnostics.layers import ROOT, display_name, join_names, layer_of
from autopilot.diagnostics.tensor_stats import count_all_non_finite, count_non_finite
from autopilot.diagnostics.trace import TraceEvent, first_non_finite

HUGE_WEIGHT = 1e4
HUGE_INPUT = 1e6
_HALF_OPERAND = 22.0  # a sum of 128 products of such values is the largest float16
_HALF_OVERFLOWS = "float16 overflows above 65504: use bfloat16, or run it in float32."
CLEAN_DATA = (
    "Find the sample in the data set and repair or drop it; look for missing values, and for a "
    "log of zero or a division by a zero deviation in the preprocessing."
)
UNSAFE_MATH = "a log or square root of a value at or below zero, a division by zero or a large exp"
_ADVICE_BY_OPERATION = {  # by the start of the backward operation's name
    ("Sqrt", "Rsqrt", "Pow", "Std"): "A root has an infinite slope at 0: add an epsilon inside it.",
    ("Log", "Xlogy"): "A log has an infinite slope at 0: clamp its argument, or use log_softmax.",
    ("Div", "Reciprocal"): "Add an epsilon to the divisor.",
    ("Acos", "Asin", "Atanh"): "Clamp the argument to just inside -1 and 1.",
    ("Exp",): "Clamp the argument of exp, or use logsumexp.",
}


def explain_non_finite(capture: StepCapture) -> Cause:
    """Returns the earliest cause that the evidence supports."""
    for look in (_weights, _forward, _batch, _loss, _backward, _optimizer, _gradients, _buffers):
        if cause := look(capture):
            return cause
    if capture.loss is not None:
        return Cause(
            "The weights are finite, and so were the loss and gradients when the batch ran again.",
            [
                "If the validation loss was the one at fault, check the validation data.",
                "Otherwise the fault depends on something outside the batch: a random draw on "
                "the device, state kept by the loss function, another rank, or the hardware.",
            ],
        )
    return _huge_weights(capture) or Cause(
        "The weights, buffers and gradients are finite, so the value arose in the data or in "
        "computing the loss.",
        ["Check the inputs and targets, and look for a mean over no elements."],
        conclusive=False,
    )


def _bad_state(capture: StepCapture) -> dict[str, str]:
    """For each parameter whose optimizer state is non-finite, the first such entry."""
    state = capture.backend.optimizer_state if capture.backend else capture.optimizer.state
    tensors = {
        (name, key): value
        for name, parameter in capture.parameters.items()
        for key, value in reversed(state.get(parameter, {}).items())
        if isinstance(value, Tensor)
    }
    return dict(compress(tensors, count_all_non_finite([*tensors.values()])))


def _weights(capture: StepCapture) -> Cause | None:
    parameters = capture.parameters
    names = list(compress(parameters, count_all_non_finite([*parameters.values()])))
    if not names:
        return None
    details = {"parameters": names[:10]}
    state = _bad_state(capture)
    if both := [name for name in names if name in state]:
        return Cause(
            f"The optimizer's {state[both[0]]} for {both[0]} is non-finite and so is the weight: "
            "the state, or a gradient that fed it, spoiled an earlier update.",
            _state_advice(capture, both[0]),
            "optimizer_state",
            both[0],
            details,
        )
    first = capture.weights[names[0]]
    if len(names) == 1 and first.peak < HUGE_WEIGHT:
        advice = [
            f"Only {names[0]} is affected: look for code that writes to it, such as its "
            "initialisation, a loaded checkpoint or a constraint."
        ]
    else:
        advice = [f"An earlier update was probably too large. {LOWER_RATE}"]
    return Cause(
        f"Weights were non-finite before this step, in {join_names(names)} "
        f"({first.non_finite} of {first.count} values in {names[0]}).",
        _half_precision_advice(capture, names[0]) or advice,
        "weight",
        names[0],
        details,
    )


def _half_precision_advice(capture: StepCapture, name: str) -> list[str]:
    if str(capture.parameters[name].dtype) != "torch.float16":
        return []
    return [
        f"{name} is stored in float16, where an optimizer's eps and squared gradients round to "
        "zero. Keep the weights in float32 and use autocast."
    ]


def _state_advice(capture: StepCapture, name: str) -> list[str]:
    return _half_precision_advice(capture, name) or [
        "A very large gradient overflows the optimizer's averages: use a tighter clip_norm.",
        "If the run was resumed, check the optimizer state in the checkpoint.",
    ]


def _optimizer(capture: StepCapture) -> Cause | None:
    for name, key in _bad_state(capture).items():
        summary = f"The optimizer's {key} for {name} is non-finite; the weights are still finite."
        return Cause(summary, _state_advice(capture, name), "optimizer_state", name)
    return None


def _huge_weights(capture: StepCapture, effect: str = "the forward pass") -> Cause | None:
    name = max(capture.weights, key=lambda name: capture.weights[name].peak, default=None)
    if name is None or capture.weights[name].peak < HUGE_WEIGHT:
        return None
    return Cause(
        f"The weights are finite but huge ({name} reaches {capture.weights[name].peak:.3g}), "
        f"enough for {effect} to overflow.",
        [f"The run probably diverged before this step. {LOWER_RATE}"],
        "weight",
        name,
    )


def _batch(capture: StepCapture) -> Cause | None:
    for name, tensor in named_tensors(capture.batch):
        if count := count_non_finite(tensor):
            summary = f"The batch is at fault: {name} has {count} non-finite of {tensor.numel()}"
            details = {}
            if tensor.ndim and not (tensor.is_sparse or tensor.is_nested):
                rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero().flatten()
                details["rows"] = rows[:10].tolist()
                summary += f" values, first in row {int(rows[0])}"
            return Cause(f"{summary}.", [CLEAN_DATA], "input", name, details)
    return None


def _huge_input(capture: StepCapture) -> Cause | None:
    for name, peak in capture.input_peaks.items():
        if peak >= HUGE_INPUT:
            summary = f"The batch is finite but huge: {name} reaches {peak:.3g} and overflows."
            advice = "Normalise or clip it, and look for a placeholder for missing values."
            return Cause(summary, [advice], "input", name)
    return None


def _forward(capture: StepCapture) -> Cause | None:
    events = capture.forward
    index = first_non_finite(events)
    if index is None or not _forward_mattered(capture):
        return None
    event = events[index]
    if event.place == "input" and event.caller is None:
        summary = f"The model's input `{event.worst}` was already non-finite."
        return _batch(capture) or Cause(summary, [CLEAN_DATA], "input", event.worst)
    name = (event.caller if event.place == "input" else event.module) or ""
    module = capture.modules[name]
    if not (module.training and _keeps_statistics(module)) and (cause := _buffers(capture, name)):
        return cause
    if event.place == "input":
        summary = (
            f"Values first became non-finite in the forward method of {capture.label(name)}, "
            f"just before it called {display_name(event.module or '')}."
        )
    else:
        subject = capture.label(name, "Layer")
        summary = f"{subject} was the first module whose output was non-finite."
    cause = _huge_weights(capture, capture.label(name)) or _huge_input(capture)
    before = events[index - 1].peak if index else 0.0
    advice = _forward_advice(module, event, before)
    # Its result may have another type, but its backward operations show what it computes in.
    in_half = any(one.module == name and one.dtype == "float16" for one in capture.backward)
    if in_half and before > _HALF_OPERAND:
        summary += f" It computes in float16, which overflows, on values of up to {before:.3g}."
        advice = [_HALF_OVERFLOWS, "If those values grew in training, normalise them."]
    cause = cause or Cause(summary, advice, "module", name or ROOT)
    cause.details |= {"module": name or ROOT, "dtype": event.dtype}
    return cause


def _forward_mattered(capture: StepCapture) -> bool:
    """Whether non-finite values got out of the model, which may have masked them instead."""
    if capture.loss is not None and math.isfinite(capture.loss):
        return False
    return any(e.severity for e in capture.forward if e.place == "output" and e.caller is None)


def _forward_advice(module: nn.Module, event: TraceEvent, before: float) -> list[str]:
    advice = []
    if event.dtype == "float16":
        advice.append(_HALF_OVERFLOWS)
    if before > 1e3:
        advice.append(
            f"The values before it reach {before:.3g}: normalise them, or lower the rate."
        )
    kind = type(module).__name__.lower()
    if "attention" in kind or "softmax" in kind:
        advice.append("A row that is masked entirely makes softmax NaN: check the masks.")
    return advice or [f"Look there for {UNSAFE_MATH}."]


def _loss(capture: StepCapture) -> Cause | None:
    if capture.loss is None or math.isfinite(capture.loss):
        return None
    peak = capture.forward[-1].peak if capture.forward else 0.0
    cause = _huge_weights(capture, "the loss") or _huge_input(capture)
    return cause or Cause(
        f"The batch and the model's output (up to {peak:.3g}) were finite, but the loss was "
        f"{capture.loss}.",
        [
            f"Look in the loss function for {UNSAFE_MATH}; prefer losses that take logits.",
            "A mean over no elements is NaN: check for a batch whose labels are all ignored.",
        ],
        "loss",
        "loss",
    )


def _backward(capture: StepCapture) -> Cause | None:
    events = [event for event in capture.backward if event.severity]
    if not events or not any(stats.non_finite for stats in capture.gradients.values()):
        return None
    event = events[0]
    operation = event.names[0]
    advice = [text for starts, text in _ADVICE_BY_OPERATION.items() if operation.startswith(starts)]
    if event.dtype == "float16":
        advice.append("float16 gradients overflow above 65504: lower the loss scale.")
    if advice and "Backward" in operation:
        advice.append("torch.where does not help: the branch not taken still has a gradient.")
    details = {"operation": operation} if operation else {}
    at = f", in {operation}" if operation else ""
    if event.module is None:
        advice = advice or [f"Check the targets, and look in the loss function for {UNSAFE_MATH}."]
        summary = f"The model's output was finite, but the gradient of the loss was not{at}."
        cause = Cause(summary, advice, "loss", "loss", details)
    else:
        summary = (
            "The forward pass was finite; the gradient first became non-finite in "
            f"{capture.label(event.module)}{at}."
        )
        advice = advice or [f"The gradient overflowed there. {LOWER_RATE}"]
        cause = Cause(summary, advice, "gradient", event.module or ROOT, details)
    return _huge_weights(capture, "the gradients") or _huge_input(capture) or cause


def _gradients(capture: StepCapture) -> Cause | None:
    """Narrows the cause down from the gradients alone, for a step that was not traced."""
    layers = list(dict.fromkeys(layer_of(name) for name in capture.gradients))
    bad = list(dict.fromkeys(layer_of(n) for n, s in capture.gradients.items() if s.non_finite))
    if not bad or capture.loss is not None:
        return None
    if cause := _huge_weights(capture):
        return cause
    details = {"non_finite_gradients": bad[-10:]}
    if len(bad) < len(layers):
        summary = (
            f"The weights are finite; the last layer with a non-finite gradient is "
            f"{display_name(bad[-1])}, so the fault is in it or just after it."
        )
        advice = f"Look around {display_name(bad[-1])} for a root, log or division at zero."
        return Cause(summary, [advice], "gradient", bad[-1], details, conclusive=False)
    if capture.reported_loss is not None and math.isfinite(capture.reported_loss):
        summary = "The loss was finite, so the gradient became non-finite in the backward pass."
        advice = "Look near the loss for a root, norm, log or division at zero."
        return Cause(summary, [advice], details=details, conclusive=False)
    summary = (
        "The weights are finite and every layer's gradient is non-finite, so the fault is in "
        "the batch, the forward pass or the loss."
    )
    for name, buffer in buffers_by_name(capture.modules).items():
        if _keeps_statistics(capture.modules.get(layer_of(name))) and count_non_finite(buffer):
            summary = (
                f"The weights are finite, but non-finite values reached "
                f"{display_name(layer_of(name))}, so the fault is in the batch or before it."
            )
            break
    advice = "Check the batch for missing values; that is the most common cause."
    return Cause(summary, [advice], details=details, conclusive=False)


def _keeps_statistics(module: nn.Module | None) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def _buffers(capture: StepCapture, within: str | None = None) -> Cause | None:
    for name, buffer in buffers_by_name(capture.modules).items():
        owner = name.rpartition(".")[0]
        if within in (None, owner) and count_non_finite(buffer):
            advice = f"Look at the code that fills {name}."
            if _keeps_statistics(capture.modules[owner]):
                advice = (
                    "An earlier batch spoiled these running statistics, which only evaluation "
                    "uses. Find that batch, and roll back or call reset_running_stats()."
                )
            summary = f"The weights are finite, but the buffer {name} is not."
            return Cause(summary, [advice], "buffer", name)
    return None
