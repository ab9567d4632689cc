"""Follows one iterator of a DataLoader: what it is asked for, and what it hands to the loop."""

import math
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from autopilot._torch import loader_private as private
from autopilot._torch import loop_hooks
from autopilot.loop.loaders.handlers import script_handles
from autopilot.loop.loaders.loader import SHORTEST_STREAM, Batch, Loader
from autopilot.loop.loaders.reading import Failure, Key, Report, Request
from autopilot.loop.loaders.tasks import Task
from autopilot.loop.loaders.workers import WorkerPool
from autopilot.records import DataFault, Facts

if TYPE_CHECKING:
    from autopilot.loop.loaders.data_errors import DataErrors
    from autopilot.loop.loaders.hooks import Loaders

_RANDOMNESS_LOST = (
    "the random state of the workers that read {} could not be kept, so its batches may differ "
    "from here on from those of an undisturbed run"
)
_PASS_LACKS = "a pass that does not train, such as an evaluation, lacks the left-out samples of {}"
_SPOIL_UPDATES = ("not_finite", "causes_nan")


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
        self._backward_calls = loop_hooks.backward_calls  # as this pass began
        self._was_in_eval_mode = False  # the model, at the latest fetch
        self._leaves_out = False  # samples, in this pass
        self.pool = WorkerPool(iterator, self) if self._workers else None
        if self.pool and private.next_task_number(iterator):
            self.pool.adopt_tasks(iterator, run)

    # What is asked for.

    def ask(self, iterator: Any, index: Any, run: "DataErrors") -> Task:
        """What the fetcher gets in place of a batch's indices."""
        if self.pool is None:
            self._task = self.task_for(run, index, private.batches_given(iterator))
            return self._task
        if not (number := private.next_task_number(iterator)):
            self.epoch, self._given, self._leaves_out = self.epoch + 1, 0, False
            self.pool.begin_pass()
        task = self.pool.tasks[number] = self.task_for(run, index, number)
        return task

    def task_for(self, run: "DataErrors", index: Any, number: int) -> Task:
        loader = self._loader
        left_out = self._loaders.left_out_of(loader)
        known = self._known(run, index, left_out) if loader.bad or left_out else {}
        self._leaves_out |= bool(known)
        patience = run.patience
        if self._timeout:
            patience = patience._replace(seconds=min(patience.seconds, self._timeout / 2))
        reads_before = number // (self._workers or 1)
        return Task(Request(index, patience, loader.keeps_size, known, self.epoch, reads_before))

    def _known(
        self, run: "DataErrors", index: Any, left_out: dict[Key, DataFault]
    ) -> dict[Key, DataFault]:
        loader = self._loader
        known = left_out if left_out and self._trains(run) else {}
        if known and self._evaluates(run):  # a sample that only spoils an update can be given
            known = {key: kind for key, kind in known.items() if kind not in _SPOIL_UPDATES}
            if known and not torch.is_grad_enabled():  # or else the end of the pass will show
                run.warn(_PASS_LACKS.format(loader.name))
        if self.is_stream:
            return {key: kind for key, kind in known.items() if kind == "not_finite"}
        keys = loader.keys(index)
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
            if run is not None and self._leaves_out and self._is_idle:
                run.warn(_PASS_LACKS.format(loader.name))
            raise
        finally:
            task = self._task if self.pool is None else self._handed_out(iterator, self.pool)
            self._task = None
        self._given += 1
        indices: Any = ()
        worker = None
        if task is not None and (task.report or not self.is_stream):
            indices = task.request.asked if loader.is_batched else [task.request.asked]
        if task is not None and (report := task.report):
            indices, worker = report.indices or indices, report.worker if self.is_stream else None
            loader.read += len(indices)
            if report.failures or report.randomness_lost:
                self._answer(run, report)
        if run is not None:
            if self._given == 1:
                loader.keep_batches_like(batch)
            loader.recent.append(Batch(indices, batch, worker, self._evaluates(run)))
            self._loaders.latest = loader
        return batch

    def _before_fetch(self, run: "DataErrors") -> None:
        """Learns whether the loader feeds updates, and lets go of the batches that have had one."""
        loader, step = self._loader, run.step
        recent, suspects = loader.recent, loader.suspects
        if not self._given:
            self._begin(loader)
        if step != loader.step:
            if self._given and not loader.feeds_updates and torch.is_grad_enabled():
                # A loop may take one batch for validation now and then.
                loader.feeds_updates = step == loader.step + 1 or run.model_is_training()
            loader.trains_in_eval_mode |= self._given > 0 and self._was_in_eval_mode
            loader.step = step
            while len(recent) > 1:
                done = recent.popleft()
                suspects.batches += 1
                if suspects.strikes and done.is_evidence:
                    suspects.clear(done.rows())
        self._was_in_eval_mode = run.is_open_run and not run.model_is_training()
        if loader.feeds_updates:
            run.trained_on.add(loader.likeness)
        if loader.likeness not in run.trained_on and (
            run.trained_on or not torch.is_grad_enabled()
        ):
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

    def _from_workers(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        assert self.pool is not None
        while True:
            try:
                return fetch(iterator)
            except RuntimeError:  # the thread that pins memory dies with a worker
                if not (private.has_lost_pinning(iterator) and self.pool.replace_if_lost()):
                    raise

    def _handed_out(self, iterator: Any, pool: WorkerPool) -> Task | None:
        """Removes the finished tasks from the pool, and returns the one that gave this batch.

        The others have found a stream at its end, and have no report.
        """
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
            facts = loader.bad_sample(
                run, failure.kind, failure.indices[0], failure.words, report.worker
            )
        else:
            facts = loader.facts(run, failure.kind, failure.indices, failure.words, report.worker)
        facts |= Facts(training=training, can_leave_out=can_leave_out)
        is_known = can_leave_out and failure.indices[0] in run.left_out_of(loader)
        was_overrated = 0 < loader.read_before < SHORTEST_STREAM  # and so its share is higher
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
        keys = [] if index is None or self.is_stream else loader.keys(index)
        facts = loader.facts(run, kind, keys, words, None)
        handled = timed_out and script_handles(RuntimeError)
        return run.answer(facts | Facts(times=times, handled=handled))

    def report_killer(self, key: Key, words: str) -> bool:
        """Returns whether a sample on which workers are lost is to be left out."""
        loader, run = self._loader, self._loaders.run()
        if run is None:
            return False
        facts, training = loader.bad_sample(run, "kills_worker", key, words), loader.feeds_updates
        return run.answer(facts | Facts(training=training, can_leave_out=training))

    def hang_seconds(self, longest_wait: float) -> float:
        run = self._loaders.run()
        return run.hang_seconds(longest_wait) if run else math.inf

    def may_wait_for_data(self) -> bool:
        """Whether silence is no sign of a hang. New workers could cost a live stream samples."""
        run = self._loaders.run()
        return self._loader.may_be_live and not (run and run.has_fixed_timeout)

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
        signs_of_validation = [self._is_idle, loader.is_sequential, bool(run.trained_on)]
        return sum(signs_of_validation) < 2

    @property
    def _is_idle(self) -> bool:
        """Whether batches have gone by with no backward pass. A loop may fetch one ahead."""
        return self._given > 1 and self._backward_calls == loop_hooks.backward_calls

    def _evaluates(self, run: "DataErrors") -> bool:
        """Whether this pass only evaluates. If that is wrong, it costs a skipped update.

        In training mode it is never taken to, since a NaN would spoil BatchNorm's statistics.
        """
        if not run.is_open_run or run.model_is_training():
            return False
        return not (self._loader.trains_in_eval_mode and torch.is_grad_enabled()) or self._is_idle


def _as_raised(error: Any) -> Exception:
    """A worker's error as torch raises it in the parent."""
    if isinstance(error, private.WorkerError):
        try:
            error.reraise()
        except Exception as raised:
            return raised.with_traceback(None)  # which would keep the iterator, and its workers
    assert isinstance(error, Exception)
    return error
