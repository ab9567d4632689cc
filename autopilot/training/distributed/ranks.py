"""Communication between the ranks of a run: one small collective a step, and rare others."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autopilot.core.errors import AutopilotError
from autopilot.torch_utils import compat
from autopilot.training.distributed.merging import Combine, MergeLayout, merge_facts
from autopilot.training.distributed.process_group import new_gloo_group, wait_for_all_ranks
from autopilot.training.step_metrics import StepMetrics

Result = TypeVar("Result")


class Ranks:
    """The processes of a run. With only one, every method returns what it was given."""

    def __init__(self) -> None:
        many = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.rank = dist.get_rank() if many else 0
        self.size = dist.get_world_size() if many else 1
        if many:
            wait_for_all_ranks()
        # A group of its own, on the host: it cannot interleave with the model's collectives.
        self._group = new_gloo_group() if many else None
        self._layout = MergeLayout([], max)
        self.is_alone = False
        self.background_group: Any = None
        # What must work while other ranks are stuck or gone goes through the rendezvous store.
        self._store: Any = None
        if many:
            store = compat.default_store().clone()  # a connection that the loop cannot block
            prefix = f"autopilot/{self.gather(uuid.uuid4().hex)[0]}"
            self._store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]

    def open_background_group(self) -> None:
        """Opens a second process group, for collectives on the checkpoint thread."""
        self.background_group = new_gloo_group() if self.size > 1 else None

    def close(self) -> None:
        """Lets go of the connections, so that `destroy_process_group` ends them."""
        self._group = self.background_group = self._store = None
        self.is_alone = True

    @property
    def leads(self) -> bool:
        """Whether this rank writes the files that all ranks share."""
        return self.rank == 0 or self.is_alone

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For when the others cannot be reached: this rank acts as if it were the only one."""
        self.is_alone = True
        try:
            yield
        finally:
            self.is_alone = False

    def barrier(self, step: int, seconds: float) -> bool:
        """Whether all ranks call this at `step` in time. All get the same answer. Use it once."""
        if self.size == 1:
            return True
        store, deadline = self._store, time.monotonic() + seconds
        with contextlib.suppress(RuntimeError):  # the store's host has exited
            if not dist.is_initialized():
                store.compare_set("met", "", "no")
            elif store.add(f"arrived-{step}", 1) == self.size:
                store.compare_set("met", "", "yes")
            while not store.check(["met"]) and time.monotonic() < deadline:
                time.sleep(0.01)
            return bool(store.compare_set("met", "", "no") == b"yes")
        return False

    def prepare_for_restart(self) -> None:
        """Takes gloo's addresses out of torchrun's store, once every group has connected.

        The store outlives a restart, and ranks that then read the old addresses fail to connect.
        """
        restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        if self.size == 1 or not restarts or os.environ.get("TORCH_GLOO_LAZY_INIT"):
            return
        self.gather(None)
        with contextlib.suppress(RuntimeError):  # not every store can delete
            for group, store in compat.group_stores():
                for interface in count():
                    if not store.delete_key(f"cpu//{interface}/{dist.get_rank(group)}"):
                        break
        self.gather(None)

    def publish_error(self, cause: str) -> None:
        """Tells the other ranks why this one fails. They would see only a broken connection."""
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                words = f"rank {self.rank} raised {cause}".encode(errors="replace")
                self._store.compare_set("error", "", words)
                self._store.compare_set("met", "", "no")

    def peer_error(self) -> str | None:
        """The error that the first rank to fail has published, if any."""
        with contextlib.suppress(RuntimeError):
            if self._store is not None and self._store.check(["error"]):
                return str(self._store.get("error").decode())
        return None

    def share(self, metrics: list[str], combine_norms: Combine) -> None:
        """Sets which of the user's metrics travel. The others stay on the rank that saw them."""
        self._layout = MergeLayout(metrics, combine_norms)

    def gather(self, value: Result) -> list[Result]:
        """Every rank's `value`, in the order of the ranks."""
        if self.size == 1 or self.is_alone:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_to_rank0(self, value: Result) -> list[Result]:
        """A gather for large values: only rank 0 gets them."""
        if self.size == 1 or self.is_alone:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def run_on_rank0(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        if self.size == 1 or self.is_alone:
            return work()
        answer: tuple[Any, str | None] = (None, None)
        if self.rank == 0:
            try:
                answer = (work(), None)
            except (AutopilotError, OSError) as error:
                answer = (None, str(error))
        result: Result
        result, problem = self.gather(answer)[0]
        if problem is not None:
            raise AutopilotError(problem)
        return result

    def merge(self, mine: StepMetrics) -> StepMetrics:
        """Combines all ranks' measurements. Metrics that were not shared are left in `mine`."""
        row = self._layout.pack(mine)
        table = torch.empty(self.size, len(row), dtype=torch.float64, device="cpu")
        dist.all_gather(list(table), table.new_tensor(row), group=self._group)
        rows = table.tolist()
        merged, suspects = self._layout.unpack(rows)
        if self._layout.any_facts(rows):  # something is wrong, so this second collective is rare
            merged.facts, damaged_ranks = merge_facts(self.gather(mine.facts))
            suspects = damaged_ranks or suspects
        if suspects and len(suspects) < self.size:
            merged.facts["rank"] = suspects[0]
        return merged
