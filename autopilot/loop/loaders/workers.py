"""Replaces a loader's workers when one has died or hangs, and has them go on at the same batch."""

import contextlib
import dataclasses
import functools
import pickle
import queue
import signal
import tempfile
import threading
import time
import weakref
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from autopilot._torch import loader_private as private
from autopilot._torch import patching
from autopilot.loop.loaders.reading import Bookmark, Key
from autopilot.loop.loaders.tasks import Task, init_replacement
from autopilot.records import DataFault

if TYPE_CHECKING:
    from autopilot.loop.loaders.data_errors import DataErrors
    from autopilot.loop.loaders.passes import LoaderPass

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5.0  # for a worker that has been killed, or whose connection broke, to be gone
_BUSY_SHARE = 0.05  # of a core; workers that use more may only be slow
_BUSY_PATIENCE = 4  # times the timeout


class WorkerPool:
    """Stands in for the queue from which an iterator takes its workers' replies.

    It holds the iterator weakly, since dropping that is what ends the workers.
    """

    def __init__(self, iterator: Any, owner: "LoaderPass") -> None:
        self._iterator, self._owner = weakref.ref(iterator), weakref.proxy(owner)
        self._replies = private.replies(iterator)
        self.tasks: dict[int, Task] = {}  # of this pass, by number, until they are handed out
        self._marks = [Bookmark() for _ in range(private.worker_count(iterator))]
        self._confirming: list[Any] = []  # persistent workers' answers to a new pass
        self._confirmed: list[Any] = []
        self._unguarded: set[int] = set()  # tasks that were sent before autopilot began
        self._began = time.monotonic()
        self._losses: Counter[Any] = Counter()  # by the batch that was awaited
        self._blamed: Counter[Key] = Counter()
        self._trails: tempfile.TemporaryDirectory[str] | None = None
        self._refused: Any = None  # the loss about which the policies did nothing
        self._child_signals = -1  # `_watch`'s count when the workers were last looked at
        self._waiting = self._hung = False
        self._waited = self._longest_wait = self._extra_seconds = 0.0
        self._cpu_before: float | None = None
        private.set_replies(iterator, self)
        _watch.add(self)

    def adopt_tasks(self, iterator: Any, run: "DataErrors") -> None:
        """Takes in the tasks that an iterator sent before autopilot began."""
        for mark in self._marks:
            mark.is_known = False
        if sent := private.indices_sent(iterator):
            for number in private.open_tasks(iterator):
                self.tasks[number] = self._owner.task_for(run, sent[number], number)
            self._unguarded = set(self.tasks)
            for number, worker in private.unanswered_tasks(iterator).items():
                size = len(sent[number]) if private.is_batched(iterator) else 1
                position = self.tasks[number].request.reads_before * size
                mark = self._marks[worker]
                mark.position = min(mark.position or position, position)

    def begin_pass(self) -> None:
        self.tasks, self._unguarded, self._began = {}, set(), time.monotonic()
        self._marks = [Bookmark(m.generators, m.generators, m.is_known) for m in self._marks]

    def get(self, timeout: float) -> Any:
        """As the queue's own. Where nothing is mended, torch then raises its usual error."""
        iterator = self._iterator()
        if not private.is_between_passes(iterator):
            return self._next_reply(iterator, timeout)
        # New workers must all be told again, so torch hears of none until all have answered.
        while not self._confirmed:
            reply = self._next_reply(iterator, timeout)
            if not private.confirms_new_pass(reply):
                return reply
            self._confirming.append(reply)
            if len(self._confirming) == len(self._marks):
                self._confirmed, self._confirming = self._confirming, []
        return self._confirmed.pop(0)

    def _next_reply(self, iterator: Any, timeout: float) -> Any:
        left = timeout
        while True:
            try:
                reply = self._receive(min(left, _POLL_SECONDS))
            except Exception as error:
                is_empty = isinstance(error, queue.Empty)
                if not is_empty:  # a connection breaks a moment before its worker is gone
                    by_sentinel = {one.sentinel: one for one in self._processes().values()}
                    for sentinel in wait(by_sentinel, _EXIT_SECONDS):
                        by_sentinel[sentinel].join(_EXIT_SECONDS)
                left -= _POLL_SECONDS
                if left <= 0 and is_empty and private.own_timeout(iterator):
                    self._end_if_allowed(timed_out=True)
                with _watch.lock:  # the thread that killed a worker may hold its exit code
                    is_lost = bool(self._dead())
                if is_lost and self.replace_if_lost():
                    left = timeout + self._extra_seconds
                elif is_lost or left <= 0 or not is_empty:
                    raise (queue.Empty if isinstance(error, _WorkerDied) else error) from None
                continue
            self._longest_wait = max(self._longest_wait, self._waited, _POLL_SECONDS)
            self._waited, self._cpu_before = 0.0, None
            if self._take_in(iterator, reply):
                return reply

    def _receive(self, timeout: float) -> Any:
        """A dead worker may have left half a message, on which the queue would wait for ever."""
        self._waiting = True
        try:
            if threading.current_thread() is threading.main_thread():
                _watch.interruptible = self
            if self._child_signals != _watch.child_signals:
                self._child_signals = _watch.child_signals
                self.raise_if_dead()
            return self._replies.get(timeout=timeout)
        finally:
            self._waiting = False
            if _watch.interruptible is self:
                _watch.interruptible = None

    def raise_if_dead(self) -> None:
        if self._dead():
            _watch.interruptible = None
            raise _WorkerDied

    def _take_in(self, iterator: Any, reply: Any) -> bool:
        """Notes where the worker stands. False if its task has been sent again instead."""
        if private.confirms_new_pass(reply) or (task := self.tasks.get(reply[0])) is None:
            return True
        if task.report is not None and task.report.worker is not None:
            has_state = private.carries_state(iterator, reply)
            self._marks[task.report.worker].follow(task.report, has_state)
            if self._extra_seconds and all(mark.epoch < 0 for mark in self._marks):
                self._extra_seconds = 0.0  # all have caught up
        elif reply[0] in self._unguarded and not private.is_between_passes(iterator):
            self._unguarded.remove(reply[0])
            worker = private.open_tasks(iterator)[reply[0]][0]
            if self._owner.is_stream:
                size = len(task.request.asked) if private.is_batched(iterator) else 1
                self._marks[worker].position = (task.request.reads_before + 1) * size
            elif isinstance(private.batch_in(iterator, reply), private.WorkerError):
                private.send_task(iterator, worker, reply[0], task)
                return False
        return True

    # Death.

    def _processes(self) -> dict[int, Any]:
        iterator = self._iterator()
        processes = private.workers(iterator)
        return {worker: processes[worker] for worker in private.needed_workers(iterator)}

    def _dead(self) -> dict[int, int]:
        """The exit code of each worker that is gone too early."""
        codes = {worker: process.exitcode for worker, process in self._processes().items()}
        return {worker: code for worker, code in codes.items() if code is not None}

    def replace_if_lost(self) -> bool:
        """Returns whether there are new workers."""
        with _watch.lock:
            dead, hung, self._hung = self._dead(), self._hung, False
        if not dead:
            return False
        words = _exit_in_words(*next(iter(dead.items())))
        if not hung and not self._may_replace("worker_died", list(dead), words):
            return False
        self._kill()
        self._start_again(self._iterator())
        return True

    def _may_replace(
        self, kind: DataFault, lost: list[int], words: str, timed_out: bool = False
    ) -> bool:
        unanswered = private.unanswered_tasks(self._iterator())
        awaited = self._owner.epoch, min(unanswered, default=None)
        if self._refused == (kind, awaited):
            return False
        if unanswered.keys() - self.tasks.keys():  # which batches they had cannot be found out
            return False
        theirs = [self.tasks[number] for number, worker in unanswered.items() if worker in lost]
        self._losses[awaited] += 1
        if self._leave_out_killers(theirs, words):
            self._losses[awaited] = 1
        first = theirs[0].request.asked if theirs else None
        if self._owner.report_loss(kind, first, words, self._losses[awaited], timed_out):
            return True
        self._refused = kind, awaited
        return False

    def _leave_out_killers(self, tasks: list[Task], words: str) -> bool:
        """A sample is to blame once two workers have been lost while they read it."""
        found = False
        for task in tasks:
            if (request := task.request).trail is None:
                continue
            try:
                key = pickle.loads(Path(request.trail).read_bytes())
            except (OSError, EOFError):
                continue
            self._blamed[key] += 1
            if self._blamed[key] > 1 and self._owner.report_killer(key, words):
                task.request = request._replace(known={**request.known, key: "kills_worker"})
                found = True
        return found

    def _kill(self) -> None:
        processes = self._processes().values()
        for process in processes:
            process.kill()
        for process in processes:
            process.join(_EXIT_SECONDS)

    def _start_again(self, iterator: Any) -> None:
        owner, between_passes = self._owner, private.is_between_passes(iterator)
        # What the workers would have drawn for the rest of a pass that the loop left is unknown.
        was_cut_short = between_passes and any(not task.report for task in self.tasks.values())
        init_functions = {}
        for worker in private.needed_workers(iterator):
            mark = self._marks[worker]
            mid_stream = owner.is_stream and private.is_active(iterator, worker)
            mark.is_known &= not was_cut_short
            mark.epoch = owner.epoch if mid_stream and not between_passes else -1
            has_state = private.worker_state(iterator, worker) is not None
            restored = (mark.restored_position or 0) if has_state else None
            old = dataclasses.replace(mark, restored_position=restored)
            init_functions[worker] = functools.partial(
                init_replacement, private.init_function(iterator), old
            )
        self._replies = private.start_new_workers(iterator, init_functions)
        self._waited, self._cpu_before, self._unguarded = 0.0, None, set()
        # A stream is read again from its start, which takes at most as long as it took before.
        self._extra_seconds = (time.monotonic() - self._began) * owner.is_stream
        if between_passes:
            self._confirming = []
            private.announce_new_pass(iterator)
        self._trails = self._trails or tempfile.TemporaryDirectory(prefix="autopilot-")
        for number, worker in private.unanswered_tasks(iterator).items():
            task, trail = self.tasks[number], Path(self._trails.name, f"{owner.epoch}-{number}")
            trail.unlink(missing_ok=True)
            task.request, task.report = task.request._replace(trail=str(trail)), None
            private.send_task(iterator, worker, number, task)

    # Hangs. The thread that waits may be stuck in a call to a worker, so another one counts.

    def count_wait(self) -> None:
        """Counts polls and reads no clock, so the time of a suspended job does not count."""
        if not self._waiting or self._hung:
            return
        self._waited += _POLL_SECONDS
        limit = self._owner.hang_seconds(self._longest_wait) + self._extra_seconds
        if self._waited < limit / 2:
            return
        awaited = self._owner.epoch, min(private.unanswered_tasks(self._iterator()), default=None)
        limit *= 2 ** self._losses[awaited]  # it may be a slow batch after all
        processes = [psutil.Process(one.pid) for one in self._processes().values()]
        is_stopped = any(process.status() == psutil.STATUS_STOPPED for process in processes)
        if self._owner.may_wait_for_data() and not is_stopped:
            return
        used = sum(sum(process.cpu_times()[:2]) for process in processes)
        self._cpu_before = used if self._cpu_before is None else self._cpu_before
        is_busy = used - self._cpu_before > _BUSY_SHARE * self._waited
        # Nothing says how long the first batch may take, as while a shuffle buffer fills.
        if not self._longest_wait and (is_busy or self._owner.is_stream):
            return
        if self._waited >= limit * (_BUSY_PATIENCE if is_busy else 1):
            self._end_if_allowed(timed_out=False)

    def _end_if_allowed(self, timed_out: bool) -> None:
        with _watch.lock:
            silent = list(dict.fromkeys(private.unanswered_tasks(self._iterator()).values()))
            which = f"worker {silent[0]}" if silent else "a worker"
            words = f"{which} has given no batch for {self._waited:.0f} s"
            if self._hung or self._dead():
                return
            if self._may_replace("worker_hung", silent, words, timed_out=timed_out):
                self._hung = True
                self._kill()


