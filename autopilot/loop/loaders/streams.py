"""Reads a batch of an iterable data set, and opens the stream again where it has failed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from autopilot._torch import rng
from autopilot.loop.loaders.nan_samples import rows_not_finite
from autopilot.loop.loaders.reading import (
    Bookmark,
    Failure,
    Generators,
    Report,
    Request,
    Retries,
    fingerprint,
    have_moved,
    rewind,
    unpack_generators,
)

_MOST_IN_A_ROW = 100  # errors, after which an iterator is taken to be stuck
_ENDED_EARLY = "the stream has ended early"


class _EarlyEndError(EOFError):
    """A stream has ended, without an error, before a sample that it gave earlier."""


class StreamReader:
    """Takes the place of torch's fetcher for one pass. A sample's index is its position.

    A generator that has raised is finished. So a retry starts the stream again and reads up to the
    same place, provided that it begins with the same sample as before.
    """

    def __init__(self, fetcher: Any, position: int) -> None:
        self._fetcher, self._position = fetcher, position
        self._opening = rng.capture()
        self._first_sample: int | None = None  # its fingerprint
        self._repeats = True  # as far as is known
        self._lost = 0
        self._gaps = 0  # that the next good sample is to fill, so that the pass keeps its length
        self._stand_ins: list[tuple[int, Any]] = []

    def read(self, request: Request) -> tuple[Any, Report]:
        fetcher, draws = self._fetcher, request.draws
        if fetcher.ended:
            raise StopIteration
        size = len(request.asked) if fetcher.auto_collation else 1
        start, before, report = self._position, draws.save(), Report()
        rows, self._stand_ins = self._stand_ins[:size], self._stand_ins[size:]
        while len(rows) < size:
            failure = None
            try:
                sample = next(fetcher.dataset_iter)
            except StopIteration:
                fetcher.ended = fetcher.auto_collation
                break
            except Exception as error:
                failure = Failure.of("passing", [self._position], error)
            if failure:
                report.failures.append(failure)
                if not (found := self._recover(request, report, start, before)):
                    report.failures, report.hopeless, failure.kind = [failure], True, "unreadable"
                    return None, report
                (sample,) = found
            if not self._position:
                self._first_sample = fingerprint(sample)
            row, self._position = (self._position, sample), self._position + 1
            if request.known and self._is_known_nan(row, request):
                self._gaps += request.keeps_size
                continue
            rows.append(row)
            if self._gaps:
                rows += [row] * self._gaps
                rows, self._stand_ins, self._gaps = rows[:size], rows[size:], 0
        if not rows or (fetcher.drop_last and len(rows) < size):
            raise StopIteration
        if len(before) > 1 and not draws.saves_all:
            draws.compare(before)
        report.indices, samples = map(list, zip(*rows, strict=True))
        report.position, report.first_sample = self._position, self._first_sample
        return fetcher.collate_fn(samples if fetcher.auto_collation else samples[0]), report

    def take_over(self, request: Request, bookmark: Bookmark) -> tuple[Any, Report]:
        """A new worker's first read, which it begins by catching up with the old one."""
        stream, is_exact = self._fetcher.dataset_iter, bookmark.is_known
        self._position, self._first_sample = bookmark.position, bookmark.first_sample
        behind, failures = bookmark.position - (bookmark.restored_position or 0), []
        is_at_start = bookmark.restored_position is None
        try:
            if behind and is_at_start and self._first_sample is not None:
                behind -= 1
                self._repeats = is_exact = fingerprint(next(stream)) == self._first_sample
            # A stream that does not repeat may be live, and what is skipped there is lost.
            if self._repeats or request.keeps_size:
                _skip(stream, behind)
        except Exception as error:
            cause = EOFError(_ENDED_EARLY) if isinstance(error, StopIteration) else error
            # The place of a worker that never reported is reckoned in full batches.
            if bookmark.is_known or bookmark.generators or not isinstance(error, _EarlyEndError):
                failures.append(Failure.of("passing", [self._position], cause))
        if failures and not (is_at_start and self._catch_up_again(request)):
            failures[0].kind = "unreadable"
            return None, Report(failures, hopeless=True)
        if bookmark.generators:
            unpack_generators(bookmark.generators)
        batch, report = self.read(request)
        report.failures[:0] = failures
        report.randomness_lost = not is_exact and (not self._repeats or have_moved(self._opening))
        return batch, report

    def _catch_up_again(self, request: Request) -> bool:
        """Returns whether the stream could be opened again and read up to the same place."""

        def attempt() -> bool:
            rewind(self._opening)
            stream = self._fetcher.dataset_iter = iter(self._fetcher.dataset)
            if fingerprint(next(stream)) != self._first_sample:
                return False
            _skip(stream, self._position - 1)
            return True

        with contextlib.suppress(Exception):
            return self._first_sample is not None and Retries(request.patience).run(attempt, 0)
        return False

    def _recover(
        self, request: Request, report: Report, start: int, before: Generators
    ) -> list[Any]:
        """The sample that has failed, or else the next good one, in a list. Empty for neither."""
        if not request.patience.mends:
            return []
        fetcher, failure = self._fetcher, report.failures[-1]
        failed, found = fetcher.dataset_iter, []
        # The stream shows its place by a count of the samples, with or without those that failed.
        places = range(self._position - self._lost, self._position + 2)
        counts = {name: n for name, n in _numbers_of(fetcher.dataset).items() if n in places}
        if self._repeats or counts:
            at_batch_start = rng.capture() | before
            with contextlib.suppress(Exception):
                found = Retries(request.patience).run(
                    lambda: self._read_again(start, at_batch_start), self._lost
                )
            if found and self._repeats:
                return found
            rewind(at_batch_start)
        self._leave_out(failure, request)
        now = _numbers_of(fetcher.dataset)
        moves = [now.get(name, 0) - count for name, count in counts.items()]
        if fetcher.dataset_iter is failed and min(moves, default=0) < 0:  # it has started over
            return []
        has_counted_on = any(moves) and min(moves) >= 0
        if found and (has_counted_on or fetcher.dataset_iter is failed):
            return found
        fetcher.dataset_iter = failed
        for _ in range(_MOST_IN_A_ROW):
            try:
                return [next(failed)]
            except StopIteration:
                break
            except Exception as error:
                report.failures.append(Failure.of("passing", [self._position], error))
                self._leave_out(report.failures[-1], request)
        return []

    def _read_again(self, start: int, at_batch_start: Generators) -> list[Any]:
        """Returns the first sample instead if it is another, and then clears `_repeats`."""
        rewind(self._opening)
        stream = self._fetcher.dataset_iter = iter(self._fetcher.dataset)
        done = 0
        if self._first_sample is not None:
            first, done = next(stream), 1
            if fingerprint(first) != self._first_sample:
                self._repeats = False
                return [first]
        if start:
            _skip(stream, start - done)
            rewind(at_batch_start)
        _skip(stream, self._position - max(start, done))
        try:
            return [next(stream)]
        except StopIteration:
            raise EOFError(_ENDED_EARLY) from None

    def _leave_out(self, failure: Failure, request: Request) -> None:
        failure.kind = "unreadable"
        self._position += 1
        self._lost += 1
        self._gaps += request.keeps_size

    def _is_known_nan(self, row: tuple[int, Any], request: Request) -> bool:
        position, sample = row
        known = request.known.get(position) == "not_finite"
        return known and bool(rows_not_finite(sample, 1, is_batched=False))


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


def _skip(stream: Any, count: int) -> None:
    """Passes over samples that were read before. Raises unless it gets the last of them."""
    failed: Exception | None = None
    for _ in range(count):
        try:
            next(stream)
            failed = None
        except StopIteration:
            raise failed or _EarlyEndError(_ENDED_EARLY) from None
        except Exception as error:  # as at a sample that was left out
            failed = error
    if failed:
        raise failed
