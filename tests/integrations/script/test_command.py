"""Under `autopilot run`, a script sees what it sees under `python`. None of these loads torch."""

import json
import signal
from pathlib import Path

import pytest

from autopilot.errors import AutopilotError
from autopilot.integrations.script.command import launch
from tests.integrations.script.launch import RUN, python

SCRIPT = """
import json, multiprocessing, sys

def hooked():
    return any(type(finder).__name__ == "PostImportHooks" for finder in sys.meta_path)

if __name__ == "__main__":
    import sitecustomize
    main = sys.modules["__main__"]
    heavy = sorted({"torch", "numpy", "typer", "pydantic"} & set(sys.modules))
    own = [sys.argv, sys.path, __file__, __package__, main.hooked is hooked, sys.stdin.read()]
    print(json.dumps([*own, heavy, sitecustomize.MINE, sys.warnoptions]))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps(pool.apply(hooked)))
    if "--fail" in sys.argv:
        raise ValueError("the script's own")
    sys.exit(7)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["work/train.py", "--config", "theirs.yaml", "--help", "--", "-m", "", "--fail"],
        ["-m", "work.train", "--run-dir=theirs", "a b"],
    ],
    ids=["script", "module"],
)
def test_the_script_cannot_tell(arguments, tmp_path):
    for folder in ("work", "site"):
        Path(folder).mkdir()
    Path("work/train.py").write_text(SCRIPT)
    Path("site/sitecustomize.py").write_text("MINE = 'still runs'")
    given = {"path": [tmp_path / "site"], "stdin": "typed"}
    bare = python("-W", "ignore::UserWarning", *arguments, **given)
    ours = python("-W", "ignore::UserWarning", *RUN, "--run-dir", "ours", *arguments, **given)

    seen, in_child = map(json.loads, ours.stdout.splitlines())
    assert [seen, False] == list(map(json.loads, bare.stdout.splitlines()))
    assert in_child is True
    if "--fail" in arguments:
        assert (ours.returncode, ours.stderr) == (1, bare.stderr)
        assert "the script's own" in ours.stderr
    else:
        assert ours.returncode == 7
        (line,) = ours.stderr.splitlines()
        assert "nothing was protected" in line


def test_a_command_that_a_package_has_installed_is_run_as_a_script():
    done = python(*RUN, "pygmentize", "-l", "text", stdin="typed")
    assert (done.returncode, done.stdout) == (0, "typed\n")
    assert "nothing was protected" in done.stderr


def test_a_signal_ends_the_script_as_it_would():
    Path("train.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert python(*RUN, "train.py").returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ([], {}, "name a script or -m MODULE"),
        (["-m"], {}, "name a script or -m MODULE"),
        (["tarin.py"], {}, "no script named tarin.py"),
        (["ls"], {}, "no script named ls"),
        (["python3", "train.py"], {}, "leave it out"),
        (["torchrun", "train.py"], {}, "torchrun OPTIONS -m autopilot run"),
        (["--lr", "3", "train.py"], {}, "no such option: --lr"),
        (["train.py"], {"config": Path("bad.yaml")}, "bad.yaml, line 1"),
        (["train.py"], {"config": Path("absent.yaml")}, "absent.yaml"),
        (["train.py"], {"run_dir": Path("train.py")}, "is a file"),
    ],
)
def test_a_bad_command_is_refused_before_the_script_starts(arguments, options, words, monkeypatch):
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("the script was started"))
    defaults = {"config": None, "run_dir": None, "restarts": 0, "resume_args": ""}
    Path("train.py").touch()
    Path("bad.yaml").write_text("clip_nrom: 1\n")
    with pytest.raises(AutopilotError, match=words):
        launch(arguments, **defaults | options)


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("try: sys.exit(3)\nfinally: pass", "SystemExit(3)"),
        ("try: sys.exit(3)\nexcept SystemExit: pass", "None"),
        ("sys.exit(0)", "SystemExit(0)"),
        ("raise SystemExit(1)", "SystemExit(1)"),
        ("try: raise SystemExit(1)\nexcept SystemExit as error: error.code += 1", "None"),
        ("exit(4)", "SystemExit(4)"),
        ("quit()", "SystemExit(None)"),
        ("raise KeyError(1)", "KeyError(1)"),
    ],
)
def test_an_exit_hook_learns_how_the_script_ended(ending, error):
    start = (
        "import atexit, sys\nfrom autopilot.loop import exit_status\nSystemExit().code\n"
        "exit_status.watch_process()\n"
        "atexit.register(lambda: print(repr(exit_status.process_error())))\n"
    )
    assert python("-c", start + ending).stdout == error + "\n"


def test_an_exit_that_was_imported_on_the_first_line_is_seen():
    Path("train.py").write_text(
        "from sys import exit\nimport atexit\n"
        "from autopilot.loop import exit_status\n"
        "atexit.register(lambda: print(repr(exit_status.process_error())))\nexit(5)\n"
    )
    done = python(*RUN, "train.py")
    assert (done.returncode, done.stdout) == (5, "SystemExit(5)\n")
