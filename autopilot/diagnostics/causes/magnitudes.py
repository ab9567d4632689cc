"""Finds the layer behind exploding or vanishing activations and gradients."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from autopilot._torch import private
from autopilot.backends.deepspeed_private import whole_shape
from autopilot.diagnostics.capture import StepCapture
from autopilot.diagnostics.causes import LOWER_RATE, Cause
from autopilot.diagnostics.causes.non_finite import explain_non_finite
from autopilot.diagnostics.layers import (
    CONVOLUTIONS,
    MIN_ROWS,
    ROOT,
    display_name,
    join_names,
    layer_of,
)
from autopilot.views.wording import sentence

MAX_LAYERS_SHOWN = 5
LARGE_INPUT = 100.0
LARGE_GAIN = 20.0  # a freshly initialised layer has a gain near 1
SMALL_GAIN = 0.01
JUMP_FACTOR = 100.0
VANISHED_SHARE = 1e-4  # of the largest layer's typical gradient
MIN_VANISHED_LAYERS = 3
VANISHED_RMS = 1e-8


@dataclass(slots=True)
class LayerNorms:
    """The gradient and weight norms of one layer's parameters together."""

    name: str
    grad_norm: float = 0.0
    weight_norm: float = 0.0
    count: int = 0

    @property
    def grad_rms(self) -> float:
        return self.grad_norm / math.sqrt(self.count or 1)


def layer_norms(capture: StepCapture) -> list[LayerNorms]:
    """The layers that have a gradient, in the model's order."""
    layers: dict[str, LayerNorms] = {}
    for name, gradient in capture.gradients.items():
        layer = layers.setdefault(layer_of(name), LayerNorms(layer_of(name)))
        layer.grad_norm = math.hypot(layer.grad_norm, gradient.norm)
        layer.weight_norm = math.hypot(layer.weight_norm, capture.weights[name].norm)
        layer.count += gradient.count
    return list(layers.values())


def _details(shown: list[LayerNorms]) -> dict[str, Any]:
    rows = [
        {"name": x.name, "grad_norm": _short(x.grad_norm), "weight_norm": _short(x.weight_norm)}
        for x in shown[:MAX_LAYERS_SHOWN]
    ]
    return {"layers": rows} if rows else {}


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def _linear_weights(capture: StepCapture) -> dict[str, str]:
    """The name of the weight of each linear or convolutional layer.

    Not `module.weight`: under spectral norm, reading that changes the layer's buffers.
    """
    return {
        name: key
        for name, module in capture.modules.items()
        if isinstance(module, (nn.Linear, *CONVOLUTIONS))
        and (key := f"{name}.weight".lstrip(".")) in capture.parameters
    }


def _fan_in(weight: Tensor) -> int:
    return math.prod(whole_shape(weight)[1:])


def _gains(capture: StepCapture, keys: dict[str, str]) -> dict[str, float]:
    """By how much each of these `_linear_weights` scales a typical input."""
    return {
        name: capture.weights[key].rms * math.sqrt(_fan_in(capture.parameters[key]))
        for name, key in keys.items()
        if capture.weights[key].count
    }


def _has_non_finite(capture: StepCapture) -> bool:
    return any(s.non_finite for s in (*capture.weights.values(), *capture.gradients.values()))


def explain_growth(capture: StepCapture) -> Cause:
    """Explains an exploding gradient, or a loss that spikes or diverges."""
    if _has_non_finite(capture):
        return explain_non_finite(capture)
    layers = sorted(layer_norms(capture), key=lambda layer: -layer.grad_norm)
    total = math.hypot(*(layer.grad_norm for layer in layers))
    cause = _large_weights(capture) or _large_input(capture) or _first_jump(capture)
    if not total:
        return replace(cause, summary=sentence(cause.summary)) if cause else overview(capture)
    top = layers[0]
    # Some layer always has the largest gradient, so that alone is no cause.
    largest = f"the largest gradient is in {capture.label(top.name)}, of norm {top.grad_norm:.3g}"
    if cause:
        cause.summary = sentence(f"{cause.summary}; {largest}")
    else:
        examined = "weights and inputs" if capture.input_peaks or capture.forward else "weights"
        summary = f"The cause is unknown: the {examined} are of ordinary size, and {largest}."
        cause = Cause(summary, [], conclusive=bool(capture.events))
        if isinstance(capture.modules.get(top.name), nn.RNNBase | nn.RNNCellBase):
            cause.advice.append("In a recurrent layer gradients compound over time: clip them.")
    cause.details |= _details(layers)
    return cause


