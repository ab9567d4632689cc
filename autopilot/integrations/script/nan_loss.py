"""Lets `binary_cross_entropy` return NaN for a NaN, as other losses do.

It raises instead, which ends a VAE or a GAN in the forward pass, before any update that could
be skipped or rolled back. On a GPU it is a device-side assertion, which nothing can catch.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

Loss = Callable[..., Tensor]


def passing_nan_on(loss: Loss, is_protected: Callable[[], bool]) -> Loss:
    """Only a call that has failed is looked at, so a healthy one runs the same operations."""

    @wraps(loss)
    def binary_cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return loss(input, target, *args, **kwargs)
        except RuntimeError:
            if not (is_protected() and input.is_cpu and (_has_nan(input) or _has_nan(target))):
                raise
        # This raises again for any other fault, such as a value above 1.
        return loss(input.nan_to_num(0.5), target.nan_to_num(0.5), *args, **kwargs) * math.nan

    vars(binary_cross_entropy)["__prepare_scriptable__"] = lambda: loss  # for TorchScript
    return binary_cross_entropy


def _has_nan(tensor: Tensor) -> bool:
    return bool(tensor.isnan().any())