class _WorkerDied(Exception):
    """Ends a wait for a reply, from the handler of SIGCHLD."""


class _Watch:
    """Has a thread count every pool's wait, for as long as there are pools."""

    def __init__(self) -> None:
        self.child_signals = 0
        self.interruptible: WorkerPool | None = None  # in which the main thread waits
        self.lock = threading.RLock()
        self._pools: weakref.WeakSet[WorkerPool] = weakref.WeakSet()
        self._thread: threading.Thread | None = None

    def add(self, pool: WorkerPool) -> None:
        with self.lock:
            self._pools.add(pool)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="autopilot-loaders", daemon=True
                )
                self._thread.start()

    def _run(self) -> None:
        while self._poll():
            time.sleep(_POLL_SECONDS)

    def _poll(self) -> bool:
        with self.lock:
            for pool in list(self._pools):
                with contextlib.suppress(Exception):  # its iterator has moved on meanwhile
                    pool.count_wait()
            if not self._pools:
                self._thread = None
            return self._thread is not None


_watch = _Watch()


def forget_pools() -> None:
    """In a forked child, which has neither the parent's thread nor its workers."""
    global _watch
    _watch = _Watch()


def _hook_child_signal(raise_if_any_died: Any) -> Any:
    """torch raises a worker's death wherever the main thread is. It can wait for the next fetch."""

    def note_signal() -> None:
        with contextlib.suppress(RuntimeError):
            raise_if_any_died()
        _watch.child_signals += 1
        if _watch.interruptible is not None:
            _watch.interruptible.raise_if_dead()

    return note_signal


CHILD_SIGNAL_PATCH = patching.WORKER_DEATH(_hook_child_signal)


def _exit_in_words(worker: int, code: int) -> str:
    if code >= 0:
        return f"worker {worker} has exited with status {code}"
    names = {int(one): one.name for one in signal.Signals}
    return f"worker {worker} was killed by {names.get(-code, f'signal {-code}')}"
