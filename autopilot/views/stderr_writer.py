"""Writes to stderr, whatever it is: a terminal, a notebook, a log file, or shared with tqdm."""

import io
import os
import sys
import textwrap
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal, TextIO

from autopilot.views.wording import encodable

Tone = Literal["plain", "good", "warn", "bad"]

_PREFIX = "autopilot:"
_COLOURS = {"plain": "36", "good": "32", "warn": "1;33", "bad": "1;31"}
_ERASE = "\x1b[K"  # from the cursor to the end of the line
_NOTEBOOK_WIDTH = 110
_LOCK_SECONDS = 2.0  # a watchdog must not wait for a thread that hangs while writing


class StderrWriter:
    """Prints messages, and below them one status line that is redrawn in place. Never raises."""

    def __init__(self, plain: bool = False, run_name: Callable[[], str] = str) -> None:
        """`run_name()`, unless empty, ends each line of a log, or each heading on a terminal."""
        self._run_name = run_name
        self._plain = plain
        self._shown = 0  # the length of the status line on screen
        self._lock = threading.RLock()

    def redraw_interval(self) -> float | None:
        """Seconds between redraws of the status line, or None where there can be none."""
        if self._plain or _active_tqdm():
            return None
        return 0.5 if _is_notebook(sys.stderr) else 0.1 if _is_terminal(sys.stderr) else None

    def width(self) -> int:
        try:
            return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        except (OSError, ValueError, AttributeError):
            return _NOTEBOOK_WIDTH

    def say(self, head: str, rows: Sequence[tuple[str, str]] = (), tone: Tone = "plain") -> None:
        """Prints a message and its labelled details. Lines wrap only on a terminal, for grep."""
        terminal = not self._plain and _is_terminal(sys.stderr)
        column = max((len(label) + 2 for label, _ in rows if label), default=0)
        parts = [(f"{_PREFIX} ", head, 2)]
        parts += [(f"  {label:{column}}", text, column + 2) for label, text in rows]
        lines: list[str] = []
        name = self._run_name()
        for lead, words, indent in parts:
            text = f"{words}  [{name}]" if name and not (terminal and lines) else words
            if terminal:
                lines += textwrap.wrap(
                    lead + text,
                    max(self.width(), indent + 20),
                    subsequent_indent=" " * indent,
                    break_long_words=False,
                    break_on_hyphens=False,
                )
            else:
                lines.append(lead + text)
        message = "\n".join(lines) + "\n"
        if terminal and not os.environ.get("NO_COLOR"):
            message = f"\x1b[{_COLOURS[tone]}m{_PREFIX}\x1b[0m{message[len(_PREFIX) :]}"
        if terminal and os.name == "posix" and not (self._shown or _active_tqdm()):
            # A line of spaces wraps only after another's text, such as a library's own bar.
            message = f"{' ' * (self.width() + 1)}\r{_ERASE}{message}"
        self._write(message)

    def status(self, line: str) -> None:
        self._write("", line[: self.width()])

    def clear(self) -> None:
        if self._shown:
            self._write("")

    def _write(self, message: str, status: str = "") -> None:
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return
        try:
            stream, shown = sys.stderr, self._shown
            self._shown = len(status)
            terminal = _is_terminal(stream)
            if shown or status:
                blank = _ERASE if terminal else " " * (shown - len(status))
                message = f"\r{status}{blank}" if status else f"\r{blank}\r{message}"
            message = encodable(message, getattr(stream, "encoding", None) or "utf-8")
            if not status and (tqdm := _active_tqdm()):
                tqdm.write(message, file=stream, end="")
            else:
                stream.write(message)
            stream.flush()
            if status and terminal:
                _let_next_print_overwrite(stream, self.width() + 1 - len(status))
        except Exception:  # a closed, broken or missing stderr must not end training
            _drop_unwritten(sys.stderr)
        finally:
            self._lock.release()


def _drop_unwritten(stream: TextIO) -> None:
    """Empties the buffer of a stream that cannot be written, by flushing it to the null device.

    Python flushes stderr again at exit, and if that fails it changes the exit status to 120.
    """
    with suppress(Exception), ExitStack() as undo:
        descriptor = stream.fileno()
        try:
            original = os.dup(descriptor)
        except OSError:  # it was closed, and is closed again afterwards
            original = None
        null = os.open(os.devnull, os.O_WRONLY)
        if null != descriptor:
            undo.callback(os.close, null)
            os.dup2(null, descriptor)
        if original is None:
            undo.callback(os.close, descriptor)
        else:
            undo.callback(os.close, original)
            undo.callback(os.dup2, original, descriptor)
        stream.flush()


def _let_next_print_overwrite(stream: TextIO, room: int) -> None:
    """Makes whatever is printed next replace the status line instead of running on from it.

    The cursor goes back to the margin, and an erase code is left unflushed in the buffer of each
    stream on the terminal, so that it arrives just ahead of that stream's next text. Unbuffered
    streams (`python -u`) cannot hold it: there the line is filled, and the next text wraps.
    """
    buffers = [getattr(one, "buffer", None) for one in (sys.stdout, stream) if _is_terminal(one)]
    holding = [buffer for buffer in buffers if isinstance(buffer, io.BufferedWriter)]
    if len(holding) == len(buffers):
        stream.write("\r")
        stream.flush()
        for buffer in holding:
            buffer.write(_ERASE.encode())
    elif os.name == "posix":  # these terminals wrap only when more text comes
        stream.write(" " * room)
        stream.flush()


def _is_terminal(stream: TextIO) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return stream.isatty() and os.environ.get("TERM") != "dumb" and not _is_notebook(stream)
    return False


def _is_notebook(stream: TextIO) -> bool:
    return type(stream).__module__.startswith("ipykernel")


def _active_tqdm() -> Any:
    """The tqdm class while one of its bars is open, else None."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return tqdm if getattr(tqdm, "_instances", None) else None
