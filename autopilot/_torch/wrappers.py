"""Seeing through the wrappers of models and optimizers, and treating several optimizers as one."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, cast

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from autopilot._torch import private

_WRAPPED_AS = (private.COMPILED_CHILD, private.FSDP1_CHILD, private.CHECKPOINTED_CHILD)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module directly inside a wrapper. It is None if `module` is no wrapper."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return cast(nn.Module, module.module)
    table = private.child_table(module)
    return next((table[name] for name in _WRAPPED_AS if name in table), None)


def wrapper_chain(model: nn.Module) -> Iterator[nn.Module]:
    """`model`, then each module that it wraps, down to the plain one."""
    module: nn.Module | None = model
    while module is not None:
        yield module
        module = wrapped_module(module)


def plain_name(name: str) -> str:
    """A tensor's name without the parts that compiling and activation checkpointing add."""
    # FSDP version 1 takes its own part out of a state dict, and stored snapshots have it in.
    for part in (private.COMPILED_CHILD, private.CHECKPOINTED_CHILD):
        name = name.replace(f"{part}.", "")
    return name


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Each module once, under the name that it has without any wrapper."""
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()

    def visit(module: nn.Module, name: str) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        if (inner := wrapped_module(module)) is not None:
            visit(inner, name)
            return
        found[name] = module
        for key, child in module.named_children():
            visit(child, f"{name}.{key}" if name else key)

    visit(model, "")
    return found


def parameters_by_name(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Each parameter of `named_modules` once, even where it is tied. Lazy ones are left out."""
    return _once(
        pair for name, m in modules.items() for pair in m.named_parameters(name, recurse=False)
    )


def buffers_by_name(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    return _once(
        pair for name, m in modules.items() for pair in m.named_buffers(name, recurse=False)
    )


def _once(named: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in named:
        if not nn.parameter.is_lazy(tensor):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def optimizer_chain(optimizer: Any) -> list[Any]:
    """`optimizer`, then each one that it wraps, as Accelerate, fastai, Opacus and SAM do."""
    chain = [optimizer]
    while True:
        # SAM's `first_step` only perturbs the weights. The update is its base optimizer's.
        name = "base_optimizer" if hasattr(chain[-1], "first_step") else "optimizer"
        held = (getattr(chain[-1], one, None) for one in (name, "original_optimizer", "opt"))
        inner = next(filter(None, held), None)
        # DeepSpeed's wrappers are no optimizers themselves.
        if not any(isinstance(one, Optimizer) for one in (inner, getattr(inner, name, None))):
            return chain
        chain.append(inner)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order by which a state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def zero_shard(optimizer: Optimizer) -> Optimizer | None:
    """The optimizer of this rank's share, if `optimizer` is a ZeroRedundancyOptimizer."""
    is_zero = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    return getattr(optimizer, "optim", None) if is_zero else None


def delegates_of(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizers that `optimizer` steps in its turn and that have state of their own, by
    attribute. ZeroRedundancyOptimizer keeps all of its state in one."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, Optimizer) and getattr(value, "state", None) is not optimizer.state
    }


def is_compiled(model: nn.Module) -> bool:
    """Whether any part of `model` is known to run under `torch.compile`."""
    return any(map(private.is_compiled, model.modules()))


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward pass needs the other ranks for its weights."""
    return any(private.is_dtensor(p) or hasattr(p, "ds_id") for p in model.parameters()) or any(
        private.is_fsdp1(module) or private.is_fsdp2(module) for module in model.modules()
    )


def reshard(model: nn.Module) -> None:
    """Frees FSDP2's gathered weights, which a pass with no backward leaves in the shards' place."""
    for module in model.modules():
        if private.is_fsdp2(module):
            cast(Any, module).reshard()


# The key, in a group's state dict, of the number of parameter groups that each member has.
MEMBERS = "members"


class OptimizerGroup(Optimizer):
    """The parameter groups and state of `members`, which have no parameter in common.

    It is for reading and restoring them together. The loop goes on stepping each member itself.
    """

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        self.defaults = {}
        self.state = _JointState(self.members)  # type: ignore[assignment]
        for index, member in enumerate(members):  # so that `delegates_of` finds them here too
            vars(self).update({f"{index}.{n}": one for n, one in delegates_of(member).items()})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Each member clears its gradients in its own way, since some take no argument."""
        for member in self.members:
            member.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """In torch's format, with the parameters numbered through all the members."""
        joint: dict[str, Any] = {"state": {}, "param_groups": [], MEMBERS: []}
        offset = 0
        for member in self.members:
            own = member.state_dict()
            joint["state"].update({number + offset: one for number, one in own["state"].items()})
            joint["param_groups"] += _renumbered(own["param_groups"], offset)
            joint[MEMBERS].append(len(own["param_groups"]))
            offset += sum(len(group["params"]) for group in own["param_groups"])
        return joint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        counts = [len(member.param_groups) for member in self.members]
        for member, own in zip(self.members, split_state_dict(state_dict, counts), strict=True):
            member.load_state_dict(own)


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that the loop steps."""
    return optimizer.members if isinstance(optimizer, OptimizerGroup) else [optimizer]


def split_state_dict(joint: dict[str, Any], counts: Sequence[int]) -> list[dict[str, Any]]:
    """The state dicts of members that have `counts` parameter groups each."""
    parts, groups, offset = [], joint["param_groups"], 0
    for count in counts:
        own, groups = groups[:count], groups[count:]
        end = offset + sum(len(group["params"]) for group in own)
        state = {n - offset: one for n, one in joint["state"].items() if offset <= n < end}
        parts.append({"state": state, "param_groups": _renumbered(own, -offset)})
        offset = end
    return parts


def _renumbered(groups: list[dict[str, Any]], offset: int) -> list[dict[str, Any]]:
    return [group | {"params": [n + offset for n in group["params"]]} for group in groups]


class _JointState(MutableMapping[Tensor, Any]):
    """Each parameter's state, in the table of the member that holds the parameter."""

    def __init__(self, members: list[Optimizer]) -> None:
        self._members = members
        self._owners: dict[int, Optimizer] = {}

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in member.state for member in self._members)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._owner(parameter).state[parameter]  # which makes an empty one, as torch does

    def __setitem__(self, parameter: Tensor, value: Any) -> None:
        self._owner(parameter).state[parameter] = value

    def __delitem__(self, parameter: Tensor) -> None:
        del self._owner(parameter).state[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return (key for member in self._members for key in member.state if isinstance(key, Tensor))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return next((m.state[parameter] for m in self._members if parameter in m.state), default)

    def _owner(self, parameter: Tensor) -> Optimizer:
        if id(parameter) not in self._owners:  # a parameter group may have been added
            self._owners = {id(p): one for one in self._members for p in parameters_of(one)}
        return self._owners[id(parameter)]
