"""Every private torch API that autopilot uses, each behind a named function.

No other module may name a private attribute of torch. The names that are replaced are in
`patching.py`. `tests/_torch/test_private.py` holds a contract test for each one here, so that a
torch release that renames one fails there, loudly.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from operator import attrgetter
from types import CellType, FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.cuda import _pin_memory_utils
from torch.fx import _symbolic_trace
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils import _python_dispatch

from autopilot._torch.patching import Patch

Function = TypeVar("Function", bound=Callable[..., Any])

# Tensors

# Aliases rather than functions, since they run at every step.
foreach_norm = torch._foreach_norm
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
# One vector with the values of a list of tensors, in one call. A single one is not copied.
flatten = torch._C._nn.flatten_dense_tensors
# A counter that each in-place operation raises. A write through `.data` leaves it alone.
version: Callable[[Tensor], int] = attrgetter("_version")
# A context that puts those counters back, for a tuple of tensors whose values are put back too.
preserve_versions = torch.autograd.grad_mode._unsafe_preserve_version_counter


def is_fake(tensor: Tensor) -> bool:
    """Whether it was made under `FakeTensorMode`, and so has a shape but no values."""
    return isinstance(tensor, FakeTensor)


# Page-locking a range of host memory for CUDA, as torch's own checkpoint stager does.
pin_memory = _pin_memory_utils.pin_memory
unpin_memory = _pin_memory_utils.unpin_memory

# Nearly every tensor is of these. A walk over thousands asks this before anything slower.
PLAIN_TYPES = frozenset({Tensor, nn.Parameter})


# `tensor.data`, for autopilot's own writes, which must not be taken for the script's.
unwatched_data: Callable[[Tensor], Tensor] = vars(torch._C.TensorBase)["data"].__get__


def storage_of(tensor: Tensor) -> int:
    """The same number for a plain tensor and its aliases. 0 for one with no memory of its own."""
    try:
        return torch._C._storage_address(tensor) if type(tensor) in PLAIN_TYPES else 0  # type: ignore[attr-defined]
    except RuntimeError:  # it is sparse, or inside vmap
        return 0


def storage_users(tensor: Tensor) -> int:
    """How many tensors have this one's memory, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` counts too


def has_views(tensor: Tensor) -> bool:
    """Whether a view, or anything else outside Python, refers to this very tensor."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def inner_tensors(tensor: Tensor) -> dict[str, Tensor] | None:
    """The tensors inside a wrapper subclass such as torchao's, by name. None for a plain one."""
    if type(tensor) in PLAIN_TYPES or not hasattr(tensor, "__tensor_flatten__"):
        return None
    names, _ = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    return {name: part for name, part in parts.items() if isinstance(part, Tensor)}


def with_inner_tensors(tensor: Any, inner: dict[str, Tensor]) -> Tensor:
    """A new wrapper subclass like `tensor`, around other `inner_tensors`."""
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names} | inner
    made: Tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    return made


def saved_input(node: Any) -> Tensor:
    """The first argument of the operation behind an autograd node that saves it."""
    saved: Tensor = node._saved_self
    return saved


def saved_factor(node: Any) -> Tensor | None:
    """The second factor that a multiplication's autograd node has saved, if it has one."""
    return getattr(node, "_saved_other", None)


def saved_target(node: Any) -> Tensor | None:
    """The target that a loss's autograd node has saved, unless reading it would run a hook."""
    hooked = getattr(node._raw_saved_target, "unpack_hook", None)
    return None if hooked or type(target := node._saved_target) is not Tensor else target


def saved_number(node: Any, name: str) -> int | None:
    """An integer argument of the operation behind an autograd node, if it has one of that name."""
    value = getattr(node, f"_saved_{name}", None)
    return (value + 2**63) % 2**64 - 2**63 if type(value) is int else None  # it comes unsigned


def node_number(node: Any = None) -> int:
    """An autograd node's place in its thread's order of making. By default, the next one's."""
    number: int = node._sequence_nr() if node else torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return number


def output_shape(node: Any, place: int = 0) -> tuple[int, ...]:
    """The shape of one of the tensors that the operation behind an autograd node returned."""
    return tuple(node._input_metadata[place].shape)


# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd

# The name under which each kind of wrapper holds the module that it wraps.
COMPILED_CHILD = "_orig_mod"
FSDP1_CHILD = "_fsdp_wrapped_module"
CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"

