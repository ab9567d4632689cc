"""The private parts of a DataLoader's iterator, in torch and in torchdata, which copies its code.

`tests/loop/loaders/` runs these against both, so a release that renames one fails there.
"""

import copy
import inspect
import queue
import sys
import threading
from collections.abc import Callable, Mapping
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils import data
from torch.utils.data import _utils

_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
# Another library's subclass may have a protocol of its own with its workers.
_SERVED_MODULES = ("torch.utils.data.dataloader", _TORCHDATA)
_SAME_ORDER = (data.SequentialSampler, data.DistributedSampler, list, range)

WorkerError = ExceptionWrapper  # an error with its traceback, on its way from a worker

# Each of these takes an iterator.
dataset: Callable[[Any], Any] = attrgetter("_dataset")
# What yields the indices of each batch: the batch sampler, or without one the sampler.
index_sampler: Callable[[Any], Any] = attrgetter("_index_sampler")
is_batched: Callable[[Any], bool] = attrgetter("_auto_collation")
world_size: Callable[[Any], int] = attrgetter("_world_size")
worker_count: Callable[[Any], int] = attrgetter("_num_workers")
own_timeout: Callable[[Any], float] = attrgetter("_timeout")
batches_given: Callable[[Any], int] = attrgetter("_num_yielded")  # in this pass


def is_served(iterator: Any) -> bool:
    return type(iterator).__module__ in _SERVED_MODULES


# The rest is about iterators with workers. A task is one batch's indices, sent to one worker.

workers: Callable[[Any], list[Any]] = attrgetter("_workers")
init_function: Callable[[Any], Callable[[int], None] | None] = attrgetter("_worker_init_fn")
replies: Callable[[Any], Any] = attrgetter("_data_queue")  # the queue of the workers' replies
next_task_number: Callable[[Any], int] = attrgetter("_send_idx")
# The live table of the tasks whose batch has not been handed out, by number.
open_tasks: Callable[[Any], dict[int, Any]] = attrgetter("_task_info")


def needed_workers(iterator: Any) -> list[int]:
    """All but those that have been let go at the end of their stream."""
    keeps = iterator._persistent_workers
    return [worker for worker, active in enumerate(iterator._workers_status) if active or keeps]


def is_active(iterator: Any, worker: int) -> bool:
    return bool(iterator._workers_status[worker])


def has_lost_pinning(iterator: Any) -> bool:
    return bool(iterator._pin_memory) and not iterator._pin_memory_thread.is_alive()


def unanswered_tasks(iterator: Any) -> dict[int, int]:
    """The worker of each task that awaits its reply, in the order of their numbers."""
    tasks = ((number, info[0]) for number, info in iterator._task_info.items() if len(info) == 1)
    return {number: worker for number, worker in tasks if iterator._workers_status[worker]}


def is_between_passes(iterator: Any) -> bool:
    """Whether it waits, not for a batch, but for persistent workers to begin the next pass."""
    return bool(iterator._send_idx == 0)


def confirms_new_pass(reply: Any) -> bool:
    return isinstance(reply[0], _utils.worker._ResumeIteration)


def announce_new_pass(iterator: Any) -> None:
    for tasks in iterator._index_queues:
        tasks.put(_utils.worker._ResumeIteration(iterator._shared_seed))


def send_task(iterator: Any, worker: int, number: int, index: Any) -> None:
    payload = (index, True) if _is_torchdata(iterator) else index  # True asks for its state
    iterator._index_queues[worker].put((number, payload))


def batch_in(iterator: Any, reply: Any) -> Any:
    return reply[1][0] if _is_torchdata(iterator) else reply[1]


def carries_state(iterator: Any, reply: Any) -> bool:
    """Whether torchdata has got the worker's state with this batch."""
    return _is_torchdata(iterator) and reply[1][2] is not None


def set_replies(iterator: Any, source: Any) -> None:
    iterator._data_queue = source


