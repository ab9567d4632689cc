"""Sends one message to one address: a JSON POST for http(s), and Apprise for any other scheme.

An address is a secret, so no error from here quotes it, or anything that a library said about it.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from autopilot.core.errors import AutopilotError
from autopilot.notifications.messages import Message

THREAD_NAME = "autopilot-notify"
_TIMEOUT_SECONDS = 10.0
# These log the URL of each request at the DEBUG level, and some at WARNING.
_LOGGERS = ("apprise", "urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry")

Sender = Callable[[Message], None]


class AddressError(AutopilotError):
    """A `notify` address that cannot be used."""


class SendError(Exception):
    """A message was not delivered. With `transient`, another attempt may succeed."""

    def __init__(self, cause: str, transient: bool) -> None:
        super().__init__(cause)
        self.transient = transient


class _KeepAddressesOut(logging.Filter):
    """Drops what the HTTP libraries log while they handle one of our addresses."""

    def __init__(self) -> None:
        super().__init__()
        self.checking: set[int] = set()  # threads that are handing an address to Apprise

    def filter(self, record: logging.LogRecord) -> bool:
        ours = threading.current_thread().name == THREAD_NAME
        return not ours and threading.get_ident() not in self.checking


_log_filter = _KeepAddressesOut()


def make_sender(address: str) -> Sender:
    """Checks an address and imports what it needs. It makes no connection."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_log_filter)
    _log_filter.checking.add(threading.get_ident())
    try:
        is_webhook = address.lower().startswith(("http://", "https://"))
        return _webhook(address) if is_webhook else _apprise(address)
    finally:
        _log_filter.checking.discard(threading.get_ident())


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
                json=message.as_json(),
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


def _apprise(address: str) -> Sender:
    try:
        import apprise
    except ImportError:
        raise AddressError(
            "an address that is not http(s) needs Apprise: pip install 'torch-autopilot[notify]'"
        ) from None
    # Both settings keep it off its thread pool, which takes no work once Python is exiting.
    service = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
    if not service.add(address):
        raise AddressError("Apprise does not accept it; check its scheme and its tokens")
    return partial(_notify, service)


def _notify(service: Any, message: Message) -> None:
    kind = "failure" if message.event in ("gave_up", "crashed", "hang") else "warning"
    if not service.notify(message.body, message.title, notify_type=kind, body_format="text"):
        raise SendError("Apprise reported a failure", transient=True)
