"""What is known of one DataLoader over all its passes: its data, its bad samples, its batches."""

import contextlib
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils import data

from autopilot._torch import loader_private as private
from autopilot._torch.tensors import size_of, tensors_in
from autopilot.engine.detectors.data import dataset_key
from autopilot.loop.loaders.nan_samples import Rows, Suspects
from autopilot.loop.loaders.reading import Key, fingerprint, key_of
from autopilot.loop.oom.rows import Call
from autopilot.records import DataFault, Facts

if TYPE_CHECKING:
    from autopilot.loop.loaders.data_errors import DataErrors, RunDataErrors

# The batches of one update are kept, to be searched if it is not finite. A tensor that a worker
# has sent holds a file descriptor.
_KEPT_BYTES = 2**28
_KEPT_TENSORS = 128
SHORTEST_STREAM = 1000  # samples, until a stream without a length has shown how long it is


class Batch(NamedTuple):
    """A batch that has been handed to the loop."""

    indices: Any  # empty where they are not known
    value: Any
    worker: int | None  # whose stream it is of
    is_evaluated: bool  # so it says nothing about updates

    @property
    def is_evidence(self) -> bool:
        return len(self.indices) > 0 and not self.is_evaluated

    def rows(self) -> Rows:
        return Rows([(self.worker, key_of(index)) for index in self.indices], self.value)


