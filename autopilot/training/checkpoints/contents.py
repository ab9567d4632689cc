"""What a checkpoint holds, taken from the live run and put back into it."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopilot.core.errors import AutopilotError
from autopilot.training import generators
from autopilot.training.checkpoints.shelf import BEST
from autopilot.training.learned import Learned, Tree, follows_data, placed_like
from autopilot.training.parts import Parts, plain_name
from autopilot.training.ranks import Ranks
from autopilot.training.snapshots import Store
from autopilot.training.storing import load_file, pack

MODEL = "model.pt"
TRAINING = "training.pt"
_SNAPSHOT_BYTES = 64 << 20  # up to here they go along, so that a resume rolls back the same way


class Contents:
    def __init__(
        self, parts: Parts, ranks: Ranks, learned: Learned, warn: Callable[[str], None]
    ) -> None:
        self._parts = parts
        self._ranks = ranks
        self._learned = learned
        self._warn = warn

    def layout(self) -> dict[str, Any]:
        """What must match for a checkpoint to be this run's."""
        weights = self._parts.model.state_dict().items()
        return {
            "shapes": {
                plain_name(name): list(tensor.shape)
                for name, tensor in weights
                if isinstance(tensor, Tensor) and not torch.nn.parameter.is_lazy(tensor)
            },
            "optimizer": type(self._parts.optimizer).__name__,
            "groups": [len(group["params"]) for group in self._parts.optimizer.param_groups],
        }

    def check_layout(self, path: Path, stored: dict[str, Any]) -> None:
        mine = self.layout()
        names = {plain_name(name) for name in self._parts.model.state_dict()}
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
        live = self._parts.named_parameters() | self._learned.buffers.live()
        given = values.get("weights", {}) | values["buffers"]
        swap = {id(live[name]): value for name, value in given.items() if name in live}
        entries = self._parts.model.state_dict(keep_vars=True).items()
        return {
            plain_name(name): swap.get(id(item), item).detach() if torch.is_tensor(item) else item
            for name, item in entries
        }

    def best(self, store: Store) -> dict[str, Any]:
        weights = self.state_dict(store.get("best"))
        if not self._parts.sharded:
            return weights
        from autopilot.training.checkpoints.sharded import whole

        live = {plain_name(name): t for name, t in self._parts.model.state_dict().items()}
        gathered = ((name, whole(live[name], shard)) for name, shard in weights.items())
        return {name: tensor for name, tensor in gathered if self._ranks.rank == 0}

    def training(self, store: Store, position: dict[str, Any]) -> Tree:
        """Everything but the weights. A collective, since each rank has generators and data."""
        parts = self._parts
        own = {
            "generators": generators.capture(parts.device),
            "objects": self._objects(of_data=True),
            "position": position,
        }
        if parts.sharded:
            from autopilot.training.checkpoints.sharded import plain_optimizer_state

            optimizer = plain_optimizer_state(parts)
            own["objects"] |= self._objects(of_data=False)
        else:
            optimizer = parts.optimizer.state_dict()
        return {
            "optimizer": optimizer,
            "scheduler": parts.scheduler.state_dict() if parts.scheduler else None,
            "scaler": parts.scaler.state_dict() if parts.scaler else None,
            "objects": {} if parts.sharded else self._objects(of_data=False),
            "ranks": self._ranks.gather(own),
            "snapshots": {} if parts.sharded else store.small(_SNAPSHOT_BYTES),
        }

    def load(self, path: Path, manifest: dict[str, Any], store: Store) -> dict[str, Any]:
        """Returns this rank's position in its data."""
        parts = self._parts
        training = copy.deepcopy(load_file(path / TRAINING))  # off the file, which may be pruned
        if manifest["sharded"]:
            from autopilot.training.checkpoints import sharded

            sharded.load(parts, path, training["optimizer"])
        elif parts.sharded:
            raise AutopilotError(f"{path} was written without sharding; resume it without, too")
        else:
            weights = load_file(path / MODEL)
            names = parts.model.state_dict().keys()
            parts.model.load_state_dict({name: weights[plain_name(name)] for name in names})
            parts.optimizer.load_state_dict(training["optimizer"])
        if parts.scheduler and training["scheduler"]:
            parts.scheduler.load_state_dict(training["scheduler"])
        if parts.scaler and training["scaler"]:
            parts.scaler.load_state_dict(training["scaler"])
        self._learned.buffers.refresh()
        self._learned.refresh()
        own = {"objects": {}, "position": {"epoch": training["ranks"][0]["position"]["epoch"]}}
        if len(training["ranks"]) == self._ranks.size:
            own = training["ranks"][self._ranks.rank]
        else:
            self._warn(
                f"the checkpoint is of {len(training['ranks'])} ranks and there are now "
                f"{self._ranks.size}, so generators and positions in the data start afresh"
            )
        self._load_objects(training["objects"] | own["objects"])
        for key, tree in training["snapshots"].items():
            store.put(key, tree)
        if BEST in manifest["files"]:
            store.put("best", self._as_snapshot(load_file(path / BEST)))
        if "generators" in own:
            generators.restore(own["generators"], parts.device)  # type: ignore[arg-type]
        return {**own["position"], "generators": own.get("generators")}

    def _as_snapshot(self, weights: dict[str, Tensor]) -> Tree:
        live = self._learned.weights()
        if self._parts.sharded:
            from autopilot.training.checkpoints.sharded import shard_of

            like = live["weights"]
            weights = {name: shard_of(like.get(name), full) for name, full in weights.items()}
        return {part: {n: weights[n] for n in live[part] if n in weights} for part in live}

    def _objects(self, of_data: bool) -> dict[str, Any]:
        states = {}
        for name, item in self._parts.state.items():
            if follows_data(item) == of_data:
                state = item.get_state() if isinstance(item, torch.Generator) else item.state_dict()
                try:
                    pack(state)
                    states[name] = state
                except AutopilotError as error:
                    self._warn(f"state['{name}'] is left out of checkpoints: {error}")
        return states

    def _load_objects(self, states: dict[str, Any]) -> None:
        for name, item in self._parts.state.items():
            if name not in states:
                self._warn(f"the checkpoint has nothing for state['{name}'], so it starts afresh")
            elif isinstance(item, torch.Generator):
                item.set_state(states[name])
            else:
                live = None if follows_data(item) else item.state_dict()
                item.load_state_dict(placed_like(live, states[name]))
