"""Tries a remedy on a call, forward and backward, with no trace.

A backward pass of the user's that runs out of memory costs a batch, and a call that keeps little
passes its forward pass with ease. So only a rehearsal can tell in time whether a remedy is enough.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.graph import leaves
from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot._torch.tensors import tensors_in
from autopilot.diagnostics.model_state import storage_if_any
from autopilot.diagnostics.sandbox import call_sandbox
from autopilot.engine.overrides import Recomputation
from autopilot.loop.oom.recompute import run_with
from autopilot.loop.oom.rows import Call, IndependentRows, has_written, probe_loss, written_state

_HEADROOM = 1 / 8  # of the activations, for the loss and for an allocator's changing layout
_LOSS_COPIES = 2  # of the output: the loss's own values, such as a log-softmax, and their gradient


def rehearse(remedy: Recomputation, call: Call, rows: IndependentRows | None, calls: int) -> None:
    """Raises unless `calls` such calls and their backward pass fit, and can be made this way."""
    with_gradient = {p for p in call.module.parameters() if p.grad is not None}
    with call_sandbox(call.module):
        stand_ins = _stand_in_parameters(call.module)
        for parameter, stand_in in stand_ins.items():
            if parameter in with_gradient:
                stand_in.register_post_accumulate_grad_hook(_drop_gradient)
        copied = call.copy()
        with _Headroom():
            outputs = [run_with(remedy, copied, rows, mock=True) for _ in range(calls)]
            if (loss := probe_loss([*map(_read_by_the_loop, outputs)])) is None:
                return
            before = written_state(call.module)
            own = {*stand_ins.values(), *(t for t in tensors_in(copied.inputs) if t.requires_grad)}
            # A graph from before the call must stay whole. Reentrant checkpoints take no `inputs`.
            torch.autograd.backward(loss, inputs=None if own >= set(leaves(loss)) else list(own))
        if has_written(call.module, before):
            raise RuntimeError("the recomputation writes to the model's weights again")


def leaves_room_for_a_loss(output: Any) -> bool:
    """Whether a loss of this output can have the memory that nearly every loss needs."""
    try:
        for tensor in tensors_in(_read_by_the_loop(output)):
            if tensor.requires_grad and tensor.layout == torch.strided:
                is_cast = torch.is_autocast_enabled(tensor.device.type)  # losses run in float32
                size = _LOSS_COPIES * tensor.numel() * (4 if is_cast else tensor.element_size())
                torch.empty(size, dtype=torch.int8, device=tensor.device)
    except Exception as error:
        return not is_out_of_memory(error)
    return True


def _read_by_the_loop(output: Any) -> Any:
    """A model that returns its loss by name has computed it already."""
    loss = output.get("loss") if isinstance(output, Mapping) else None
    return output if loss is None else loss


def _stand_in_parameters(model: nn.Module) -> dict[Tensor, Tensor]:
    """Inside a sandbox, replaces each trained parameter by a leaf that shares its memory.

    A backward pass then reaches none of its hooks, DDP's among them.
    """
    stand_ins: dict[Tensor, Tensor] = {
        p: p.detach().requires_grad_() for p in model.parameters() if p.requires_grad
    }
    for module in model.modules():
        if isinstance(table := private.parameter_table(module), dict):
            table.update({name: stand_ins[p] for name, p in table.items() if p in stand_ins})
    return stand_ins


def _drop_gradient(stand_in: Tensor) -> None:
    """The real pass adds to a gradient that has its memory already."""
    stand_in.grad = None


class _Headroom(private.DispatchMode):
    """A dispatch mode in which each activation takes a little more memory, while it lives."""

    def __init__(self) -> None:
        super().__init__()
        self._extra: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.is_grad_enabled() and private.returns_new_tensors(func):
            for tensor in tensors_in(result):
                if (storage := storage_if_any(tensor)) is not None:
                    size = int(storage.nbytes() * _HEADROOM)
                    self._extra[storage] = torch.empty(size, dtype=torch.int8, device=tensor.device)
        return result
