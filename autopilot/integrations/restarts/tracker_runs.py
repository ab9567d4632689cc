"""Has a restarted script log to the MLflow and W&B runs that it opened in its first attempt."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot._torch.patching import Patch
from autopilot.attempts import Job
from autopilot.errors import AutopilotError
from autopilot.trackers.sync_state import SyncState

_VARIABLES = {"mlflow": "MLFLOW_RUN_ID", "wandb": "WANDB_RUN_ID"}


def tracker_variables(job: Job) -> dict[str, str]:
    """The variables by which each tracker's own client goes on with a run.

    A job that starts over gets none, since W&B would drop the steps that it repeats. Nor does one
    of several runs, each of which would take the same id.
    """
    runs = job.events("run")
    folders = {run["folder"] for run in runs}
    if len(folders) != 1:
        return {}
    folder = Path(folders.pop())
    if not (runs[-1]["resumes"] or job.events("checkpoint") or any(folder.glob("saves/*"))):
        return {}
    state, variables = SyncState(folder), {}
    with contextlib.suppress(OSError, AutopilotError):
        state.load()
    for cursor in state.cursors:
        if cursor.run_id and not cursor.owned and cursor.tracker in _VARIABLES:
            variables[_VARIABLES[cursor.tracker]] = cursor.run_id
    return variables | ({"WANDB_RESUME": "allow"} if "WANDB_RUN_ID" in variables else {})


def keep_first_parameters(client: type) -> None:
    """MLflow raises if a run's parameter changes, as a time or a resume argument does."""

    def log_param(log: Callable[..., Any]) -> Callable[..., Any]:
        def log_if_new(self: Any, run_id: str, key: str, value: Any, *args: Any, **kw: Any) -> Any:
            known = self.get_run(run_id).data.params
            return log(self, run_id, key, known.get(key, value), *args, **kw)

        return log_if_new

    def log_batch(log: Callable[..., Any]) -> Callable[..., Any]:
        def log_new(
            self: Any, run_id: str, metrics: Any = (), params: Any = (), *args: Any, **kw: Any
        ) -> Any:
            known = self.get_run(run_id).data.params if params else {}
            new = [one for one in params if one.key not in known]
            return log(self, run_id, metrics, new, *args, **kw)

        return log_new

    loses = "a restarted script fails if it logs another value for a parameter"
    Patch(client, "log_param", log_param, loses, protects=False).apply()
    Patch(client, "log_batch", log_batch, loses, protects=False).apply()