def _large_input(capture: StepCapture) -> Cause | None:
    peaks = capture.input_peaks
    name = max(peaks, key=peaks.__getitem__, default=None)
    if name is None or peaks[name] < LARGE_INPUT:
        return None
    advice = [
        f"If that is unusual for {name}, find the outlier in the data; if not, normalise it.",
        "Setting clip_norm limits what one batch can do.",
    ]
    return Cause(f"the input {name} reaches {peaks[name]:.3g}", advice, "input", name)


def _large_weights(capture: StepCapture) -> Cause | None:
    keys = _linear_weights(capture).items()
    gains = _gains(capture, {n: key for n, key in keys if capture.parameters[key].requires_grad})
    large = sorted((n for n in gains if gains[n] > LARGE_GAIN), key=lambda n: -gains[n])
    if not large:
        return None
    name = large[0]
    advice = [LOWER_RATE, f"If {display_name(name)} began that large, initialise it smaller."]
    if len(large) > 1:
        advice = [f"The weights of {len(large)} layers have become very large. {LOWER_RATE}"]
    summary = f"the weights of {capture.label(name)} scale its input by about {gains[name]:.3g}"
    return Cause(summary, advice, "weight", name or ROOT)


def _first_jump(capture: StepCapture) -> Cause | None:
    """Finds the first module whose output, or else gradient, is far above all earlier ones."""
    for events, source, what in (
        (capture.forward, "module", "activations"),
        (capture.backward, "gradient", "gradients"),
    ):
        unit = capture.grad_scale if source == "gradient" else 1.0
        before = 0.0
        for event in events:
            peak = event.peak / unit
            name = event.module
            if event.place != "input" and before and peak > JUMP_FACTOR * max(before, 1.0):
                place = "the loss" if name is None else capture.label(name)
                summary = f"{what} jump from {before:.3g} to {peak:.3g} in {place}"
                advice = f"Look in {place} for an exp, or a division or root near zero."
                if name is None:
                    return Cause(summary, [advice], "loss", "loss")
                return Cause(summary, [advice], source, name or ROOT)
            if event.place != "input" or not before:
                before = max(before, peak)
    return None


def explain_vanishing(capture: StepCapture) -> Cause:
    layers = layer_norms(capture)
    if not layers or _has_non_finite(capture):
        return overview(capture)
    best = max(layer.grad_rms for layer in layers)
    vanished = [
        layer for layer in layers if layer.grad_rms < max(best * VANISHED_SHARE, VANISHED_RMS)
    ]
    if len(vanished) == len(layers):
        where = f"No layer gets a useful gradient (at most {best:.2g} a weight)"
    elif vanished:
        names = join_names([display_name(layer.name) for layer in vanished])
        where = (
            f"Almost no gradient reaches {names} (at most "
            f"{max(layer.grad_rms for layer in vanished):.2g} a weight, against {best:.2g})"
        )
    else:
        vanished = [min(layers, key=lambda layer: layer.grad_rms)]
        name, size = display_name(vanished[0].name), vanished[0].grad_rms
        where = f"The gradient is smallest in {name} ({size:.2g} a weight)"
    cause = _dead(capture) or _saturated(capture) or _small_weights(capture)
    if cause:
        cause.summary = f"{where}: {cause.summary}."
    else:
        advice = _vanishing_advice(capture, everywhere=len(vanished) == len(layers))
        cause = Cause(f"{where}.", advice, "gradient", vanished[-1].name)
    cause.details |= _details(sorted(vanished, key=lambda layer: layer.grad_rms))
    return cause


def explain_vanishing_with_depth(capture: StepCapture) -> Cause | None:
    """Finds a gradient that dies away before the first layers, as in a deep plain network.

    Small gradients in the middle of a model are usual, as in a residual branch that starts small.
    """
    layers = layer_norms(capture)
    if not layers or _has_non_finite(capture):
        return None
    best = max(layer.grad_rms for layer in layers)
    first = list(takewhile(lambda layer: 0 < layer.grad_rms < best * VANISHED_SHARE, layers))
    if len(first) < MIN_VANISHED_LAYERS:
        return None
    names = join_names([display_name(layer.name) for layer in first])
    summary = (
        f"The gradient vanishes on its way to {names}: it is {first[0].grad_rms:.2g} a weight in "
        f"the first, against {best:.2g} further on."
    )
    advice = _vanishing_advice(capture, everywhere=False)
    return Cause(summary, advice, "gradient", first[-1].name, _details(first))


