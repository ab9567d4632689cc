"""Delivers a run's notifications on background threads, rate-limited and with retries."""

import os
import queue
import re
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import tenacity

from autopilot.core.records import Record
from autopilot.notifications.messages import Message, MessagePicker
from autopilot.notifications.senders import (
    THREAD_NAME,
    AddressError,
    Sender,
    SendError,
    make_sender,
)
from autopilot.reports.run_summary import RunSummary

VARIABLE = "AUTOPILOT_NOTIFY"
_LIMIT, _LIMIT_SECONDS = 5, 3600.0  # of each kind of event; the end of a run is always sent
_ATTEMPTS = 6  # over about a minute
_ATTEMPTS_AT_CLOSE = 3
_WAIT_AT_CLOSE_SECONDS = 0.5
# Apprise's URLs can hold commas, so only one before the next scheme separates two addresses.
_SEPARATOR = re.compile(r"\s+|,(?=\s|$|[A-Za-z][\w+.-]*://)")


class Notifier:
    """Sends messages about one run to the config's addresses and those in `AUTOPILOT_NOTIFY`.

    `link` gives the run's page in a tracker, if it has one yet. `warn` is called from any thread.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        run_dir: Path,
        run: RunSummary,
        link: Callable[[], str | None],
        warn: Callable[[str], None],
    ) -> None:
        self._picker = MessagePicker(run_dir.name, run)
        self._sent_at: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_LIMIT))
        self._omitted = 0
        self._pid = os.getpid()
        self._outboxes: list[_Outbox] = []
        labels = {address: f"notify[{index}]" for index, address in enumerate(addresses)}
        from_variable = filter(None, _SEPARATOR.split(os.environ.get(VARIABLE, "")))
        for number, address in enumerate(from_variable, 1):
            labels.setdefault(address, f"address {number} of {VARIABLE}")
        for address, label in labels.items():
            try:
                sender = make_sender(address)
            except AddressError as error:
                warn(f"{label} will get no notifications: {error}")
            else:
                self._outboxes.append(_Outbox(sender, label, lambda: link() or str(run_dir), warn))

    def add(self, record: Record) -> None:
        """Queues a message if the record deserves one. It never waits."""
        if not self._outboxes or os.getpid() != self._pid:
            return
        if (message := self._picker.pick(record)) is None:
            return
        now, sent_at = time.monotonic(), self._sent_at[message.event]
        if not message.is_final and len(sent_at) == _LIMIT and now - sent_at[0] < _LIMIT_SECONDS:
            self._omitted += 1
            return
        sent_at.append(now)
        message.omitted, self._omitted = self._omitted, 0
        for outbox in self._outboxes:
            outbox.put(message)

    def close(self, seconds: float) -> None:
        """Waits at most `seconds` for the messages that are still queued."""
        if os.getpid() != self._pid:
            return
        deadline = time.monotonic() + seconds
        for outbox in self._outboxes:
            outbox.close()
        for outbox in self._outboxes:
            outbox.wait(deadline - time.monotonic())


class _Outbox:
    """The queue and the thread of one address, so that a dead address delays no other."""

    def __init__(
        self, send: Sender, label: str, link: Callable[[], str], warn: Callable[[str], None]
    ) -> None:
        self._send, self._label, self._link, self._warn = send, label, link, warn
        self._queue: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._queued = self._handled = 0
        # Started now, since a crash is reported at exit, when no thread can be started.
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def put(self, message: Message) -> None:
        self._queued += 1
        self._queue.put(message)

    def close(self) -> None:
        self._closing.set()
        self._queue.put(None)

    def wait(self, seconds: float) -> None:
        self._thread.join(max(seconds, 0.0))
        if self._handled < self._queued:
            self._warn(f"a notification to {self._label} was still on its way at close")

    def _run(self) -> None:
        while (message := self._queue.get()) is not None:
            try:
                self._deliver(replace(message, link=self._link()))
            except Exception as error:  # any other error's text could quote the address
                cause = error if isinstance(error, SendError) else type(error).__name__
                self._warn(f"a notification to {self._label} was not delivered ({cause})")
            self._handled += 1

    def _deliver(self, message: Message) -> None:
        def is_spent(state: tenacity.RetryCallState) -> bool:
            at_close = _ATTEMPTS_AT_CLOSE if self._queued - self._handled == 1 else 1
            return state.attempt_number >= (at_close if self._closing.is_set() else _ATTEMPTS)

        tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, SendError) and e.transient),
            wait=tenacity.wait_exponential(multiplier=2),
            stop=is_spent,
            sleep=self._sleep,
            reraise=True,
        )(self._send, message)

    def _sleep(self, seconds: float) -> None:
        if self._closing.wait(seconds):
            time.sleep(_WAIT_AT_CLOSE_SECONDS)
