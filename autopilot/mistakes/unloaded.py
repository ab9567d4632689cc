"""Finds weights that were meant for a model and never reached it."""

import dis
import gc
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopilot._torch import private, state_loads
from autopilot._torch.user_code import source_line, with_nested
from autopilot._torch.wrappers import named_modules
from autopilot.state.live_objects import live_instances

_UNTRAINED_WRITES = 8  # to a weight, by its initialisation and any loads
_SAME_WEIGHTS = 0.99  # a cosine; a cast or a little training leaves it higher
_COMPARED = 4096  # values


class Unloaded(NamedTuple):
    """A state dict of so many `keys`, none of which is one of the module's."""

    module: str
    keys: int
    given: str  # one of its keys
    wanted: str  # one of the module's
    where: str | None


def loads_into(model: nn.Module) -> list[state_loads.Load]:
    """The loads that were heard, into the model, its parts or its wrappers."""
    own = set(map(id, model.parameters()))
    modules = [(load, load.module()) for load in state_loads.loads]
    return [load for load, m in modules if m is not None and own & set(map(id, m.parameters()))]


def find_heard(model: nn.Module) -> Unloaded | None:
    """A load that matched nothing, though most of its tensors would fit under other names."""
    names = {module: name for name, module in named_modules(model).items()}
    for load in loads_into(model):
        # A second try, or the same state offered to each part in turn.
        used = any(other.matched and other.forms <= load.forms for other in loads_into(model))
        if load.matched or used or (module := load.module()) is None:
            continue
        own = dict(module.named_parameters()) | dict(module.named_buffers())
        fitting = (load.forms & state_loads.forms_of(own)).total()
        if 2 * fitting > min(load.forms.total(), len(own)):
            name, keys = names.get(module, ""), load.forms.total()
            return Unloaded(name, keys, load.first_key, next(iter(own)), load.where)
    return None


def find_unheard(model: nn.Module) -> Unloaded | None:
    """A load that matched nothing, and came before `import autopilot`.

    That leaves no mark on the model. So the script must have such a call, and still hold a state
    dict that fits an untrained module under another prefix, whose values no module has taken.
    """
    if state_loads.hears_all or not (lines := set(_lenient_loads())):
        return None
    where = None if len(lines) > 1 else lines.pop()
    if _unused_state(model, where) is None:
        return None
    gc.collect()  # what the script has dropped may have been meant for another model
    return _unused_state(model, where)


def _unused_state(model: nn.Module, where: str | None) -> Unloaded | None:
    modules = {name: m for name, m in named_modules(model).items() if _is_untrained(m)}
    for state in filter(_is_state_dict, live_instances(dict)):
        for name, module in modules.items():
            if (pair := _misnamed(state, module)) and not _was_used(state, model):
                return Unloaded(name, len(state), *pair, where)
    return None


def _lenient_loads() -> Iterator[str | None]:
    """Where the running script calls `load_state_dict`, in code that passes `strict`."""
    running = (frame.f_code for frame, _ in walk_stack(None))
    for outer in (code for code in running if source_line(code.co_filename, 0)):
        for code in with_nested(outer):
            keywords = [constant for constant in code.co_consts if type(constant) is tuple]
            if "load_state_dict" in code.co_names and any("strict" in one for one in keywords):
                call = next(i for i in dis.get_instructions(code) if i.argval == "load_state_dict")
                yield source_line(code.co_filename, getattr(call.positions, "lineno", 0))


def _is_untrained(module: nn.Module) -> bool:
    versions = [private.version(parameter) for parameter in module.parameters()]
    return bool(versions) and max(versions) <= _UNTRAINED_WRITES


def _is_state_dict(found: dict[Any, Any]) -> bool:
    """A module's own tables hold parameters, and a batch has other keys."""
    if type(found) not in (dict, OrderedDict) or type(next(iter(found.values()), 0)) is not Tensor:
        return False
    plain = all(type(key) is str and type(value) is Tensor for key, value in found.items())
    return plain and any(key.endswith("weight") for key in found)


def _misnamed(state: Mapping[str, Tensor], module: nn.Module) -> tuple[str, str] | None:
    """The two names of the module's largest weight, if the state has them all under a prefix."""
    own = dict(module.named_parameters())
    most = 2 * (len(own) + len([*module.buffers()]))
    if not (len(own) <= len(state) <= most and own.keys().isdisjoint(state)):
        return None
    wanted = max(own, key=lambda name: own[name].numel())
    for given in state:
        extra, lacking = given.removesuffix(wanted), wanted.removesuffix(given)
        if extra != given:
            renamed = {key.removeprefix(extra): value for key, value in state.items()}
        elif lacking != wanted:
            renamed = {lacking + key: value for key, value in state.items()}
        else:
            continue
        if all(name in renamed and renamed[name].shape == p.shape for name, p in own.items()):
            return given, wanted
    return None


def _was_used(state: Mapping[str, Tensor], model: nn.Module) -> bool:
    """Whether it is the model's own, or some live weight, as a teacher's, is a copy from it."""
    unwrapped = named_modules(model)[""]
    if not state.keys().isdisjoint(
        dict([*model.named_parameters(), *unwrapped.named_parameters()])
    ):
        return True
    own = set(map(id, model.parameters()))
    saved = [tensor for tensor in state.values() if tensor.ndim > 1]
    for weight in live_instances(nn.Parameter):
        for tensor in saved if type(weight) is nn.Parameter and not weight.is_meta else ():
            if tensor.shape == weight.shape and _cosine(weight, tensor) > _SAME_WEIGHTS:
                is_source = private.storage_of(weight) == private.storage_of(tensor)
                if id(weight) in own or not is_source:
                    return True
    return False


def _cosine(one: Tensor, other: Tensor) -> float:
    one, other = (t.detach().flatten()[:_COMPARED].cpu().float() for t in (one, other))
    return float(torch.cosine_similarity(one, other, 0))
