"""What the readers of a batch share. They run where the data set is read, so also in workers."""

import contextlib
import io
import operator
import os
import pickle
import time
import traceback
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

import tenacity
import torch
from tenacity import retry_if_exception_type, retry_if_not_exception_type

from autopilot.loop.loaders.generators import Generators
from autopilot.records import DataFault

Key = int | str  # a sample's index, or its position in a stream
Result = TypeVar("Result")

_FIRST_WAIT = 0.1  # seconds; it doubles with each attempt
_LONGEST_WAIT = 5.0


class Patience(NamedTuple):
    """How hard a failed read is tried again."""

    mends: bool  # if not, the first error stands
    retries: int
    seconds: float  # for one batch in all


@dataclass(slots=True)
class Failure:
    """A read that has failed, for a while or for good."""

    kind: DataFault
    indices: list[Key]
    words: str
    error: Any  # the exception; from a worker, its `WorkerError`

    @classmethod
    def of(cls, kind: DataFault, indices: list[Any], error: Exception) -> "Failure":
        words = f"{type(error).__name__}: {error}"
        if (file := _file_behind(error)) and file not in words:
            words += f", in {file}"
        return cls(kind, list(map(key_of, indices)), words, error)


def _file_behind(error: Exception) -> str | None:
    """The file in the hands of the innermost call that has any, if that is only one.

    A decoder's error rarely names its file, and an index does not tell the user which it is.
    """
    with contextlib.suppress(Exception):  # the variables may be of any kind
        for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
            if frame.f_globals.get("__package__") == __package__:
                break
            attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
            held = [*frame.f_locals.values(), attributes.get("filename")]  # as PIL keeps it
            paths = [one for one in held if isinstance(one, str | PurePath)]
            held += attributes.values()
            paths += [one.name for one in held if isinstance(one, io.BufferedReader)]
            if files := set(filter(os.path.isfile, map(str, paths))):
                return files.pop() if len(files) == 1 else None
    return None


@dataclass(slots=True)
class Report:
    """How the read of a batch went, where there is more to say than the batch itself."""

    failures: list[Failure] = field(default_factory=list)
    hopeless: bool = False  # there is no batch, because of the last failure
    indices: list[Any] | None = None  # of the batch's rows, unless they are those asked for
    worker: int | None = None
    generators: Generators | None = None  # the worker's, if this read has changed them
    position: int = 0  # samples that the stream has given in this pass
    first_sample: int | None = None  # its fingerprint
    randomness_lost: bool = False  # a new worker could not go on exactly as the old one would have

    @classmethod
    def without_batch(cls, failure: Failure) -> "Report":
        failure.kind = "unreadable"
        return cls([failure], hopeless=True)


@dataclass(slots=True)
class Bookmark:
    """Where a worker stood at its latest reply, for the one that may have to take its place."""

    generators: Generators | None = None  # None if it has read nothing
    at_start_of_pass: Generators | None = None
    is_known: bool = True  # false if it began before autopilot did, and has not reported since
    epoch: int = -1  # of the pass that a new worker is to catch up with
    position: int = 0  # these four are a stream's
    first_sample: int | None = None
    lost: set[int] = field(default_factory=set)
    restored_position: int | None = None  # to which torchdata brings the stream by itself

    def follow(self, report: Report, has_state: bool) -> None:
        """Takes in a reply. `has_state` says that torchdata has got the worker's state with it."""
        self.generators = report.generators or self.generators
        self.position, self.first_sample = report.position, report.first_sample
        self.is_known, self.epoch = True, -1
        if has_state:
            self.restored_position = report.position
        for failure in report.failures:
            if report.position and failure.kind == "unreadable":
                self.lost.update(map(int, failure.indices))


class Request(NamedTuple):
    """One batch to be read."""

    asked: Any  # the index or the indices, as the sampler gave it
    patience: Patience
    keeps_size: bool  # another sample stands in for one that is left out
    known: Mapping[Key, DataFault]  # the samples that have been left out before
    epoch: int = 0
    reads_before: int = 0  # by the same reader in this pass, had it been there from the start
    trail: str | None = None  # a file in which to name each sample before it is read


class Retries:
    """Tries reads again, with growing waits, within the time that one batch may take."""

    def __init__(self, patience: Patience) -> None:
        self._retries = patience.retries
        self._deadline = time.monotonic() + patience.seconds

    def run(
        self, read: Callable[[], Result], hurry: int, persists: Callable[[], bool] = lambda: False
    ) -> Result:
        """Calls `read`, which has failed once already, until it works. Raises its last error.

        `hurry` shortens the waits: the more samples were lost for good, the less a wait promises.
        Past the last retry it goes on for as long as `persists()`.
        """
        if not self._retries:
            raise RuntimeError("no retry is allowed")
        backoff = tenacity.wait_exponential(2 * _FIRST_WAIT / (1 + hurry), max=_LONGEST_WAIT)

        def is_spent(state: tenacity.RetryCallState) -> bool:
            return not self._time_left() or (
                state.attempt_number >= self._retries and not persists()
            )

        time.sleep(min(_FIRST_WAIT / (1 + hurry), self._time_left()))
        return tenacity.Retrying(
            retry=retry_if_exception_type(Exception) & retry_if_not_exception_type(StopIteration),
            wait=lambda state: min(backoff(state), self._time_left()),
            stop=is_spent,
            reraise=True,
        )(read)

    def _time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)


def key_of(index: Any) -> Key:
    try:
        return operator.index(index)
    except TypeError:
        return str(index)[:200]


class _ByValue(pickle.Pickler):
    """Pickles a tensor as its bytes, since torch's own pickles hold its address."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
            return bytes, (flat.numpy().tobytes(),)
        return NotImplemented


def fingerprint(value: Any) -> int | None:
    """A number that is equal for equal samples or batches. None if it cannot be taken."""
    pickler = _ByValue(file := io.BytesIO())
    pickler.fast = True  # so that it does not matter which equal objects are the same
    try:
        pickler.dump(value)
    except Exception:
        return None
    return zlib.crc32(file.getbuffer())
