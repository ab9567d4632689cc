"""The model's part of a checkpoint: its state dict, and the check that one fits this model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopilot.core.errors import AutopilotError
from autopilot.torch_utils import compat
from autopilot.torch_utils.optimizer_group import members_of
from autopilot.torch_utils.subclasses import copy_data, is_wrapper_subclass, same_form
from autopilot.torch_utils.unwrap import plain_name
from autopilot.training.buffers import Buffers
from autopilot.training.objects import TrainingObjects
from autopilot.training.train_state import Tree

OTHER_OPTIMIZERS = "other_optimizers"


def describe_layout(objects: TrainingObjects) -> dict[str, Any]:
    """The shapes and parameter groups that must match for a checkpoint to be this run's."""
    first, *others = (
        [type(one).__name__, [len(group["params"]) for group in one.param_groups]]
        for one in members_of(objects.optimizer)
    )
    return {
        "shapes": {
            plain_name(name): list(tensor.shape)
            for name, tensor in objects.model.state_dict().items()
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        },
        "optimizer": first[0],
        "groups": first[1],
    } | ({OTHER_OPTIMIZERS: others} if others else {})


def as_stored(objects: TrainingObjects, stored: dict[str, Any]) -> TrainingObjects:
    """The objects with the optimizer whose state a checkpoint of the `stored` layout has.

    Release 0.1.0 stored a SAM wrapper's own state, and not that of its base optimizer.
    """
    front, name = objects.front, stored["optimizer"]
    if front is not None and name == type(front).__name__ != type(objects.optimizer).__name__:
        return dataclasses.replace(objects, optimizer=front)
    return objects


def layout_mismatch(objects: TrainingObjects, stored: dict[str, Any]) -> str | None:
    """What a checkpoint with the `stored` layout is of, in words, if it is not of this run."""
    mine = describe_layout(as_stored(objects, stored))
    names = {plain_name(name) for name in objects.model.state_dict()}
    problems = [
        f"{name} has shape {stored['shapes'].get(name, 'none')} there and {shape} here"
        for name, shape in mine["shapes"].items()
        if stored["shapes"].get(name) != shape
    ]
    problems += [f"{name} is only there" for name in stored["shapes"] if name not in names]
    if problems:
        more = f", and {len(problems) - 1} more differ" if problems[1:] else ""
        return f"another model: {problems[0]}{more}"
    if (stored["optimizer"], stored["groups"]) != (mine["optimizer"], mine["groups"]):
        return (
            f"another optimizer: {stored['optimizer']} with groups of {stored['groups']} "
            f"parameters, not {mine['optimizer']} with {mine['groups']}"
        )
    # It may have more: where each optimizer has its own `wrap`, they arrive one by one.
    others, stored_others = mine.get(OTHER_OPTIMIZERS, []), stored.get(OTHER_OPTIMIZERS, [])
    if stored_others[: len(others)] != others:
        return f"other optimizers: after the first it has {stored_others}, not {others}"
    return None


def state_dict_with(objects: TrainingObjects, buffers: Buffers, values: Tree) -> dict[str, Any]:
    """The model's state dict under plain names, with the weights and buffers in `values`."""
    live = objects.named_parameters() | buffers.live()
    given = values.get("weights", {}) | values["buffers"]
    replacements = {id(live[name]): value for name, value in given.items() if name in live}
    return {
        plain_name(name): replacements.get(id(item), item).detach()
        if isinstance(item, Tensor)
        else item
        for name, item in objects.model.state_dict(keep_vars=True).items()
    }


def load_weights(model: nn.Module, saved: Mapping[str, Any], path: Path) -> None:
    """Loads a state dict with plain names, which may hold this rank's shards or quantized data."""
    live = model.state_dict()
    ordinary, by_data = {}, []
    for name, item in live.items():
        stored = saved[plain_name(name)]
        if isinstance(stored, Tensor) and stored.is_meta:
            continue  # offloaded when it was saved, so the script loads it from its own files
        if isinstance(item, Tensor) and (compat.is_dtensor(item) or is_wrapper_subclass(item)):
            by_data.append(name)
        else:
            ordinary[name] = stored
    # bitsandbytes adds its scales to a state dict, and does not take them back.
    unclaimed = model.load_state_dict(ordinary, strict=False).unexpected_keys
    for name in (*by_data, *unclaimed):
        stored = saved[plain_name(name)]
        if not (isinstance(stored, Tensor) and same_form(live[name], stored)):
            raise AutopilotError(f"{path} holds {name} in another form than the model does")
        copy_data(live[name], stored)
    now = model.state_dict() if unclaimed else {}
    for name in unclaimed:  # the copy is lost on an entry that the module computes on demand
        if not torch.equal(now[name].cpu(), saved[plain_name(name)]):
            raise AutopilotError(
                f"{path} has another value for {name}, which the model cannot load: build the "
                "model from the same base weights and quantization settings"
            )
