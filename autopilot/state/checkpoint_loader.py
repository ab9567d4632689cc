"""Loading a checkpoint into the live run, once it is known to be of this model and optimizer."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopilot._torch import private, rng
from autopilot._torch.tensors import copy_data, is_wrapper_subclass, map_tensors, same_form
from autopilot._torch.wrappers import members_of, parameters_of, plain_name, zero_shard
from autopilot.backends import deepspeed_engines
from autopilot.distributed.ddp import DdpReduction
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.errors import AutopilotError
from autopilot.state.checkpoint_folder import BEST, MODEL, TRAINING, rank_file
from autopilot.state.host_memory import host_copy, placed_like
from autopilot.state.objects import TrainingObjects
from autopilot.state.serialization import load_file
from autopilot.state.snapshots import SnapshotManager
from autopilot.state.train_state import Tree, keeps_its_place, load_state

OTHER_OPTIMIZERS = "other_optimizers"
DEEPSPEED = "deepspeed"


class LoadedParts(NamedTuple):
    """What a checkpoint has for this rank besides the training objects and the snapshots."""

    position: dict[str, Any]  # `DataPosition.state()`
    validation: dict[str, float]  # metrics that were waiting for the other ranks
    bucket_order: list[int]  # DDP's


class CheckpointLoader:
    """Loads checkpoints, also at another number of ranks or without their sharding."""

    def __init__(self, snapshots: SnapshotManager, layout: RankLayout) -> None:
        self._objects, self._ranks, self._layout = snapshots.objects, snapshots.ranks, layout
        self._train_state, self._averages = snapshots.train_state, snapshots.averages
        self._store, self._warn = snapshots.store, snapshots.warn

    def load(self, path: Path, manifest: dict[str, Any]) -> LoadedParts:
        """Loads the training objects and the snapshots, and returns the rest. A collective."""
        self._check_layout(path, manifest["layout"])
        objects = self._objects
        training = self._read_training(path)
        stored, front = _as_stored(objects, manifest["layout"]), objects.front
        shared = front is not None and front.param_groups[0] is objects.optimizer.param_groups[0]
        self._load_model_and_optimizer(stored, path, manifest, training)
        if front is not None and shared:  # loading has given one of the two new groups
            front.param_groups = objects.optimizer.param_groups = stored.optimizer.param_groups
        if (scheduler := objects.scheduler) and training["scheduler"]:
            scheduler.load_state_dict(placed_like(scheduler.state_dict(), training["scheduler"]))
        if objects.scaler and training["scaler"]:
            objects.scaler.load_state_dict(training["scaler"])
        bucket_order = []
        if objects.ddp and self._ranks.size > 2:
            bucket_order = training["bucket_order"]
            DdpReduction(objects.ddp).set_bucket_order(bucket_order)
        own = self._own_part(training["ranks"], manifest["world_size"])
        per_rank = {"objects", "averages"}.intersection(manifest.get("rank_files", ()))
        mine = {}
        if per_rank and manifest["world_size"] == self._ranks.size:
            mine = load_file(path / rank_file(self._ranks.rank))
        own["objects"] |= mine.get("objects", {})
        self._averages.resumed = training.get("averages") or host_copy(mine.get("averages", {}))
        self._train_state.buffers.load(own.get("buffers", {}))
        self._train_state.buffers.refresh()
        self._train_state.refresh()
        self._load_objects(training["objects"] | own["objects"])
        snapshots = (training | own)["snapshots"]
        if stored.backend.optimizer_state is not objects.backend.optimizer_state:
            snapshots = {key: tree | {"optimizer": {}} for key, tree in snapshots.items()}
        self._load_snapshots(path, manifest, snapshots)
        position = own["position"]
        if position["generators"]:
            rng.restore(position["generators"], objects.devices)
        loaded = [item for name, item in objects.state.items() if name in own["objects"]]
        position["keeps_its_place"] = any(map(keeps_its_place, loaded))
        return LoadedParts(position, own["validation"], bucket_order)

    def _check_layout(self, path: Path, stored: dict[str, Any]) -> None:
        """Raises on every rank if the checkpoint does not fit the model on any."""
        ranks = self._ranks
        if "ranks" in stored:
            if len(stored["ranks"]) != ranks.size:
                raise AutopilotError(
                    f"{path} holds different weights for each of {len(stored['ranks'])} ranks, "
                    f"and there are now {ranks.size}; resume it on as many as wrote it"
                )
            stored = stored["ranks"][ranks.rank]
        mismatches = ranks.gather(_layout_mismatch(self._objects, stored))
        if mismatch := next(filter(None, mismatches), None):
            raise AutopilotError(f"{path} is a checkpoint of {mismatch}")

    def _read_training(self, path: Path) -> Tree:
        """Reads `training.pt` into memory, since the mapped file may be deleted later.

        Optimizer state that is about to be copied to a device stays mapped.
        """
        stored = load_file(path / TRAINING)
        if any(p.is_cpu for p in self._objects.optimized()):
            return dict(host_copy(stored))
        state = stored.pop("optimizer", None)
        state = map_tensors(lambda t: t if t.numel() > 1 else host_copy(t), state)
        return dict(host_copy(stored), optimizer=state)

    def _load_model_and_optimizer(
        self, objects: TrainingObjects, path: Path, manifest: dict[str, Any], training: Tree
    ) -> None:
        ranks = self._ranks
        if "rank_files" not in manifest and self._layout.weights_differ():
            self._warn(
                "the ranks' weights differ, and this checkpoint of an earlier release has only one "
                "set: if each rank trains its own part of a model, start the run again"
            )
        if manifest["sharded"]:
            from autopilot.state import sharded

            sharded.load(objects, path, training["optimizer"])
            return
        per_rank = manifest.get("rank_files", ())
        if "weights" in per_rank:
            weights = load_file(path / rank_file(ranks.rank))["weights"]
        elif objects.sharded:
            raise AutopilotError(f"{path} was written without sharding; resume it without, too")
        else:
            weights = load_file(path / MODEL)
        _load_weights(objects, weights, path)
        if "optimizer" in per_rank:
            state = _read_optimizer(path, manifest["world_size"], ranks, objects.optimizer)
        else:
            state = training["optimizer"]
        objects.backend.load_state_dict(state)

    def _load_snapshots(self, path: Path, manifest: dict[str, Any], snapshots: Tree) -> None:
        store, per_rank = self._store, manifest.get("rank_files", ())
        if "weights" in per_rank or manifest["sharded"] == self._objects.sharded:
            for key, tree in snapshots.items():
                store.put(key, tree)
        if "best" in per_rank:
            store.put("best", load_file(path / rank_file(self._ranks.rank))["best"])
        elif BEST in manifest["files"]:
            store.put("best", self._as_snapshot(self._own_shards(load_file(path / BEST))))
        elif manifest["sharded"]:
            from autopilot.state.sharded import load_best

            if shards := load_best(self._objects, path):
                store.put("best", self._as_snapshot(shards))

    def _own_part(self, stored: list[Tree], world_size: int) -> Tree:
        if len(stored) == world_size == self._ranks.size:
            return stored[self._ranks.rank]
        why = f"is of {world_size} ranks and there are now {self._ranks.size}"
        if world_size == self._ranks.size:
            why = "was written by one rank on its own"
        self._warn(f"the checkpoint {why}, so the random generators start afresh")
        position = stored[0]["position"] | {"opening": None, "generators": None}
        return {"objects": {}, "position": position, "validation": stored[0]["validation"]}

    def _own_shards(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._objects.sharded:
            return weights
        from autopilot.state.sharded import shard_of

        like = self._objects.named_parameters()
        return {name: shard_of(like.get(name), full) for name, full in weights.items()}

    def _as_snapshot(self, weights: dict[str, Tensor]) -> Tree:
        live = self._train_state.weights()
        return {
            part: {name: weights[name] for name in live[part] if name in weights}
            for part in ("weights", "buffers")
        }

    def _load_objects(self, states: dict[str, Any]) -> None:
        for name, item in self._objects.state.items():
            if name not in states:
                self._warn(f"the checkpoint has nothing for state['{name}'], so it starts afresh")
            else:
                load_state(item, states[name])


def describe_layout(objects: TrainingObjects) -> dict[str, Any]:
    """The shapes and parameter groups that must match for a checkpoint to be this run's."""
    first, *others = (
        [type(one).__name__, [len(group["params"]) for group in one.param_groups]]
        for one in members_of(objects.optimizer)
    )
    engine = objects.deepspeed
    return {
        **({} if engine is None else {DEEPSPEED: deepspeed_engines.partitioning(engine)}),
        "shapes": {
            plain_name(name): list(tensor.shape)
            for name, tensor in _live_state_dict(objects).items()
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        },
        "optimizer": first[0],
        "groups": first[1],
    } | ({OTHER_OPTIMIZERS: others} if others else {})


