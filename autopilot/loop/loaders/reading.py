"""What the readers of a batch share. They run where the data set is read, so also in workers."""

import io
import operator
import pickle
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import tenacity
import torch

from autopilot._torch import rng
from autopilot.records import DataFault

Key = int | str  # a sample's index, or its position in a stream
Generators = dict[str, Any]  # as `rng.capture` returns them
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
        return cls(kind, list(map(key_of, indices)), f"{type(error).__name__}: {error}", error)


@dataclass(slots=True)
class Report:
    """How the read of a batch went, where there is more to say than the batch itself."""

    failures: list[Failure] = field(default_factory=list)
    hopeless: bool = False  # there is no batch, because of the last failure
    indices: list[Any] | None = None  # of the batch's rows, unless they are those asked for
    worker: int | None = None
    generators: bytes | None = None  # the worker's, pickled, if this read has changed them
    position: int = 0  # samples that the stream has given in this pass
    first_sample: int | None = None  # its fingerprint
    randomness_lost: bool = False  # a new worker could not go on exactly as the old one would have


class Bookmark(NamedTuple):
    """Where a lost worker stood, for the one that takes its place."""

    epoch: int
    generators: bytes | None  # None if it had read nothing
    is_known: bool  # false if it began before autopilot did, and had not reported since
    position: int
    first_sample: int | None
    restored_position: int | None  # to which torchdata brings the stream by itself


class Draws:
    """Saves the global generators before a read, so that a retry can draw the same numbers.

    Saving those of Python and NumPy takes 50 µs, so they are left out while the data set has not
    been seen to use them. That is checked at reads 1, 2, 4, 8 and so on.
    """

    def __init__(self, saves_all: bool) -> None:
        self.saves_all = saves_all
        self._reads = 0

    def save(self) -> Generators:
        self._reads += 1
        if self.saves_all or not self._reads & (self._reads - 1):
            return rng.capture()
        return {"torch": torch.get_rng_state()}

    def compare(self, before: Generators) -> None:
        """After a read for which all were saved."""
        self.saves_all = have_moved({key: before[key] for key in ("python", "numpy")})


class Request(NamedTuple):
    """One batch to be read."""

    asked: Any  # the index or the indices, as the sampler gave it
    patience: Patience
    draws: Draws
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
        self, read: Callable[[], Result], hurry: int, persists: Callable[[], bool] = bool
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
            retry=tenacity.retry_if_exception(_is_failure),
            wait=lambda state: min(backoff(state), self._time_left()),
            stop=is_spent,
            reraise=True,
        )(read)

    def _time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)


def _is_failure(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, StopIteration)


def key_of(index: Any) -> Key:
    try:
        return operator.index(index)
    except TypeError:
        return str(index)[:200]


def have_moved(before: Generators) -> bool:
    now = rng.capture()
    return any(fingerprint(now[key]) != fingerprint(state) for key, state in before.items())


def rewind(state: Generators) -> None:
    """Sets the generators back, but for those that another thread may be using."""
    shared = set() if torch.utils.data.get_worker_info() else rng.shared_with_threads()
    rng.restore({key: value for key, value in state.items() if key not in shared})


def pack_generators() -> bytes:
    """Equal states give equal bytes, which they would not with torch's as a tensor."""
    state = rng.capture()
    return pickle.dumps(state | {"torch": state["torch"].numpy()})


def unpack_generators(packed: bytes) -> None:
    state = pickle.loads(packed)
    rng.restore(state | {"torch": torch.from_numpy(state["torch"])})


class _ByValue(pickle.Pickler):
    """torch's own pickles hold each tensor's address."""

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