def indices_sent(iterator: Any) -> list[Any] | None:
    """Those of each task so far, which torch does not keep. None if they cannot be drawn again."""
    batches, running = iterator._index_sampler, iterator._sampler_iter
    if isinstance(iterator._dataset, data.IterableDataset):
        return [next(iter(batches))] * int(iterator._send_idx)
    sampler = batches
    if type(batches) is data.BatchSampler:
        sampler, running = batches.sampler, _variable(running, "sampler_iter")
    if type(sampler) is data.RandomSampler and (seed := _variable(running, "seed")) is not None:
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(seed)
    elif type(sampler) not in _SAME_ORDER:
        return None
    if type(batches) is data.BatchSampler:
        sampler = data.BatchSampler(sampler, batches.batch_size, batches.drop_last)
    return list(islice(sampler, iterator._send_idx))


def _variable(generator: Any, name: str) -> Any:
    frame = getattr(generator, "gi_frame", None)
    return frame.f_locals.get(name) if frame else None


def worker_state(iterator: Any, worker: int) -> dict[str, Any] | None:
    """torchdata's state of a worker, as of its latest reply. None if its data set has none."""
    if not _is_torchdata(iterator):
        return None
    saved = copy.deepcopy(iterator._worker_snapshots[iterator._worker_key(worker)])
    for owner, *reply in iterator._task_info.values():
        if owner == worker and reply and reply[0][2] is not None:
            saved.apply_delta(reply[0][2])
    state: dict[str, Any] = saved.get_state()
    of_iterator = (state["fetcher_state"] or {}).get("dataset_iter_state")
    return None if state["dataset_state"] is None and of_iterator is None else state


def start_new_workers(iterator: Any, init_functions: Mapping[int, Callable[[int], None]]) -> Any:
    """Replaces these workers, which must be dead, and returns the new queue of replies.

    They get the same seeds, so nothing is drawn. Every queue and event is new, since a process
    that was killed may have held its lock or left half a message.
    """
    it = iterator
    context = torch.multiprocessing.get_context(it._workers[0]._start_method)
    torch._C._remove_worker_pids(id(it))
    it._worker_pids_set = False
    it._worker_result_queue, it._workers_done_event = context.Queue(), context.Event()
    loop = (sys.modules[_TORCHDATA] if _is_torchdata(it) else _utils.worker)._worker_loop
    takes_list = "dataset_holder" in inspect.signature(loop).parameters  # in newer releases
    for worker, init in init_functions.items():
        it._index_queues[worker] = tasks = context.Queue()
        tasks.cancel_join_thread()
        dataset = [it._dataset] if takes_list else it._dataset
        arguments = [it._dataset_kind, dataset, tasks, it._worker_result_queue]
        arguments += [it._workers_done_event, it._auto_collation, it._collate_fn, it._drop_last]
        arguments += [it._base_seed, init, worker, it._num_workers, it._persistent_workers]
        arguments.append(it._shared_seed)
        if _is_torchdata(it):
            arguments.append(worker_state(it, worker))
        process = context.Process(target=loop, args=arguments, daemon=True)
        process.start()
        it._workers[worker] = process
    pids = tuple(it._workers[worker].pid for worker in init_functions)
    torch._C._set_worker_pids(id(it), pids)
    it._worker_pids_set = True
    return _start_pinning(it) if it._pin_memory else it._worker_result_queue


def _start_pinning(it: Any) -> "queue.Queue[Any]":
    it._pin_memory_thread_done_event.set()
    pinned: queue.Queue[Any] = queue.Queue()
    done = it._pin_memory_thread_done_event = threading.Event()
    device = torch.accelerator.current_device_index()
    it._pin_memory_thread = threading.Thread(
        target=_utils.pin_memory._pin_memory_loop,
        args=(it._worker_result_queue, pinned, device, done, it._pin_memory_device),
        daemon=True,
    )
    it._pin_memory_thread.start()
    return pinned


def _is_torchdata(iterator: Any) -> bool:
    return type(iterator).__module__ == _TORCHDATA
