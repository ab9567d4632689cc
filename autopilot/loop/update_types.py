"""The small values that pass between the parts of a session during one update."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor


class Update(Enum):
    """What is to happen to the update whose gradients are in hand."""

    APPLY = "apply"
    SKIP = "skip"


class OomReport(NamedTuple):
    """Some rank ran out of memory, so there is no update. The engine has answered."""

    facts: dict[str, Any]
    update: Update  # SKIP where a policy has dropped the batch


class Attempt(NamedTuple):
    """How the gradients in hand were computed, where that is known, so that it can be rerun."""

    loss_fn: Callable[[Any], Tensor] | None  # None where the batch does not fit whole
    batch: Any
    rng_state: Tensor  # of torch's CPU generator, before the forward pass
    device_rng_states: dict[Any, Tensor]  # the same for each accelerator, by device
