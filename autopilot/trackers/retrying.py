"""Repeats a tracker request while its failure is transient, and words failures for the user."""

import threading
import time
from collections.abc import Callable
from typing import Any

import tenacity

from autopilot.core.redact import redact
from autopilot.reports import wording
from autopilot.trackers.sink import T

_BACKOFF_SECONDS = 0.25
_ATTEMPTS_AT_CLOSE = 5


class Retrier:
    """Retries without limit while the run goes on, and a few times once `closing` is set.

    `before_attempt` may raise to end the attempts. `on_failure` gets the error and the number of
    the attempt, before each wait.
    """

    def __init__(
        self,
        is_transient: Callable[[BaseException], bool],
        closing: threading.Event,
        before_attempt: Callable[[], None],
        on_failure: Callable[[BaseException | None, int], None],
    ) -> None:
        self._is_transient = is_transient
        self._closing = closing
        self._before_attempt = before_attempt
        self._on_failure = on_failure

    def __call__(self, request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        attempts_at_close = 0

        def stop(_: tenacity.RetryCallState) -> bool:
            nonlocal attempts_at_close
            attempts_at_close += self._closing.is_set()
            return attempts_at_close >= _ATTEMPTS_AT_CLOSE

        def failed(state: tenacity.RetryCallState) -> None:
            assert state.outcome is not None
            self._on_failure(state.outcome.exception(), state.attempt_number)

        def sleep(seconds: float) -> None:
            if self._closing.is_set():
                time.sleep(_BACKOFF_SECONDS * 2 ** (attempts_at_close - 1))
            else:
                self._closing.wait(seconds)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_transient),
            # No jitter: tenacity draws it from the global generator.
            wait=tenacity.wait_exponential(_BACKOFF_SECONDS, max=15),
            stop=stop,
            sleep=sleep,
            before=lambda _: self._before_attempt(),
            before_sleep=failed,
            reraise=True,
        )
        return retrying(request, *args, **kwargs)


def once(request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Stands in for a `Retrier` where the next round will try again anyway."""
    return request(*args, **kwargs)


def error_text(error: BaseException | None) -> str:
    """One short line without credentials. A network error is named by its root cause."""
    cause = error
    while cause is not None:
        if isinstance(cause, ConnectionError | TimeoutError):
            return redact(cause.strerror or str(cause)) or type(cause).__name__
        cause = cause.__cause__ or cause.__context__
    return wording.shorten(" ".join(str(error).split()).rstrip("."), 300) or type(error).__name__
