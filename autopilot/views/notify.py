"""Tells people of a run's events, at their addresses and through Python's `logging`."""

import html
import logging
import os
import queue
import re
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tenacity

from autopilot.errors import AutopilotError
from autopilot.journal.timeline import end_status, is_informational, names_a_mistake
from autopilot.records import Decision, End, Note, Outcome, Record, Start
from autopilot.views import wording
from autopilot.views.report import RunReport
from autopilot.views.verdict import Level, RunVerdict

EventName = Literal[
    "gave_up",
    "stopped",
    "crashed",
    "restarted",
    "needs_attention",
    "hang",
    "mistake",
    "intervention",
]

_HEADLINES: dict[EventName, str] = {
    "gave_up": "gave up",
    "stopped": "was stopped",
    "crashed": "crashed",
    "restarted": "is restarted, after it died",
    "needs_attention": "needs attention, after it ended",
    "hang": "hangs",
    "mistake": "has a mistake in its code or settings",
    "intervention": "needed an intervention",
}
_ENDINGS: dict[str, EventName] = {"gave_up": "gave_up", "stopped": "stopped", "failed": "crashed"}

_VARIABLE = "AUTOPILOT_NOTIFY"
_LIMIT, _LIMIT_SECONDS = 5, 3600.0  # of each kind of event; the end of a run is always sent
_ATTEMPTS = 6  # over about a minute
_ATTEMPTS_AT_CLOSE = 3
_WAIT_AT_CLOSE_SECONDS = 0.5
# Apprise's URLs can hold commas, so only one before the next scheme separates two addresses.
_SEPARATOR = re.compile(r"\s+|,(?=\s|$|[A-Za-z][\w+.-]*://)")

_THREAD_NAME = "autopilot-notify"
_TIMEOUT_SECONDS = 10.0
# The webhooks of Discord, Google Chat and Teams, which refuse any JSON but their own.
_CHAT = re.compile(
    r"https://([\w.-]+\.)?(discord(app)?\.com(?!.*/slack\b)|chat\.googleapis\.com"
    r"|logic\.azure\.\w+|powerplatform\.com)[:/]",
    re.IGNORECASE,
)
_SLACK = "https://hooks.slack.com/"
_MENTION = re.compile(r"@(?=everyone|here)")  # in Discord, an error's text would call everyone
# These log the URL of each request at the DEBUG level, and some at WARNING.
_SENDERS_LOGGERS = ("apprise", "urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry")
_checking: set[int] = set()  # threads that are handing an address to Apprise

Sender = Callable[["Message"], None]

_logger = logging.getLogger("autopilot")
_logger.addHandler(logging.NullHandler())  # else warnings would reach stderr a second time

_END_LEVELS = {"gave_up": logging.ERROR, "failed": logging.ERROR, "finished": logging.INFO}


@dataclass(slots=True)
class Message:
    """One notification. Its fields are the keys of a webhook's JSON, beside `title` and `text`."""

    event: EventName
    run: str
    step: int
    cause: str
    detector: str | None = None
    action: str = ""  # what was done about it
    advice: str = ""
    dry_run: bool = False
    link: str = ""
    omitted: int = 0  # earlier messages that the rate limit held back
    verdict: str = ""  # its label, once the run is over
    level: Level | None = None

    @property
    def is_final(self) -> bool:
        """Whether the run is over."""
        return self.level is not None

    @property
    def title(self) -> str:
        dry = " (dry run: nothing was changed)" if self.dry_run else ""
        return f"autopilot: {self.run} {_HEADLINES[self.event]} at step {self.step:,}{dry}"

    @property
    def body(self) -> str:
        lines = {
            "Verdict": self.verdict,
            "Cause": f"{self.detector}: {self.cause}" if self.detector else self.cause,
            "Would have" if self.dry_run else "Done": self.action,
            "Advice": self.advice,
            "Not sent": self.omitted and wording.plural(self.omitted, "earlier notification"),
            "Run": self.link,
        }
        return "\n".join(f"{label}: {text}" for label, text in lines.items() if text)

    def as_json(self, address: str) -> dict[str, Any]:
        text = f"{self.title}\n{self.body}"
        if address.startswith(_SLACK):  # it reads <...> as links and mentions
            text = html.escape(text, quote=False)
        return {"title": self.title, "text": text, **asdict(self)}


