"""Runs upload workers in a helper process, so that training never pays for MLflow's start-up.

Importing MLflow and opening its database takes seconds of Python. On a thread, that would hold the
interpreter lock against the first steps, and a DataLoader's fork would inherit its import locks.
The journal is the queue, so the helper needs only a few commands, which it gets as pickles on its
standard input. It serves every pilot of the training process, and exits when that pipe closes.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from autopilot.trackers.mlflow_sink import MlflowSink
from autopilot.trackers.sink import Sink
from autopilot.trackers.upload_worker import TOO_LATE, Listener, Uploader, UploadWorker

_IDLE_SECONDS = 30.0  # the helper waits this long for another run, as in a sweep
_HEADER_BYTES = 4

_helpers: list["_Helper"] = []
_helpers_lock = threading.Lock()
_job_ids = count()


class ProcessUploader(Uploader):
    """The training process's handle on an `UploadWorker` that runs in the helper."""

    def __init__(self, sink: Sink, run_dir: Path, listener: Listener) -> None:
        super().__init__(sink, run_dir, listener)
        self._id = next(_job_ids)
        self._close_seconds = 0.0
        self._deadline: float | None = None
        self._ready, self._done = threading.Event(), threading.Event()

    def start(self) -> None:
        """Hands the upload to a helper. Raises OSError where no process can be started."""
        with _helpers_lock:
            context = _context()
            usable = (helper for helper in _helpers if helper.context == context)
            self._helper = next(usable, None) or _Helper(context)
            self._helper.jobs[self._id] = self
        self._helper.send(self._id, "start", self.sink, self._run_dir)

    def wake(self) -> None:
        self._helper.send(self._id, "wake")

    def close(self, seconds: float) -> None:
        self._close_seconds = seconds
        if self._ready.is_set():
            self._begin_last_round()

    def wait(self) -> bool:
        # A short run can end while MLflow is still being imported, which is slow on a network
        # disk. That gets the same time again, so that it does not use up the time for uploading.
        if self._deadline is None:
            self._ready.wait(min(self._close_seconds, threading.TIMEOUT_MAX))
            self._begin_last_round()
        assert self._deadline is not None
        self._done.wait(min(self._deadline - time.monotonic(), threading.TIMEOUT_MAX))
        self._helper.jobs.pop(self._id, None)  # late news must not touch the run folder
        if not self._done.is_set():
            self.problem = self.problem or TOO_LATE
        return self.problem is None

    def _begin_last_round(self) -> None:
        self._deadline = time.monotonic() + self._close_seconds
        self._helper.send(self._id, "close", self._close_seconds)

    def receive(self, topic: str, value: Any) -> None:
        """Takes a message from the worker, on the thread that reads the helper's output."""
        self._ready.set()
        if topic == "cursor":
            for name, field in value:
                setattr(self.sink.cursor, name, field)
            self._listener.save()
        elif topic == "link":
            self.link = value
            self._listener.show_link(value)
        elif topic == "warning":
            self._listener.warn(value)
        elif topic == "problem":
            self.problem = value
            self.warn_once()
        elif topic == "done":
            self.problem = value
            self._done.set()


class _Helper:
    """The helper process, with a thread for each of its pipes so that no caller ever blocks."""

    def __init__(self, context: tuple[str, dict[str, str]]) -> None:
        self.context = context
        self.jobs: dict[int, ProcessUploader] = {}
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as helper; helper.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=context[1] | {"PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C must leave it time to publish the run's end
        )
        _helpers.append(self)
        for target in (self._write, self._read):
            threading.Thread(target=target, name="autopilot-mlflow-pipe", daemon=True).start()

    def send(self, *message: Any) -> None:
        self._outbox.put(_frame(message))

    def close_input(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def _write(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # `_read` reports a helper that has died
            while True:
                try:
                    _write_all(
                        self._process.stdin.fileno(), self._outbox.get(timeout=_IDLE_SECONDS)
                    )
                except queue.Empty:
                    with _helpers_lock:
                        if not self.jobs:
                            self._unlist()
                            break
        self.close_input()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output, contextlib.suppress(OSError):
            for job_id, topic, value in _messages(output.fileno()):
                if job := self.jobs.get(job_id):
                    job.receive(topic, value)
        status = self._process.wait()
        with _helpers_lock:
            self._unlist()
        for job in list(self.jobs.values()):
            for topic in ("problem", "done"):
                job.receive(topic, f"the process that uploads it exited with status {status}")

    def _unlist(self) -> None:
        if self in _helpers:
            _helpers.remove(self)


def _context() -> tuple[str, dict[str, str]]:
    """The working directory and environment, from which a helper's MLflow takes its settings."""
    return str(Path.cwd()), dict(os.environ)


def _forget_helpers() -> None:
    """Closes a forked child's copies of the pipes, which would keep helpers alive after a kill."""
    global _helpers_lock
    _helpers_lock = threading.Lock()
    while _helpers:
        _helpers.pop().close_input()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)


def serve() -> None:
    """The helper's main function."""
    # A scheduler signals every process of a job, and the run's end is still to be published.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    output, writing = os.dup(1), threading.Lock()
    os.dup2(2, 1)  # whatever a library prints must stay out of the messages
    workers: dict[int, UploadWorker] = {}

    def send(*message: Any) -> None:
        with writing:
            _write_all(output, _frame(message))

    def start(job_id: int, sink: MlflowSink, run_dir: Path) -> None:
        def prepare() -> None:
            with contextlib.suppress(Exception):  # the first round meets it again, and reports it
                sink.load()
            send(job_id, "ready", None)

        listener = Listener(
            save=lambda: send(job_id, "cursor", sink.cursor),
            warn=lambda text: send(job_id, "warning", text),
            show_link=lambda link: send(job_id, "link", link),
        )
        workers[job_id] = worker = UploadWorker(sink, run_dir, listener)
        worker.on_problem = lambda: send(job_id, "problem", worker.problem)
        worker.prepare = prepare
        worker.start()

    def finish(job_id: int, worker: UploadWorker) -> None:
        worker.wait()
        send(job_id, "done", worker.problem)

    for job_id, command, *arguments in _messages(0):
        if command == "start":
            start(job_id, *arguments)
        elif command == "wake" and job_id in workers:
            workers[job_id].wake()
        elif command == "close":
            workers[job_id].close(*arguments)
            threading.Thread(target=finish, args=(job_id, workers.pop(job_id))).start()
    os._exit(0)  # at once: a resumed run may already be publishing to the same tracker run


def _frame(message: tuple[Any, ...]) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_HEADER_BYTES) + data


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _messages(descriptor: int) -> Iterator[tuple[Any, ...]]:
    """Yields a pipe's messages. It is unbuffered: a fork or exit could wait on a buffer's lock."""
    data = b""
    while chunk := os.read(descriptor, 1 << 16):
        data += chunk
        while len(data) >= (end := _HEADER_BYTES + int.from_bytes(data[:_HEADER_BYTES])):
            yield pickle.loads(data[_HEADER_BYTES:end])
            data = data[end:]
