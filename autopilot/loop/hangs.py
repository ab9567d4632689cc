"""Hang detection: notices, from another thread, that the training loop makes no progress."""

import contextlib
import json
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
from torch import nn

from autopilot._torch import call_hook, private
from autopilot.loop.memory import workers
from autopilot.redact import redact
from autopilot.signals import thread_frames
from autopilot.state.memory_limits import host_free

_MAX_PERIOD = 1.0
_EVAL_PATIENCE = 5  # times the timeout, while the model is in eval mode
_PEER_SECONDS = 5.0  # for the other ranks' watchdogs to say where they wait

_PACKAGE = f"{Path(__file__).parents[1].as_posix()}/"
# Long and silent, but working; or waiting for a person.
_SAVING = (
    "torch/serialization.py",
    "torch/distributed/checkpoint/",
    "safetensors/",
    "autopilot/state/checkpoint",
    "autopilot/state/serialization.py",
    "autopilot/state/sharded.py",
    "autopilot/state/weights_files.py",
)
_BUSY = (*private.COMPILER_FILES, "/bdb.py", "/pydevd")
# The innermost match names the wait.
_PLACES = (
    ("torch/distributed/distributed_c10d.py", "collective"),
    ("torch/utils/data/", "data"),
    ("torchdata/", "data"),
    ("torch/autograd/", "backward"),
    # On a GPU `backward` returns at once, and the host waits for it in our read of the metrics.
    ("autopilot/loop/meter.py", "backward"),
    ("torch/optim/", "update"),
)


def frames_of(thread: int) -> list[FrameType]:
    """The stack of a thread, innermost frame first."""
    frame = thread_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(frame)] if frame else []


def _files(frames: list[FrameType]) -> list[str]:
    return [frame.f_code.co_filename.replace("\\", "/") for frame in frames]


def is_saving(frames: list[FrameType]) -> bool:
    return any(part in file for file in _files(frames) for part in _SAVING)


def is_excused(frames: list[FrameType]) -> bool:
    """Whether the thread is compiling, saving, in a debugger, or idle at a shell's prompt."""
    files = _files(frames)
    if place(frames) == "collective":  # only the rank that it waits for knows if that is work
        return False
    if is_saving(frames) or any(part in file for file in files for part in _BUSY):
        return True
    in_shell = any("/IPython/" in file or "/ipykernel/" in file for file in files)
    return not frames or (in_shell and all(f.f_code.co_name != "run_code" for f in frames))


def forward_mark(frames: list[FrameType]) -> tuple[int, ...] | None:
    """Changes while forward passes or imports make progress, and is None outside them."""
    calls = [f for f in frames if f.f_code.co_name in (private.MODULE_CALL_FRAME, "_find_and_load")]
    return tuple(hash((id(f), f.f_lasti)) for f in frames) if calls else None


def place(frames: list[FrameType]) -> str | None:
    """The part of a step that the stack is in, such as "data" or "backward"."""
    for file, frame in zip(_files(frames), frames, strict=True):
        for part, name in _PLACES:
            if part in file:
                return name
        if "torch/nn/parallel/" in file and frame.f_code.co_name != "forward":
            return "collective"
        if frame.f_code.co_name == private.MODULE_CALL_FRAME:
            return "forward"
    return None


def users_place(places: Iterable[tuple[str, int, str]]) -> str:
    """The first of these files, lines and functions that is not a library's."""
    library = ("site-packages", "dist-packages", "/lib/python", "<frozen")
    for path, line, function in places:
        file = path.replace("\\", "/")
        if not any(part in file for part in library) and not file.startswith(_PACKAGE):
            return f"{file}:{line} in {function}"
    return ""


