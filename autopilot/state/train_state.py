"""The state that training changes: listing it, checking that it is finite, and restoring it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.tensors import (
    KeyPath,
    chunks,
    copy_data,
    extremes,
    plain_tensors,
    read_all,
    same_form,
    size_of,
    tensors_in,
    tensors_with_paths,
    total_norm,
)
from autopilot._torch.wrappers import OptimizerGroup, plain_name, reshard
from autopilot.backends.optimizer_state import restore_group_values
from autopilot.state.host_memory import placed_like
from autopilot.state.objects import TrainingObjects

Tree = dict[str, Any]

# The key that is true in a view if the last `probe` failed. Such a view cannot become a snapshot.
UNCHECKED = "unchecked"

# More updates than a GradScaler overflows at the start, and fewer than a streak's own test awaits.
_PLACEHOLDER_TRIES = 30
# Above this share, frozen weights are a fixed base and are left out of snapshots. Fewer may be
# changed by hand, as a teacher's are.
_FROZEN_BASE_SHARE = 0.6
_SMALL_ELEMENTS = 1 << 16  # larger buffers are masks and tables, which snapshots cover
_TINY_VARIANCE = 1e-3


def follows_data(item: Any) -> bool:
    """Whether a `state` object moves on at a rollback, as loaders, generators and schedulers do."""
    data = isinstance(item, Iterable | torch.Generator) and not isinstance(item, nn.Module)
    return data or hasattr(item, "last_epoch")


def keeps_its_place(item: Any) -> bool:
    """Whether a `state` object is a loader that saves its own position in the data."""
    return isinstance(item, Iterable) and follows_data(item)


def read_state(item: Any) -> Any:
    """The state of a `state` object, for a checkpoint."""
    return item.get_state() if isinstance(item, torch.Generator) else item.state_dict()


def load_state(item: Any, state: Any) -> None:
    """Gives a `state` object what `read_state` returned, on the devices where it is now."""
    if isinstance(item, torch.Generator):
        item.set_state(state.cpu())
    else:
        live = None if follows_data(item) else item.state_dict()
        item.load_state_dict(placed_like(live, state))


class TrainState:
    """The weights, buffers, optimizer state, loss scale and `state` objects of a run.

    A check that cannot be made is reported through `warn`, and never raises.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects = objects
        self._warn = warn
        self.buffers = Buffers(objects.model)
        self.owned: dict[str, Tensor] = {}  # the parameters that a rollback restores
        self._probe_failed = False
        self.refresh()
        self._infinite_by_design: set[KeyPath] = set()
        # Weights that were NaN from the start, with how many of their elements still are.
        self._placeholders: dict[str, int] = {}
        self._once_placeholders: set[str] = set()
        self.tries_left = 0  # updates in which to show that the loss does not use them
        try:
            self._note_exemptions(self.view())
        except Exception as error:
            self._check_failed(error)

    def refresh(self) -> dict[str, Tensor]:
        """Lists the parameters that can change, and returns those that are new to the list."""
        self._state_objects = {
            name: item for name, item in self._objects.state.items() if not follows_data(item)
        }
        # Offloaded weights are on the meta device between passes, and hold nothing to copy.
        named = {n: p for n, p in self._objects.named_parameters().items() if not p.is_meta}
        optimized = {id(p) for p in self._objects.optimized()}
        frozen = {name for name, p in named.items() if not p.requires_grad} - set(self.owned)
        if size_of(named[name] for name in frozen) <= _FROZEN_BASE_SHARE * size_of(named.values()):
            frozen = set()
        self._changing = {name: p for name, p in named.items() if name not in frozen}
        # What another optimizer trains is for that optimizer's pilot to roll back.
        owned = {
            n: p for n, p in self._changing.items() if id(p) in optimized or not p.requires_grad
        }
        new = {name: p for name, p in owned.items() if self.owned.get(name) is not p}
        self.owned = owned
        return new

    def reject_used_placeholders(self) -> bool:
        """Whether a weight that was NaN from the start ruins every update, and so is damage.

        One update cannot tell that from a bad batch, so call it at each while `tries_left`.
        """
        self._review_placeholders()
        gradients = {name: self._objects.backend.gradient(p) for name, p in self.owned.items()}
        damaged = names_not_finite(gradients)
        self.tries_left = self.tries_left - 1 if damaged else 0
        if self.tries_left or not damaged:
            return False
        # A frozen weight has no gradient to go by.
        damaged |= {name for name, p in self.owned.items() if not p.requires_grad}
        used = damaged & self._placeholders.keys()
        self._placeholders = {n: count for n, count in self._placeholders.items() if n not in used}
        return bool(used)

    def weights(self) -> Tree:
        """References to what a validation measures: the weights and buffers."""
        return {"weights": dict(self._changing), "buffers": self.buffers.settled()}

    def view(self) -> Tree:
        """References to the whole live state, as of the last update."""
        return {
            "weights": dict(self.owned),
            "buffers": self.buffers.settled(),
            **self._objects.backend.state_view(self.owned),
            "objects": self._read_objects(),
            UNCHECKED: self._probe_failed,
        }

    def state_dict(self, values: Tree | None = None) -> dict[str, Any]:
        """The model's state dict under plain names, as of the last update.

        `values`, a copy of `weights()`, takes the place of the present weights and buffers.
        """
        values = values or {"buffers": self.buffers.settled()}
        live = self._objects.named_parameters() | self.buffers.live()
        given = values.get("weights", {}) | values["buffers"]
        replacements = {id(live[name]): value for name, value in given.items() if name in live}
        for key, shard in self._objects.backend.shards.items():
            replacements[key] = replacements.get(id(shard), shard)
        return {
            plain_name(name): replacements.get(id(item), item).detach()
            if isinstance(item, Tensor)
            else item
            for name, item in self._objects.model.state_dict(keep_vars=True).items()
        }

    def schedule(self) -> Tree:
        """The scheduler's state and each group's rate."""
        scheduler = self._objects.scheduler
        groups = self._objects.optimizer.param_groups
        state = scheduler.state_dict() if scheduler else None
        others = {name: item.state_dict() for name, item in self._other_schedulers().items()}
        return {"scheduler": state, "others": others, "rates": [g.get("lr") for g in groups]}

    def probe(self, view: Tree) -> Tensor:
        """One number, on the device, that is not finite if anything in `view` is not."""
        self._probe_failed = False
        try:
            self._review_placeholders()
            return self._norm(view)
        except Exception as error:
            self._check_failed(error)
            self._probe_failed = True
            return torch.zeros(())

    def damage(self, view: Tree | None = None, healthy: bool = False) -> str | None:
        """The first part of the state that is not finite, in words.

        Minus infinity in a weight or buffer of a `healthy` step is a mask that was built late.
        """
        try:
            return self._find_damage(view or self.view(), healthy)
        except Exception as error:
            self._check_failed(error)
            return None

    def damaged_buffer(self) -> str | None:
        """As `damage`, for the buffers as the latest forward pass left them."""
        return self.damage({"buffers": self.buffers.live()})

    @torch.no_grad()
    def load(self, saved: Tree) -> None:
        """Restores a copy of `view()` or of `weights()`.

        It copies in place, so that compiled graphs, DDP's buckets and `saved` all stay valid.
        """
        reshard(self._objects.model)
        # Where optimizers take turns, the next may yet run backward through an earlier forward
        # pass. Its update is skipped, but autograd must not notice the write.
        unnoticed = isinstance(self._objects.optimizer, OptimizerGroup)
        for name, value in saved["weights"].items():
            if (parameter := self._changing.get(name)) is not None:
                if name in self._once_placeholders and self._has_new_nan(name, value):
                    continue  # the script has filled it in since
                copy_data(parameter.data if unnoticed else parameter, value)
        self.buffers.load(saved["buffers"])
        self.buffers.keep()
        if "optimizer" in saved:
            self._objects.backend.restore_state(self.owned, saved)
        else:
            self._objects.backend.adopt_weights()
        for name, state in saved.get("objects", {}).items():
            if (item := self._state_objects.get(name)) is not None:
                # A module copies from the host by itself, without a second copy on the device.
                direct = isinstance(item, nn.Module) and _has_only_plain_tensors(item.state_dict())
                item.load_state_dict(state if direct else placed_like(item.state_dict(), state))

    def load_schedule(self, saved: Tree) -> None:
        """Restores a copy of `schedule()`."""
        if (scheduler := self._objects.scheduler) and saved["scheduler"]:
            scheduler.load_state_dict(placed_like(scheduler.state_dict(), saved["scheduler"]))
        for name, item in self._other_schedulers().items():
            if name in saved.get("others", ()):
                item.load_state_dict(placed_like(item.state_dict(), saved["others"][name]))
        rates = [{} if rate is None else {"lr": rate} for rate in saved["rates"]]
        restore_group_values(self._objects.optimizer, rates)

    def _other_schedulers(self) -> dict[str, Any]:
        """Those of a group's further optimizers, which are kept in `state`."""
        optimizer, state = self._objects.optimizer, self._objects.state
        members = optimizer.members if isinstance(optimizer, OptimizerGroup) else []
        return {n: item for n, item in state.items() if getattr(item, "optimizer", None) in members}

    def _read_objects(self) -> Tree:
        states = {}
        for name, item in self._state_objects.items():
            try:
                states[name] = item.state_dict()
            except Exception as error:
                self._warn(f"state['{name}'] is left out of a snapshot: {error}")
        return states

    def _note_exemptions(self, view: Tree) -> None:
        """What is not finite from the start: masks, observers, and weights that nothing uses."""
        for path, greatest in not_finite(view).items():
            if path[0] == "weights" and math.isnan(greatest):
                self._placeholders[path[1]] = _count_nan(self.owned[path[1]])
            elif path[0] not in ("optimizer", "delegates"):
                self._infinite_by_design.add(path)
        self._once_placeholders = set(self._placeholders)
        self.tries_left = _PLACEHOLDER_TRIES if self._placeholders else 0

    def _review_placeholders(self) -> None:
        """What the script has filled in is checked like any other weight from then on."""
        self._placeholders = {
            name: least
            for name, count in self._placeholders.items()
            if name in self.owned and (least := min(count, _count_nan(self.owned[name])))
        }

    def _has_new_nan(self, name: str, weight: Tensor) -> bool:
        return _count_nan(weight) > self._placeholders.get(name, 0)

    def _norm(self, view: Tree) -> Tensor:
        if exempt := self._infinite_by_design | {("weights", n) for n in self._placeholders}:
            tensors = [tensor for path, tensor in tensors_with_paths(view) if path not in exempt]
        else:
            tensors = tensors_in(view)
        floats = [chunk for t in tensors for plain in _floats_in(t) for chunk in chunks(plain)]
        with torch.no_grad():
            return total_norm(floats) if floats else torch.zeros(())

    def _find_damage(self, view: Tree, healthy: bool) -> str | None:
        exempt = self._infinite_by_design
        self._review_placeholders()
        if not (exempt or self._placeholders) and math.isfinite(self._norm(view)):
            return None
        for path, greatest in not_finite(view).items():
            is_placeholder = path[0] == "weights" and path[1] in self._placeholders
            if is_placeholder and not self._has_new_nan(path[1], view["weights"][path[1]]):
                continue
            if healthy and path[0] in ("weights", "buffers") and greatest < math.inf:
                exempt.add(path)
            if path not in exempt or (path[0] == "weights" and math.isnan(greatest)):
                return _in_words(path)
        return None

    def _check_failed(self, error: Exception) -> None:
        cause = str(error).partition("\n")[0]
        self._warn(f"the state could not be checked for NaN ({type(error).__name__}: {cause})")