def _vanishing_advice(capture: StepCapture, everywhere: bool) -> list[str]:
    advice = []
    if everywhere:
        advice.append("Unless the loss is at its minimum, look in it for a clamp or a tiny factor.")
    squashing = sum(isinstance(m, nn.Sigmoid | nn.Tanh) for m in capture.modules.values())
    if squashing > 2:
        advice.append(f"Each of {squashing} sigmoid or tanh layers shrinks it: use ReLU or GELU.")
    if capture.grad_scale == 1 and any(event.dtype == "float16" for event in capture.backward):
        advice.append("Small gradients round to zero in float16: use a GradScaler or bfloat16.")
    return advice or ["Use Kaiming initialisation, normalisation or residual connections."]


def _dead(capture: StepCapture, share: float = 0.9) -> Cause | None:
    worst = max(capture.dead_units, key=lambda layer: layer.share, default=None)
    if worst is None or worst.share < share or (worst.rows < MIN_ROWS and worst.share < 1):
        return None
    name = display_name(worst.layer)
    summary = f"{worst.dead} of {worst.units} units of {name} never fired on this batch"
    advice = [
        "A large update or a negative bias pushes units below zero for good: lower the rate.",
        f"Use LeakyReLU for {name}, or normalise before it.",
    ]
    return Cause(summary, advice, "module", worst.layer)


def _saturated(capture: StepCapture) -> Cause | None:
    for seen in capture.activations:
        if seen.saturated > 0.8:
            name = display_name(seen.layer)
            summary = f"{name} ({seen.kind}) is saturated in {seen.saturated:.0%} of its outputs"
            advice = f"What enters {name} is too large: normalise it, or use smaller weights."
            return Cause(summary, [advice], "module", seen.layer)
    return None


def _small_weights(capture: StepCapture) -> Cause | None:
    for name, gain in reversed(_gains(capture, _linear_weights(capture)).items()):
        if gain < SMALL_GAIN:
            summary = f"the weights of {capture.label(name)} scale what passes by about {gain:.2g}"
            advice = f"Check how {display_name(name)} is initialised, and lower the weight decay."
            return Cause(summary, [advice], "weight", name or ROOT)
    return None


def explain_dead_units(capture: StepCapture) -> Cause | None:
    if cause := _dead(capture, share=0.25):
        cause.summary += "."
        return cause
    # A unit that never fires passes no gradient to its row of the layer before it.
    shares = {
        name: float((grad.flatten(1) == 0).all(1).float().mean())
        for name, key in _linear_weights(capture).items()
        if (grad := capture.live_gradient(key)) is not None and not private.is_dtensor(grad)
    }
    name = max(shares, key=shares.__getitem__, default=None)
    if name is None or shares[name] < 0.25:
        return None
    summary = f"{shares[name]:.0%} of the units of {capture.label(name)} got no gradient this step."
    advice = (
        f"Lower the learning rate, or use LeakyReLU or normalisation after {display_name(name)}."
    )
    return Cause(summary, [advice], "gradient", name or ROOT)


def overview(capture: StepCapture) -> Cause:
    """Describes the layers' gradients, for a decision that has no explainer of its own."""
    if _has_non_finite(capture):
        return explain_non_finite(capture)
    layers = sorted(layer_norms(capture), key=lambda layer: -layer.grad_norm)
    if layers:
        least, most = layers[-1], layers[0]
        summary = (
            f"Gradient norms run from {least.grad_norm:.3g} in {display_name(least.name)} to "
            f"{most.grad_norm:.3g} in {display_name(most.name)}"
        )
    else:
        peak = max((stats.peak for stats in capture.weights.values()), default=0.0)
        summary = f"The weights are finite, up to {peak:.3g}, and there are no gradients to read"
    looks = (_large_weights, _large_input, _dead, _saturated)
    cause = next(filter(None, (look(capture) for look in looks)), None)
    if cause:
        cause.summary = f"{summary}; {cause.summary}."
    cause = cause or Cause(f"{summary}.", [])
    cause.details |= _details(layers)
    return cause