class MessagePicker:
    """Follows a run's records, and returns a message for those that someone should hear of."""

    def __init__(self, name: str, run: RunReport) -> None:
        """`run` must have been given each record before `pick` is."""
        self._name, self._run = wording.clean(name), run
        self._named_mistakes: set[str] = set()
        self._told_level: Level | None = None  # a stop is told at once, maybe long before `close`

    def pick(self, record: Record) -> Message | None:
        if isinstance(record, Decision):
            return self._about_decision(record)
        return self._about_end(record) if isinstance(record, End) else None

    def _about_decision(self, decision: Decision) -> Message | None:
        if (event := self._event_of(decision)) is None:
            return None
        cause = ". ".join(filter(None, (decision.message, wording.cause(decision))))
        message = Message(event, self._name, decision.step, wording.shorten(cause))
        message.detector, message.dry_run = decision.detector, decision.dry_run
        message.action = wording.shorten(wording.done(decision))
        message.advice = wording.shorten(next(iter(wording.advice(decision)), ""))
        if (status := end_status(decision)) and not decision.dry_run:
            return self._with_verdict(message, self._run.verdict((status, decision.message)))
        return message

    def _about_end(self, end: End) -> Message | None:
        verdict = self._run.verdict()
        if end.status in _ENDINGS and self._told_level is None:
            event, cause = _ENDINGS[end.status], end.message
        elif verdict.level == "bad" and self._told_level != "bad":
            event, cause = "needs_attention", verdict.cause
        else:
            return None
        message = Message(event, self._name, end.step, wording.shorten(cause))
        if self._run.weights_file:
            message.action = wording.shorten(f"saved the weights in {self._run.weights_file}")
        return self._with_verdict(message, verdict)

    def _with_verdict(self, message: Message, verdict: RunVerdict) -> Message:
        message.verdict, message.level = verdict.label, verdict.level
        self._told_level = verdict.level
        return message

    def _event_of(self, decision: Decision) -> EventName | None:
        if self._run.follows_from_dry_run(decision):
            return None
        if status := end_status(decision):
            return status
        if decision.detector == "hang":
            return "hang"
        if decision.detector == "job_died":
            return None if decision.evidence.get("notified") else "restarted"
        wrong_rate = decision.detector == "learning_rate" and not decision.intervention
        if wrong_rate or names_a_mistake(decision):
            is_new = decision.detector not in self._named_mistakes
            self._named_mistakes.add(decision.detector)
            return "mistake" if is_new else None
        if decision.detector == "operator":
            return None
        event = self._run.timeline.find(decision.id)
        opens_episode = event is None or event.opener is None
        return "intervention" if decision.intervention and opens_episode else None