# The name of the function that is on the stack while a module's forward pass runs.
MODULE_CALL_FRAME = "_call_impl"


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table of a module's own buffers, which follows when one is assigned anew."""
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters."""
    return module._parameters


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """The live table of a module's direct children."""
    return module._modules


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run before and after a module's own calls, other than autopilot's."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_compiled(module: nn.Module) -> bool:
    """Whether this module itself is under `torch.compile`, in any of the three ways."""
    return (
        COMPILED_CHILD in module._modules
        or is_compiled_in_place(module)
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    )


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return vars(module).get("_compiled_call_impl") is not None


def is_fsdp1(module: nn.Module) -> bool:
    return FSDP1_CHILD in module._modules


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    """Whether FSDP version 1 manages it, as a flat parameter or as a view of one."""
    return getattr(parameter, "_fsdp_flattened", False)


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def fsdp2_defers_gradients(module: Any) -> bool:
    """Whether a backward pass now leaves this FSDP2 module's gradients unreduced."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(group and not group.all_reduce_grads for group in groups)


@contextlib.contextmanager
def call_replaced(module: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """Has `module(...)` run `call(...)` for a while, without its hooks or compiled code."""
    with (
        Patch(module, "_call_impl", lambda _: call),
        call_patch(module, lambda _: None),
    ):
        yield


# What `module(...)` runs unless the module is compiled: its hooks and its `forward`.
uncompiled_call: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_call_impl")


def call_patch(owner: nn.Module | type, wrapper: Callable[[Any], Any]) -> Patch:
    """A patch of what `module(...)` runs in place of `uncompiled_call`, for a module or a class."""
    return Patch(owner, "_compiled_call_impl", wrapper, "a call that runs out of memory is lost")


def call_wrapped(module: nn.Module, wrapper: Callable[[Any], Any]) -> Patch:
    """A patch by which `module(...)` runs `wrapper(call)`, given what it would have run."""
    call = vars(module).get("_compiled_call_impl") or uncompiled_call(module)
    return call_patch(module, lambda _: wrapper(call))


# Tracing and dispatch


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A context in which `__torch_dispatch__` sees every operator that runs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


def argument_names(operator: Any) -> list[str]:
    """Those of an operator as `__torch_dispatch__` gets it. A higher-order one has none."""
    schema = getattr(operator, "_schema", None)
    return [argument.name for argument in schema.arguments] if schema else []


def tensors_written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The arguments that an operator, as `__torch_dispatch__` gets it, changes in place."""
    schema = getattr(operator, "_schema", None)
    for place, argument in enumerate(schema.arguments if schema and schema.is_mutable else ()):
        if argument.alias_info and argument.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            for item in given if isinstance(given, list | tuple) else [given]:
                if isinstance(item, Tensor):
                    yield item


def returns_new_tensors(operator: Any) -> bool:
    """Whether an operator, as `__torch_dispatch__` gets it, makes neither views nor writes."""
    schema = getattr(operator, "_schema", None)
    return schema is not None and not any(result.alias_info for result in schema.returns)


def is_tracing() -> bool:
    """Whether TorchScript, FX or a transform such as `vmap` is tracing the running code."""
    return bool(
        torch._C._is_tracing()
        or _symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def has_compiled() -> bool:
    """Whether `torch.compile` has seen any code in this process. It does not import dynamo."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    # Under `fullgraph=True` it counts no frames.
    return bool(dynamo and (dynamo.counters.get("frames") or dynamo.counters.get("stats")))


def never_compile(function: Function) -> Function:
    """Has `torch.compile` leave this function's own frame alone, at no cost to each call."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def never_compile_below(function: Function) -> Function:
    """As `never_compile`, and also for everything that the function calls."""
    from torch._C._dynamo.eval_frame import (
        _FrameAction,
        _FrameExecStrategy,
        set_code_exec_strategy,
    )

    strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, strategy)
    return function


# The files that are on the stack while `torch.compile` compiles.
COMPILER_FILES = (
    "torch/_dynamo/convert_frame",
    "torch/_inductor/compile",
    "torch/_inductor/codecache",
)

# Backward passes


def is_outer_backward(keywords: dict[str, Any]) -> bool:
    """Whether a call to the autograd engine fills `.grad`, and is not inside another pass."""
    return keywords.get("accumulate_grad", False) and torch._C._current_graph_task_id() == -1


