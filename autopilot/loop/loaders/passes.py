"""Follows a DataLoader in the process that trains: what it is asked for, and what it hands out."""

import contextlib
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils import data

from autopilot._torch import loader_private as private
from autopilot._torch import loop_hooks
from autopilot._torch.tensors import size_of, tensors_in
from autopilot.engine.detectors.data import dataset_key
from autopilot.loop.loaders.handlers import script_handles
from autopilot.loop.loaders.nan_samples import Suspects, fields_not_finite, rows_not_finite
from autopilot.loop.loaders.reading import Draws, Failure, Key, Report, Request, fingerprint, key_of
from autopilot.loop.loaders.tasks import Task
from autopilot.loop.loaders.workers import WorkerPool
from autopilot.records import DataFault, Facts

if TYPE_CHECKING:
    from autopilot.loop.loaders.data_errors import DataErrors
    from autopilot.loop.loaders.hooks import Loaders

# The batches of one update are kept, to be searched if it is not finite. A tensor that a worker
# has sent holds a file descriptor.
_KEPT_BYTES = 2**28
_KEPT_TENSORS = 128
_SHORTEST_STREAM = 1000  # samples, until a stream without a length has shown how long it is
_RANDOMNESS_LOST = (
    "the random state of the workers that read {} could not be kept, so its batches may differ "
    "from here on from those of an undisturbed run"
)


class _Batch(NamedTuple):
    """A batch that has been handed to the loop."""

    indices: Any  # None where they are not known
    value: Any
    worker: int | None
    step: int  # the run's, at the fetch


class Loader:
    """What is known of one DataLoader, over all its passes."""

    def __init__(self, iterator: Any) -> None:
        dataset, sampler = private.dataset(iterator), private.index_sampler(iterator)
        self.is_stream = isinstance(dataset, data.IterableDataset)
        self.is_batched = private.is_batched(iterator)
        self.name, self.size = _name_of(dataset), None if self.is_stream else _length(dataset)
        self.subsets = _subsets_of(dataset)
        self._identity = Facts(dataset=self.name)
        if self.size is not None:
            self._identity["size"] = self.size
        if self.subsets:  # folds have the same name and size
            self._identity["subset"] = fingerprint(self.subsets) or 0
        self.key = dataset_key(self._identity)
        self._stream = weakref.ref(dataset) if self.is_stream else None  # its length may be costly
        self.bad: dict[Any, DataFault] = {}  # of a stream, only those of this pass
        self.read = self.read_before = 0  # a stream's samples, in this pass and in the last
        self.feeds_updates = False  # an update has come between two of its batches
        self.recent: deque[_Batch] = deque(maxlen=1)  # since the last update, and one before
        self.suspects = Suspects()
        self.first_fetches = 0  # before the first update; a loop that prefetches makes one more
        self._masked: set[str] = set()  # fields that were not finite in an update that was
        self._nan_step: int | None = None  # `step` at the latest update that was not finite
        self.draws = Draws(saves_all=False)
        self.keeps_size = private.world_size(iterator) > 1 or not (
            self.is_stream or _ends_on_short_batch(sampler)
        )
        order = getattr(sampler, "sampler", sampler)
        has_fixed_indices = isinstance(order, data.SubsetRandomSampler | list | tuple | range)
        lists_batches = self.is_batched and order is sampler
        self._sampled = len(order) if has_fixed_indices and not lists_batches else self.size
        self.is_sequential = isinstance(order, data.SequentialSampler)
        self.likeness = self.name, self.size, self.is_sequential  # a loop may make it anew
        # Whether other ranks read the rest of the same data set.
        self.is_shared = hasattr(order, "num_replicas") or hasattr(sampler, "num_processes")
        self.looks_ahead = self.has_ended = False
        self.step = 0  # the run's, at the latest fetch

    def facts(self, run: "DataErrors", kind: DataFault, indices: list[Key], error: str) -> Facts:
        facts = self._identity | Facts(fault=kind, indices=indices, error=error)
        if self.subsets and len(indices) == 1:
            with contextlib.suppress(LookupError, TypeError):
                facts["in_whole"] = self._in_whole(indices[0])
        bad = self.bad.keys() | (run.left_out_of(self).keys() if self.is_shared else ())
        size = _length(self._stream()) if self._stream else self._sampled
        size = size or max(self.read, self.read_before or _SHORTEST_STREAM)
        facts["share"] = len(bad) / size
        return facts

    def _in_whole(self, index: Any) -> Key:
        for indices in self.subsets:
            index = indices[index]
        return key_of(index)

    def blame_samples(self, run: "DataErrors") -> None:
        """The update in hand is not finite. Has the samples behind that left out from now on."""
        batches = [batch for batch in self.recent if batch.indices is not None]
        found: dict[tuple[int | None, Key], tuple[DataFault, str]] = {}
        harmless, self._nan_step = self._harmless_fields(batches), self.step
        for indices, value, worker, _ in batches:
            keys = self.keys(indices)
            for row, field in rows_not_finite(value, len(keys), self.is_batched, harmless).items():
                found[worker, keys[row]] = "not_finite", field
        if not (found or self.is_stream):
            keys = [key for batch in batches for key in self.keys(batch.indices)]
            found = {(None, key): ("causes_nan", "") for key in self.suspects.add(keys)}
        for (worker, key), (kind, field) in found.items():
            if key not in run.left_out_of(self) and not run.has_refused(self, kind):
                self.bad[(worker, key) if self.is_stream else key] = kind
                facts = self.facts(run, kind, [key], field) | self.where(worker)
                run.answer(facts | Facts(training=True, can_leave_out=True), after_update=True)

    def _harmless_fields(self, batches: list[_Batch]) -> set[str]:
        """Those in which a NaN is no evidence, as where it marks a label that the loss masks."""
        if not batches or batches[0].step in (self.step, self._nan_step):
            return self._masked
        before, *since = (
            set(fields_not_finite(one.value, len(self.keys(one.indices)), self.is_batched))
            for one in batches
        )
        if self.looks_ahead or not since or self.first_fetches == len(since) + 1:
            # The batch before may be this update's, so only a field that is often so is excused.
            return self._masked | (before & set().union(*since))
        self._masked |= before
        return self._masked

    def in_hand(self, step: int) -> dict[str, Any]:
        """The indices and shapes of the batch that the loop is working on."""
        batches = list(self.recent)
        if self.has_ended and (step != self.step or not self.looks_ahead):
            return {}
        if not self.looks_ahead:
            batches = batches[-1:]
        elif not self.has_ended:  # under the Trainer, it may be any batch of this update
            batches = batches[:-1]
        if not batches:
            return {}
        shapes = [list(tensor.shape) for tensor in tensors_in(batches[-1].value)]
        known = [batch.indices for batch in batches if batch.indices is not None]
        found = {"samples": [key for one in known for key in self.keys(one)], "shapes": shapes}
        return {name: value for name, value in found.items() if value}

    def keys(self, indices: Any) -> list[Key]:
        return list(map(key_of, indices))

    def where(self, worker: int | None) -> Facts:
        """Each worker has a stream of its own, so a position alone names no sample."""
        return Facts(worker=worker) if self.is_stream and worker is not None else Facts()


