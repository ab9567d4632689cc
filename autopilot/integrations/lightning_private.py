"""Every private Lightning API that autopilot uses, each behind a named function.

`tests/integrations/test_lightning_private.py` holds a contract test for each.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

# The method of `optimization_loop` that builds the closure for one batch:
# `(kwargs, optimizer, batch_idx) -> Closure`.
MAKE_CLOSURE = "_make_closure"


def package_module(trainer: Any, name: str) -> ModuleType:
    """A module of the package that `trainer` is from.

    `lightning.pytorch` and `pytorch_lightning` have the same classes, which are not related.
    """
    standalone = any(c.__module__.startswith("pytorch_lightning.") for c in type(trainer).__mro__)
    package = "pytorch_lightning" if standalone else "lightning.pytorch"
    return importlib.import_module(f"{package}.{name}")


def optimization_loop(trainer: Any) -> Any:
    """The loop that runs one batch under automatic optimization."""
    return trainer.fit_loop.epoch_loop.automatic_optimization


def closure_classes(trainer: Any) -> tuple[Any, Any]:
    """`Closure`, which runs a step function for the optimizer, and its `ClosureResult`."""
    module = package_module(trainer, "loops.optimization.automatic")
    return module.Closure, module.ClosureResult


def skip_zero_grad(closure: Any) -> None:
    """Has a closure add to the gradients in place of clearing them."""
    closure._zero_grad_fn = None


def scale_backward(closure: Any, factor: float) -> None:
    """Has a closure call backward on its loss times `factor`."""
    backward: Callable[[Tensor], None] | None = closure._backward_fn
    if backward is not None:
        closure._backward_fn = lambda loss: backward(loss * factor)


def metrics_of_this_stage(trainer: Any) -> dict[str, Tensor]:
    """What the running training or validation stage has logged.

    `trainer.callback_metrics` mixes the two stages, and keeps stale values.
    """
    return dict(trainer._logger_connector.metrics["callback"])


def tracking_uri(mlflow_logger: Any) -> str | None:
    uri: str | None = mlflow_logger._tracking_uri
    return uri


def swa_average(callback: Any) -> nn.Module:
    """The copy of the module in which `StochasticWeightAveraging` keeps its average."""
    average: nn.Module = callback._average_model
    return average


@contextlib.contextmanager
def added_callback(callback: Any, trainer: Any) -> Iterator[None]:
    """Adds it for the block. Lightning keeps the callbacks that write checkpoints last."""
    checkpoint = package_module(trainer, "callbacks").Checkpoint
    place = sum(not isinstance(each, checkpoint) for each in trainer.callbacks)
    trainer.callbacks.insert(place, callback)
    try:
        yield
    finally:
        trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def training_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def can_repeat_epoch(trainer: Any, fetcher: Any) -> bool:
    """False where a loader restores its own place, or `training_step` fetches its own batches."""
    stateful = any(hasattr(loader, "load_state_dict") for loader in training_loaders(trainer))
    fetchers = package_module(trainer, "loops.fetchers")
    return not stateful and isinstance(fetcher, fetchers._PrefetchDataFetcher)


def continue_mlflow_run(trainer: Any, run_id: str) -> None:
    """`MLFlowLogger` does not read MLFLOW_RUN_ID."""
    for logger in trainer.loggers:
        if isinstance(logger, package_module(trainer, "loggers").MLFlowLogger):
            logger._run_id = logger._run_id or run_id
