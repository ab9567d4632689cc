"""Starts the script of `autopilot run` in a new interpreter, in place of the command's process."""

import os
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import NoReturn

from autopilot.config.loading import load_config
from autopilot.errors import AutopilotError
from autopilot.integrations.script.process import LaunchSettings

_STARTUP_FOLDER = Path(__file__).absolute().with_name("startup")
_CAN_EXEC = os.name == "posix"


def launch(arguments: list[str], config: Path | None, run_dir: Path | None) -> NoReturn:
    """Becomes `python ARGUMENTS`, where they begin with a script or with `-m MODULE`.

    Python itself runs the script, so `__main__`, `sys.argv`, `sys.path`, signals and the exit
    status need no imitation. A bad option raises `AutopilotError` before the script starts.
    """
    _check_target(arguments)
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise AutopilotError("autopilot run cannot work under python -I, -E or -S")
    if config is not None:
        load_config(config, strict=False)  # what the model lacks is not known yet
    if run_dir is not None and run_dir.expanduser().is_file():
        raise AutopilotError(f"--run-dir {run_dir} is a file")
    settings = LaunchSettings(
        config=_absolute(config),
        run_dir=_absolute(run_dir),
        marker=str(Path(tempfile.gettempdir(), f"autopilot-run-{uuid.uuid4().hex}")),
        parent_pid=os.getppid() if _CAN_EXEC else os.getpid(),
    )
    path = os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    environment = os.environ | settings.as_environment() | {"PYTHONPATH": path}
    command = [sys.executable, *_interpreter_options(), *arguments]
    if _CAN_EXEC:
        os.execve(sys.executable, command, environment)
    with subprocess.Popen(command, env=environment) as script:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends it to the script too
        sys.exit(script.wait())


def _check_target(arguments: list[str]) -> None:
    if arguments in ([], ["-m"]):
        raise AutopilotError("name a script or -m MODULE, as in: autopilot run train.py --lr 0.1")
    first = arguments[0]
    if first.startswith("-m"):
        return
    if first.startswith("-"):
        raise AutopilotError(f"no such option: {first}; the script's own options go after its name")
    if not Path(first).exists():
        hint = {
            "python": "; leave it out, as in: autopilot run train.py",
            "torchrun": "; use: torchrun OPTIONS -m autopilot run train.py",
            "accelerate": "; use: accelerate launch OPTIONS -m autopilot run train.py",
        }.get(first.rstrip("0123456789."), "")
        raise AutopilotError(f"there is no script named {first}{hint}")


def _interpreter_options() -> list[str]:
    """The options before `-m autopilot`, such as torchrun's `-u`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return options[:-1] if options[-1:] in (["-m"], ["-c"]) else options


def _absolute(path: Path | None) -> str | None:
    return None if path is None else str(path.expanduser().absolute())
