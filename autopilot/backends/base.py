"""The interface through which autopilot reaches gradients, updates and optimizer state.

Where these live depends on the stack that trains. Plain torch keeps them in `.grad`,
`optimizer.state` and a GradScaler, and a stack that partitions them keeps them elsewhere. The rest
of the package asks `TrainingObjects.backend`, and names a parameter by the model's own tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

GradientMarks = list[tuple[int, int] | None]


class Layout(Protocol):
    """What a norm over several ranks needs to know of them. `RankLayout` explains each member."""

    comparisons: int
    own_share: float

    @property
    def has_whole_gradient(self) -> bool: ...

    def copies_of(self, parameter: Tensor, name: str) -> int: ...


class Gradients(ABC):
    """Measures and clips one update's gradients, which it holds from `collect` until `release`."""

    grew = False
    """Whether a parameter has just had its first gradient, later than the others."""

    plain = False
    """Whether the collected tensors' own norms are all that their total norm needs."""

    @abstractmethod
    def collect(self) -> list[Tensor]:
        """Takes hold of this rank's gradients, and returns them."""

    @abstractmethod
    def norms(self) -> list[Tensor]:
        """Norms, on the device, whose squares add up to the square of this rank's part."""

    def partial_norms(self) -> list[Tensor]:
        """As `norms`, where it does not matter which gradients each one covers."""
        return self.norms()

    @abstractmethod
    def exact_norm(self, measured: float) -> float:
        """The norm of finite gradients whose squares overflowed. Otherwise `measured`."""

    @abstractmethod
    def clip(self, limit: float, norm: float, scale: float, whole: bool) -> None:
        """Scales the gradients down to `limit`, given their unscaled `norm` over all ranks.

        They still carry the loss `scale`. `whole` says that this rank measured all of the norm.
        """

    @abstractmethod
    def release(self) -> None:
        """Drops the references to the gradients, so that the loop can free their memory."""


class UpdateListener(Protocol):
    """What a backend's hooks ask before each update, and tell of its start and its end."""

    def allows_update(self, optimizer: Optimizer, scale: Tensor | None, scaled: bool) -> bool:
        """Whether to apply the update. `scaled` gradients still carry the loss `scale`."""

    def enter_update(self) -> None:
        """The optimizer's own `step` is about to run."""

    def exit_update(self) -> None:
        """It has returned or raised."""

    def after_post_hooks(self) -> None:
        """Somebody else's hooks have run since `exit_update`, and are a part of the update."""


class UpdateHooks(ABC):
    """Asks a listener before each update, once the gradients are reduced, and skips a refused one.

    A skipped update changes no weight, no optimizer state and no loss scale. An update that the
    stack would leave out by itself, after an overflow, is asked about too.
    """

    @property
    @abstractmethod
    def mid_update(self) -> bool:
        """Whether the optimizer's `step` is under way."""

    @abstractmethod
    def add(self, optimizer: Optimizer) -> None:
        """Hooks one more optimizer, or each of a group."""

    @abstractmethod
    def update(self, allowed: bool) -> None:
        """Makes or skips an update that has been checked already, in the place of the loop."""

    @abstractmethod
    def abandon(self) -> None:
        """Cleans up after an update that raised."""

    @abstractmethod
    def remove(self) -> None:
        """Leaves the user's objects as they were."""


class Backend(ABC):
    """One stack's way to read gradients, skip an update, and get and set optimizer state.

    A `member` is one of the optimizers that the loop steps. None stands for all of them.
    """

    has_master_weights = False
    """Whether the optimizer steps copies of the weights, which each update writes over them."""

    splits_gradient = False
    """Whether each element of the reduced gradient is on one rank only."""

    shards: Mapping[int, Tensor] = {}
    """By a parameter's id, what stands for it in the run where it holds no values of its own."""

    clip_norm: float | None = None
    """The limit to which the stack clips by itself."""

    true_loss: Callable[[Tensor], Tensor] | None = None
    """Where the stack scales the loss: what the root of a backward pass adds to the update's."""

    # Weights

    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """Those that the optimizer trains, in its order."""

    @abstractmethod
    def adopt_weights(self) -> None:
        """Weights have been loaded without their optimizer state. Master weights must follow."""

    # Gradients

    @abstractmethod
    def gradients(self, layout: Layout, member: Optimizer | None = None) -> Gradients:
        """A new gauge of the gradients, which counts each element once over the ranks."""

    @abstractmethod
    def gradient(self, parameter: Tensor) -> Tensor | None:
        """The live gradient of a parameter, if it has one. It needs no other rank."""

    @abstractmethod
    def gradient_marks(self, parameters: Iterable[Tensor]) -> GradientMarks:
        """Values that change when a gradient is replaced, dropped or written to.

        No device is read. A parameter without a gradient has None.
        """

    @abstractmethod
    def without_gradients(self, parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
        """A context in which these parameters begin with no gradient. Theirs come back after it."""

    def own_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Moves the gradients out of memory that the next pass may overwrite, as a CUDA graph's."""
        return

    @abstractmethod
    def drop_gradients(self) -> None:
        """Discards what the backward passes since the last update have added up."""

    # Updates

    @abstractmethod
    def hook_updates(self, listener: UpdateListener) -> UpdateHooks:
        """Begins to ask `listener` before each update that the loop makes."""

    # Optimizer state

    @property
    @abstractmethod
    def optimizer_state(self) -> Mapping[Tensor, dict[str, Any]]:
        """This rank's live state of each parameter that has any. It is only for reading."""

    @abstractmethod
    def state_view(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """References to all that an update changes besides these weights, for a snapshot.

        The key "optimizer" has each parameter's state by its name, any master weights included.
        "delegates" has the same for each inner optimizer, "groups" the parameter groups' values
        that follow no schedule, and "scaler" the state of the loss scale.
        """

    @abstractmethod
    def restore_state(self, parameters: Mapping[str, Tensor], saved: dict[str, Any]) -> None:
        """Puts a copy of `state_view` back, in place wherever it fits."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the optimizer's state, for a checkpoint."""

    @abstractmethod
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Loads a checkpoint's optimizer state, which may hold other ranks' parts too."""

    # The loss scale

    @abstractmethod
    def loss_scale(self) -> Tensor | None:
        """The live factor on the loss. None without one, or before the first scaled loss."""

    @abstractmethod
    def set_loss_scale(self, scale: float | None) -> None:
        """Sets it, if there is one. None stands for the scale that the run began with."""

    @abstractmethod
    def gradients_are_scaled(self, member: Optimizer | None = None) -> bool:
        """Whether the gradients are still multiplied by the loss scale."""
