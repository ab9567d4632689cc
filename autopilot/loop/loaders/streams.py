"""Reads a batch of an iterable data set, and opens the stream again where it has failed."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from autopilot.loop.loaders.generators import Generators, capture, rewind
from autopilot.loop.loaders.non_finite import fields_not_finite
from autopilot.loop.loaders.reading import Bookmark, Failure, Report, Request, Retries, fingerprint

_MOST_IN_A_ROW = 100  # errors, after which an iterator is taken to be stuck


class _EarlyEndError(EOFError):
    """A stream has ended, without an error, before a sample that it gave earlier."""


class StreamReader:
    """Takes the place of torch's fetcher for one pass. A sample's index is its position.

    A generator that has raised is finished. So a retry starts the stream again and reads up to the
    same place, provided that its first sample and its latest are the same as before.
    """

    def __init__(self, fetcher: Any, position: int) -> None:
        self._fetcher, self._position = fetcher, position
        self._opening = capture()
        self._batch_starts: deque[tuple[int, Generators]] = deque(maxlen=2)
        self._first_sample: int | None = None  # its fingerprint
        self._latest: tuple[int, Any] | None = None  # the position and the sample
        self._repeats = True  # as far as is known
        self._is_astray = False  # a retry has passed over samples that may have been new
        self._lost: set[int] = set()  # the positions that could not be read
        self._gaps = 0  # that the next good sample is to fill, so that the pass keeps its length
        self._ahead: list[tuple[int, Any]] = []  # rows for the next batch

    def read(self, request: Request) -> tuple[Any, Report]:
        fetcher, report = self._fetcher, Report()
        if fetcher.ended:
            raise StopIteration
        size = len(request.asked) if fetcher.auto_collation else 1
        self._batch_starts.append((self._position, capture()))
        rows, self._ahead = self._ahead[:size], self._ahead[size:]
        while len(rows) < size:
            failure = None
            try:
                sample = next(fetcher.dataset_iter)
            except StopIteration:
                fetcher.ended = fetcher.auto_collation
                break
            except Exception as error:
                failure = Failure.of("passing", [self._position], error)
            if failure:  # out here, so that the retries' errors are not chained to it
                report.failures.append(failure)
                if not (found := self._recover(request, report)):
                    return None, Report.without_batch(failure)
                (sample,) = found
            if self._position == len(self._lost):
                self._first_sample = fingerprint(sample)
            row = self._latest = self._position, sample
            self._position += 1
            if request.known and _is_known_nan(row, request):
                self._gaps += request.keeps_size
                continue
            rows.append(row)
            if self._gaps:
                rows += [row] * self._gaps
                rows, self._ahead, self._gaps = rows[:size], rows[size:], 0
        if not rows or (fetcher.drop_last and len(rows) < size):
            raise StopIteration
        report.indices, samples = map(list, zip(*rows, strict=True))
        report.position, report.first_sample = self._position, self._first_sample
        return fetcher.collate_fn(samples if fetcher.auto_collation else samples[0]), report

    def take_over(self, request: Request, old: Bookmark) -> tuple[Any, Report]:
        """A new worker's first read, which it begins by catching up with the old one."""
        self._position, self._first_sample, self._lost = old.position, old.first_sample, old.lost
        failures, others = [], []
        try:
            others = self._replay(old.restored_position or 0, {})
        except Exception as error:
            # The place of a worker that never reported is reckoned in full batches.
            if old.is_known or old.generators or not isinstance(error, _EarlyEndError):
                failures.append(Failure.of("passing", [self._position], error))
        if failures and not self._catch_up_again(request, old):
            return None, Report.without_batch(failures[0])
        if others and request.keeps_size:  # the pass must be as long as on the other ranks
            with contextlib.suppress(Exception):
                self._replay(1, {})
        elif others:  # the stream may be live, so nothing of it is passed over
            self._ahead = [(self._position, others[0])]
            self._position += 1
        if old.generators:
            rewind(old.generators)
        batch, report = self.read(request)
        report.failures[:0] = failures
        is_guessed = not old.is_known and capture() != self._opening
        report.randomness_lost = is_guessed or not self._repeats
        return batch, report

    def _catch_up_again(self, request: Request, old: Bookmark) -> bool:
        """Returns whether the stream could be opened again and read up to the same place."""
        if old.restored_position is None and self._first_sample is not None:
            with contextlib.suppress(Exception):
                return not Retries(request.patience).run(lambda: self._start_again({}), hurry=0)
        return False

    def _recover(self, request: Request, report: Report) -> list[Any]:
        """The sample that has failed, or else the next good one, in a list. Empty for neither."""
        if not request.patience.mends:
            return []
        fetcher, at_failure = self._fetcher, capture()
        failed, found = fetcher.dataset_iter, []
        # A stream may show its place by a count of the samples, with or without those that failed.
        places = range(self._position - len(self._lost), self._position + 2)
        counts = {name: n for name, n in _numbers_of(fetcher.dataset).items() if n in places}

        def read_again() -> list[Any]:
            others = self._start_again(counts)
            return others if others or self._is_astray else [_next(fetcher.dataset_iter)]

        if self._repeats or counts:
            with contextlib.suppress(Exception):
                found = Retries(request.patience).run(read_again, len(self._lost))
            if self._is_astray or (found and self._repeats):
                return [] if self._is_astray else found
            rewind(at_failure)
        moved, is_same_iterator = self._counted_on(counts), fetcher.dataset_iter is failed
        if is_same_iterator and moved < 0:  # it has started over, and its place is gone
            return []
        self._leave_out(report.failures[-1], request)
        if found and (moved > 0 or is_same_iterator):  # it keeps its place by itself
            for _ in range(moved - 1):  # each retry that failed has cost one more sample
                report.failures.append(self._next_failure(report.failures[-1].error, request))
            return found
        fetcher.dataset_iter = failed
        for _ in range(_MOST_IN_A_ROW):
            try:
                return [next(failed)]
            except StopIteration:
                break
            except Exception as error:
                report.failures.append(self._next_failure(error, request))
        return []

    def _start_again(self, counts: dict[Any, int]) -> list[Any]:
        rewind(self._opening)
        self._fetcher.dataset_iter = iter(self._fetcher.dataset)
        return self._replay(0, counts)

    def _replay(self, begin: int, counts: dict[Any, int]) -> list[Any]:
        """Passes over the samples that were given before, with the same draws as then.

        A stream that begins with another sample is left at that, which is returned in a list.
        """
        stream, starts = self._fetcher.dataset_iter, dict(self._batch_starts)
        is_first, (last, last_sample) = not begin, self._latest or (-1, None)
        for position in range(begin, self._position):
            if position in starts:
                rewind(starts[position])
            if position in self._lost:
                with contextlib.suppress(Exception):
                    next(stream)
                continue
            sample = _next(stream)
            if is_first and not self._is_first_sample(sample, counts):
                self._repeats = False
                return [sample]
            is_first, self._is_astray = False, position < last
            if position == last and not _are_equal(sample, last_sample):
                self._is_astray = True
                break
        if self._position in starts:
            rewind(starts[self._position])
        return []

    def _is_first_sample(self, sample: Any, counts: dict[Any, int]) -> bool:
        if self._first_sample is None:  # it was read before autopilot began
            return self._repeats and self._counted_on(counts) <= 0
        return self._repeats and fingerprint(sample) == self._first_sample

    def _counted_on(self, counts: dict[Any, int]) -> int:
        """By how many samples the stream's counts have risen. Negative if any has fallen."""
        now = _numbers_of(self._fetcher.dataset)
        moves = (now.get(name, 0) - count for name, count in counts.items())
        return min(filter(None, moves), default=0)

    def _next_failure(self, error: Exception, request: Request) -> Failure:
        self._leave_out(failure := Failure.of("unreadable", [self._position], error), request)
        return failure

    def _leave_out(self, failure: Failure, request: Request) -> None:
        failure.kind = "unreadable"
        self._lost.add(self._position)
        self._position += 1
        self._gaps += request.keeps_size


def _next(stream: Iterator[Any]) -> Any:
    try:
        return next(stream)
    except StopIteration:
        raise _EarlyEndError("the stream has ended early") from None


def _are_equal(sample: Any, other: Any) -> bool:
    return (mark := fingerprint(sample)) is not None and mark == fingerprint(other)


def _is_known_nan(row: tuple[int, Any], request: Request) -> bool:
    position, sample = row
    return position in request.known and bool(fields_not_finite(sample, 1, is_batched=False))


def _numbers_of(dataset: Any) -> dict[Any, int]:
    """The integers in a stream's state, or in its attributes if it is its own iterator."""
    with contextlib.suppress(Exception):
        state = vars(dataset) if isinstance(dataset, Iterator) else dataset.state_dict()
        return dict(_integers_in(state, ()))
    return {}


def _integers_in(state: Mapping[Any, Any], path: tuple[Any, ...]) -> Iterator[tuple[Any, int]]:
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _integers_in(value, (*path, key))
        elif type(value) is int:
            yield (*path, key), value
