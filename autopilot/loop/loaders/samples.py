"""Reads a batch of a map-style data set, and mends it where a sample cannot be read."""

import contextlib
import pickle
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from autopilot.loop.loaders.generators import Generators, capture, rewind
from autopilot.loop.loaders.non_finite import fields_not_finite
from autopilot.loop.loaders.reading import (
    Bookmark,
    Failure,
    Key,
    Report,
    Request,
    Retries,
    fingerprint,
    key_of,
)

_FEWEST_ROWS = 2  # BatchNorm refuses a batch of one
_MOST_MISFITS = 0.25  # of a batch; if more cannot be collated, the script is at fault


class SampleReader:
    """Takes the place of torch's fetcher for one pass. A healthy read makes the same calls."""

    def __init__(self, fetcher: Any) -> None:
        self.dataset, self._collate = fetcher.dataset, fetcher.collate_fn
        self.is_batched = fetcher.auto_collation
        self.reads_whole = self.is_batched and _reads_whole_batches(self.dataset)
        self.last_good: list[Any] = []  # the indices of the latest batch
        self.lost = 0  # samples that could not be read

    def read(self, request: Request) -> tuple[Any, Report | None]:
        indices = request.asked if self.is_batched else [request.asked]
        if type(indices) is not list and not self.reads_whole:
            indices = list(indices)
        before, samples = capture(), []
        if request.trail or (request.known and "kills_worker" in request.known.values()):
            return _Repair(self, request, indices, before).read_with_care()
        try:
            if self.reads_whole:
                batch = self.read_plainly(indices)
            else:
                dataset = self.dataset
                for index in indices:
                    samples.append(dataset[index])
                batch = self.collate(samples)
        except StopIteration:
            raise
        except Exception as error:
            failure = error  # the retries' errors are not to be chained to it
        else:
            if request.known:
                return _Repair(self, request, indices, before).without_harmful(batch, Report())
            self.last_good = indices
            return batch, None
        return _Repair(self, request, indices, before).after(failure, samples)

    def collate(self, samples: list[Any]) -> Any:
        return self._collate(samples if self.is_batched else samples[0])

    def read_plainly(self, indices: list[Any]) -> Any:
        if self.reads_whole:
            return self._collate(self.dataset.__getitems__(indices))
        return self.collate([self.dataset[index] for index in indices])

    def take_over(self, request: Request, bookmark: Bookmark) -> tuple[Any, Report]:
        """A new worker's first read, which also shows if it lacks some of the old one's state.

        A batch that differs when it is read twice has drawn from a generator of its own.
        """
        if bookmark.generators:
            rewind(bookmark.generators)
        before = capture()
        batch, report = self.read(request)
        report = report or Report()
        report.randomness_lost = not bookmark.is_known and capture() != before
        after = capture()
        with contextlib.suppress(Exception):
            twice = set()
            for _ in range(2):
                rewind(before)
                twice.add(fingerprint(self.read_plainly(self.last_good)))
            report.randomness_lost |= len(twice) > 1
        rewind(after)
        return batch, report


