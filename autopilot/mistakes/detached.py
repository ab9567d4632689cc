"""Finds the `detach` that keeps a gradient from some parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autopilot._torch.graph import leaves
from autopilot._torch.tensors import tensors_in
from autopilot._torch.user_code import user_line

# These take only the shape or type of their argument.
_IGNORES_VALUES = ("_like", "new_")


@dataclass(frozen=True, slots=True)
class Cut:
    """A place where a tensor was taken out of the graph, and the parameters behind it."""

    names: tuple[str, ...]
    where: str | None


class DetachFinder(TorchFunctionMode):
    """A context that follows detached tensors through one forward pass.

    A cut counts only if its values enter the graph again. That tells a detached branch from a
    layer whose output is dropped, such as BERT's pooler, or is detached for logging.
    """

    def __init__(self, suspects: dict[str, Tensor]) -> None:
        super().__init__()
        self.cuts: list[Cut] = []
        self._names = {id(parameter): name for name, parameter in suspects.items()}
        self._origin = WeakIdKeyDictionary()  # for each tensor, the cut that its values come from

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.cuts and torch.is_grad_enabled():
            try:
                self._follow(func, tensors_in([args, kwargs]), tensors_in(result))
            except Exception:  # an exotic tensor must not end training
                self._names = {}
        return result

    def _follow(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = getattr(func, "__name__", "")
        if not (inputs and outputs and self._names) or any(s in name for s in _IGNORES_VALUES):
            return
        cut = next((self._origin[t] for t in inputs if t in self._origin), None)
        if any(output.requires_grad for output in outputs):
            self.cuts += [cut] if cut else []
            return
        if _detaches(func) and inputs[0].grad_fn is not None:
            behind = set(map(id, leaves(inputs[0])))
            names = tuple(name for key, name in self._names.items() if key in behind)
            cut = Cut(names, user_line()) if names else cut
        if cut:
            self._origin.update(dict.fromkeys(outputs, cut))


def _detaches(func: Any) -> bool:
    is_data = getattr(getattr(func, "__self__", None), "__name__", None) == "data"
    return is_data or func in (Tensor.detach, torch.detach, torch.tensor)