class Loader:
    """What is known of one DataLoader. It outlives that loader's iterators, and holds none."""

    def __init__(self, iterator: Any) -> None:
        dataset, sampler = private.dataset(iterator), private.index_sampler(iterator)
        self.is_stream = isinstance(dataset, data.IterableDataset)
        self.is_batched = private.is_batched(iterator)
        self.name, size = _name_of(dataset), None if self.is_stream else _length(dataset)
        self._subsets = _subsets_of(dataset)
        self._identity = Facts(dataset=self.name)
        if size is not None:
            self._identity["size"] = size
        if self._subsets:  # folds have the same name and size
            self._identity["subset"] = fingerprint(self._subsets) or 0
        self.key = dataset_key(self._identity)
        self._stream = weakref.ref(dataset) if self.is_stream else None  # its length may be costly
        self._is_stored = hasattr(dataset, "__len__") or hasattr(dataset, "state_dict")

        order = getattr(sampler, "sampler", sampler)
        has_fixed_indices = isinstance(order, data.SubsetRandomSampler | list | tuple | range)
        lists_batches = self.is_batched and order is sampler
        self._sampled = len(order) if has_fixed_indices and not lists_batches else size
        self.is_sequential = isinstance(order, data.SequentialSampler)
        self.likeness = self.name, size, self.is_sequential  # a loop may make it anew
        # Whether other ranks read the rest of the same data set.
        self._is_shared = hasattr(order, "num_replicas") or hasattr(sampler, "num_processes")
        self.keeps_size = private.world_size(iterator) > 1 or not (
            self.is_stream or _ends_on_short_batch(sampler)
        )

        self.bad: dict[Any, DataFault] = {}  # of a stream, only those of this pass
        self.read = self.read_before = 0  # a stream's samples, in this pass and in the last
        self.feeds_updates = False  # an update has come between two of its batches
        self.trains_in_eval_mode = False  # the first of those was fetched under `model.eval()`
        self.recent: deque[Batch] = deque(maxlen=1)  # since the last update, and one before
        self.suspects = Suspects(self.is_batched, self.is_stream)
        self.looks_ahead = self.has_ended = False
        self.step = 0  # the run's, at the latest fetch

    @property
    def may_be_live(self) -> bool:
        """Whether it may rightly wait for data: a stream that has shown no end and no state."""
        return self.is_stream and not (self._is_stored or self.read_before)

    def keys(self, asked: Any) -> list[Key]:
        """The samples of a batch, from what the sampler gave."""
        return list(map(key_of, asked if self.is_batched else [asked]))

    def bad_sample(
        self, run: "DataErrors", kind: DataFault, key: Key, error: str, worker: int | None = None
    ) -> Facts:
        """Counts a sample as bad, and returns the facts about it."""
        self.bad[(worker, key) if self.is_stream else key] = kind
        return self.facts(run, kind, [key], error, worker)

    def facts(
        self, run: "DataErrors", kind: DataFault, keys: list[Key], error: str, worker: int | None
    ) -> Facts:
        facts = self._identity | Facts(fault=kind, indices=keys, error=error)
        if self.is_stream and worker is not None:  # each has a stream of its own
            facts["worker"] = worker
        if self._subsets and len(keys) == 1:
            with contextlib.suppress(LookupError, TypeError):
                facts["in_whole"] = self._in_whole(keys[0])
        bad = self.bad.keys() | (run.left_out_of(self).keys() if self._is_shared else ())
        size = _length(self._stream()) if self._stream else self._sampled
        facts["share"] = len(bad) / (size or max(self.read, self.read_before or SHORTEST_STREAM))
        return facts

    def _in_whole(self, index: Any) -> Key:
        for indices in self._subsets:
            index = indices[index]
        return key_of(index)

    # The batches in the loop's hands.

    def keep_batches_like(self, batch: Any) -> None:
        """Sets how many are kept, by the first of a pass."""
        tensors = tensors_in(batch)
        count = min(_KEPT_TENSORS // (len(tensors) or 1), _KEPT_BYTES // (size_of(tensors) or 1))
        on_host = all(tensor.is_cpu for tensor in tensors)
        self.recent = deque(self.recent, max(count, 1) if on_host else 1)

    def blame_samples(self, run: "RunDataErrors", call: Call | None) -> None:
        """The update in hand is not finite. Has the samples behind that left out from now on."""
        near = [batch.rows() for batch in self.recent if batch.is_evidence]
        if run.has_refused(self, "not_finite"):  # so the model need not be run again
            call = None
        for (worker, key), (kind, field) in self.suspects.blame(near, call).items():
            if key not in run.left_out_of(self) and not run.has_refused(self, kind):
                facts = self.bad_sample(run, kind, key, field, worker)
                run.answer(facts | Facts(training=True, can_leave_out=True), after_update=True)
        for (_, key), field in self.suspects.unproven().items():
            run.remark(
                f"sample {key} of {self.name} is not finite in {field}, which may be the cause or "
                "may be masked; it is left out if its next update fails too"
            )

    def in_hand(self, step: int) -> dict[str, Any]:
        """The indices and shapes of the batch that the loop is working on."""
        batches = list(self.recent)
        if self.has_ended and (step != self.step or not self.looks_ahead):
            return {}
        if not self.looks_ahead:
            batches = batches[-1:]
        elif not self.has_ended:  # under the Trainer, it may be any batch of this update
            batches = batches[:-1]
        found = {
            "samples": [key_of(index) for batch in batches for index in batch.indices],
            "shapes": [list(one.shape) for one in tensors_in([b.value for b in batches[-1:]])],
        }
        return {name: value for name, value in found.items() if value}


def _name_of(dataset: Any) -> str:
    name = type(dataset).__name__
    return f"{name} of {_name_of(dataset.dataset)}" if type(dataset) is data.Subset else name


def _subsets_of(dataset: Any) -> list[Any]:
    return [dataset.indices, *_subsets_of(dataset.dataset)] if type(dataset) is data.Subset else []


def _ends_on_short_batch(sampler: Any) -> bool:
    """A loop that never gets a short batch may rely on that."""
    # The length of a script's own sampler may take a pass to find, and draw random numbers.
    modules = (type(one).__module__ for one in (sampler, getattr(sampler, "sampler", None)))
    if not all(module.startswith(("torch.", "torchdata.", "builtins")) for module in modules):
        return False
    is_plain = isinstance(sampler, data.BatchSampler) and not sampler.drop_last
    return is_plain and bool((_length(sampler.sampler) or 0) % sampler.batch_size)


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:
        return None
