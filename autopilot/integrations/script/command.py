"""Starts the script of `autopilot run` in a new interpreter, in place of the command's process."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import NoReturn

from autopilot.attempts import Job
from autopilot.config.loading import load_config
from autopilot.config.model import Config
from autopilot.errors import AutopilotError
from autopilot.integrations.restarts import torchrun
from autopilot.integrations.script.process import LaunchSettings

_STARTUP_FOLDER = Path(__file__).absolute().with_name("startup")
_CAN_EXEC = os.name == "posix"
_HINTS = {
    "python": "; leave it out, as in: autopilot run train.py",
    "torchrun": "; use: torchrun OPTIONS -m autopilot run train.py",
    "accelerate": "; use: accelerate launch OPTIONS -m autopilot run train.py",
}


def launch(
    arguments: list[str], config: Path | None, run_dir: Path | None, restarts: int, resume_args: str
) -> NoReturn:
    """Becomes `python ARGUMENTS`, where they begin with a script, a command or `-m MODULE`.

    Python itself runs the script, so `__main__`, `sys.argv`, `sys.path`, signals and the exit
    status need no imitation. Only for `restarts` does this process stay, as the script's parent.
    A bad option raises `AutopilotError` before the script starts.
    """
    arguments = _with_target_found(arguments)
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise AutopilotError("autopilot run cannot work under python -I, -E or -S")
    # What the model lacks is not known yet.
    loaded = load_config(config, strict=False) if config else Config()
    if run_dir is not None and run_dir.expanduser().is_file():
        raise AutopilotError(f"--run-dir {run_dir} is a file")
    job = torchrun.join_job() if torchrun.is_a_rank() else None
    if job is None:
        _check_restarts(restarts, resume_args)
    supervised = restarts > 0 and job is None
    settings = LaunchSettings(
        config=_absolute(config),
        run_dir=_absolute(run_dir),
        marker=str(Path(tempfile.gettempdir(), f"autopilot-run-{uuid.uuid4().hex}")),
        parent_pid=os.getppid() if _CAN_EXEC and not supervised else os.getpid(),
        supervised=supervised,
    )
    command_of = partial(_command, arguments, _split(resume_args), settings)
    if supervised:
        from autopilot.integrations.restarts.supervisor import Supervisor

        Supervisor(command_of, restarts, loaded).run()
    command, environment = command_of(job)
    if _CAN_EXEC:
        os.execve(sys.executable, command, environment)
    with subprocess.Popen(command, env=environment) as script:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends it to the script too
        sys.exit(script.wait())


def _command(
    arguments: list[str], resume_args: list[str], settings: LaunchSettings, job: Job | None
) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment of the script, or of one attempt of it."""
    path = os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    environment = os.environ | settings.as_environment() | {"PYTHONPATH": path}
    command = [sys.executable, *_interpreter_options(), *arguments]
    if job is not None:
        environment |= job.as_environment()
    if job is not None and job.attempt:
        from autopilot.integrations.restarts.tracker_runs import tracker_variables

        return command + resume_args, environment | tracker_variables(job)
    return command, environment


def _split(resume_args: str) -> list[str]:
    """By the quotes alone: no shell sees them, so nothing in them is expanded or run."""
    try:
        return shlex.split(resume_args)
    except ValueError as error:
        raise AutopilotError(f"--resume-args cannot be read: {str(error).lower()}") from None


def _check_restarts(restarts: int, resume_args: str) -> None:
    if restarts and torchrun.is_a_rank():
        raise AutopilotError(
            f"one rank cannot be restarted without the others; use: torchrun --max-restarts "
            f"{restarts} OPTIONS -m autopilot run train.py"
        )
    if resume_args and not restarts:
        raise AutopilotError("--resume-args needs --restarts N, or torchrun's --max-restarts N")


def _with_target_found(arguments: list[str]) -> list[str]:
    """A command that a package has installed, such as `yolo`, is replaced by its script."""
    if arguments in ([], ["-m"]):
        raise AutopilotError("name a script or -m MODULE, as in: autopilot run train.py --lr 0.1")
    first = arguments[0]
    if first.startswith("-m"):
        return arguments
    if first.startswith("-"):
        raise AutopilotError(f"no such option: {first}; the script's own options go after its name")
    if Path(first).exists():
        return arguments
    hint = _HINTS.get(first.rstrip("0123456789."), "")
    # This environment's own comes first, since it need not be activated.
    script = shutil.which(first, path=sysconfig.get_path("scripts")) or shutil.which(first)
    if hint or not (script and entry_points(group="console_scripts", name=first)):
        raise AutopilotError(f"there is no script named {first}{hint}")
    return [script, *arguments[1:]]


def _interpreter_options() -> list[str]:
    """The options before `-m autopilot`, such as torchrun's `-u`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return options[:-1] if options[-1:] in (["-m"], ["-c"]) else options


def _absolute(path: Path | None) -> str | None:
    return None if path is None else str(path.expanduser().absolute())
