"""The torch objects that a run trains with, checked and with their wrappers taken off."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autopilot._torch import private
from autopilot._torch import wrappers as unwrap
from autopilot._torch.foreign_optimizers import foreign_reason
from autopilot._torch.wrappers import OptimizerGroup, members_of, parameters_of, zero_shard
from autopilot.backends import deepspeed_engines
from autopilot.backends.base import Backend
from autopilot.backends.deepspeed import DeepSpeedBackend
from autopilot.backends.pytorch import TorchBackend
from autopilot.engine.registry import ACTIONS
from autopilot.errors import AutopilotError

# The packages of engines that take the update over, and have no backend.
_ENGINES = {
    "megatron.core.optimizer": "Megatron-LM",
    "megatron.core.distributed": "Megatron-LM",
    "megatron.optimizer": "Megatron-LM",
    "torch_xla": "XLA",
}
# Their update is proportional to the gradient, where Adam's hardly depends on its scale.
_NOT_ADAPTIVE = (torch.optim.SGD, torch.optim.ASGD)


@dataclass(slots=True)
class TrainingObjects:
    """What the user gave to `wrap`, or what a trainer holds. Build it with `of`."""

    model: nn.Module  # the plain model
    outer: nn.Module  # the model as it was given, wrappers included
    ddp: DistributedDataParallel | None
    optimizer: Optimizer  # an `OptimizerGroup` where there are several
    scheduler: Any
    scaler: GradScaler | None
    state: dict[str, Any]
    # Whether to sum the gradient norm in the optimizer's order, as Lightning does.
    norm_by_group: bool = False
    # What the user steps where that is not `optimizer`, but is built around it, as SAM is.
    front: Optimizer | None = None
    deepspeed: Any = None  # the engine, which runs the backward pass and steps `optimizer`
    backend: Backend = field(init=False)

    def __post_init__(self) -> None:
        engine = self.deepspeed
        self.backend = TorchBackend(self) if engine is None else DeepSpeedBackend(self, engine)

    @classmethod
    def of(
        cls, model: Any, optimizer: Any, scheduler: Any, scaler: Any, state: Any = None
    ) -> "TrainingObjects":
        """Raises `AutopilotError` for an argument of the wrong kind, or an unserved set-up."""
        if not isinstance(model, nn.Module):
            raise AutopilotError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        refuse_engines(model, _listed(optimizer))
        optimizers, fronts = [], []
        for given in _listed(optimizer) or [optimizer]:
            *wrappers, inner = unwrap.optimizer_chain(given)
            optimizers.append(inner)
            fronts += [one for one in wrappers if getattr(one, "base_optimizer", None) is inner]
            for wrapper in wrappers:  # Accelerate's holds the scaler
                scaler = scaler or getattr(wrapper, "scaler", None)
        schedulers = [getattr(one, "scheduler", one) for one in _listed(scheduler)]
        if (engine := deepspeed_engines.find_engine(model, optimizers)) is not None:
            return cls._of_deepspeed(engine, optimizers, schedulers, state)
        _check_arguments(optimizers, schedulers, scaler, state)
        plain, ddp = model, None
        for plain in unwrap.wrapper_chain(model):
            if isinstance(plain, DistributedDataParallel):
                ddp = plain
            elif private.is_fsdp1(plain):  # it holds the parameters, so it cannot be taken off
                break
        unwrap.reshard(plain)
        for each in optimizers:
            refuse_unserved(plain, each)
        if obstacle := group_obstacle(optimizers):
            raise AutopilotError(f"these optimizers cannot be guarded together: {obstacle}")
        optimizer = OptimizerGroup(optimizers) if optimizers[1:] else optimizers[0]
        scaler = scaler if scaler and scaler.is_enabled() else None
        objects = cls(plain, model, ddp, optimizer, None, scaler, dict(state or {}))
        if not optimizers[1:]:
            objects.front = next((one for one in fronts if isinstance(one, Optimizer)), None)
        for each in schedulers:
            objects._add_scheduler(each)
        return objects

    @classmethod
    def _of_deepspeed(
        cls, engine: Any, optimizers: list[Any], schedulers: list[Any], state: Any
    ) -> "TrainingObjects":
        optimizer = deepspeed_engines.served_optimizer(engine)
        if not all(deepspeed_engines.steps(engine, one) for one in optimizers):
            raise AutopilotError("this DeepSpeed engine steps another optimizer than the one given")
        _check_arguments([optimizer], [], None, state)
        *_, plain = unwrap.wrapper_chain(engine.module)
        given = dict(state or {})
        objects = cls(plain, engine.module, None, optimizer, None, None, given, deepspeed=engine)
        for each in schedulers or _listed(engine.lr_scheduler):
            objects._add_scheduler(each)
        return objects

    def add_optimizer(self, other: "TrainingObjects") -> None:
        """Takes in the optimizer, scheduler and `state` of other objects of the same model."""
        self.optimizer = OptimizerGroup(members_of(self.optimizer) + members_of(other.optimizer))
        if other.scheduler is not None:
            self._add_scheduler(other.scheduler)
        for name, item in other.state.items():
            self._add_state(name, item)

    def _add_scheduler(self, scheduler: Any) -> None:
        """Those after the first are kept in `state`, through which checkpoints carry them."""
        if self.scheduler is None:
            self.scheduler = scheduler
        else:
            self._add_state("scheduler", scheduler)

    def _add_state(self, name: str, item: Any) -> None:
        if all(item is not held for held in self.state.values()):
            names = chain([name], (f"{name} {number}" for number in count(2)))
            self.state[next(free for free in names if free not in self.state)] = item

    def optimized(self) -> Iterator[Tensor]:
        """The parameters that the optimizer trains, in its order."""
        return iter(self.backend.parameters())

    def named_parameters(self) -> dict[str, Tensor]:
        """The model's parameters in its own order, then any others that the optimizer holds."""
        shards = self.backend.shards
        named: dict[str, Tensor] = {
            unwrap.plain_name(name): shards.get(id(p), p)
            for name, p in self.model.named_parameters()
        }
        known = {id(p) for p in named.values()}
        others = (p for p in self.optimized() if id(p) not in known)
        named.update({f"(optimizer's parameter {i})": p for i, p in enumerate(others)})
        return {name: p for name, p in named.items() if not nn.parameter.is_lazy(p)}

    @property
    def device(self) -> torch.device:
        """The device of the optimizer's first parameter."""
        return next(p.device for p in self.optimized() if not p.is_meta)

    @property
    def devices(self) -> list[torch.device]:
        """Every device that holds a part of the model, starting with `device`."""
        parameters = (*self.optimized(), *self.model.parameters())
        return list(dict.fromkeys(p.device for p in parameters if not p.is_meta))

    @property
    def sharded(self) -> bool:
        """Whether any parameter is a DTensor, as under FSDP2 and tensor parallelism."""
        return any(map(private.is_dtensor, self.optimized()))

    @property
    def can_rerun(self) -> bool:
        """Whether autopilot may run the model itself. An engine would take that for training."""
        return not self.sharded and self.deepspeed is None

    @property
    def scales_loss(self) -> bool:
        return self.scaler is not None or self.backend.loss_scale() is not None

    def lacks(self) -> list[str]:
        """The `Action.needs` that this run does not meet."""
        has = {
            "scaler": self.scales_loss,
            "dropout": any(getattr(module, name) for module, name in dropouts(self.model)),
            "clip_norm": True,  # only the first update shows whether the loop clips
        }
        for action in ACTIONS.values():  # any other need is a key of the parameter groups
            if action.needs and action.needs not in has:
                has[action.needs] = any(g.get(action.needs) for g in self.optimizer.param_groups)
        return [need for need, met in has.items() if not met]

    def describe(self) -> dict[str, Any]:
        """The set-up, for the journal's start record."""
        parameters = self.named_parameters().values()
        engine = {} if self.deepspeed is None else deepspeed_engines.describe(self.deepspeed)
        return {
            "model": type(self.model).__name__,
            "parameters": sum(p.numel() for p in parameters),
            "trainable": sum(p.numel() for p in parameters if p.requires_grad),
            "optimizer": "+".join(type(one).__name__ for one in members_of(self.optimizer)),
            "adaptive": not all(
                isinstance(zero_shard(one) or one, _NOT_ADAPTIVE)
                for one in members_of(self.optimizer)
            ),
            "scheduler": type(self.scheduler).__name__ if self.scheduler else None,
            "scaler": self.scales_loss,
            "device": str(self.device),
            "torch": str(torch.__version__),
            **engine,
        }