class Notifier:
    """Sends messages about one run to the config's addresses and those in `AUTOPILOT_NOTIFY`.

    `link` gives the run's page in a tracker, if it has one yet. `warn` is called from any thread.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        run_dir: Path,
        run: RunReport,
        link: Callable[[], str | None],
        warn: Callable[[str], None],
    ) -> None:
        self._picker = MessagePicker(run_dir.name, run)
        self._sent_at: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_LIMIT))
        self._omitted = 0
        self._pid = os.getpid()
        self._outboxes: list[_Outbox] = []
        labels = {address: f"notify[{index}]" for index, address in enumerate(addresses)}
        from_variable = filter(None, _SEPARATOR.split(os.environ.get(_VARIABLE, "")))
        for number, address in enumerate(from_variable, 1):
            labels.setdefault(address, f"address {number} of {_VARIABLE}")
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
        if (message := self._picker.pick(record)) is not None:
            self.send(message)

    def send(self, message: Message) -> bool:
        """Queues a message, within the rate limit. Returns whether there is any address."""
        now, sent_at = time.monotonic(), self._sent_at[message.event]
        if not message.is_final and len(sent_at) == _LIMIT and now - sent_at[0] < _LIMIT_SECONDS:
            self._omitted += 1
        else:
            sent_at.append(now)
            message.omitted, self._omitted = self._omitted, 0
            for outbox in self._outboxes:
                outbox.put(message)
        return bool(self._outboxes)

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
        self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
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


class AddressError(AutopilotError):
    """A `notify` address that cannot be used."""


class SendError(Exception):
    """A message was not delivered. With `transient`, another attempt may succeed."""

    def __init__(self, cause: str, transient: bool) -> None:
        super().__init__(cause)
        self.transient = transient


def _keep_addresses_out(record: logging.LogRecord) -> bool:
    """Drops what the HTTP libraries log while they handle one of our addresses."""
    ours = threading.current_thread().name == _THREAD_NAME
    return not ours and threading.get_ident() not in _checking


def make_sender(address: str) -> Sender:
    """Checks an address and imports what it needs. It makes no connection.

    Apprise sends to every address that it knows, which includes the webhooks that chat services
    hand out. Any other http(s) address gets autopilot's own JSON.
    """
    for name in _SENDERS_LOGGERS:
        logging.getLogger(name).addFilter(_keep_addresses_out)
    _checking.add(threading.get_ident())
    try:
        service = apprise_for(address)
        if service:
            return partial(_notify, service)
        if address.lower().startswith(("http://", "https://")) and not _CHAT.match(address):
            return _webhook(address)
    finally:
        _checking.discard(threading.get_ident())
    if service is None:
        raise AddressError("this address needs Apprise: pip install 'torch-autopilot[notify]'")
    raise AddressError("Apprise does not accept it; check its scheme and its tokens")


def _webhook(address: str) -> Sender:
    import requests

    try:
        requests.Request("POST", address).prepare()
    except ValueError:
        raise AddressError("it is not a valid http(s) URL") from None

    def send(message: Message) -> None:
        try:
            # A redirect would turn the POST into a GET, which succeeds and delivers nothing.
            with requests.post(
                address,
                json=message.as_json(address),
                timeout=_TIMEOUT_SECONDS,
                allow_redirects=False,
                stream=True,  # only the status is read
            ) as response:
                status = response.status_code
        except requests.RequestException as error:
            raise SendError(type(error).__name__, transient=True) from None
        if status >= 300:
            raise SendError(f"HTTP status {status}", status in (408, 429) or status >= 500)

    return send


def apprise_for(address: str) -> Any:
    """An Apprise with this address in it, an empty one if it refuses it, or None without it."""
    try:
        import apprise
    except ImportError:
        return None
    # Both settings keep it off its thread pool, which takes no work once Python is exiting.
    service = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
    service.add(address)
    return service


def _notify(service: Any, message: Message) -> None:
    kind = "failure" if message.event in ("gave_up", "crashed", "hang") else "warning"
    body = _MENTION.sub("@\N{ZERO WIDTH SPACE}", message.body)
    if not service.notify(body, message.title, notify_type=kind, body_format="text"):
        raise SendError("Apprise reported a failure", transient=True)


def _is_not_on_the_console(entry: logging.LogRecord) -> bool:
    return not hasattr(entry, "autopilot_record")


def log_record(record: Record, run: str) -> None:
    """Logs a record. Handlers get it as `autopilot_record`, and `run` as `autopilot_run`."""
    match record:
        case Decision():
            level = logging.INFO if is_informational(record) else logging.WARNING
            level = logging.ERROR if record.gave_up else level
            done = f"{'would have ' * record.dry_run}{wording.done(record)}"
            text = f"{record.detector}: {record.message}; {done}"
        case Outcome():
            level = logging.INFO
            text = f"decision {record.decision}: {record.verdict}: {record.message}"
        case Note():
            level = logging.WARNING if record.topic == "warning" else logging.INFO
            text = record.message
        case Start():
            level, text = logging.INFO, "resumed" if record.step else "started"
        case End():
            level = _END_LEVELS.get(record.status, logging.WARNING)
            text = f"{record.status}: {record.message}" if record.message else record.status
        case _:
            return
    if _logger.isEnabledFor(level):
        for handler in logging.getLogger().handlers:
            if getattr(handler, "stream", None) is sys.stderr:  # as after `logging.basicConfig`
                handler.addFilter(_is_not_on_the_console)
        extra = {"autopilot_run": run, "autopilot_record": record}
        _logger.log(level, "%s, step %d: %s", run, record.step, wording.clean(text), extra=extra)
