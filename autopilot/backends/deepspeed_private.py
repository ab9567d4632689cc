"""Every name of DeepSpeed that autopilot uses and that its documentation does not promise.

An engine's `optimizer` is the user's own in 32 bits without ZeRO. Otherwise it is one of five
wrappers, each of which has put master weights into the user's optimizer in place of the model's.
`tests/backends/test_deepspeed.py` trains with each of them, and is the contract test.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from autopilot._torch.patching import Patch
from autopilot._torch.wrappers import parameters_of

ENGINE_MODULE = "deepspeed.runtime.engine"
TAKE_MODEL_STEP = "_take_model_step"  # clips, updates and schedules, once for each accumulation
BACKWARD_PROLOGUE = "_backward_prologue"  # runs when a backward pass reaches the engine's output
STATE_BUILDER = "initialize_optimizer_states"  # may step the optimizer, on gradients of zero

_ZERO_1_AND_2, _ZERO_3 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"
_BF16 = "BF16_Optimizer"
# For each wrapper, the attribute with its lists of the model's parameters.
_TRAINED = {
    _ZERO_1_AND_2: "bit16_groups",
    _ZERO_3: "fp16_groups",
    _BF16: "bf16_groups",
    "FP16_Optimizer": "fp16_groups",
    "FP16_UnfusedOptimizer": "fp16_groups",
}
_SCALE_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class GradientPart(NamedTuple):
    """This rank's part of one parameter's reduced gradient."""

    parameter: Tensor
    values: Tensor
    start: int = 0  # the parameter's element, in flat order, at which they begin


def _kind(engine: Any) -> str:
    return type(engine.optimizer).__name__


def has_master_weights(engine: Any) -> bool:
    return engine.optimizer is not engine.basic_optimizer


def inner_optimizer(engine: Any) -> Any:
    """The torch optimizer that steps. It is `basic_optimizer`, unless ZeRO has rebuilt that."""
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def splits_gradient(engine: Any) -> bool:
    return _kind(engine) in (_ZERO_1_AND_2, _ZERO_3)


def unserved_feature(engine: Any) -> str | None:
    """The name of a feature in use that keeps state elsewhere, or updates in another way."""
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    optimizer = inner_optimizer(engine)
    in_use = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "hybrid engine": type(engine).__name__ == "DeepSpeedHybridEngine",
        "offloading": any(one is not None and one.device != "none" for one in offloads),
        "mixture of experts": engine.has_moe_layers,
        "tensor or sequence parallelism": engine.mpu or engine.sequence_parallel_size > 1,
        "ZeRO++": engine.zero_hpz_partition_size() > 1
        or engine.zero_quantized_weights()
        or engine.zero_quantized_nontrainable_weights(),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "torch_autocast in float16": engine.torch_autocast_z0_gradscaler
        or getattr(engine.optimizer, "torch_autocast_gradscaler", None),
        "compute_grad_norm=false": not engine.zero_compute_grad_norm(),
        "Muon": "muon" in type(optimizer).__name__.lower(),
        "1-bit optimizers": ".onebit." in type(optimizer).__module__,
        _kind(engine): has_master_weights(engine) and _kind(engine) not in _TRAINED,
    }
    return next((name for name, used in in_use.items() if used), None)


def trained_parameters(engine: Any) -> list[Tensor]:
    if not has_master_weights(engine):
        return parameters_of(engine.optimizer)
    return [p for group in getattr(engine.optimizer, _TRAINED[_kind(engine)]) for p in group]


def is_partitioned(parameter: Tensor) -> bool:
    """Whether ZeRO-3 has taken its values, which it gathers only for a pass."""
    return hasattr(parameter, "ds_tensor")


def shard_of(parameter: Any) -> Tensor:
    """This rank's flat part of it, with any padding. One that is all of it gets its shape."""
    shard, whole = parameter.ds_tensor.detach(), parameter.ds_tensor.numel() == parameter.ds_numel
    alias = nn.Parameter(shard.view(parameter.ds_shape if whole else -1), parameter.requires_grad)
    vars(alias)["ds_shape"] = parameter.ds_shape
    return alias


def shard_address(parameter: Any) -> int:
    return int(parameter.ds_tensor.data_ptr())


