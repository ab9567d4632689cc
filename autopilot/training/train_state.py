"""What a run has learned: reading it, checking it, and putting it back."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from autopilot.training.buffers import Buffers
from autopilot.training.gradients import total_norm
from autopilot.training.objects import TrainingObjects, is_sharded, local, reshard, size_of
from autopilot.training.trees import leaves, tensors_in

Tree = dict[str, Any]

# Schedules write these, and the schedule stays on the loop's clock.
_SCHEDULED = {"params", "param_names", "lr", "initial_lr", "momentum", "betas", "weight_decay"}


def follows_data(item: Any) -> bool:
    """Loaders, samplers and generators move on at a rollback; only a resume restores them."""
    data = isinstance(item, Iterable | torch.Generator) and not isinstance(item, nn.Module)
    return data or hasattr(item, "last_epoch")


class TrainState:
    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self.buffers = Buffers(objects.model)
        self._state_objects = {
            k: item for k, item in objects.state.items() if not follows_data(item)
        }
        self._mine: dict[str, Tensor] = {}
        self.refresh()
        # Masks, forbidden classes and observers hold infinities by design.
        self._exempt = {
            path
            for path, tensor in leaves(self.view())
            if path[0] != "optimizer" and not _finite(tensor)
            if path[0] != "weights" or not local(tensor).isnan().any()
        }

    def refresh(self) -> dict[str, Tensor]:
        """Lists what can change, and returns the parameters that are new to the list."""
        named = self._objects.named_parameters()
        held = {id(p) for p in self._objects.optimized()}
        frozen = {name for name, p in named.items() if not p.requires_grad} - set(self._mine)
        # A few frozen weights may be changed by hand, as a teacher's are. A frozen base is not.
        if size_of(named[name] for name in frozen) <= 0.6 * size_of(named.values()):
            frozen = set()
        self._changing = {name: p for name, p in named.items() if name not in frozen}
        # What another optimizer trains is its own pilot's to roll back.
        mine = {n: p for n, p in self._changing.items() if id(p) in held or not p.requires_grad}
        new = {name: p for name, p in mine.items() if name not in self._mine}
        self._mine = mine
        return new

    def weights(self) -> Tree:
        return {"weights": dict(self._changing), "buffers": self.buffers.settled()}

    def view(self) -> Tree:
        """References to the live state, as of the last update."""
        optimizer, scaler = self._objects.optimizer, self._objects.scaler
        state = optimizer.state
        return {
            "weights": dict(self._mine),
            "buffers": self.buffers.settled(),
            "optimizer": {name: state[p] for name, p in self._mine.items() if p in state},
            "groups": [
                {key: value for key, value in group.items() if key not in _SCHEDULED}
                for group in optimizer.param_groups
            ],
            "objects": {name: item.state_dict() for name, item in self._state_objects.items()},
            "scaler": [scaler._scale, scaler._growth_tracker] if scaler else [None, None],
        }

    def schedule(self) -> Tree:
        scheduler = self._objects.scheduler
        groups = self._objects.optimizer.param_groups
        state = scheduler.state_dict() if scheduler else None
        return {"scheduler": state, "rates": [group.get("lr") for group in groups]}

    def probe(self, view: Tree) -> Tensor:
        """One number, on the device, that is not finite if anything in the state is not."""
        if self._exempt:
            tensors = [tensor for path, tensor in leaves(view) if path not in self._exempt]
        else:
            tensors = tensors_in(view)
        with torch.no_grad():
            return total_norm([local(t) for t in tensors if _checkable(t)])

    def damage(self, view: Tree | None = None, healthy: bool = False) -> str | None:
        """The first part of the state that is not finite, in words.

        Minus infinity in a weight or buffer of a `healthy` step is a mask that was built late.
        """
        view = view or self.view()
        if bool(self.probe(view).isfinite()) and not self._exempt:
            return None
        for path, tensor in leaves(view):
            if _finite(tensor):
                continue
            if healthy and path[0] in ("weights", "buffers") and (local(tensor) < torch.inf).all():
                self._exempt.add(path)
            if path not in self._exempt or (path[0] == "weights" and local(tensor).isnan().any()):
                return _in_words(path)
        return None

    def damaged_buffer(self) -> str | None:
        return self.damage({"buffers": self.buffers.live(), "zero": torch.zeros(())})

    @torch.no_grad()
    def load(self, saved: Tree) -> None:
        """Copies in place, so that compiled graphs, DDP's buckets and `saved` all stay valid."""
        reshard(self._objects.model)
        for name, value in saved["weights"].items():
            if name in self._changing:
                local(self._changing[name]).copy_(value)
        self.buffers.load(saved["buffers"])
        self.buffers.keep()
        if "optimizer" not in saved:
            return
        self._load_optimizer(saved)
        for name, state in saved["objects"].items():
            if name in self._state_objects:
                self._state_objects[name].load_state_dict(
                    placed_like(self._state_objects[name].state_dict(), state)
                )
        scaler = self._objects.scaler
        if scaler is not None and scaler._scale is not None and scaler._growth_tracker is not None:
            scale, growth = saved["scaler"]
            if scale is not None:  # else it had not found its level yet, and keeps the one it has
                scaler._scale.copy_(scale)
                scaler._growth_tracker.copy_(growth)

    def load_schedule(self, saved: Tree) -> None:
        if self._objects.scheduler and saved["scheduler"]:
            self._objects.scheduler.load_state_dict(copy.deepcopy(saved["scheduler"]))
        for group, rate in zip(self._objects.optimizer.param_groups, saved["rates"], strict=False):
            group["lr"] = placed_like(group["lr"], rate)

    def _load_optimizer(self, saved: Tree) -> None:
        optimizer = self._objects.optimizer
        for group, values in zip(optimizer.param_groups, saved["groups"], strict=False):
            group.update({key: placed_like(group.get(key), value) for key, value in values.items()})
        on_device = {
            id(p)
            for group in optimizer.param_groups
            if group.get("fused") or group.get("capturable")
            for p in group["params"]
        }
        for name, parameter in self._mine.items():
            live = optimizer.state.pop(parameter, {})  # Adam has none before its first update
            for key, value in saved["optimizer"].get(name, {}).items():
                if isinstance(value, Tensor) and live.get(key) is None:
                    live[key] = _blank(
                        parameter, value, key != "step" or id(parameter) in on_device
                    )
                optimizer.state[parameter][key] = placed_like(live.get(key), value, in_place=True)