def _live_state_dict(objects: TrainingObjects) -> dict[str, Any]:
    """The model's, with each shard in the place of the parameter that it stands for."""
    if not (shards := objects.backend.shards):
        return objects.model.state_dict()
    state = objects.model.state_dict(keep_vars=True)
    return {name: shards[id(t)].detach() if id(t) in shards else t for name, t in state.items()}


def _as_stored(objects: TrainingObjects, stored: dict[str, Any]) -> TrainingObjects:
    """The objects with the optimizer whose state a checkpoint of the `stored` layout has.

    Release 0.1.0 stored a SAM wrapper's own state, and not that of its base optimizer.
    """
    front, name = objects.front, stored["optimizer"]
    if front is not None and name == type(front).__name__ != type(objects.optimizer).__name__:
        return dataclasses.replace(objects, optimizer=front)
    return objects


def _layout_mismatch(objects: TrainingObjects, stored: dict[str, Any]) -> str | None:
    """What a checkpoint with the `stored` layout is of, in words, if it is not of this run."""
    mine = describe_layout(_as_stored(objects, stored))
    if (theirs := stored.get(DEEPSPEED)) != (ours := mine.get(DEEPSPEED)):
        return f"{theirs or 'a run without DeepSpeed'}, not of {ours}"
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


def _load_weights(objects: TrainingObjects, saved: Mapping[str, Any], path: Path) -> None:
    """Loads a state dict with plain names, which may hold this rank's shards or quantized data."""
    model, live = objects.model, _live_state_dict(objects)
    ordinary, by_data = {}, []
    for name, item in live.items():
        stored = saved[plain_name(name)]
        if isinstance(stored, Tensor) and stored.is_meta:
            continue  # offloaded when it was saved, so the script loads it from its own files
        if isinstance(item, Tensor) and (
            objects.backend.shards or private.is_dtensor(item) or is_wrapper_subclass(item)
        ):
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