class LoaderPass:
    """One iterator of a loader. With persistent workers it serves one pass after another."""

    def __init__(
        self, iterator: Any, loader: Loader, loaders: "Loaders", run: "DataErrors"
    ) -> None:
        self._loader, self._loaders = loader, loaders
        self.is_stream = loader.is_stream
        self.epoch = 0
        self._workers = private.worker_count(iterator)
        self._timeout = private.own_timeout(iterator)
        self._task: Task | None = None  # without workers, the one being read
        self._given = 0  # batches in this pass
        self._backward_calls = loop_hooks.backward_calls
        self.pool = WorkerPool(iterator, self) if self._workers else None
        if self.pool and private.next_task_number(iterator):
            self.pool.adopt_tasks(iterator, run)

    # What is asked for.

    def ask(self, iterator: Any, index: Any, run: "DataErrors") -> Task:
        """What the fetcher gets in place of a batch's indices."""
        if self.pool is None:
            task = self._task = self.task_for(run, index, private.batches_given(iterator))
            return task
        if not (number := private.next_task_number(iterator)):
            self.epoch, self._given = self.epoch + 1, 0
            self.pool.begin_pass()
        task = self.pool.tasks[number] = self.task_for(run, index, number)
        return task

    def task_for(self, run: "DataErrors", index: Any, number: int) -> Task:
        loader = self._loader
        known = self._known(run, index) if loader.bad or self._loaders.has_left_out else {}
        patience = run.patience
        if self._timeout:
            patience = patience._replace(seconds=min(patience.seconds, self._timeout / 2))
        reads_before = number // (self._workers or 1)
        return Task(
            Request(
                index, patience, loader.draws, loader.keeps_size, known, self.epoch, reads_before
            )
        )

    def _known(self, run: "DataErrors", index: Any) -> dict[Key, DataFault]:
        loader = self._loader
        known = {}
        if (left_out := self._loaders.left_out_of(loader)) and self._trains(run):
            known = left_out
        if self.is_stream:
            return {key: kind for key, kind in known.items() if kind == "not_finite"}
        keys = loader.keys(index if loader.is_batched else [index])
        unreadable = {key: loader.bad[key] for key in keys if loader.bad.get(key) == "unreadable"}
        return unreadable | {key: known[key] for key in keys if key in known}

    # What is handed out.

    def next_batch(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        loader, run = self._loader, self._loaders.run()
        self._loaders.latest = None  # an error from here on is not about the batch before
        if run is not None:
            self._before_fetch(run)
        try:
            batch = fetch(iterator) if self.pool is None else self._from_workers(iterator, fetch)
        except StopIteration:
            loader.has_ended, self._loaders.latest = True, loader if run else None
            raise
        finally:
            task = self._task if self.pool is None else self._handed_out(iterator, self.pool)
            self._task = None
        self._given += 1
        indices = worker = None
        if task is not None:
            indices = task.request.asked if loader.is_batched else [task.request.asked]
            if (report := task.report) is not None:
                indices, worker = report.indices or indices, report.worker
                loader.read += len(indices)
                if report.failures or report.randomness_lost:
                    self._answer(run, report)
            elif self.is_stream:
                indices = None
        if run is not None:
            if self._given == 1:
                self._measure(batch)
            loader.recent.append(_Batch(indices, batch, worker, loader.step))
            self._loaders.latest = loader
        return batch

    def _before_fetch(self, run: "DataErrors") -> None:
        loader, step = self._loader, run.step
        recent = loader.recent
        if not self._given:
            self._begin(loader)
            run.trained_on.update([loader.likeness] * loader.feeds_updates)
        if step != loader.step:
            if self._given and not loader.feeds_updates and torch.is_grad_enabled():
                loader.first_fetches = self._given
                # A loop may take one batch for validation now and then.
                loader.feeds_updates = step == loader.step + 1 or run.model_is_training()
                run.trained_on.update([loader.likeness] * loader.feeds_updates)
            loader.step = step
            while len(recent) > 1:
                indices = recent.popleft().indices
                loader.suspects.batches += 1
                if loader.suspects.counts and indices is not None:
                    loader.suspects.clear(loader.keys(indices))
        is_new = not loader.feeds_updates and loader.likeness not in run.trained_on
        if is_new and (run.trained_on or not torch.is_grad_enabled()):
            recent.clear()  # a validation
        elif len(recent) == recent.maxlen:
            recent.popleft()  # now, so that its memory is free for the next

    def _begin(self, loader: Loader) -> None:
        self._backward_calls = loop_hooks.backward_calls
        if self.is_stream:
            loader.read_before = loader.read if loader.has_ended else loader.read_before
            loader.bad, loader.read = {}, 0
        frames = traceback.walk_stack(sys._getframe())
        modules = (frame.f_globals.get("__name__") for frame, _ in frames)
        loader.looks_ahead, loader.has_ended = "accelerate.data_loader" in modules, False

    def _measure(self, batch: Any) -> None:
        tensors = tensors_in(batch)
        count = min(_KEPT_TENSORS // (len(tensors) or 1), _KEPT_BYTES // (size_of(tensors) or 1))
        if not all(tensor.is_cpu for tensor in tensors):
            count = 1
        self._loader.recent = deque(self._loader.recent, max(count, 1))

    def _from_workers(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        assert self.pool is not None
        while True:
            try:
                return fetch(iterator)
            except RuntimeError:  # the thread that pins memory dies with a worker
                if not (private.has_lost_pinning(iterator) and self.pool.replace_if_lost()):
                    raise

    def _handed_out(self, iterator: Any, pool: WorkerPool) -> Task | None:
        """Those that found a stream at its end are done too, and have no report."""
        still_open = private.open_tasks(iterator)
        done = [pool.tasks.pop(number) for number in pool.tasks.keys() - still_open.keys()]
        return max(done, key=lambda task: task.report is not None, default=None)

    # What has gone wrong.

    def _answer(self, run: "DataErrors | None", report: Report) -> None:
        """Raises the data set's own error, unless the policies let the mended batch stand."""
        if run is not None and report.randomness_lost:
            run.warn(_RANDOMNESS_LOST.format(self._loader.name))
        for failure in report.failures:
            error = _as_raised(failure.error)
            try:
                if not self._may_go_on(run, failure, error, report):
                    raise error
            finally:
                del error  # or the traceback and this frame would hold each other

    def _may_go_on(
        self, run: "DataErrors | None", failure: Failure, error: Exception, report: Report
    ) -> bool:
        if run is None:
            return failure.kind == "passing"
        loader, training = self._loader, self._trains(run)
        # A dry run has not tried, and says what it would have done.
        is_alone = len(failure.indices) == 1 and not (report.hopeless and run.patience.mends)
        can_leave_out = training and failure.kind != "passing" and is_alone
        if failure.kind != "passing" and is_alone:
            (key,) = failure.indices
            loader.bad[(report.worker, key) if self.is_stream else key] = failure.kind
        facts = loader.facts(run, failure.kind, failure.indices, failure.words)
        facts |= loader.where(report.worker) | Facts(training=training, can_leave_out=can_leave_out)
        is_known = can_leave_out and failure.indices[0] in run.left_out_of(loader)
        was_overrated = 0 < loader.read_before < _SHORTEST_STREAM  # and so its share is higher
        if is_known and not report.hopeless and (not was_overrated or run.would_mend(facts)):
            return True
        facts["handled"] = failure.kind != "passing" and script_handles(type(error))
        return run.answer(facts, error=error) and not report.hopeless

    def report_loss(
        self, kind: DataFault, index: Any, words: str, times: int, timed_out: bool
    ) -> bool:
        """Returns whether the workers are to be replaced. `index` is what the lost one had next."""
        loader, run = self._loader, self._loaders.run()
        if run is None or run.is_ending():
            return False
        known = index is not None and not self.is_stream
        indices = loader.keys(index if loader.is_batched else [index]) if known else []
        facts = loader.facts(run, kind, indices, words)
        handled = timed_out and script_handles(RuntimeError)
        return run.answer(facts | Facts(times=times, handled=handled))

    def report_killer(self, key: Key, words: str) -> bool:
        """Returns whether a sample on which workers are lost is to be left out."""
        loader, run = self._loader, self._loaders.run()
        if run is None:
            return False
        loader.bad[key], training = "kills_worker", loader.feeds_updates
        facts = loader.facts(run, "kills_worker", [key], words)
        return run.answer(facts | Facts(training=training, can_leave_out=training))

    def hang_seconds(self, longest_wait: float) -> float:
        run = self._loaders.run()
        return run.hang_seconds(longest_wait) if run else float("inf")

    def _trains(self, run: "DataErrors") -> bool:
        """Whether the loader feeds updates. Until one has shown that, it goes by the signs."""
        loader = self._loader
        if loader.feeds_updates:
            return True
        if not (torch.is_grad_enabled() and run.model_is_training()):
            return False
        # After a resume, the batches that were trained on may be read and dropped first.
        if loader.likeness in run.trained_on or (run.left_out_of(loader) and not run.trained_on):
            return True
        # A validation may leave out `eval()`, and have its `no_grad()` inside the loop.
        is_idle = self._given > 1 and self._backward_calls == loop_hooks.backward_calls
        return is_idle + loader.is_sequential + bool(run.trained_on) < 2


def _as_raised(error: Any) -> Exception:
    """A worker's error as torch raises it in the parent."""
    if isinstance(error, private.WorkerError):
        try:
            error.reraise()
        except Exception as raised:
            return raised.with_traceback(None)  # which would keep the iterator, and its workers
    assert isinstance(error, Exception)
    return error


def _name_of(dataset: Any) -> str:
    name = type(dataset).__name__
    return f"{name} of {_name_of(dataset.dataset)}" if type(dataset) is data.Subset else name


def _subsets_of(dataset: Any) -> list[Any]:
    return [dataset.indices, *_subsets_of(dataset.dataset)] if type(dataset) is data.Subset else []


def _ends_on_short_batch(sampler: Any) -> bool:
    """A loop that never gets a short batch may rely on that."""
    parts = sampler, getattr(sampler, "sampler", None)
    # The length of a script's own sampler may take a pass to find, and draw random numbers.
    if not all(
        type(part).__module__.startswith(("torch.", "torchdata.", "builtins")) for part in parts
    ):
        return False
    is_plain = isinstance(sampler, data.BatchSampler) and not sampler.drop_last
    return is_plain and bool((_length(sampler.sampler) or 0) % sampler.batch_size)


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:
        return None