def in_backward() -> bool:
    """Whether a backward pass is running this code, as it runs a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


def saves_through_hooks() -> bool:
    """Whether saved-tensor hooks are in force, as they are inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def pack_saved_tensors(node: Any, pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
    """Applies saved-tensor hooks to what an autograd node has saved already, where it has none."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(RuntimeError):  # the node has run
                held = getattr(node, name)
                for saved in held if isinstance(held, tuple) else [held]:
                    with contextlib.suppress(RuntimeError):  # it is None, or has hooks
                        saved.register_hooks(pack, unpack)


# Optimizers and loaders


def step_body(step: Any) -> CellType | None:
    """Where torch's hook-running wrapper of a `step` keeps the function that it wraps.

    It reads the cell after the pre-hooks have run. None if `step` is not that wrapper.
    """
    code = getattr(step, "__code__", None)
    if code is None or not code.co_qualname.startswith("Optimizer.profile_hook_step."):
        return None
    cells: dict[str, CellType] = dict(zip(code.co_freevars, step.__closure__ or (), strict=True))
    return cells.get("func")


# The function in which torch.distributed.checkpoint has an optimizer without state build it, by a
# step with zero gradients at a rate of 0.
STATE_BUILDER = "_init_optim_state"


def only_builds_state(step: FrameType | None) -> bool:
    """Whether this call of an optimizer's `step` comes from `STATE_BUILDER`."""
    while step is not None and step.f_code.co_name != STATE_BUILDER:
        step = step.f_back
    return step is not None


def last_step_post_hook(optimizer: Optimizer) -> Callable[..., Any] | None:
    """The global hooks run after an optimizer's own."""
    hooks = _global_optimizer_post_hooks or optimizer._optimizer_step_post_hooks
    return next(reversed(hooks.values()), None)


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """False for an optimizer that does not call `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def zero_overlaps_with_ddp(optimizer: Optimizer) -> bool:
    """Whether a ZeroRedundancyOptimizer makes its update inside DDP's backward pass."""
    return getattr(optimizer, "_overlap_with_ddp", False)


def is_hook_table(attribute: str) -> bool:
    """Whether an optimizer's attribute of this name holds registered hooks."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def has_started_workers(loader: object) -> bool:
    """Whether a DataLoader with persistent workers has started them."""
    return vars(loader).get("_iterator") is not None


# GradScaler


def loss_scale(scaler: GradScaler) -> Tensor | None:
    """The live scale, on the device. It is None until the first loss has been scaled."""
    return scaler._scale


def growth_tracker(scaler: GradScaler) -> Tensor | None:
    """The live count of updates since the scale last changed. It appears with the scale."""
    return scaler._growth_tracker


def initial_loss_scale(scaler: GradScaler) -> float:
    return scaler._init_scale


def scaler_stage(scaler: GradScaler, optimizer: Optimizer) -> OptState:
    """READY while the gradients carry the scale, then UNSCALED, then STEPPED.

    For a group of optimizers, it is the stage of the one that is furthest on.
    """
    if members := getattr(optimizer, "members", None):
        return max((scaler_stage(scaler, one) for one in members), key=lambda stage: stage.value)
    stage: OptState = scaler._per_optimizer_states[id(optimizer)]["stage"]
    return stage


def mark_stepped_without_overflow(scaler: GradScaler, optimizer: Optimizer) -> None:
    """Has the next `scaler.update()` treat this optimizer's gradients as finite."""
    scale = scaler._scale
    assert scale is not None
    state = scaler._per_optimizer_states[id(optimizer)]
    state["found_inf_per_device"] = {scale.device: scale.new_zeros(())}
    state["stage"] = OptState.STEPPED


# Distributed

# The classes, besides its public records, that the index of a distributed checkpoint refers to.
DCP_INDEX_CLASSES = (
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
)


def default_store() -> Any:
    """The rendezvous store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def group_stores() -> Sequence[tuple[Any, Any]]:
    """Each process group of this rank, with the store through which its members connected."""
    return [(group, store) for group, (_, store) in dist.distributed_c10d._world.pg_map.items()]


def group_timeout(group: Any) -> timedelta | None:
    """How long a process group's collectives wait. None for a backend that does not tell."""
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        backends = [group._get_backend(device) for device in group._device_types]
        timeout: timedelta = max(backend.options._timeout for backend in backends)
        return timeout
    return None


def shadowed_joinables(join: Any) -> list[Any]:
    """The members of a `Join` in which a rank without batches waits for the others, else none."""
    waits = join._enable and not join._throw_on_early_termination
    return list(join._joinables) if waits else []


def prepend_join_hook(join: Any, hook: Any) -> None:
    """Adds a `JoinHook` that runs before those of the members."""
    join._join_hooks = [hook, *join._join_hooks]


def reduced_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """Those whose gradients DDP waits for. It has listed them, so this walks no modules."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._comm_hooks)


def bucket_order(ddp: DistributedDataParallel) -> list[int]:
    """The order of the gradients in DDP's buckets. It is empty until DDP has rebuilt them."""
    buckets = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [int(index) for index in buckets.replace(",", " ").split()]