def _read_optimizer(
    path: Path, world_size: int, ranks: Ranks, optimizer: Optimizer
) -> dict[str, Any]:
    """This rank's optimizer state dict. At another world size it is put together from all files."""
    if world_size == ranks.size and zero_shard(optimizer) is None:
        return dict(host_copy(load_file(path / rank_file(ranks.rank))["optimizer"]))
    stored = [
        load_file(path / rank_file(rank))["optimizer"] for rank in reversed(range(world_size))
    ]
    state = {number: values for each in stored for number, values in each["state"].items()}
    parameters = parameters_of(optimizer)
    if (shard := zero_shard(optimizer)) is not None:
        held = {id(p) for p in parameters_of(shard)}
        state = {
            number: values for number, values in state.items() if id(parameters[number]) in held
        }
    elif any(_is_sliced(values, parameters[number]) for number, values in state.items()):
        raise AutopilotError(
            f"{path} holds a slice of the optimizer's state for each of {world_size} ranks; "
            "resume it on as many"
        )
    return dict(host_copy({"state": state, "param_groups": stored[-1]["param_groups"]}))


def _is_sliced(state: dict[str, Any], parameter: Tensor) -> bool:
    tensors = [value for value in state.values() if isinstance(value, Tensor) and value.ndim]
    return bool(tensors) and all(value.shape != parameter.shape for value in tensors)
