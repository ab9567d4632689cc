"""Finds the DeepSpeed engine that trains a model, or waits for `deepspeed.initialize` to make it.

DeepSpeed is never imported from here: a script that has an engine has imported it already.
"""

import math
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopilot._torch.patching import Listeners, Patch
from autopilot._torch.wrappers import plain_name, wrapper_chain
from autopilot.backends import deepspeed_private as private
from autopilot.errors import AutopilotError
from autopilot.state.live_objects import live_instances


def is_imported() -> bool:
    return hasattr(sys.modules.get(private.ENGINE_MODULE), "DeepSpeedEngine")


def is_launched() -> bool:
    """Whether an engine is likely to come. Accelerate imports DeepSpeed if it is installed."""
    return "LOCAL_RANK" in os.environ


def find_engine(model: nn.Module, optimizers: list[Any]) -> Any:
    """`model` if it is an engine, or else the engine that steps one of these. None without one."""
    if not is_imported():
        return None
    kind = sys.modules[private.ENGINE_MODULE].DeepSpeedEngine
    *_, inner = wrapper_chain(model)
    if isinstance(inner, kind):
        return inner
    if not sys.modules["deepspeed.comm"].is_initialized():
        return None
    engines = live_instances(kind)
    held = [one for one in optimizers if one is not None]
    return next((one for one in engines if any(steps(one, each) for each in held)), None)


def steps(engine: Any, optimizer: Any) -> bool:
    """Whether `optimizer` is the engine's. None stands for that one."""
    if vars(engine).get("optimizer") is None:  # it is for inference, or its set-up has failed
        return False
    return optimizer in (None, engine.basic_optimizer, private.inner_optimizer(engine))


def served_optimizer(engine: Any) -> Optimizer:
    """The torch optimizer inside an engine. Raises `AutopilotError` for an unserved engine."""
    if not isinstance(optimizer := private.inner_optimizer(engine), Optimizer):
        raise AutopilotError("this DeepSpeed engine has no torch optimizer, so it trains nothing")
    try:
        feature = private.unserved_feature(engine)
    except AttributeError as error:
        raise AutopilotError(
            f"this release of DeepSpeed is not one that autopilot knows ({error}); install "
            "deepspeed 0.20 or later, and upgrade torch-autopilot"
        ) from None
    if feature:
        raise AutopilotError(
            f"autopilot cannot serve DeepSpeed's {feature}, under which it could neither judge an "
            "update nor undo it; ZeRO stages 0 to 3 are served without that"
        )
    return optimizer


def refuse_mismatch(checkpoint_needs_one: bool) -> None:
    """At the first update of a run without an engine: raises if it should have had one."""
    frames = traceback.walk_stack(sys._getframe())
    if any(frame.f_globals.get("__name__") == private.ENGINE_MODULE for frame, _ in frames):
        raise AutopilotError(
            "a DeepSpeed engine steps this optimizer, and autopilot did not see it being set up; "
            "import deepspeed before wrap, or call wrap after deepspeed.initialize"
        )
    if checkpoint_needs_one:
        raise AutopilotError("this run's checkpoints are of a DeepSpeed engine; resume it with one")


def describe(engine: Any) -> dict[str, Any]:
    """For the journal's start record. At stage 3 the model's own parameters are empty."""
    sizes = {p: math.prod(private.whole_shape(p)) for p in engine.parameters()}
    return {
        "parameters": sum(sizes.values()),
        "trainable": sum(size for p, size in sizes.items() if p.requires_grad),
        "zero_stage": int(engine.zero_optimization_stage()),
    }


def partitioning(engine: Any) -> str:
    """What must be the same for a checkpoint of autopilot's to fit this engine, in words."""
    stage, wrapper = int(engine.zero_optimization_stage()), type(engine.optimizer).__name__
    ranks = f" on {engine.dp_world_size} ranks" if stage else ""
    return f"DeepSpeed's {wrapper} at ZeRO stage {stage}{ranks}"


def whole_weights(
    engine: Any, shards: dict[str, Any], gather: Callable[[Tensor], list[Tensor]]
) -> dict[str, Any]:
    """Puts a state dict of ZeRO-3 together, on the rank where `gather` gives all of the parts."""
    whole = dict(shards)
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        shape, key = private.whole_shape(parameter), plain_name(name)
        if key in shards and (parts := gather(shards[key].flatten().to("cpu", copy=True))):
            whole[key] = torch.cat(parts)[: math.prod(shape)].view(shape)
    return whole


class EngineWait:
    """Enters `around(engine)` while a `deepspeed.initialize` builds an engine for `optimizer`."""

    def __init__(
        self, optimizer: Optimizer, around: Callable[[Any], AbstractContextManager[None]]
    ) -> None:
        self.optimizer, self.around = optimizer, around
        _waiting.add(self)

    def close(self) -> None:
        _waiting.remove(self)


def _announcing(build: Callable[..., None]) -> Callable[..., None]:
    def build_and_announce(engine: Any, *args: Any, **kwargs: Any) -> None:
        given = set(map(id, (*args, *kwargs.values())))
        wait = next((one for one in _waiting if id(one.optimizer) in given), None)
        with nullcontext() if wait is None else wait.around(engine):
            build(engine, *args, **kwargs)

    return build_and_announce


_BUILD_ENGINE = Patch(f"{private.ENGINE_MODULE}.DeepSpeedEngine", "__init__", _announcing)
_waiting = Listeners[EngineWait]([_BUILD_ENGINE])
