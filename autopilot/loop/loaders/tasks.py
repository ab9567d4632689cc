"""A batch's request on its way to where the data set is read, and the report on its way back.

A `Task` takes the place of the batch's indices. A worker that unpickles one patches its own
fetcher, so it is served however it was started, and also if it began before autopilot did.
"""

import dataclasses
import pickle
import weakref
from collections.abc import Callable
from itertools import count
from operator import attrgetter
from typing import Any

import torch

from autopilot._torch import loader_private, patching
from autopilot.loop.loaders.generators import Generators, capture, rewind
from autopilot.loop.loaders.reading import Bookmark, Patience, Report, Request
from autopilot.loop.loaders.samples import SampleReader
from autopilot.loop.loaders.streams import StreamReader

_READER = "autopilot_reader"  # its attribute on torch's fetcher, which lasts for one pass

_FIELDS = attrgetter(*(field.name for field in dataclasses.fields(Report)))
_tickets = count()
_sent: "weakref.WeakValueDictionary[int, Task]" = weakref.WeakValueDictionary()


class Task:
    """A request, and once its batch has been read, any report on it."""

    __slots__ = ("__weakref__", "report", "request", "ticket")

    def __init__(self, request: Request, ticket: int | None = None) -> None:
        self.request = request
        self.ticket = ticket  # in a worker: by which the reply finds the task in the parent
        self.report: Report | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """With plain values only, which pickle several times faster than classes."""
        _sent[ticket := next(_tickets)] = self
        index, patience, *rest = self.request
        return _arrive, (ticket, index, tuple(patience), *rest)


class _Reply:
    """A batch with its report. It unpickles as the bare batch, which is all that torch sees."""

    def __init__(self, ticket: int, report: Report, batch: Any) -> None:
        self._parts = ticket, _FIELDS(report), batch

    def __reduce__(self) -> tuple[Any, ...]:
        return _come_back, self._parts


def _arrive(ticket: int, index: Any, patience: tuple[Any, ...], *rest: Any) -> Task:
    for patch in FETCH_PATCHES:
        patch.apply()
    return Task(Request(index, Patience(*patience), *rest), ticket)


def _come_back(ticket: int, fields: tuple[Any, ...], batch: Any) -> Any:
    if task := _sent.get(ticket):
        task.report = Report(*fields)
    return batch


class _Worker:
    """What a worker keeps from one read to the next."""

    def __init__(self) -> None:
        self.bookmark: Bookmark | None = None
        self._generators: Generators | None = None

    def read(self, reader: SampleReader | StreamReader, task: Task) -> _Reply:
        bookmark, self.bookmark, request = self.bookmark, None, task.request
        if bookmark and (bookmark.epoch == request.epoch or isinstance(reader, SampleReader)):
            batch, found = reader.take_over(request, bookmark)
        else:
            batch, found = reader.read(request)  # type: ignore[assignment]
        report, info = found or Report(), torch.utils.data.get_worker_info()
        assert info is not None and task.ticket is not None
        report.worker, generators = info.id, capture()
        if generators != self._generators:
            report.generators = self._generators = generators
        for failure in report.failures:
            failure.error = _for_parent(failure.error, info.id)
        return _Reply(task.ticket, report, batch)


_worker = _Worker()


def init_replacement(init: Callable[[int], None] | None, old: Bookmark, worker: int) -> None:
    """The `worker_init_fn` of a worker that replaces another."""
    if init is not None:
        init(worker)
    if generators := old.at_start_of_pass if old.epoch >= 0 else old.generators:
        rewind(generators)
    _worker.bookmark = old


def _for_parent(error: Exception, worker: int) -> Any:
    """As torch sends an error, unless its class cannot be pickled."""
    where = f"in DataLoader worker process {worker}"
    wrapped = loader_private.WorkerError((type(error), error, error.__traceback__), where)
    try:
        pickle.dumps(wrapped)
    except Exception:
        wrapped.exc_type = RuntimeError
    return wrapped


def _hook_fetch(original: Callable[..., Any]) -> Callable[..., Any]:
    def fetch(fetcher: Any, task: Any) -> Any:
        if type(task) is not Task:
            return original(fetcher, task)
        reader = vars(fetcher).get(_READER) or _new_reader(fetcher, task.request)
        if task.ticket is not None:
            return _worker.read(reader, task)
        batch, task.report = reader.read(task.request)
        return batch

    return fetch


def _new_reader(fetcher: Any, request: Request) -> SampleReader | StreamReader:
    reader: SampleReader | StreamReader
    if hasattr(fetcher, "dataset_iter"):
        size = len(request.asked) if fetcher.auto_collation else 1
        reader = StreamReader(weakref.proxy(fetcher), request.reads_before * size)
    else:
        reader = SampleReader(fetcher)
    vars(fetcher)[_READER] = reader
    return reader


FETCH_PATCHES = (patching.FETCH_SAMPLES(_hook_fetch), patching.FETCH_STREAM(_hook_fetch))