class _Repair:
    """The read of one batch that has a bad sample in it."""

    def __init__(
        self, reader: SampleReader, request: Request, indices: Any, before: Generators
    ) -> None:
        self._reader, self._request, self._before = reader, request, before
        self._asked = list(indices)
        self._retries = Retries(request.patience)
        self._failures: dict[Key, Failure] = {}  # of single samples
        self._passed: list[Failure] = []  # of the whole batch
        self._has_retried_batch = False
        self._bad: set[Key] = set()
        self._rows = self._asked  # of the batch that was read last

    def after(self, error: Exception, samples: list[Any]) -> tuple[Any, Report]:
        """Goes on after the first error, before which `samples` had been read."""
        by_sample = not self._reader.reads_whole and len(samples) < len(self._asked)
        culprits = [self._asked[len(samples)]] if by_sample else self._asked
        failure = Failure.of("passing", culprits, error)
        if not self._request.patience.mends:
            return None, Report.without_batch(failure)
        if not by_sample:
            return self._retry_batch(failure)
        self._failures[failure.indices[0]] = failure
        # Reading them again would advance any generator that the data set has of its own.
        return self._build(samples if capture() == self._before else [])

    def read_with_care(self) -> tuple[Any, Report]:
        """Reads a batch on which a worker has died, without the samples known to be bad."""
        known = self._request.known
        self._bad.update(key for key in known if known[key] != "unreadable")
        return self._build([])

    def without_harmful(self, batch: Any, report: Report) -> tuple[Any, Report]:
        """Drops the samples that have caused a NaN, unless they have been put right since.

        The generators end as the whole batch left them, so later batches do not depend on it.
        """
        known, keys = self._request.known, list(map(key_of, self._rows))
        harmful = {key for key in keys if known.get(key) == "causes_nan"}
        if "not_finite" in known.values():
            for rows in fields_not_finite(batch, len(keys), self._reader.is_batched).values():
                harmful.update(keys[row] for row in rows if known.get(keys[row]) == "not_finite")
        if harmful <= self._bad:
            return batch, report
        self._bad |= harmful
        after = capture()
        mended, mending = self._build([])
        rewind(after)
        return (batch, report) if mending.hopeless else (mended, mending)

    def _build(self, samples: list[Any]) -> tuple[Any, Report]:
        try:
            return self._finish(self._read_batch(samples))
        except _NoBatch as cause:
            return None, Report.without_batch(cause.failure)
        except StopIteration:
            raise
        except Exception as error:
            failure = Failure.of("passing", self._asked, error)
        return self._retry_batch(failure)

    def _retry_batch(self, failure: Failure) -> tuple[Any, Report]:
        """For an error of `__getitems__` or of the collate function, which names no sample."""
        reader, known = self._reader, self._request.known
        if self._has_retried_batch:
            return None, Report.without_batch(failure)
        self._has_retried_batch = True
        if "unreadable" not in known.values():
            with contextlib.suppress(Exception):
                batch = self._retries.run(
                    lambda: self._read_batch([]), reader.lost + len(known), self._storage_is_down
                )
                self._passed = [failure]
                return self._finish(batch)
        suspects = [index for index in self._asked if key_of(index) not in self._bad]
        found = self._failing([index, index] for index in suspects)
        if not found and suspects:  # a sample of another shape fails only beside a good one
            partners = reader.last_good[:1] or suspects[:2]
            beside = (self._failing([index, one] for index in suspects) for one in partners)
            if len(found := min(beside, key=len)) > max(1, _MOST_MISFITS * len(suspects)):
                return None, Report.without_batch(failure)
        for one in found:
            self._lose(one)
        return self._build([])

    def _failing(self, pairs: Iterable[list[Any]]) -> list[Failure]:
        """For each pair that fails twice, the failure of its first sample."""
        errors = ((pair, self._error_of(pair) and self._error_of(pair)) for pair in pairs)
        return [Failure.of("unreadable", pair[:1], error) for pair, error in errors if error]

    def _read_batch(self, samples: list[Any]) -> Any:
        """The batch without its bad samples. `samples` are its first ones, if they can be kept."""
        reader = self._reader
        if not samples:
            rewind(self._before)
        if reader.reads_whole:
            self._rows = self._filled([i for i in self._asked if key_of(i) not in self._bad])
            return reader.read_plainly(self._rows)
        good = self._asked[: len(samples)]
        for index in self._asked[len(samples) :]:
            if key_of(index) not in self._bad and (read := self._read_sample(index)):
                good.append(index)
                samples += read
        self._rows = self._filled(good)
        samples += [reader.dataset[index] for index in self._rows[len(good) :]]
        return reader.collate(samples)

    def _read_sample(self, index: Any) -> list[Any]:
        """The sample in a list, which is empty if it keeps failing."""
        reader, key, before = self._reader, key_of(index), capture()

        def read() -> list[Any]:
            if self._request.trail:
                Path(self._request.trail).write_bytes(pickle.dumps(key))
            try:
                return [reader.dataset[index]]
            except Exception as error:
                self._failures.setdefault(key, Failure.of("passing", [index], error))
                rewind(before)
                raise

        attempts, was_down = 0, False

        def probe_and_read() -> list[Any]:
            nonlocal was_down, attempts
            attempts += 1
            # Asked first, lest the storage come back between the read and the question.
            was_down = attempts >= self._request.patience.retries and self._storage_is_down()
            return read()

        if key not in self._failures:
            with contextlib.suppress(Exception):
                return read()
        if self._request.known.get(key) != "unreadable":
            with contextlib.suppress(Exception):
                hurry = reader.lost + len(self._request.known)
                return self._retries.run(probe_and_read, hurry, lambda: was_down)
        if was_down:
            raise _NoBatch(self._failures[key])
        self._lose(self._failures[key])
        return []

    def _lose(self, failure: Failure) -> None:
        failure.kind, (key,) = "unreadable", failure.indices
        self._failures[key] = failure
        self._bad.add(key)
        self._reader.lost += 1

    def _storage_is_down(self) -> bool:
        """Whether a sample that has just been read fails now too."""
        recent = self._reader.last_good
        return bool(recent) and self._error_of(recent[:1] * 2) is not None

    def _error_of(self, pair: list[Any]) -> Exception | None:
        before = capture()
        try:
            self._reader.read_plainly(pair if self._reader.is_batched else pair[:1])
        except Exception as error:
            return error
        finally:
            rewind(before)
        return None

    def _filled(self, good: list[Any]) -> list[Any]:
        """Adds stand-ins where the loop could not take a shorter batch, or would get none."""
        size = len(self._asked) if self._request.keeps_size else min(len(self._asked), _FEWEST_ROWS)
        if len(good) >= size:
            return good
        spares = good or self._reader.last_good or self._neighbours()
        if not spares:
            none_left = Failure.of("unreadable", self._asked, RuntimeError("no sample is left"))
            raise _NoBatch(next(iter(self._failures.values()), none_left))
        return good + list(islice(cycle(spares), size - len(good)))

    def _neighbours(self) -> list[Any]:
        """A readable index next to the one asked for, for a first batch of one bad sample."""
        key = key_of(self._asked[0])
        near = [abs(key - 1)] if isinstance(key, int) and len(self._asked) == 1 else []
        return [index for index in near if self._error_of([index, index]) is None]

    def _finish(self, batch: Any) -> tuple[Any, Report]:
        if self._request.trail:
            Path(self._request.trail).unlink(missing_ok=True)
        self._reader.last_good = self._rows
        report = Report([*self._failures.values(), *self._passed], indices=self._rows)
        return self.without_harmful(batch, report)


class _NoBatch(Exception):
    """No batch can be made, because of `failure`."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _reads_whole_batches(dataset: Any) -> bool:
    """A `Subset` has `__getitems__` even where it reads the samples one by one."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
