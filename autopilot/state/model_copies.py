"""Finding copies of the model's weights in the process: modules, dicts and lists of its shapes."""

import gc
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopilot._torch import private
from autopilot._torch.tensors import is_wrapper_subclass, same_form, tensors_in
from autopilot._torch.wrappers import parameters_of, plain_name
from autopilot.state.host_memory import MAPPED_TENSORS
from autopilot.state.live_objects import live_instances
from autopilot.state.objects import TrainingObjects

_LEAST_SHARE = 0.1  # of the trained weights, for a part of the model whose copy is looked for

Shapes = tuple[torch.Size, ...]


class Part(NamedTuple):
    """A module of the model, with its weights in one of the orders that a copy may have."""

    prefix: str
    names: list[str]


class Holder:
    """A module, dict or list of the script's, which is not kept alive by being watched."""

    def __init__(self, held: Any) -> None:
        self.is_module = isinstance(held, nn.Module)
        self._module = weakref.ref(held) if self.is_module else None
        # A dict or list takes no weak reference, and an average may put new tensors into it.
        self._container = None if self.is_module else held
        self._tensors: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()

    def is_alive(self) -> bool:
        if self._module is not None:
            return self._module() is not None
        if self._container is not None and sys.getrefcount(self._container) <= 2:
            self._container = None  # only this object and that call refer to it
        return self._container is not None or bool(self._tensors)

    def hold_weakly(self) -> None:
        """Follows the present tensors alone, so that they are freed the moment they are dropped."""
        if self._container is not None:
            self._tensors.update(self.tensors())
            self._container = None

    def tensors(self) -> dict[Any, Tensor]:
        if self._module is not None:
            return _entries(self._module())
        return dict(self._tensors) if self._container is None else _entries(self._container)

    def get(self, key: Any) -> Any:
        """One tensor, without a walk over all. Raises if it is gone."""
        if self._module is None:
            return (self._tensors if self._container is None else self._container)[key]
        found: Any = self._module()
        for name in key.split("."):
            found = getattr(found, name)
        return found


class Match(NamedTuple):
    """A holder, and for each of its keys the name of the model's tensor that it may copy."""

    holder: Holder
    prefix: str
    sources: dict[Any, str]


def model_tensors(objects: TrainingObjects) -> dict[str, Tensor]:
    """The model's weights and buffers by their plain names."""
    buffers = {plain_name(name): buffer for name, buffer in objects.model.named_buffers()}
    return objects.named_parameters() | buffers


def count_other_tensors(objects: TrainingObjects) -> int:
    """The script's live tensors, plus a constant. It needs no search: each refers to its class."""
    ours = len(MAPPED_TENSORS) + len(tensors_in(list(objects.backend.optimizer_state.values())))
    return sum(map(sys.getrefcount, _tensor_types(objects))) - ours


def find_copies(objects: TrainingObjects, known: list[Holder]) -> list[Match]:
    """What has the shapes of the model or of a large part of it, and is trained by no optimizer.

    It goes through the interpreter's objects, which takes some tens of milliseconds.
    """
    model = model_tensors(objects)
    parts = _parts_by_shapes(objects)
    taken = {_address(t) for holder in known for t in holder.tensors().values()}
    taken |= set(map(_address, objects.optimized()))  # so a state dict brings on no further search
    anchors = _anchors(objects, parts, taken)
    if not anchors:
        return []
    live: list[Any] = live_instances(nn.Module, Optimizer)
    taken |= {_address(p) for one in live if isinstance(one, Optimizer) for p in _parameters(one)}
    optimized = set(map(id, objects.optimized()))
    buffer_names = {name.rpartition(".")[2] for name, _ in objects.model.named_buffers()}
    containers = [item for item in gc.get_referrers(*anchors) if isinstance(item, dict | list)]
    fitting = []
    for held in [one for one in live if isinstance(one, nn.Module)] + containers:
        if held is not anchors and (keys := _weight_keys(held, buffer_names, parts.__contains__)):
            fitting.append((held, keys))
    matches = []
    # The outermost comes first, since it may also hold the count of an average's updates.
    for held, keys in sorted(fitting, key=lambda fit: _extent(*fit), reverse=True):
        tensors, holder = _entries(held), Holder(held)
        found = []
        for part in parts[tuple(tensors[key].shape for key in keys)]:
            sources = _pair(tensors, keys, part, model)
            moving = [tensors[k] for k, name in sources.items() if id(model[name]) in optimized]
            if moving and taken.isdisjoint(map(_address, moving)):
                found.append(Match(holder, part.prefix, sources))
        if found:
            taken |= set(map(_address, tensors.values()))
        matches += found
    return matches


