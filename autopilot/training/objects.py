"""The user's torch objects, with their wrappers taken off."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from autopilot.core.errors import AutopilotError

_FEELS_GRADIENT_SCALE = (torch.optim.SGD, torch.optim.ASGD)
_WRAPPER_PREFIXES = ("_orig_mod.", "_checkpoint_wrapped_module.")


@dataclass(slots=True)
class TrainingObjects:
    model: nn.Module  # the plain model
    outer: nn.Module  # as it was handed over
    ddp: DistributedDataParallel | None
    optimizer: Optimizer
    scheduler: Any
    scaler: GradScaler | None
    state: dict[str, Any]
    norm_by_group: bool = False  # sum the gradient norm in the optimizer's order, as Lightning does

    @classmethod
    def of(
        cls, model: Any, optimizer: Any, scheduler: Any, scaler: Any, state: Any = None
    ) -> "TrainingObjects":
        if not isinstance(model, nn.Module):
            raise AutopilotError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        # Accelerate's and Lightning's optimizers hold the real one, and Accelerate's the scaler.
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            scaler = scaler or getattr(optimizer, "scaler", None)
            optimizer = inner
        scheduler = getattr(scheduler, "scheduler", scheduler)
        plain, ddp = model, None
        while True:
            if isinstance(plain, DistributedDataParallel | DataParallel):
                ddp = plain if isinstance(plain, DistributedDataParallel) else ddp
                plain = plain.module
            elif "_orig_mod" in plain._modules:
                plain = plain.get_submodule("_orig_mod")
            else:
                break
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise AutopilotError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
        if not isinstance(state, Mapping | None):
            raise AutopilotError('state must map names to objects, as in {"ema": ema}')
        scaler = scaler if scaler and scaler.is_enabled() else None
        objects = cls(plain, model, ddp, optimizer, scheduler, scaler, dict(state or {}))
        reshard(plain)
        objects._check()
        return objects

    def _check(self) -> None:
        optimizer = self.optimizer
        kind = type(optimizer).__name__
        if not isinstance(optimizer, Optimizer):
            hint = "; call wrap once for each" if isinstance(optimizer, list | tuple) else ""
            raise AutopilotError(f"optimizer must be a torch.optim.Optimizer, not {kind}{hint}")
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure and closure.default is inspect.Parameter.empty:
            raise AutopilotError(
                f"{kind} needs a closure, which it evaluates several times inside one update, so "
                "there is no gradient to judge beforehand; autopilot cannot guard it"
            )
        if not {id(p) for p in self.model.parameters()} & {id(p) for p in self.optimized()}:
            raise AutopilotError("the optimizer holds none of this model's parameters")
        if getattr(self.scheduler, "optimizer", optimizer) is not optimizer:
            inner = getattr(self.scheduler.optimizer, "optimizer", None)
            if inner is not optimizer:
                raise AutopilotError("the scheduler belongs to another optimizer")
        named = {f"state['{name}']": item for name, item in self.state.items()}
        for name, item in {"scheduler": self.scheduler, **named}.items():
            stateful = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
            if not (stateful or isinstance(item, torch.Generator)) and (item or name in named):
                raise AutopilotError(
                    f"{name} is a {type(item).__name__}, without state_dict and load_state_dict"
                )

    def optimized(self) -> Iterator[Tensor]:
        for group in self.optimizer.param_groups:
            yield from group["params"]

    def named_parameters(self) -> dict[str, Tensor]:
        """The model's parameters in its own order, then any others that the optimizer holds."""
        named: dict[str, Tensor] = {
            plain_name(name): p for name, p in self.model.named_parameters()
        }
        known = {id(p) for p in named.values()}
        others = (p for p in self.optimized() if id(p) not in known)
        named.update({f"(optimizer's parameter {i})": p for i, p in enumerate(others)})
        return {name: p for name, p in named.items() if not nn.parameter.is_lazy(p)}

    @property
    def device(self) -> torch.device:
        return next(self.optimized()).device

    @property
    def sharded(self) -> bool:
        return any(map(is_sharded, self.optimized()))

    def lacks(self) -> list[str]:
        """The `Action.needs` that this run does not meet."""
        has = {
            "scaler": self.scaler is not None,
            "dropout": any(getattr(module, name) for module, name in dropouts(self.model)),
            "weight_decay": any(g.get("weight_decay") for g in self.optimizer.param_groups),
        }
        return [need for need, met in has.items() if not met]

    def describe(self) -> dict[str, Any]:
        parameters = self.named_parameters().values()
        return {
            "model": type(self.model).__name__,
            "parameters": sum(p.numel() for p in parameters),
            "trainable": sum(p.numel() for p in parameters if p.requires_grad),
            "optimizer": type(self.optimizer).__name__,
            "adaptive": not isinstance(self.optimizer, _FEELS_GRADIENT_SCALE),
            "scheduler": type(self.scheduler).__name__ if self.scheduler else None,
            "scaler": self.scaler is not None,
            "device": str(self.device),
            "torch": str(torch.__version__),
        }


def reshard(model: nn.Module) -> None:
    """A pass with no backward leaves FSDP's gathered copies in the place of the real weights."""
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            cast(Any, module).reshard()


def plain_name(name: str) -> str:
    for prefix in _WRAPPER_PREFIXES:
        name = name.replace(prefix, "")
    return name


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(local(t).numel() * t.element_size() for t in tensors)


def dropouts(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module with a dropout probability, and the attribute that holds it."""
    return [
        (module, name)
        for module in model.modules()
        for name in (
            ("p",)
            if isinstance(module, nn.modules.dropout._DropoutNd)
            else ("dropout", "attention_dropout")
        )
        if type(getattr(module, name, None)) in (float, int)
    ]
