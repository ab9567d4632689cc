"""Undoes what a forward pass did to buffers such as BatchNorm's running statistics."""

import torch
from torch import Tensor, nn

from autopilot.training.objects import is_sharded, plain_name

_SMALL = 1 << 16  # elements; larger ones are masks and tables, which snapshots cover
_TINY_VARIANCE = 1e-3


class Buffers:
    """Holds a copy, on the device, of each small buffer as the last update left it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.refresh()

    def refresh(self) -> None:
        # Looked up by owner and key each time, since modules may assign a new tensor.
        self._slots = {
            plain_name(f"{prefix}.{key}" if prefix else key): (module._buffers, key)
            for prefix, module in self._model.named_modules()
            for key, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        }
        self._small = {
            name: slot
            for name, slot in self._slots.items()
            if (buffer := slot[0][slot[1]]) is not None
            and buffer.numel() <= _SMALL
            and buffer.layout == torch.strided
            and not is_sharded(buffer)
        }
        live = self._live()
        self._copies = [buffer.detach().clone() for buffer in live]
        self._shapes = [buffer.shape for buffer in live]
        self._variances = [i for i, name in enumerate(self._small) if name.endswith("running_var")]

    def keep(self) -> None:
        if not self._small:
            return
        live = self._live()
        if [buffer.shape for buffer in live] != self._shapes:
            self.refresh()
            return
        with torch.no_grad():
            torch._foreach_copy_(self._copies, live)

    def variance_growth(self) -> Tensor | None:
        """The most by which any layer's running variance has grown since the last update."""
        if not self._variances or len(live := self._live()) != len(self._copies):
            return None
        both = [tensors[i] for tensors in (live, self._copies) for i in self._variances]
        try:
            now, before = torch.stack(torch._foreach_norm(both)).float().chunk(2)
        except RuntimeError:  # they are on several devices
            return None
        return (now / (before + _TINY_VARIANCE)).max()

    def restore(self) -> None:
        self.load(dict(zip(self._small, self._copies, strict=True)))

    def load(self, saved: dict[str, Tensor]) -> None:
        for name, value in saved.items():
            owner, key = self._slots.get(name, ({}, ""))
            buffer = owner.get(key)
            # A cache that has been rebuilt at another size is left as it is.
            if buffer is not None and buffer.shape == value.shape and not buffer.is_inference():
                buffer.data.copy_(value)

    def live(self) -> dict[str, Tensor]:
        slots = self._slots.items()
        return {name: b for name, (owner, key) in slots if (b := owner.get(key)) is not None}

    def settled(self) -> dict[str, Tensor]:
        """Every buffer, without the effect of the forward passes since the last update."""
        return self.live() | dict(zip(self._small, self._copies, strict=True))

    def _live(self) -> list[Tensor]:
        return [b for owner, key in self._small.values() if (b := owner.get(key)) is not None]
