"""What a checkpoint holds, taken from the live run and put back into it."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopilot.core.errors import AutopilotError
from autopilot.training import generators
from autopilot.training.checkpoints.directory import BEST, MODEL, TRAINING
from autopilot.training.distributed.ddp import Reduction
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.objects import TrainingObjects, plain_name
from autopilot.training.serialization import load_file, pack
from autopilot.training.snapshot_store import SnapshotStore
from autopilot.training.train_state import TrainState, Tree, follows_data, placed_like
from autopilot.training.trees import host_copy

_SNAPSHOT_BYTES = 64 << 20  # up to here they go along, so that a resume rolls back the same way


class Contents:
    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        learned: TrainState,
        warn: Callable[[str], None],
    ) -> None:
        self._objects = objects
        self._ranks = ranks
        self._learned = learned
        self._warn = warn
        self._taught: list[int] = []

    def layout(self) -> dict[str, Any]:
        """What must match for a checkpoint to be this run's."""
        weights = self._objects.model.state_dict().items()
        return {
            "shapes": {
                plain_name(name): list(tensor.shape)
                for name, tensor in weights
                if isinstance(tensor, Tensor) and not torch.nn.parameter.is_lazy(tensor)
            },
            "optimizer": type(self._objects.optimizer).__name__,
            "groups": [len(group["params"]) for group in self._objects.optimizer.param_groups],
        }

    def check_layout(self, path: Path, stored: dict[str, Any]) -> None:
        mine = self.layout()
        names = {plain_name(name) for name in self._objects.model.state_dict()}
        problems = [
            f"{name} has shape {stored['shapes'].get(name, 'none')} there and {shape} here"
            for name, shape in mine["shapes"].items()
            if stored["shapes"].get(name) != shape
        ]
        problems += [f"{name} is only there" for name in stored["shapes"] if name not in names]
        if problems:
            more = f", and {len(problems) - 1} more differ" if problems[1:] else ""
            raise AutopilotError(f"{path} is a checkpoint of another model: {problems[0]}{more}")
        if (stored["optimizer"], stored["groups"]) != (mine["optimizer"], mine["groups"]):
            raise AutopilotError(
                f"{path} is a checkpoint of another optimizer: {stored['optimizer']} with groups "
                f"of {stored['groups']} parameters, not {mine['optimizer']} with {mine['groups']}"
            )

    def state_dict(self, values: Tree) -> dict[str, Any]:
        """The plain model's state dict, with `values` in place of the live weights and buffers."""
        live = self._objects.named_parameters() | self._learned.buffers.live()
        given = values.get("weights", {}) | values["buffers"]
        swap = {id(live[name]): value for name, value in given.items() if name in live}
        entries = self._objects.model.state_dict(keep_vars=True).items()
        return {
            plain_name(name): swap.get(id(item), item).detach() if torch.is_tensor(item) else item
            for name, item in entries
        }

    def best(self, store: SnapshotStore) -> dict[str, Any]:
        weights = self.state_dict(store.get("best"))
        if not self._objects.sharded:
            return weights
        from autopilot.training.checkpoints.sharded import whole

        live = {plain_name(name): t for name, t in self._objects.model.state_dict().items()}
        gathered = ((name, whole(live[name], shard)) for name, shard in weights.items())
        return {name: tensor for name, tensor in gathered if self._ranks.rank == 0}

    def training(self, store: SnapshotStore, loop: dict[str, Any]) -> Tree:
        """Everything but the weights. A collective, since each rank has generators and data."""
        objects, ranks = self._objects, self._ranks
        common: Tree = {
            "scheduler": objects.scheduler.state_dict() if objects.scheduler else None,
            "scaler": objects.scaler.state_dict() if objects.scaler else None,
            "objects": {} if objects.sharded else self._state_objects(of_data=False),
            "snapshots": {},
            "bucket_order": self._bucket_order(),
        }
        drawn = generators.capture(objects.device)
        own = {**loop, "objects": self._state_objects(of_data=True)}
        generators.restore(drawn, objects.device)  # asking torchdata's loader can draw a seed
        if objects.sharded:
            from autopilot.training.checkpoints.sharded import plain_optimizer_state

            common["optimizer"] = plain_optimizer_state(objects)
            own["objects"] |= self._state_objects(of_data=False)
        else:
            common["optimizer"] = objects.optimizer.state_dict()
        if ranks.size == 1 or ranks.is_alone or (objects.ddp and objects.ddp.broadcast_buffers):
            common["snapshots"] = store.small(_SNAPSHOT_BYTES)
        else:  # each rank has shards or buffers of its own
            own["buffers"] = self._learned.buffers.settled()
            snapshots = store.small(_SNAPSHOT_BYTES // ranks.size)
            if len(set(ranks.gather(frozenset(snapshots)))) == 1:
                own["snapshots"] = snapshots
        return common | {"ranks": ranks.gather_to_rank0(host_copy(own) if ranks.size > 1 else own)}

    def load(self, path: Path, manifest: dict[str, Any], store: SnapshotStore) -> dict[str, Any]:
        """Returns the `loop` that this rank gave to `training`."""
        objects = self._objects
        training = copy.deepcopy(load_file(path / TRAINING))  # off the file, which may be pruned
        if manifest["sharded"]:
            from autopilot.training.checkpoints import sharded

            sharded.load(objects, path, training["optimizer"])
        elif objects.sharded:
            raise AutopilotError(f"{path} was written without sharding; resume it without, too")
        else:
            weights = load_file(path / MODEL)
            names = objects.model.state_dict().keys()
            objects.model.load_state_dict({name: weights[plain_name(name)] for name in names})
            objects.optimizer.load_state_dict(training["optimizer"])
        if objects.scheduler and training["scheduler"]:
            objects.scheduler.load_state_dict(training["scheduler"])
        if objects.scaler and training["scaler"]:
            objects.scaler.load_state_dict(training["scaler"])
        if objects.ddp and self._ranks.size > 2:
            self._taught = training["bucket_order"]
            Reduction(objects.ddp).teach(self._taught)
        own = self._own_part(training["ranks"], manifest["world_size"])
        self._learned.buffers.load(own.get("buffers", {}))
        self._learned.buffers.refresh()
        self._learned.refresh()
        self._load_objects(training["objects"] | own["objects"])
        same_form = manifest["sharded"] == objects.sharded
        for key, tree in own.get("snapshots", training["snapshots"]).items() if same_form else ():
            store.put(key, tree)
        if BEST in manifest["files"]:
            store.put("best", self._as_snapshot(load_file(path / BEST)))
        position = own["position"]
        if position["generators"]:
            generators.restore(position["generators"], objects.device)
        loaded = [item for name, item in objects.state.items() if name in own["objects"]]
        position["keeps_its_place"] = any(
            follows_data(item) and isinstance(item, Iterable) for item in loaded
        )
        return {"position": position, "validation": own["validation"]}

    def _bucket_order(self) -> list[int]:
        ddp = self._objects.ddp
        return (Reduction(ddp).bucket_order() if ddp else []) or self._taught

    def _own_part(self, stored: list[Tree], world_size: int) -> Tree:
        if len(stored) == world_size == self._ranks.size:
            return stored[self._ranks.rank]
        why = f"is of {world_size} ranks and there are now {self._ranks.size}"
        if world_size == self._ranks.size:
            why = "was written by one rank on its own"
        self._warn(f"the checkpoint {why}, so the random generators start afresh")
        position = stored[0]["position"] | {"opening": None, "generators": None}
        return {"objects": {}, "position": position, "validation": stored[0]["validation"]}

    def _as_snapshot(self, weights: dict[str, Tensor]) -> Tree:
        live = self._learned.weights()
        if self._objects.sharded:
            from autopilot.training.checkpoints.sharded import shard_of

            like = live["weights"]
            weights = {name: shard_of(like.get(name), full) for name, full in weights.items()}
        return {part: {n: weights[n] for n in live[part] if n in weights} for part in live}

    def _state_objects(self, of_data: bool) -> dict[str, Any]:
        states = {}
        for name, item in self._objects.state.items():
            if follows_data(item) == of_data:
                read = item.get_state if isinstance(item, torch.Generator) else item.state_dict
                try:
                    state = read()
                    pack(state)
                    states[name] = state
                except Exception as error:  # one rank that raised would leave the others waiting
                    self._warn(f"state['{name}'] is left out of checkpoints: {error}")
        return states

    def _load_objects(self, states: dict[str, Any]) -> None:
        for name, item in self._objects.state.items():
            if name not in states:
                self._warn(f"the checkpoint has nothing for state['{name}'], so it starts afresh")
            elif isinstance(item, torch.Generator):
                item.set_state(states[name])
            else:
                live = None if follows_data(item) else item.state_dict()
                item.load_state_dict(placed_like(live, states[name]))
