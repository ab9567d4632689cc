"""Ends a task's runs before a `multiprocessing.Pool` worker hands in its result.

Leaving `with Pool()` kills the workers, so their exit hooks would come too late.
"""

import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from autopilot._torch.patching import Patch


def hook_pool(module: ModuleType) -> None:
    Patch(module, "worker", _ending_runs).apply()


def _ending_runs(worker: Callable[..., None]) -> Callable[..., None]:
    @wraps(worker)
    def work(tasks: Any, results: Any, *args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is threading.main_thread():  # not so in a ThreadPool
            put = results.put

            def end_runs_and_put(result: Any) -> None:
                _, _, (succeeded, value) = result
                _end_runs(None if succeeded else getattr(value, "exc", value))
                put(result)

            results.put = end_runs_and_put
        worker(tasks, results, *args, **kwargs)

    return work


def _end_runs(error: BaseException | None) -> None:
    if "torch" in sys.modules:
        from autopilot.integrations.script.torch_hooks import current_watch

        if watch := current_watch():
            watch.end_task(error)
