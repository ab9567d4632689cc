"""Undoing what a forward pass did to buffers, such as BatchNorm's running statistics."""

import math

import torch
from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.tensors import copy_data, same_form
from autopilot._torch.wrappers import plain_name

_SMALL_ELEMENTS = 1 << 16  # larger buffers are masks and tables, which snapshots cover
_TINY_VARIANCE = 1e-3


class Buffers:
    """A model's buffers, with an on-device copy of each small one as the last update left it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.refresh()

    def refresh(self) -> None:
        """Lists the buffers again, and takes their present values as those of the last update."""
        self._modules = list(self._model.modules())
        # Each is looked up in its module's table every time, since a module may assign a new one.
        self._slots = {
            plain_name(f"{prefix}.{key}" if prefix else key): (private.buffer_table(module), key)
            for prefix, module in self._model.named_modules()
            for key, buffer in private.buffer_table(module).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer) and not buffer.is_meta
        }
        self._small = {
            name: (table, key)
            for name, (table, key) in self._slots.items()
            if _is_small_and_plain(table[key])
        }
        live = self._live_small()
        self._copies = [buffer.detach().clone() for buffer in live]
        self._shapes = [buffer.shape for buffer in live]
        copies = dict(zip(self._small, self._copies, strict=True))
        variances = [name for name in self._small if name.endswith("running_var")]
        self._variances = [self._small[name] for name in variances]
        self.has_variances = bool(variances)
        self._kept_variances = [copies[name] for name in variances]

    def is_current(self) -> bool:
        """Whether the model still has the layers that it had at `refresh`."""
        return self._modules == list(self._model.modules())

    def keep(self) -> None:
        """Accepts the forward passes so far, so that `restore` comes back to this point."""
        if not self._small:
            return
        live = self._live_small()
        if [buffer.shape for buffer in live] != self._shapes:
            self.refresh()
            return
        with torch.no_grad():
            private.foreach_copy_(self._copies, live)

    def restore(self) -> None:
        """Undoes the forward passes since `keep`."""
        self.load(dict(zip(self._small, self._copies, strict=True)))

    def variance_norms(self) -> list[Tensor]:
        """For `variance_growth`: the norm of each running variance now, then of each at `keep`."""
        live = [b for table, key in self._variances if (b := table.get(key)) is not None]
        if len(live) != len(self._kept_variances):
            return []
        try:
            return list(private.foreach_norm(live + self._kept_variances))
        except RuntimeError:  # a buffer of that name holds integers
            return []

    def load(self, saved: dict[str, Tensor]) -> None:
        """Copies saved values into the buffers of the same names."""
        for name, value in saved.items():
            table, key = self._slots.get(name, ({}, ""))
            buffer = table.get(key)
            # A cache that has been rebuilt at another size is left as it is.
            if buffer is not None and same_form(buffer, value) and _is_writable(buffer):
                copy_data(buffer.data, value)

    def live(self) -> dict[str, Tensor]:
        """Every buffer as it is now."""
        slots = self._slots.items()
        return {name: b for name, (table, key) in slots if (b := table.get(key)) is not None}

    def settled(self) -> dict[str, Tensor]:
        """Every buffer, without the effect of the forward passes since `keep`."""
        return self.live() | dict(zip(self._small, self._copies, strict=True))

    def _live_small(self) -> list[Tensor]:
        return [b for table, key in self._small.values() if (b := table.get(key)) is not None]


def variance_growth(norms: list[float]) -> float:
    """The largest factor by which a layer's running variance has grown. NaN if any norm is."""
    half = len(norms) // 2
    factors = [norms[i] / (norms[half + i] + _TINY_VARIANCE) for i in range(half)]
    return math.nan if math.isnan(sum(factors)) else max(factors)


def _is_writable(buffer: Tensor) -> bool:
    """A buffer that was expanded, or made in inference mode, cannot be changed by anyone."""
    if buffer.is_inference() or buffer.layout != torch.strided:
        return not buffer.is_inference()
    return all(step or size <= 1 for step, size in zip(buffer.stride(), buffer.shape, strict=True))


def _is_small_and_plain(buffer: Tensor | None) -> bool:
    return (
        buffer is not None
        and buffer.numel() <= _SMALL_ELEMENTS
        and buffer.layout == torch.strided
        and private.inner_tensors(buffer) is None
    )
