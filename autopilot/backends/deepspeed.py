"""The backend for a DeepSpeed engine, at ZeRO stages 0 to 3.

The run's weights are the model's own, or at stage 3 this rank's shard of each. The master weights
count as optimizer state. DeepSpeed's own code still unscales, clips and updates, so a healthy run
keeps its bits: autopilot only reads before it, and changes its settings for one update.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopilot._torch.patching import Patch, around
from autopilot._torch.private import foreach_norm
from autopilot._torch.tensors import copy_data
from autopilot.backends import deepspeed_private as private
from autopilot.backends.base import GradientMarks, Gradients, Layout, UpdateHooks, UpdateListener
from autopilot.backends.pytorch import TorchBackend, TorchGradients, TorchObjects
from autopilot.errors import AutopilotError
from autopilot.signals import InterruptHold

_MASTER = "master weights"  # their key, beside the optimizer's own state


class DeepSpeedBackend(TorchBackend):
    """`objects.optimizer` is the torch optimizer inside the engine."""

    def __init__(self, objects: TorchObjects, engine: Any) -> None:
        super().__init__(objects)
        self.engine, self.true_loss = engine, self._true_loss
        self.clip_norm = engine.gradient_clipping()
        self.has_master_weights = private.has_master_weights(engine)
        self.splits_gradient = private.splits_gradient(engine)
        self._partitioned = [p for p in engine.parameters() if private.is_partitioned(p)]
        self.shards = {id(p): private.shard_of(p) for p in self._partitioned}
        self._parts: dict[int, private.GradientPart] | None = None  # by the id of the run's weight
        # Of the update in hand:
        self.passes = 0
        self.given_loss: Tensor | None = None  # while `engine.backward` runs
        self.clip_limit: float | None = None
        self.clip_factor = 1.0

    def parameters(self) -> list[Tensor]:
        return [self.shards.get(id(p), p) for p in private.trained_parameters(self.engine)]

    def follow_moved_shards(self) -> None:
        """`engine.reload_states` gives the shards new memory."""
        for p in self._partitioned:
            if self.shards[id(p)].data_ptr() != private.shard_address(p):
                self.shards[id(p)].data = private.shard_of(p)

    # Gradients

    def gradients(self, layout: Layout, member: Optimizer | None = None) -> Gradients:
        return EngineGradients(self, self._objects, layout)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """It is zero where another rank holds it. Once clipped, it is what the optimizer gets."""
        if self._parts is None:
            parts = private.gradient_parts(self.engine)
            self._parts = {id(self.shards.get(id(p.parameter), p.parameter)): p for p in parts}
        if (part := self._parts.get(id(parameter))) is None:
            return None
        values = part.values
        if values.shape != parameter.shape:
            after = parameter.numel() - part.start - values.numel()
            values = nn.functional.pad(values.flatten(), (part.start, after)).view(parameter.shape)
        return values if self.clip_factor == 1 else values * self.clip_factor

    def gradient_marks(self, parameters: Iterable[Tensor]) -> GradientMarks:
        return [(id(self), self.passes) if self.passes else None for _ in parameters]

    def count_pass(self, *_: object) -> None:
        self.passes, self._parts = self.passes + 1, None

    def forget_gradients(self) -> None:
        self.passes, self._parts, self.clip_limit, self.clip_factor = 0, None, None, 1.0

    def drop_gradients(self) -> None:
        self.forget_gradients()
        private.discard_gradients(self.engine)

    def _true_loss(self, root: Tensor) -> Tensor:
        if self.given_loss is not None:  # exact, even where the scaled loss has overflowed
            return self.given_loss
        scale = private.scale_state(self.engine).get("cur_scale", 1)
        loss: Tensor = root.detach().float() / (scale * self.engine.gradient_accumulation_steps())
        return loss

    # Updates

    def hook_updates(self, listener: UpdateListener) -> UpdateHooks:
        return EngineHooks(self, listener)

    # Optimizer state

    def state_view(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        masters = self._masters()
        view = super().state_view(masters or parameters)
        for name, master in masters.items():
            view["optimizer"][name] = {_MASTER: master, **view["optimizer"].get(name, {})}
        return view | {"engine_scale": private.scale_state(self.engine)}

    def restore_state(self, parameters: Mapping[str, Tensor], saved: dict[str, Any]) -> None:
        masters = self._masters()
        states = {name: dict(state) for name, state in saved["optimizer"].items()}
        self._load_own([states[name].pop(_MASTER) for name in masters], saved["engine_scale"])
        with private.state_in_reach(self.engine):
            super().restore_state(masters or parameters, saved | {"optimizer": states})

    def adopt_weights(self) -> None:
        private.release_gathered_weights(self.engine)
        private.refresh_master_weights(self.engine)

    def state_dict(self) -> dict[str, Any]:
        with private.state_in_reach(self.engine):
            state = super().state_dict()
        return state | {
            "masters": [master.detach() for master in self._masters().values()],
            "engine_scale": private.scale_state(self.engine),
            "counters": {name: getattr(self.engine, name) for name in private.COUNTERS},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._load_own(saved["masters"], saved["engine_scale"])
        with private.state_in_reach(self.engine):
            super().load_state_dict({key: saved[key] for key in ("state", "param_groups")})
        for name, count in saved["counters"].items():
            setattr(self.engine, name, count)

    def _masters(self) -> dict[str, Tensor]:
        return {f"partition {n}": one for n, one in enumerate(private.master_weights(self.engine))}

    def _load_own(self, masters: list[Tensor], scale: dict[str, Any]) -> None:
        private.release_gathered_weights(self.engine)
        for live, saved in zip(self._masters().values(), masters, strict=True):
            copy_data(live.detach(), saved)
        private.set_scale_state(self.engine, scale)

    # The loss scale

    def loss_scale(self) -> Tensor | None:
        scale = private.scale_state(self.engine).get("cur_scale")
        return None if scale is None else torch.tensor(float(scale), device="cpu")

    def set_loss_scale(self, scale: float | None) -> None:
        if self.engine.fp16_enabled():
            scale = scale or private.initial_loss_scale(self.engine)
            private.set_scale_state(self.engine, {"cur_scale": scale})

    def gradients_are_scaled(self, member: Optimizer | None = None) -> bool:
        return bool(self.engine.fp16_enabled())


class EngineGradients(TorchGradients):
    """Measures the gradients where DeepSpeed keeps them, and leaves the clip to DeepSpeed."""

    def __init__(self, backend: DeepSpeedBackend, objects: TorchObjects, layout: Layout) -> None:
        super().__init__(objects, layout, None)
        self._backend = backend

    def collect(self) -> list[Tensor]:
        if not self._backend.has_master_weights:
            return super().collect()
        self._grads = [part.values for part in private.gradient_parts(self._backend.engine)]
        return self._grads

    def norms(self) -> list[Tensor]:
        if not self._backend.has_master_weights:
            return super().norms()
        if not self._grads:
            return []
        each = foreach_norm(self._grads, 2, dtype=torch.float32)
        return [torch.linalg.vector_norm(torch.stack(each))]

    def clip(self, limit: float, norm: float, scale: float, whole: bool) -> None:
        self._backend.clip_limit = limit
        self._backend.clip_factor = limit / norm if limit < norm < math.inf else 1.0


class EngineHooks(UpdateHooks):
    """Asks a listener before each update of an engine, and sees the loss in its `backward`."""

    mid_update = False

    def __init__(self, backend: DeepSpeedBackend, listener: UpdateListener) -> None:
        self._backend, self._engine, self._listener = backend, backend.engine, listener
        self._patches = [
            Patch(self._engine, "backward", around(self._backward)),
            Patch(self._engine, private.BACKWARD_PROLOGUE, around(self._backward_begins)),
            Patch(self._engine, private.TAKE_MODEL_STEP, around(self._update)),
        ]
        for patch in self._patches:
            patch.apply()

    def add(self, optimizer: Optimizer) -> None:
        raise AutopilotError("a DeepSpeed engine needs a pilot of its own")

    def update(self, allowed: bool) -> None:
        raise AutopilotError("only engine.step() can update a model under DeepSpeed")

    def abandon(self) -> None:
        self.mid_update = False

    def remove(self) -> None:
        for patch in self._patches:
            patch.revert()

    def _backward(
        self,
        backward: Callable[..., Any],
        loss: Any,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
    ) -> Any:
        backend = self._backend
        if isinstance(loss, Tensor) and loss.requires_grad:  # DeepSpeed explains any other
            parts = self._engine.gradient_accumulation_steps() if scale_wrt_gas else 1
            backend.given_loss = loss.detach().float() / parts
            loss.register_hook(backend.count_pass)
        try:
            return backward(loss, retain_graph, scale_wrt_gas)
        finally:
            backend.given_loss = None

    def _backward_begins(self, prologue: Callable[[], None]) -> None:
        """The loop may call `loss.backward()` itself."""
        self._backend.count_pass()
        prologue()

    def _update(self, take_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        backend, engine = self._backend, self._engine
        with InterruptHold(), contextlib.ExitStack() as undo:
            undo.callback(backend.forget_gradients)
            backend.follow_moved_shards()
            scale = backend.loss_scale()
            optimizer = private.inner_optimizer(engine)
            allowed = self._listener.allows_update(optimizer, scale, scale is not None)
            if backend.clip_limit is not None and backend.clip_limit != engine.gradient_clipping():
                undo.enter_context(private.clip_limit_replaced(engine, backend.clip_limit))
            backend.forget_gradients()  # DeepSpeed frees them as it goes
            step = undo.enter_context(contextlib.ExitStack())
            step.enter_context(Patch(engine.optimizer, "step", around(self._step, step, allowed)))
            take_step(*args, **kwargs)
            if not allowed:
                private.mark_skipped(engine)

    def _step(self, patch: contextlib.ExitStack, allowed: bool, step: Callable[[], Any]) -> None:
        """Stands in for one `step`. The scheduler, which comes next, must see no trace of it."""
        patch.close()
        self.mid_update = True
        try:
            self._listener.enter_update()
            if allowed:
                step()
            else:
                private.discard_gradients(self._engine)
        finally:
            self.mid_update = False
            self._listener.exit_update()
