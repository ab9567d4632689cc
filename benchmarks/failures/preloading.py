"""Starts the benchmark's Python processes by a fork, so that the libraries are imported only once.

Importing takes ten times as long as a case. The processes, their parents and their signals stay
real. Only the interpreter's start and its exit are imitated, and `--cold` does without that.
"""

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import traceback
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

_LIBRARIES = (
    "torch._dynamo",
    "torch.distributed.launcher",
    "autopilot.cli",
    "autopilot.integrations.lightning",
    "autopilot.integrations.transformers",
    "autopilot.integrations.script.optimizer_watch",
    "autopilot.views.html",
    "transformers.trainer",
    "deepspeed",  # the Trainer imports these two wherever they are installed
    "mlflow",
)


def preload(script: Path) -> None:
    """From here on, each command that runs `script` is forked, also by this process's children."""
    _Forked.script, subprocess.Popen = str(script), _Forked  # before torchrun imports the name
    os.execve = lambda _, command, environment: _become(command, environment)
    for name in _LIBRARIES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()  # so that no child copies these objects in order to collect them


class _Forked(subprocess.Popen):
    """A `Popen` of a Python command, with the options that autopilot and torchrun give."""

    script = ""  # any other command is started as usual

    def __init__(self, args: Any, **options: Any) -> None:
        self._options = options
        super().__init__(args, **({} if self.script in args else options))

    def _execute_child(self, *arguments: Any) -> None:
        if self.script not in self.args:
            super()._execute_child(*arguments)
            return
        options = self._options
        sys.stdout.flush()
        self.pid, self._child_created = os.fork(), True
        if self.pid:
            return
        if options.get("start_new_session"):
            os.setsid()
        elif options.get("process_group") == 0:
            os.setpgid(0, 0)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            if options.get(name):
                os.dup2(options[name].fileno(), descriptor)
        os.chdir(options.get("cwd", "."))
        _become(list(self.args), options["env"])


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Does what `python` would, and never returns to the code that forked."""
    status: Any = 1
    try:
        _start_afresh(command, environment)
        _run([word for word in command[1:] if word != "-u"])
        status = 0
    except SystemExit as exit_:
        status = exit_.code or 0
        if status:
            sys.last_value = exit_
    except BaseException as error:
        sys.last_value = error
        traceback.print_exc()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status if isinstance(status, int) else 1)


def _start_afresh(command: list[str], environment: dict[str, str]) -> None:
    sys.orig_argv, environment = command, dict(environment)
    os.environ.clear()
    os.environ.update(environment)
    weakref.finalize._registry.clear()  # which would remove the parent's temporary folders
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    first = environment["PYTHONPATH"].split(os.pathsep)[0]
    if Path(first, "sitecustomize.py").exists():
        sys.path.insert(0, first)
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")


def _run(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
        return
    sys.argv, script = arguments, Path(arguments[0])
    sys.path.insert(0, str(script.parent))
    main = sys.modules["__main__"] = ModuleType("__main__")  # it lives on for the exit hooks
    exec(compile(script.read_text(), script, "exec"), vars(main))