def placed_like(live: Any, saved: Any, in_place: bool = False) -> Any:
    """A copy of `saved` whose tensors are placed as those of `live` are."""
    if isinstance(saved, Tensor) and isinstance(live, Tensor):
        if local(live).shape != saved.shape or saved.layout != torch.strided:
            return saved.to(live.device, copy=True)
        target = live if in_place else torch.empty_like(live)
        local(target).copy_(saved)
        return target
    if isinstance(saved, dict) and isinstance(live, dict):
        placed = copy.copy(saved)
        for key, value in saved.items():
            placed[key] = placed_like(live.get(key), value)
        return placed
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        return type(saved)(map(placed_like, live, saved))
    return copy.deepcopy(saved)


def _blank(parameter: Tensor, saved: Tensor, on_device: bool) -> Tensor:
    if is_sharded(parameter) and saved.shape == local(parameter).shape:
        return torch.empty_like(parameter, dtype=saved.dtype)
    return torch.empty_like(saved, device=parameter.device if on_device else "cpu")


def _checkable(tensor: Tensor) -> bool:
    wide = tensor.is_floating_point() and tensor.element_size() > 1
    return (wide or tensor.is_complex()) and tensor.layout == torch.strided


def _finite(tensor: Tensor) -> bool:
    return not _checkable(tensor) or bool(torch.isfinite(local(tensor)).all())


def _in_words(path: tuple[Any, ...]) -> str:
    section, name, *rest = path
    if section == "optimizer":
        return f"the optimizer's {rest[0]} for '{name}'"
    if section == "objects":
        return f"state['{name}']"
    return {"weights": f"the parameter '{name}'", "buffers": f"the buffer '{name}'"}.get(
        section, section
    )