class Buffers:
    """A model's buffers, with an on-device copy of each small one as the last update left it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.refresh()

    def refresh(self) -> None:
        """Lists the buffers again, and takes their present values as those of the last update."""
        self._modules = list(map(weakref.ref, self._model.modules()))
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
        self.has_copies = bool(self._small)
        self._hold([buffer.detach().clone() for buffer in self._live_small()])

    def follow_moves(self) -> None:
        """Gives each copy the device and dtype that its buffer has now."""
        if len(live := self._live_small()) == len(self._copies):
            self._hold([kept.to(buffer) for kept, buffer in zip(self._copies, live, strict=True)])

    def _hold(self, copies: list[Tensor]) -> None:
        self._copies = copies
        self._shapes = [kept.shape for kept in copies]
        # A device copies a list in one kernel only if it has one dtype. The host has no such path.
        places: dict[Any, list[int]] = defaultdict(list)
        for index, kept in enumerate(copies):
            places[None if kept.is_cpu else (kept.device, kept.dtype)].append(index)
        self._alike = [([copies[index] for index in group], group) for group in places.values()]
        named = dict(zip(self._small, copies, strict=True))
        variances = [name for name in self._small if name.endswith("running_var")]
        self._variances = [self._small[name] for name in variances]
        self.has_variances = bool(variances)
        self._kept_variances = [named[name] for name in variances]

    def is_current(self) -> bool:
        """Whether the model still has the layers that it had at `refresh`."""
        return self._modules == list(map(weakref.ref, self._model.modules()))

    def keep(self) -> None:
        """Accepts the forward passes so far, so that `restore` comes back to this point."""
        if not self._small:
            return
        live = self._live_small()
        if [buffer.shape for buffer in live] != self._shapes:
            self.refresh()
            return
        with torch.no_grad():
            for copies, group in self._alike:
                private.foreach_copy_(copies, list(map(live.__getitem__, group)))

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


def not_finite(view: Tree) -> dict[KeyPath, float]:
    """The tensors that are not finite, each with its greatest value, which is NaN if any is."""
    parts = [(path, p) for path, t in tensors_with_paths(view) for p in _floats_in(t) if p.numel()]
    found: dict[KeyPath, float] = {}
    for (path, _), ends in zip(parts, read_all([extremes(p) for _, p in parts]), strict=True):
        if not all(map(math.isfinite, ends)):
            earlier = found.get(path, -math.inf)
            found[path] = earlier if math.isnan(earlier) or earlier > ends[1] else ends[1]
    return found


def names_not_finite(tensors: Tree) -> set[str]:
    return {name for name, *_ in not_finite(tensors)}


def _count_nan(tensor: Tensor) -> int:
    counts = [chunk.isnan().sum() for plain in _floats_in(tensor) for chunk in chunks(plain)]
    return sum(read_all(counts))


def _floats_in(tensor: Tensor) -> list[Tensor]:
    """The parts of a tensor that can be checked. A quantized tensor shows damage in its scales."""
    return [
        plain
        for plain in plain_tensors(tensor)
        if (plain.is_floating_point() and plain.element_size() > 1) or plain.is_complex()
        if plain.layout == torch.strided
    ]


def _has_only_plain_tensors(state: Tree) -> bool:
    """Whether a state dict has only ordinary tensors, and so none that a module would keep."""
    return all(isinstance(t, Tensor) and private.inner_tensors(t) is None for t in state.values())


def _in_words(path: KeyPath) -> str:
    match path:
        case ("optimizer", name, key, *_) | ("delegates", _, name, key, *_):
            return f"the optimizer's {key} for '{name}'"
        case ("objects", name, *_):
            return f"state['{name}']"
        case ("weights", name):
            return f"the parameter '{name}'"
        case ("buffers", name):
            return f"the buffer '{name}'"
    return str(path[0])
