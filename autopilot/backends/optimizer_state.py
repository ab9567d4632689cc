"""Reads and restores a torch optimizer's state: in place for a rollback, and whole for a resume."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autopilot._torch import private
from autopilot._torch.tensors import is_wrapper_subclass, same_form
from autopilot._torch.wrappers import (
    MEMBERS,
    OptimizerGroup,
    parameters_of,
    split_state_dict,
    zero_shard,
)
from autopilot.state.host_memory import moved_to, restored_into

StateByName = dict[str, dict[str, Any]]


def state_by_name(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> StateByName:
    """References to the live state of each of `parameters` that has any."""
    state = optimizer.state
    return {name: own for name, p in parameters.items() if (own := state.get(p)) is not None}


@torch.no_grad()
def restore_by_name(
    optimizer: Optimizer, parameters: Mapping[str, Tensor], saved: StateByName
) -> None:
    """Sets the state to a copy of `saved`, in the tensors that it has now wherever they fit."""
    step_on_device = {
        id(p)
        for group in optimizer.param_groups
        if group.get("fused") or group.get("capturable")
        for p in group["params"]
    }
    for name, parameter in parameters.items():
        live = optimizer.state.pop(parameter, None) or {}  # Adam has none before its first update
        for key, value in saved.get(name, {}).items():
            if isinstance(value, Tensor) and live.get(key) is None:
                on_host = key == "step" and id(parameter) not in step_on_device
                device = torch.device("cpu") if on_host else parameter.device
                value = _as_shard_of(parameter, moved_to(device, value))
            else:
                value = restored_into(live.get(key), value)
            optimizer.state[parameter][key] = value
    _match_memory_formats(optimizer)


def restore_group_values(optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
    """Sets these values in each parameter group. A tensor, such as a rate, stays the loop's own."""
    written: dict[int, Tensor] = {}
    for group, values in zip(optimizer.param_groups, saved, strict=False):
        for key, value in values.items():
            live = group.get(key)
            if isinstance(live, Tensor) and isinstance(value, Tensor):
                # Groups may share one tensor now, though they had different values when saved.
                first = written.setdefault(id(live), value)
                live = live if torch.equal(first, value) else live.clone()
            group[key] = restored_into(live, value)


def local_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """`optimizer.state_dict()`, or under ZeRO the part of it that this rank holds."""
    if (shard := zero_shard(optimizer)) is None:
        return optimizer.state_dict()
    index = {id(p): number for number, p in enumerate(parameters_of(optimizer))}
    held, state = parameters_of(shard), shard.state_dict()["state"]
    return {
        "state": {index[id(held[number])]: values for number, values in state.items()},
        "param_groups": Optimizer.state_dict(optimizer)["param_groups"],
    }


def load_state_dict(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loads a state dict from a file. It may hold shards, and under ZeRO other ranks' state."""
    if MEMBERS in saved and not isinstance(optimizer, OptimizerGroup):  # the others are yet to come
        saved = split_state_dict(saved, saved[MEMBERS])[0]
    tensors = [
        {key: value for key, value in group.items() if isinstance(value, Tensor)}
        for group in optimizer.param_groups
    ]
    if (shard := zero_shard(optimizer)) is None:
        optimizer.load_state_dict(_with_dtensors(optimizer, saved))
    else:
        _load_zero(optimizer, shard, saved)
    # `load_state_dict` has replaced each tensor in a group with the stored one, on the host.
    loaded = []
    for group, own in zip(optimizer.param_groups, tensors, strict=True):
        loaded.append({key: group[key] for key in own if isinstance(group.get(key), Tensor)})
        group.update({key: own[key] for key in loaded[-1]})
    restore_group_values(optimizer, loaded)
    _match_memory_formats(shard or optimizer)


def _load_zero(optimizer: Optimizer, shard: Optimizer, saved: dict[str, Any]) -> None:
    """ZeRO's own `load_state_dict` would keep a second copy of the state in the outer optimizer."""
    index = {id(p): number for number, p in enumerate(parameters_of(optimizer))}
    numbers = enumerate(index[id(p)] for p in parameters_of(shard))
    state = {own: saved["state"][number] for own, number in numbers if number in saved["state"]}
    shard.load_state_dict({"state": state, "param_groups": shard.state_dict()["param_groups"]})
    Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": saved["param_groups"]})


def _with_dtensors(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    parameters = parameters_of(optimizer)
    if not any(map(private.is_dtensor, parameters)):
        return saved
    state = {
        number: {key: _as_shard_of(parameters[number], value) for key, value in values.items()}
        for number, values in saved["state"].items()
    }
    return saved | {"state": state}


def _as_shard_of(parameter: Any, value: Any) -> Any:
    """`value` as a DTensor like `parameter`, if it is a tensor with the shape of its shard."""
    if not (private.is_dtensor(parameter) and isinstance(value, Tensor)):
        return value
    if private.is_dtensor(value) or value.shape != private.local(parameter).shape:
        return value
    from torch.distributed.tensor import DTensor

    spread = DTensor.from_local(
        value,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
    return spread.to(parameter.device)  # off the mesh's device, where FSDP2 offloads to the CPU


def _match_memory_formats(optimizer: Optimizer) -> None:
    """Lays each state tensor out like its parameter, which fused kernels assume and do not check.

    A checkpoint may have another memory format. Optimizers from outside torch choose their own.
    """
    from_torch = type(optimizer).step.__module__.startswith("torch.optim.")
    for group in optimizer.param_groups:
        for parameter in group["params"] if from_torch or group.get("fused") else ():
            state = optimizer.state.get(parameter) or {}
            for key, value in state.items():
                if isinstance(value, Tensor) and _differs_in_strides_only(value, parameter):
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _differs_in_strides_only(value: Tensor, parameter: Tensor) -> bool:
    return (
        value.layout == parameter.layout == torch.strided
        and not (is_wrapper_subclass(value) or is_wrapper_subclass(parameter))
        and same_form(value, parameter)
        and value.stride() != parameter.stride()
    )
