"""A pause, a backup, a lost folder or a daemon's closed streams do a healthy run no harm."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.engine.registry import DETECTORS
from autopilot.journal.verify import replay
from autopilot.loop import hangs
from autopilot.state import run_folder
from tests import toy
from tests.survival import launch


def wrapped(**arguments):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return autopilot.wrap(model, optimizer, config=toy.QUIET, **arguments), model, optimizer


def watchdog(monkeypatch, folder):
    """A function that lets time pass and polls a watchdog with a timeout of 5 s; its heartbeat."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(hangs, "time", SimpleNamespace(monotonic=lambda: clock.now))
    heartbeat, model = hangs.Heartbeat(), toy.network()
    settings = DETECTORS["hang"].Settings(seconds=5)
    polled = hangs.Watchdog(settings, heartbeat, folder, rank=0, ranks=1)
    heartbeat.beat()

    def after(seconds):
        clock.now += seconds
        return polled.poll(model, 1)

    after.disarm = polled.disarm
    return after, heartbeat


@pytest.fixture
def dog(monkeypatch, tmp_path):
    after, _ = watchdog(monkeypatch, tmp_path)
    yield after
    after.disarm()


@pytest.mark.parametrize("suspended", [3, 8, 3600])
def test_the_time_that_a_process_is_suspended_is_no_hang(dog, suspended):
    assert not any([*(dog(0.5) for _ in range(6)), dog(suspended), dog(0.5), dog(0.5)])
    assert any(dog(0.5) for _ in range(4))


@pytest.mark.filterwarnings("ignore")
def test_a_strict_export_works_after_a_pause(dog):
    model, x = toy.network(), toy.batch(0)[0]
    for _ in range(6):
        dog(0.5)
    assert torch.equal(torch.export.export(model, (x,), strict=True).module()(x), model(x))


def compile_during_pauses(target):
    """In a process that has compiled nothing yet."""
    patch, graphs = pytest.MonkeyPatch(), []
    dog, heartbeat = watchdog(patch, Path())

    def pause():
        heartbeat.beat()
        assert not any(dog(0.5) for _ in range(6))

    def backend(graph, inputs):
        graphs.append(graph)
        pause()
        return graph

    model, x = toy.network(), toy.batch(0)[0]
    compiled = torch.compile(model if target == "module" else lambda x: model(x), backend=backend)
    expected = model(x)
    pause()
    assert torch.equal(compiled(x), expected) and torch.equal(compiled(x), expected)
    pause()
    assert torch.equal(compiled(x), expected) and len(graphs) == 1


@pytest.mark.parametrize("target", ["module", "function"])
def test_a_pause_neither_breaks_nor_repeats_a_compilation(target):
    assert launch.run(compile_during_pauses, target) == 0


def test_calls_of_any_module_are_progress_also_beside_compiled_code(dog):
    scorer, x = torch.compile(toy.network(), backend="eager"), toy.batch(0)[0]
    for _ in range(30):
        scorer(x)
        assert not dog(0.5)
    assert any(dog(0.5) for _ in range(12))


def test_the_files_by_which_the_watchdog_knows_a_stack_exist():
    named = [*hangs._SAVING, *(part for part, _ in hangs._PLACES)]
    root = Path(hangs.__file__).parents[2]
    own = [part for part in named if part.startswith("autopilot/")]
    assert own and all(list(root.glob(f"{part}*")) for part in own)


def test_default_folders_never_collide(monkeypatch):
    monkeypatch.setattr(run_folder, "time", SimpleNamespace(strftime=lambda form: "now"))
    with wrapped()[0] as first, wrapped()[0] as second:
        assert second.run_dir.name == f"{first.run_dir.name}-2"


def test_a_deleted_folder_gets_a_warning(capsys):
    pilot, model, optimizer = wrapped(run_dir="run")
    with pilot:
        shutil.rmtree("run")
        toy.train(pilot, model, optimizer, 3)
    assert "has been deleted" in pilot.summary().warnings[0]
    assert "has been deleted" in capsys.readouterr().err


def expect_refusal():
    with pytest.raises(autopilot.AutopilotError, match="in use by a live run"):
        wrapped(run_dir="run", resume=True)


def test_a_backup_of_the_folder_does_not_free_its_lock():
    with wrapped(run_dir="run")[0]:
        shutil.copytree("run", "backup")
        assert launch.run(expect_refusal) == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_the_lock():
    folder = run_folder.claim("run", resume=False)
    if not (child := os.fork()):
        Path("forked").touch()
        time.sleep(60)
        os._exit(0)
    try:
        launch.wait_until(Path("forked").exists)
        run_folder.release(folder)
        run_folder.release(run_folder.claim("run", resume=True))
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)


def train_as_a_daemon():
    os.close(1), os.close(2)
    pilot, model, optimizer = wrapped(run_dir="run")
    with pilot:
        os.write(1, b"printed\n"), os.write(2, b"printed\n")
        toy.train(pilot, model, optimizer, 3)


def test_nothing_is_printed_into_the_journal_after_stderr_was_closed():
    assert launch.run(train_as_a_daemon) == 0
    assert replay(journal.read(Path("run"))).verified
