"""How a model is laid out over the ranks: in full copies, or in parts that differ.

DDP and DTensors say how they spread a tensor. Pipeline stages, experts and hand-written
parallelism say nothing, so the ranks compare fingerprints of their weights and gradients.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import (
    chunks,
    fine_norm,
    map_tensors,
    plain_tensors,
    tensors_with_paths,
)
from autopilot._torch.wrappers import zero_shard
from autopilot.distributed.ranks import Ranks
from autopilot.distributed.step_metrics import NORM_TOLERANCE, StepMetrics
from autopilot.state.objects import TrainingObjects

_SAMPLED_ELEMENTS = 64


class _Holding(NamedTuple):
    """What one rank has at an update."""

    team: int
    place: tuple[int, ...]
    parameters: frozenset[int]  # a fingerprint of each, with its gradient
    moving: frozenset[int]  # of those whose gradient is not zero
    loss: float | None  # that its backward pass started from
    is_stage: bool  # its backward pass started from another rank's gradient


class RankLayout:
    """Tells what the ranks share and what is each one's own. Building it is a collective.

    A *team* is the ranks that DDP or the widest device mesh ties together, or else a single rank.
    A job has several teams where each is a pipeline stage, a copy that the user keeps in step, or
    a model of its own. Only an update shows which, so `compare_gradients` settles that.
    """

    def __init__(self, objects: TrainingObjects, ranks: Ranks) -> None:
        self._objects, self._ranks = objects, ranks
        self._team, self._team_size, place = _team(objects, ranks.rank)
        self._places = ranks.gather(place)
        self._gradients_differed = False
        trained = {n: p for n, p in objects.named_parameters().items() if p.requires_grad}
        self.splits_model = ranks.size > 1 and (self._weights_differ(trained) or objects.sharded)
        """Whether no rank has all the weights that the job trains."""
        self.splits_gradient = objects.backend.splits_gradient
        self.has_teams = any(ranks.gather(self._team_size < ranks.size))
        self.comparisons = 0
        self.own_share = 1.0
        """The norm of this rank's model, as a share of the latest combined norm."""
        self._holders: dict[str, int] = {}  # the teams that hold each parameter
        self._models = [list(range(ranks.size))]  # the ranks of each
        self._shares_a_pass = False
        self._updates, self._compare_at = 0, 1

    @property
    def has_whole_gradient(self) -> bool:
        """Whether this rank's gradients are all those of its model."""
        return not self.splits_model or [self._ranks.rank] in self._models

    def comparison_is_due(self, grew: bool) -> bool:
        """Counts an update. Parameters that start alike can part later, so it comes up again."""
        self._updates += 1
        return grew or self._updates >= self._compare_at

    def compare_gradients(self, loss: float | None, is_stage: bool) -> None:
        """Finds the parameters that teams share, and the teams that train one model. A collective.

        Ranks with the same weight and the same gradient hold one parameter between them.
        """
        self.comparisons, self._compare_at = self.comparisons + 1, 2 * self._updates
        trained = {n: p for n, p in self._objects.named_parameters().items() if p.requires_grad}
        gradient = self._objects.backend.gradient
        grads = {name: grad for name, p in trained.items() if (grad := gradient(p)) is not None}
        prints = {
            name: _fingerprint(enumerate([p, grads[name]] if name in grads else [p]))
            for name, p in trained.items()
        }
        moving = (name for name, grad in grads.items() if _has_nonzero(grad))
        place = self._places[self._ranks.rank]
        sets = frozenset(prints.values()), frozenset(map(prints.__getitem__, moving))
        holdings = self._ranks.gather(_Holding(self._team, place, *sets, loss, is_stage))
        self._models = _ranks_by_contents(holdings)
        pairs = [(holdings[a[0]], holdings[b[0]]) for a, b in combinations(self._models, 2)]
        # Unlike gradients, losses are seen only until the loop reports its own.
        self._shares_a_pass |= any(
            one.is_stage or other.is_stage or (one.loss is not None and one.loss == other.loss)
            for one, other in pairs
        )
        if self._shares_a_pass or any(one.moving & other.moving for one, other in pairs):
            self.splits_model, self._models = True, [list(range(self._ranks.size))]
        fellows = next(ranks for ranks in self._models if self._ranks.rank in ranks)
        peers = [holdings[rank] for rank in fellows if holdings[rank].place == place]
        counts = Counter(key for one in peers for key in one.parameters)
        self._holders = {name: counts[key] for name, key in prints.items()}

    def copies_of(self, parameter: Tensor, name: str) -> int:
        """How many ranks hold each element of a parameter's reduced gradient."""
        if not self.splits_model or self.splits_gradient:
            return 1
        teams = self._holders.get(name, 1)
        if (ddp := self._objects.ddp) and not private.is_dtensor(parameter):
            return teams * (1 if name in ddp.parameters_to_ignore else self._team_size)
        return teams * max(self._team_size // _shard_count(parameter), 1)

    def combine_norms(self, norms: list[float]) -> float:
        """The whole gradient's norm, from each rank's. Of several models', it is the largest."""
        if any(map(math.isnan, norms)):
            return math.nan
        if not (self.splits_model or self.splits_gradient):
            self._gradients_differed = self._gradients_differed or min(norms) != max(norms)
            return max(norms)
        if len(self._models) == 1 or len(norms) < self._ranks.size:
            self.own_share = 1.0
            return math.hypot(*norms)
        totals = {
            r: math.hypot(*(norms[k] for k in ranks)) for ranks in self._models for r in ranks
        }
        largest = max(totals.values())
        self.own_share = totals[self._ranks.rank] / largest if 0 < largest < math.inf else 1.0
        return largest

    @property
    def one_rank_has_all(self) -> bool:
        """Whether a rank can write a whole checkpoint when the others cannot be reached."""
        if self._ranks.size == 1:
            return True
        unsynchronized = self._gradients_differed and self._team_size < self._ranks.size
        return not (self.splits_model or unsynchronized or self._divides_optimizer)

    @property
    def _divides_optimizer(self) -> bool:
        engine = self._objects.deepspeed
        return bool(zero_shard(self._objects.optimizer) or (engine and engine.zero_optimization()))

    def weights_differ(self) -> bool:
        """Whether the ranks' weights differ now, other than as shards of DTensors. A collective."""
        return self._ranks.size > 1 and self._weights_differ(self._objects.named_parameters())

    def optimizers_differ(self) -> bool:
        """Whether the ranks' optimizer states differ, as under ZeRO. A collective."""
        objects = self._objects
        if self._ranks.size == 1 or objects.sharded:
            return False
        if self._divides_optimizer:
            return True
        state = objects.backend.state_view(objects.named_parameters())["optimizer"]
        return len(set(self._ranks.gather(_fingerprint(tensors_with_paths(state))))) > 1

    def differing(self, states: Mapping[str, Any]) -> set[str]:
        """The names whose state is not the same on all ranks. A collective."""
        if self._ranks.size == 1:
            return set()
        prints = {
            name: _fingerprint(tensors_with_paths(state))
            ^ zlib.crc32(repr(map_tensors(lambda _: None, state)).encode())
            for name, state in states.items()
        }
        first, *others = everyone = self._ranks.gather(prints)
        names = set().union(*everyone)
        return {name for name in names if any(one.get(name) != first.get(name) for one in others)}

    def _weights_differ(self, parameters: Mapping[str, Tensor]) -> bool:
        if self._objects.deepspeed is not None:
            return bool(self._objects.backend.shards)
        ddp, one_team = self._objects.ddp, self._team_size == self._ranks.size
        unexplained = {
            name: p
            for name, p in parameters.items()
            if not one_team
            or not (private.is_dtensor(p) or (ddp and name not in ddp.parameters_to_ignore))
        }
        whole, shards = (
            _fingerprint((n, p) for n, p in unexplained.items() if private.is_dtensor(p) == sharded)
            for sharded in (False, True)
        )
        wholes, all_shards = zip(*self._ranks.gather((whole, shards)), strict=True)
        by_place = set(zip(self._places, all_shards, strict=False))
        return len(set(wholes)) > 1 or len(by_place) > len(set(self._places))


def replicas_should_agree(objects: TrainingObjects) -> bool:
    """Whether DDP keeps the weights equal: not with local SGD, experts or renormed embeddings."""
    ddp = objects.ddp
    return (
        ddp is not None
        and not (ddp.parameters_to_ignore or private.has_comm_hook(ddp))
        and not any(getattr(module, "max_norm", None) for module in objects.model.modules())
    )


class Replicas:
    """Finds DDP's replicas drifting apart, by the norm of their weights when a snapshot is due.

    DDP shares gradients and never weights, so finite damage on one rank stays there for good.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects = objects
        self._warn = warn
        self.comparable = replicas_should_agree(objects)
        self._last_common_norm = self._norm() if self.comparable else math.nan
        # An infinite mask among the weights would hide any difference in the rest.
        self.comparable = math.isfinite(self._last_common_norm)
        self._drifted = False

    def add_norm(self, reading: StepMetrics) -> None:
        """Adds this rank's norm to its measurements, ahead of the merge."""
        if self.comparable:
            reading.weight_norm = self._norm()

    def compare(self, merged: StepMetrics) -> None:
        """Adds the facts of damage to the merged measurements, if the ranks' norms differ."""
        norms = merged.weight_norms
        if merged.joined:  # from now on the ranks' optimizers have made different numbers of steps
            self.comparable, norms = False, None
        if not norms or merged.facts.get("damaged") or any(map(math.isnan, norms)):
            return
        if max(norms) - min(norms) <= NORM_TOLERANCE * min(norms):
            self._last_common_norm, self._drifted = norms[0], False
        elif merged.gradients_differ:  # not damage, and no rollback would mend it
            self._drifted = True
        elif self._drifted:
            self.comparable = False
            self._warn("the ranks' weights differ again, so this is taken to be by design")
        else:
            self._drifted = True
            usual = sorted([*norms, self._last_common_norm])[len(norms) // 2]
            rank = max(range(len(norms)), key=lambda rank: abs(norms[rank] - usual))
            merged.facts.update(
                damaged="one rank's copy of the weights", replicas_differ=True, rank=rank
            )

    def _norm(self) -> float:
        trained = (p for p in self._objects.model.parameters() if p.requires_grad)
        parts = [t for p in trained for t in plain_tensors(p) if t.element_size() > 1]
        try:
            return fine_norm(t for t in parts if t.is_floating_point())
        except RuntimeError:  # no norm exists for these tensors, so they are not compared
            return math.nan


def _ranks_by_contents(holdings: list[_Holding]) -> list[list[int]]:
    """The ranks of each team, with those of the teams that are exact copies of it."""
    contents = defaultdict(set)
    for one in holdings:
        contents[one.team].add((one.place, one.parameters))
    ranks = defaultdict(list)
    for rank, one in enumerate(holdings):
        ranks[frozenset(contents[one.team])].append(rank)
    return list(ranks.values())


def _has_nonzero(gradient: Tensor) -> bool:
    return any(plain.any() for plain in plain_tensors(gradient) if plain.layout == torch.strided)


def _team(objects: TrainingObjects, rank: int) -> tuple[int, int, tuple[int, ...]]:
    """The first rank of this rank's team, the team's size, and this rank's coordinates in it."""
    sharded: list[Any] = [p for p in objects.optimized() if private.is_dtensor(p)]
    if sharded:
        mesh = max((p.device_mesh for p in sharded), key=lambda mesh: mesh.size())
        return int(mesh.mesh.min()), mesh.size(), tuple(mesh.get_coordinate() or ())
    if objects.deepspeed is not None:
        return 0, dist.get_world_size(), (rank,)
    if objects.ddp is not None:
        group = objects.ddp.process_group
        members = dist.get_process_group_ranks(group)
        return min(members), len(members), (dist.get_rank(group),)
    return rank, 1, ()


def _shard_count(tensor: Any) -> int:
    if not private.is_dtensor(tensor):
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
                    values.append(fine_norm([flat]))
                checksum = zlib.crc32(repr(values).encode(), checksum)
    return checksum
