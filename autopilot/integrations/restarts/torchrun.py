"""The attempts of a job that torchrun's `--max-restarts` starts again."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from autopilot.attempts import Job
from autopilot.errors import AutopilotError


def is_a_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def join_job() -> Job | None:
    """This rank's attempt. None where torchrun is not to restart anything."""
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if not restarts:
        return None
    agent = psutil.Process(os.getppid())  # which outlives the attempts
    folder = Path(tempfile.gettempdir(), f"autopilot-job-{agent.pid}-{agent.create_time():.0f}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
        _remove_after(agent.pid, folder)
    if os.name == "posix" and folder.lstat().st_uid != os.getuid():
        raise AutopilotError(f"{folder} belongs to another user; set TMPDIR")
    # An agent does not count the restarts that another machine's failure has caused.
    rank = os.environ.get("LOCAL_RANK", "0")
    starts = sum(one["rank"] == rank for one in Job(folder, 0).events("start"))
    job = Job(folder, max(starts, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))
    job.add("start", rank=rank)
    if job.attempt and rank == "0":
        from autopilot.integrations.restarts.deaths import judge_death

        death = judge_death(Job(folder, job.attempt - 1), None)
        job.add("restart", facts=death._replace(kind=death.kind or "exit").facts(job.attempt - 1))
    return job


def _remove_after(agent: int, folder: Path) -> None:
    """Leaves a shell to do it. No rank can, since even one that is exiting may yet be restarted."""
    if os.name != "posix":
        return
    script = '(while kill -0 "$1"; do sleep 1; done; rm -rf "$2") <&- >/dev/null 2>&1 &'
    with contextlib.suppress(OSError):
        os.kill(agent, 0)  # the shell would take a refusal for the agent's end
        subprocess.run(
            ["sh", "-c", script, "autopilot-tidy", str(agent), folder],
            cwd="/",
            start_new_session=True,
            check=False,
        )