def dropouts(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module with a dropout probability, and the attribute that holds it."""
    return [
        (module, name)
        for module in model.modules()
        for name in (
            ("p",) if isinstance(module, private.Dropout) else ("dropout", "attention_dropout")
        )
        # Not `getattr`: diffusers answers it from the model's config, with a warning.
        if type(vars(module).get(name)) in (float, int)
    ]


class Direction(NamedTuple):
    """Where groups differ, as in a Lagrangian, that of most of the weights in the update counts.

    The others are the model's opponent. Like the data, they are no part of a test.
    """

    sign: float = 1.0  # -1 where the objective is raised
    opponents: frozenset[int] = frozenset()  # parameters, by id


_DESCENT = Direction()


def direction_of(optimizer: Optimizer, backend: Backend | None = None) -> Direction:
    """With a `backend`, only the weights that have a gradient count."""
    groups = optimizer.param_groups
    if not any(group.get("maximize") for group in groups):
        return _DESCENT
    up, down = (
        [p for group in groups if bool(group.get("maximize")) is side for p in group["params"]]
        for side in (True, False)
    )
    if not down:
        return Direction(-1.0)
    sizes = [
        sum(p.numel() for p in side if backend is None or backend.gradient(p) is not None)
        for side in (up, down)
    ]
    if sizes[0] > sizes[1]:
        return Direction(-1.0, frozenset(map(id, down)))
    return Direction(1.0, frozenset(map(id, up)))


def refuse_engines(model: nn.Module, optimizers: Iterable[Any]) -> None:
    """Raises `AutopilotError` if an unserved engine has wrapped these objects, or calls us.

    An engine that is set up after `wrap` shows only at the first update, so call it again then.
    """
    kinds = {type(item) for item in (model, *optimizers)}
    modules = [base.__module__ for kind in kinds for base in kind.__mro__]
    frame = inspect.currentframe()
    while frame is not None:
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    if any(parameter.device.type == "xla" for parameter in model.parameters()):
        modules.append("torch_xla")
    for package, engine in _ENGINES.items():
        if any(f"{module}.".startswith(f"{package}.") for module in modules):
            raise AutopilotError(
                f"autopilot cannot serve {engine}: it reduces and applies the gradients out of "
                "autopilot's sight, so an update could be neither judged nor undone"
            )


def refuse_unserved(model: nn.Module, optimizer: Optimizer) -> None:
    """Raises `AutopilotError` where guarding this pair would give a wrong result."""
    if reason := _optimizer_obstacle(optimizer) or _model_obstacle(model, optimizer):
        raise AutopilotError(reason)


def _optimizer_obstacle(optimizer: Optimizer) -> str | None:
    kind = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is inspect.Parameter.empty:
        return (
            f"{kind} needs a closure, which it evaluates several times inside one update, so "
            "there is no gradient to judge beforehand; train with Adam or SGD as far as they go, "
            f"and keep a copy of the weights before {kind} takes over"
        )
    if not private.takes_step_hooks(optimizer):
        return (
            f"{kind} does not call torch.optim.Optimizer.__init__, so its step() runs no hooks "
            "and autopilot cannot see or withhold an update"
        )
    if private.zero_overlaps_with_ddp(optimizer):
        return (
            f"{kind} with overlap_with_ddp=True updates the weights during the backward pass, "
            "before autopilot can judge the gradients; set it to False"
        )
    return None


def _model_obstacle(model: nn.Module, optimizer: Optimizer) -> str | None:
    parameters = parameters_of(optimizer)
    if not {id(p) for p in model.parameters()} & {id(p) for p in parameters}:
        return "the optimizer holds none of this model's parameters"
    if all(p.is_meta for p in parameters):
        return "the model's parameters are on the meta device; materialize them before wrap"
    if any(map(private.is_fake, parameters)):
        return "the model's parameters are fake tensors, which have no values to guard"
    if any(map(private.is_fsdp1_parameter, parameters)) and _fsdp1_shards(model):
        return (
            "FullyShardedDataParallel (FSDP version 1) keeps flat shards, which autopilot cannot "
            "checkpoint or restore safely; use torch.distributed.fsdp.fully_shard (version 2)"
        )
    return None


def _fsdp1_shards(model: nn.Module) -> bool:
    """With NO_SHARD, or on one rank, every rank holds whole weights as under DDP."""
    wrappers: list[Any] = [module for module in model.modules() if private.is_fsdp1(module)]
    if not wrappers:  # `wrap` was given the module inside the wrapper
        return dist.is_initialized() and dist.get_world_size() > 1
    return any(wrapper.sharding_strategy.name != "NO_SHARD" for wrapper in wrappers)


def group_obstacle(optimizers: list[Optimizer]) -> str | None:
    """Why these optimizers cannot be restored as one, or None if they can."""
    held = [{id(p) for p in parameters_of(optimizer)} for optimizer in optimizers]
    if sum(map(len, held)) != len(set().union(*held)):
        return "they have parameters in common"
    if optimizers[1:] and any(zero_shard(optimizer) for optimizer in optimizers):
        return "a ZeroRedundancyOptimizer needs a pilot of its own"
    return None


def _listed(given: Any) -> list[Any]:
    return [
        one for one in (given if isinstance(given, list | tuple) else [given]) if one is not None
    ]


def _check_arguments(optimizers: list[Any], schedulers: list[Any], scaler: Any, state: Any) -> None:
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            wrong_kind = f"optimizer must be a torch.optim.Optimizer, not {kind}"
            raise AutopilotError(foreign_reason(optimizer) or wrong_kind)
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise AutopilotError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
    if not isinstance(state, Mapping | None):
        raise AutopilotError('state must map names to objects, as in {"ema": ema}')
    for scheduler in schedulers:
        own = unwrap.optimizer_chain(getattr(scheduler, "optimizer", optimizers[0]))[-1]
        if all(own is not optimizer for optimizer in optimizers):
            raise AutopilotError("the scheduler belongs to another optimizer")
    named = [(f"state['{name}']", item) for name, item in (state or {}).items()]
    for name, item in [*(("scheduler", one) for one in schedulers), *named]:
        stateful = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
        if not (stateful or isinstance(item, torch.Generator)):
            raise AutopilotError(
                f"{name} is a {type(item).__name__}, without state_dict and load_state_dict"
            )