def dump_all() -> str:
    """Every thread's stack, as text, without the credentials that a source line may hold."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in thread_frames().items()
    )
    return redact(stacks)


def hang_timeout(settings: Any, longest_pause: float) -> float:
    """The seconds of silence that count as a hang, by the settings of the `hang` detector."""
    return float(settings.seconds or max(settings.min_seconds, settings.factor * longest_pause))


class Heartbeat:
    """The signs of progress that the training thread leaves for the watchdog to read."""

    __slots__ = ("beats", "long_phases", "phase", "thread")

    def __init__(self) -> None:
        self.beats = 0
        self.phase = "loop"
        self.long_phases = 0
        self.thread = threading.get_ident()

    def beat(self) -> None:
        self.beats += 1


class Watchdog:
    """Polls a heartbeat, and describes where the loop is stuck once it has been silent too long."""

    def __init__(
        self, settings: Any, heartbeat: Heartbeat, run_dir: Path, rank: int, ranks: int
    ) -> None:
        self._settings = settings
        self._heartbeat = heartbeat
        self._folder = run_dir / "hangs"
        self._alive_file = run_dir / ".alive"
        self._rank, self._ranks = rank, ranks
        self._beats = self._step = 0
        self._moved_at = self._beat_at = self._polled_at = time.monotonic()
        self._stepped_at = self._heard_at = self._moved_at
        self._longest_pause = 0.0
        self._reported = False
        self._forward_mark: tuple[int, ...] | None = None
        self._others_mark = ""
        self._forward_passes: int | None = None  # at the last poll of this silence
        self.period = min(_MAX_PERIOD, self.timeout / 10)  # seconds between polls

    @property
    def timeout(self) -> float:
        return hang_timeout(self._settings, self._longest_pause)

    def poll(self, model: nn.Module, step: int) -> dict[str, Any] | None:
        """Returns the facts of a hang, once for each hang, and otherwise None."""
        now, heartbeat = time.monotonic(), self._heartbeat
        # A poll that comes late shows that the whole process was suspended, which is no hang.
        asleep = max(now - self._polled_at - 2 * self.period, 0.0)
        self._moved_at, self._polled_at = min(self._moved_at + asleep, now), now
        if step != self._step:
            self._step, self._stepped_at = step, now
        if heartbeat.beats != self._beats or not heartbeat.beats:
            if self._beats and not self._reported:
                self._longest_pause = max(self._longest_pause, now - self._moved_at)
            self._beats, self._reported = heartbeat.beats, False
            self._moved_at = self._beat_at = now
            self._forward_passes = None
        silent = now - self._beat_at >= self.timeout / 4
        if silent and self._is_working(frames_of(heartbeat.thread)):
            self._moved_at = now
        if now - self._stepped_at < self.timeout / 4:
            return None
        waited = now - self._moved_at
        if not waited or (not model.training and waited < _EVAL_PATIENCE * self.timeout):
            self._tell_other_ranks(now)
            return None
        if self._other_ranks_are_working():
            self._heard_at = now
        if self._reported or min(waited, now - self._heard_at) < self.timeout:
            return None
        self._reported = True
        return self._gather(self._describe(frames_of(heartbeat.thread), waited, step))

    def disarm(self) -> None:
        """Removes the hook that is set during a long silence, if no call has done so."""
        call_hook.await_call(False)

    def _is_working(self, frames: list[Any]) -> bool:
        excused = self._heartbeat.long_phases > 0 or is_excused(frames)
        before, self._forward_passes = self._forward_passes, call_hook.awaited_calls
        call_hook.await_call()
        mark = forward_mark(frames)
        moved = mark is not None and self._forward_mark not in (None, mark)
        self._forward_mark = mark or self._forward_mark
        return excused or moved or before not in (None, self._forward_passes)

    def _tell_other_ranks(self, now: float) -> None:
        """They wait in a collective while this one validates or saves, and cannot be asked."""
        if self._ranks > 1:
            self._others_mark = f"{self._rank} {now}"
            with contextlib.suppress(OSError):
                self._alive_file.write_text(self._others_mark)

    def _other_ranks_are_working(self) -> bool:
        before = self._others_mark
        with contextlib.suppress(OSError):
            self._others_mark = self._alive_file.read_text() if self._ranks > 1 else before
        return self._others_mark != before

    def _describe(self, frames: list[Any], waited: float, step: int) -> dict[str, Any]:
        states = []
        for worker in workers():
            with contextlib.suppress(psutil.Error):
                states.append(f"{worker.status()}, {worker.memory_info().rss >> 20} MB")
        phase = self._heartbeat.phase
        places = ((f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames)
        facts = {
            "where": phase if phase == "data" else place(frames) or phase,
            "line": users_place(places),
            "seconds": waited,
            "host_memory": psutil.Process().memory_info().rss,
            "host_free": host_free(),
            "workers": states,
        }
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"step-{step}-rank-{self._rank}.txt"
            path.write_text(dump_all(), errors="replace")
            facts["stacks"] = f"{self._folder.name}/{path.name}"
        return facts

    def _gather(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Exchanges reports through files, and picks a rank that is not just waiting for others."""
        if self._ranks == 1:
            return facts
        began = time.time()
        reports = {self._rank: facts}
        with contextlib.suppress(OSError):
            (self._folder / f"rank-{self._rank}.json").write_text(json.dumps(facts))
        while len(reports) < self._ranks and time.time() < began + _PEER_SECONDS:
            time.sleep(0.1)
            for rank in set(range(self._ranks)) - set(reports):
                path = self._folder / f"rank-{rank}.json"
                with contextlib.suppress(OSError, ValueError):
                    if path.stat().st_mtime > began - facts["seconds"]:
                        reports[rank] = json.loads(path.read_text())
        waiting = ("collective", "backward")
        rank = min(reports, key=lambda rank: (reports[rank]["where"] in waiting, rank))
        return reports[rank] | ({} if reports[rank]["where"] in waiting else {"rank": rank})
