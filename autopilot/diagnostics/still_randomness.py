"""Holds random draws still, so that a row gets the same values in a batch of any size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopilot.torch_utils import compat

# What stands for the draws of each operator, from its arguments.
_TYPICAL: dict[str, Callable[[dict[str, Any]], Any]] = {
    "bernoulli": lambda given: 1,
    "exponential": lambda given: 1,
    "rand": lambda given: 0.5,
    "randn": lambda given: 0.5,
    "uniform": lambda given: (given.get("from", 0) + given.get("to", 1)) / 2,
    "normal": lambda given: given.get("mean", 0) + given.get("std", 1) / 2,
    "randint": lambda given: (given.get("low", 0) + given["high"]) // 2,
    "random": lambda given: (given.get("from", 0) + (given.get("to") or 2)) // 2,
    "multinomial": lambda given: given["self"].argmax(-1, keepdim=True),
}


class StillRandomness(compat.DispatchMode):
    """A dispatch mode in which dropout drops nothing, and other draws are one typical value.

    A seed would not do: which draw a row gets depends on the shape of the tensor. A permutation
    stays random, since it relates rows to each other.
    """

    def __init__(self) -> None:
        super().__init__()
        self.precision = 0.0  # the rounding error of the coarsest type that an operator returned

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name().partition("::")[2].partition(".")[0].rstrip("_").removesuffix("_like")
        given = dict(zip(compat.argument_names(func), args, strict=False))
        # Fused kernels, as for attention and RNNs, take their dropout as an argument.
        for rate in ("p",) if name == "native_dropout" else ("dropout_p", "dropout"):
            if rate in given:
                args = [0.0 if key == rate else value for key, value in given.items()]
        result = func(*args, **(kwargs or {}))
        if name in _TYPICAL:
            result.copy_(torch.as_tensor(_TYPICAL[name](given | (kwargs or {}))))
        if isinstance(result, Tensor) and result.is_floating_point():
            # An accelerator may multiply float32 as TF32, which is as precise as float16.
            rounded = result.dtype is torch.float32 and not result.is_cpu
            dtype = torch.float16 if rounded else result.dtype
            if dtype.itemsize > 1:  # eight bits only store, and round each row alike
                self.precision = max(self.precision, torch.finfo(dtype).eps)
        return result