def whole_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def release_gathered_weights(engine: Any) -> None:
    """ZeRO-3 keeps small parameters whole between passes, and would not see their shards change."""
    if _kind(engine) == _ZERO_3:
        engine.optimizer._partition_all_parameters()


def master_weights(engine: Any) -> list[Tensor]:
    if _kind(engine) == _ZERO_3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return parameters_of(inner_optimizer(engine)) if has_master_weights(engine) else []


def refresh_master_weights(engine: Any) -> None:
    """Sets them to the model's weights."""
    if has_master_weights(engine):
        engine.optimizer.refresh_fp32_params()


@contextlib.contextmanager
def state_in_reach(engine: Any) -> Iterator[None]:
    """A context in which the inner optimizer's state can be read or replaced as torch's is."""
    outer = engine.optimizer
    with contextlib.ExitStack() as undo:
        if _kind(engine) == _ZERO_3:  # between updates its groups are empty
            outer._set_fp32_optimizer_param_groups()
            undo.callback(outer._clear_fp32_optimizer_param_groups)
        yield
    if _kind(engine) in (_ZERO_1_AND_2, _BF16):  # `safe_get_full_optimizer_state` reads these links
        outer._hp_optimizer_states_linked = False


def gradient_parts(engine: Any) -> list[GradientPart]:
    """They are complete from the last backward pass of an accumulation until its update."""
    outer, kind = engine.optimizer, _kind(engine)
    parts = []
    if kind == _ZERO_1_AND_2:
        for index, gradients in outer.averaged_gradients.items():
            real = (one for one in gradients or () if not getattr(one, "_zero_padding", False))
            pairs = zip(outer.params_in_partition[index], real, strict=False)
            for number, (parameter, values) in enumerate(pairs):
                start = 0 if number else int(outer.first_offset[index])
                parts.append(GradientPart(parameter, values, start))
    elif kind == _ZERO_3:
        for index, gradients in outer.averaged_gradients.items():
            parts += map(GradientPart, outer.fp16_groups[index], gradients or ())
    elif kind == _BF16:
        for parameters, gradients in zip(
            outer.bf16_groups, outer.fp32_groups_gradients, strict=True
        ):
            parts += map(GradientPart, parameters, gradients)
    else:
        trained = trained_parameters(engine)
        parts += (GradientPart(p, p.grad) for p in trained if p.grad is not None)
    return parts


def discard_gradients(engine: Any) -> None:
    """Cleans up as after an overflow, with no collective and no change to the loss scale."""
    outer, kind = engine.optimizer, _kind(engine)
    if kind == _ZERO_1_AND_2:  # its clean-up is a branch of `step`
        with (
            Patch(outer, "check_grad_overflow", lambda _: True),
            Patch(outer, "has_overflow", lambda _: lambda *args, **kwargs: True),
            Patch(outer, "_update_scale", lambda _: lambda overflow: None),
        ):
            type(outer).step(outer)
    elif kind == _ZERO_3:
        outer._pre_step()
        outer._partition_all_parameters()
        outer._overflow_clean_up(outer.loss_scale)
    outer.zero_grad()
    if has_master_weights(engine):
        outer.overflow = False  # which would hold the schedule back
        outer._global_grad_norm = float("inf")  # as DeepSpeed reports an update that it skips


def mark_skipped(engine: Any) -> None:
    """For `engine.was_step_applied`."""
    engine._step_applied = False


def clip_limit_replaced(engine: Any, limit: float) -> Patch:
    """A context in which DeepSpeed clips to `limit`."""
    if has_master_weights(engine):
        return Patch(engine.optimizer, "clip_grad", lambda _: limit)
    return Patch(engine, "gradient_clipping", lambda _: lambda: limit)


def scale_state(engine: Any) -> dict[str, Any]:
    """The loss scale, under "cur_scale", and what decides its next change. Empty without fp16."""
    if not engine.fp16_enabled():
        return {}
    holder = _scale_holder(engine)
    return {name: getattr(holder, name) for name in _SCALE_STATE if hasattr(holder, name)}


def set_scale_state(engine: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(_scale_holder(engine), name, value)


def initial_loss_scale(engine: Any) -> float:
    return float(engine.loss_scale() or engine.initial_dynamic_scale())


def _scale_holder(engine: Any) -> Any:
    outer = engine.optimizer
    return outer.loss_scaler if splits_gradient(engine) else outer.loss_scale_config