def _parts_by_shapes(objects: TrainingObjects) -> dict[Shapes, list[Part]]:
    names = {id(p): name for name, p in objects.named_parameters().items()}
    trained = {id(p): p for p in objects.optimized() if _is_weight(p) and p.requires_grad}
    least = _LEAST_SHARE * sum(p.numel() for p in trained.values())
    listings: list[tuple[str, list[Any]]] = []
    for prefix, module in objects.model.named_modules():
        own = list(module.parameters())
        # The vectors of one normalization layer have the shapes of too much else.
        is_large = sum(p.numel() for p in own if id(p) in trained) >= least
        if not prefix or (is_large and any(p.ndim > 1 for p in own if id(p) in trained)):
            tied_twice = [p for _, p in module.named_parameters(remove_duplicate=False)]
            orders = own, tied_twice, [p for p in own if id(p) in trained]
            listings += [(plain_name(f"{prefix}.").lstrip("."), order) for order in orders]
    listings.append(("", list(objects.optimized())))
    parts: dict[Shapes, list[Part]] = defaultdict(list)
    for prefix, listed in listings:
        weights = [p for p in listed if _is_weight(p) and id(p) in names]
        shapes, part = tuple(p.shape for p in weights), [names[id(p)] for p in weights]
        if weights and all(part != other.names for other in parts[shapes]):
            parts[shapes].append(Part(prefix, part))
    return dict(parts)


def _anchors(
    objects: TrainingObjects, parts: dict[Shapes, list[Part]], taken: set[int]
) -> list[Tensor]:
    """A few tensors of which any copy holds one. In most jobs there is none."""
    state = tensors_in(list(objects.backend.optimizer_state.values()))
    gradients = map(objects.backend.gradient, objects.optimized())
    ours = {*map(id, [*state, *gradients]), *MAPPED_TENSORS}
    wanted = {shape for shapes in parts for shape in shapes}
    kinds = _tensor_types(objects)
    others = defaultdict(list)
    for item in gc.get_referrers(*kinds):
        is_other = type(item) in kinds and id(item) not in ours and _is_weight(item)
        if is_other and item.shape in wanted and _address(item) not in taken:
            others[item.shape].append(item)
    rarest = {
        min(shapes, key=lambda shape: len(others[shape]))
        for shapes in parts
        if all(len(others[shape]) >= count for shape, count in Counter(shapes).items())
    }
    return [tensor for shape in rarest for tensor in others.pop(shape)]


def _weight_keys(held: Any, buffer_names: set[str], fits: Callable[[Shapes], bool]) -> list[Any]:
    """The keys of the weights in `held`, if their shapes fit a part of the model."""
    try:
        if isinstance(held, nn.Module):  # some averages keep their weights as buffers
            entries = dict(held.named_parameters()) or _entries(held)
        else:
            entries = _entries(held)
            entries = {
                k: t for k, t in entries.items() if str(k).split(".")[-1] not in buffer_names
            }
        weights = {key: t for key, t in entries.items() if _is_weight(t)}
    except Exception:  # it may be half built, or changing in another thread
        return []
    ours = any(id(tensor) in MAPPED_TENSORS for tensor in weights.values())
    return list(weights) if not ours and fits(tuple(t.shape for t in weights.values())) else []


def _pair(
    tensors: dict[Any, Tensor], keys: list[Any], part: Part, model: dict[str, Tensor]
) -> dict[Any, str]:
    """Weights are paired by their order, and buffers and scalars by their names."""
    sources = dict(zip(keys, part.names, strict=True))
    for key in tensors.keys() - sources.keys():
        names = (part.prefix + ending for ending in _endings(plain_name(str(key))))
        if name := next(filter(model.__contains__, names), None):
            sources[key] = name
    return {key: name for key, name in sources.items() if same_form(tensors[key], model[name])}


def _endings(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.partition(".")[2]


def _entries(held: Any) -> dict[Any, Tensor]:
    pairs: list[tuple[Any, Any]]
    if isinstance(held, nn.Module):
        pairs = [*held.named_parameters(), *held.named_buffers()]
    else:
        pairs = list(held.items() if isinstance(held, dict) else enumerate(held or ()))
    return {key: value for key, value in pairs if issubclass(type(value), Tensor)}


def _extent(held: Any, keys: list[Any]) -> tuple[int, int]:
    return len(keys), len(list(held.modules())) if isinstance(held, nn.Module) else 0


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return parameters_of(optimizer) if hasattr(optimizer, "param_groups") else []


def _tensor_types(objects: TrainingObjects) -> set[type]:
    return {Tensor, nn.Parameter, *map(type, objects.optimized())}


def _is_weight(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.layout != torch.strided:
        return False
    return tensor.is_floating_point() and tensor.ndim > 0 and not tensor.is_meta


def _address(tensor: Tensor) -> int:
    """Equal for a tensor and its aliases, such as the entries of a state dict."""
    try:
        return id(tensor) if is_wrapper_subclass(tensor) else private.local(tensor).data_ptr()
    except (RuntimeError, ValueError):  # it has no memory of its own, or none yet
        return id(tensor)
