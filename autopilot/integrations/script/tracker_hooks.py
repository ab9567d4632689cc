"""The hooks through which `autopilot run` sees what a script logs to MLflow, W&B or TensorBoard.

Each runs the script's call first and unchanged, and then reads its arguments.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from types import ModuleType
from typing import Any

from autopilot._torch.patching import Patch
from autopilot.integrations.script.bootstrap import notices

# Takes a call's arguments by name, and returns the metrics in them.
Reader = Callable[[Mapping[str, Any]], Mapping[Any, Any]]


def hook_mlflow(module: ModuleType) -> None:
    """`mlflow.log_metric` and `log_metrics` go through the client, as the trainers' loggers do."""
    client = module.MlflowClient
    _listen(client, "log_metric", lambda given: {given["key"]: given["value"]})
    _listen(client, "log_batch", lambda given: {m.key: m.value for m in given.get("metrics") or ()})


def hook_wandb(module: ModuleType) -> None:
    _listen(module.Run, "log", lambda given: given["data"])


def hook_tensorboard(module: ModuleType) -> None:
    writer = module.SummaryWriter
    _listen(writer, "add_scalar", lambda given: {given["tag"]: given["scalar_value"]})
    _listen(writer, "add_scalars", lambda given: {given["main_tag"]: given["tag_scalar_dict"]})


def _listen(owner: type, method: str, read: Reader) -> None:
    def listening(log: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(log)

        @wraps(log)
        def log_and_observe(*args: Any, **kwargs: Any) -> Any:
            result = log(*args, **kwargs)
            torch_hooks = sys.modules.get("autopilot.integrations.script.torch_hooks")
            if torch_hooks and (watch := torch_hooks.current_watch()):
                with notices().guarded("reading the script's metrics"):
                    given = signature.bind(*args, **kwargs).arguments
                    metrics = read(given)
                    if metrics and not _is_autopilots_own(metrics):
                        watch.script_logged(metrics, _mlflow_run(given))
            return result

        return log_and_observe

    Patch(owner, method, listening).apply()


def _is_autopilots_own(metrics: Mapping[Any, Any]) -> bool:
    return str(next(iter(metrics))).startswith("autopilot/")


def _mlflow_run(given: Mapping[str, Any]) -> tuple[str | None, str] | None:
    """A script that uses the client directly has no active run."""
    return (given["self"].tracking_uri, given["run_id"]) if "run_id" in given else None
