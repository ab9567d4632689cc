"""How a model is laid out over the ranks: in full copies, or in parts that differ.

DDP and DTensors say how they spread a tensor. Pipeline stages, experts and hand-written
parallelism say nothing, so the ranks compare fingerprints of what they hold.
"""

import math
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopilot.torch_utils import compat
from autopilot.torch_utils.chunks import chunks
from autopilot.torch_utils.subclasses import plain_tensors
from autopilot.torch_utils.tree import tensors_with_paths
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.objects import TrainingObjects
from autopilot.training.optimizer_state import state_by_name, zero_shard

_SAMPLED_ELEMENTS = 64


class RankLayout:
    """Tells what the ranks share and what is each one's own. Building it is a collective.

    A *team* is the ranks that DDP or the widest device mesh ties together, or else a single rank.
    A job has several teams where each is a pipeline stage, or a copy that the user keeps in step.
    """

    def __init__(self, objects: TrainingObjects, ranks: Ranks) -> None:
        self._objects, self._ranks = objects, ranks
        self._team_size, place = _team(objects) if ranks.size > 1 else (1, ())
        self._places = ranks.gather(place)
        self._gradients_differed = False
        trained = {n: p for n, p in objects.named_parameters().items() if p.requires_grad}
        # Stages that were built from the same seed can start with equal weights.
        pipelined = self._team_size < ranks.size and "torch.distributed.pipelining" in sys.modules
        self.splits_model = ranks.size > 1 and (
            self._weights_differ(trained) or objects.sharded or any(ranks.gather(pipelined))
        )
        """Whether no rank has the whole gradient, so that the ranks' norms must be added up."""

    def copies_of(self, parameter: Tensor, name: str) -> int:
        """How many ranks of this team hold each element of a parameter's reduced gradient."""
        if not self.splits_model:
            return 1
        if (ddp := self._objects.ddp) and not compat.is_dtensor(parameter):
            return 1 if name in ddp.parameters_to_ignore else self._team_size
        return max(self._team_size // _shard_count(parameter), 1)

    def combine_norms(self, norms: list[float]) -> float:
        """The whole gradient's norm, from each rank's in the order of the ranks."""
        if any(map(math.isnan, norms)):
            return math.nan
        if not self.splits_model:
            self._gradients_differed = self._gradients_differed or min(norms) != max(norms)
            return max(norms)
        # Equal norms at the same place in different teams are those of copies, and count once.
        distinct = dict.fromkeys(zip(self._places, norms, strict=False))
        return math.hypot(*(norm for _, norm in distinct))

    @property
    def one_rank_has_all(self) -> bool:
        """Whether a rank can write a whole checkpoint when the others cannot be reached."""
        if self._ranks.size == 1:
            return True
        unsynchronized = self._gradients_differed and self._team_size < self._ranks.size
        return not (self.splits_model or unsynchronized or zero_shard(self._objects.optimizer))

    def weights_differ(self) -> bool:
        """Whether the ranks' weights differ now, other than as shards of DTensors. A collective."""
        return self._ranks.size > 1 and self._weights_differ(self._objects.named_parameters())

    def optimizers_differ(self) -> bool:
        """The same for the optimizer's state, which ZeRO and others divide. A collective."""
        objects = self._objects
        if self._ranks.size == 1 or objects.sharded:
            return False
        if zero_shard(objects.optimizer) is not None:
            return True
        state = state_by_name(objects.optimizer, objects.named_parameters())
        return len(set(self._ranks.gather(_fingerprint(tensors_with_paths(state))))) > 1

    def _weights_differ(self, parameters: Mapping[str, Tensor]) -> bool:
        ddp, one_team = self._objects.ddp, self._team_size == self._ranks.size
        unexplained = {
            name: p
            for name, p in parameters.items()
            if not one_team
            or not (compat.is_dtensor(p) or (ddp and name not in ddp.parameters_to_ignore))
        }
        whole, shards = (
            _fingerprint((n, p) for n, p in unexplained.items() if compat.is_dtensor(p) == sharded)
            for sharded in (False, True)
        )
        wholes, all_shards = zip(*self._ranks.gather((whole, shards)), strict=True)
        by_place = set(zip(self._places, all_shards, strict=False))
        return len(set(wholes)) > 1 or len(by_place) > len(set(self._places))


def _team(objects: TrainingObjects) -> tuple[int, tuple[int, ...]]:
    """The size of this rank's team, and its coordinates in it."""
    sharded: list[Any] = [p for p in objects.optimized() if compat.is_dtensor(p)]
    if sharded:
        mesh = max((p.device_mesh for p in sharded), key=lambda mesh: mesh.size())
        return mesh.size(), tuple(mesh.get_coordinate() or ())
    if objects.ddp is not None:
        group = objects.ddp.process_group
        return dist.get_world_size(group), (dist.get_rank(group),)
    return 1, ()


def _shard_count(tensor: Any) -> int:
    if not compat.is_dtensor(tensor):
        return 1
    return math.prod(
        tensor.device_mesh.size(dim)
        for dim, placement in enumerate(tensor.placements)
        if not (placement.is_replicate() or placement.is_partial())
    )


@torch.no_grad()
def _fingerprint(named: Iterable[tuple[Any, Tensor]]) -> int:
    """A checksum of the tensors' names and shapes, and of a sample and the norm of each."""
    checksum = 0
    for name, tensor in named:
        checksum = zlib.crc32(repr((name, tuple(tensor.shape))).encode(), checksum)
        for plain in plain_tensors(tensor):
            if plain.layout != torch.strided or plain.is_quantized or not plain.numel():
                continue
            for chunk in chunks(plain.detach()):
                flat = chunk.reshape(-1)
                values = flat[:: max(flat.numel() // _SAMPLED_ELEMENTS, 1)].tolist()
                if flat.is_floating_point() and flat.element_size() > 1:
                    values.append(float(torch.linalg.vector_norm(flat)))
                checksum = zlib.crc32(repr(values).encode(), checksum)
    return checksum
