"""Communication between the ranks of a run: one small collective a step, and rare others."""

import contextlib
import json
import os
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autopilot._torch import private
from autopilot.distributed.step_metrics import Combine, MetricsRow, StepMetrics, merge_facts
from autopilot.errors import AutopilotError

_WARN_AFTER_SECONDS = 30.0
_POLL_SECONDS = 0.01
# How often `wrap` has been called under each default process group.
_calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

Result = TypeVar("Result")


class Ranks:
    """The processes of a run. With only one, every method returns what it was given."""

    def __init__(self, alone: bool = False) -> None:
        """With `alone`, this process is the only one, whatever the job has."""
        grouped = not alone and dist.is_available() and dist.is_initialized()
        many = grouped and dist.get_world_size() > 1
        self.rank = dist.get_rank() if many else 0
        self.size = dist.get_world_size() if many else 1
        if many:
            _wait_for_all_ranks()
        # A group of its own, on the host: it cannot interleave with the model's collectives.
        self._group = _new_gloo_group() if many else None
        self._row = MetricsRow([], max)
        self.is_alone = False
        self.background_group: Any = None
        # What must work while other ranks are stuck or gone goes through the rendezvous store.
        self._store: Any = None
        if many:
            store = private.default_store().clone()  # a connection that the loop cannot block
            prefix = f"autopilot/{self.gather(uuid.uuid4().hex)[0]}"
            self._store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]

    def open_background_group(self) -> None:
        """Opens a second process group, for collectives on the checkpoint thread."""
        self.background_group = _new_gloo_group() if self.size > 1 else None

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
        return self._meet("met", step, seconds)

    def fail_together(self, step: int, seconds: float) -> bool:
        """A `barrier` of its own for ranks that end on an error, apart from those that close."""
        return self._meet("failed", step, seconds)

    def _meet(self, key: str, step: int, seconds: float) -> bool:
        if self.size == 1:
            return True
        store, deadline = self._store, time.monotonic() + seconds
        with contextlib.suppress(RuntimeError):  # the store's host has exited
            if not dist.is_initialized():
                store.compare_set(key, "", "no")
            elif store.add(f"{key}-{step}", 1) == self.size:
                store.compare_set(key, "", "yes")
            while not store.check([key]) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            return bool(store.compare_set(key, "", "no") == b"yes")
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
            for group, store in private.group_stores():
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
        return self._published("error")

    def is_first_to_fail(self) -> bool:
        """True on one of the ranks that ask, and on any that can no longer reach the others."""
        with contextlib.suppress(RuntimeError):
            return self._store is None or self._store.add("failures", 1) == 1
        return True

    def publish_crash(self, crash: dict[str, Any]) -> None:
        """Hands rank 0, which has the journal, the place of the error and what was saved."""
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.set("crash", json.dumps(crash))

    def peer_crash(self) -> dict[str, Any] | None:
        crash: dict[str, Any] | None = json.loads(self._published("crash") or "null")
        return crash

    def _published(self, key: str) -> str | None:
        with contextlib.suppress(RuntimeError):
            if self._store is not None and self._store.check([key]):
                return str(self._store.get(key).decode())
        return None

    def share(self, metrics: list[str], combine_norms: Combine) -> None:
        """Sets which of the user's metrics travel. The others stay on the rank that saw them."""
        self._row = MetricsRow(metrics, combine_norms)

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
        row = self._row.pack(mine)
        table = torch.empty(self.size, len(row), dtype=torch.float64, device="cpu")
        dist.all_gather(list(table), table.new_tensor(row), group=self._group)
        rows = table.tolist()
        merged, suspects = self._row.unpack(rows)
        if any(has_facts for has_facts, *_ in rows):  # something is wrong, so this is rare
            merged.facts, damaged_ranks = merge_facts(self.gather(mine.facts))
            suspects = damaged_ranks or suspects
        if suspects and len(suspects) < self.size:
            merged.facts["rank"] = suspects[0]
        return merged


def _wait_for_all_ranks() -> None:
    """Returns when every rank has called `wrap`. Raises after the default group's timeout."""
    world = dist.group.WORLD
    call = _calls[world] = _calls.get(world, 0) + 1
    # torchrun's store outlives a restart, so each attempt has keys of its own.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"autopilot/wrap/{attempt}/{call}"
    store = dist.PrefixStore(prefix, private.default_store())  # type: ignore[attr-defined]
    limit, began = _timeout().total_seconds(), time.monotonic()
    advice = "every rank must call autopilot.wrap, and only rank 0 prints and logs"
    warned = False
    try:
        store.set(str(dist.get_rank()), "")
        arrived = store.add("arrived", 1)
        while arrived < dist.get_world_size():
            if (waited := time.monotonic() - began) > limit:
                raise AutopilotError(f"{_absent(store)} did not come in {limit:.0f} s; {advice}")
            if waited > _WARN_AFTER_SECONDS and not warned:
                warnings.warn(f"autopilot is waiting for {_absent(store)}; {advice}", stacklevel=1)
                warned = True
            time.sleep(min(max(_POLL_SECONDS, waited / 10), 1.0))
            arrived = store.add("arrived", 0)
    except dist.DistError as error:
        raise AutopilotError(f"another rank has exited without calling wrap; {advice}") from error


def _new_gloo_group() -> Any:
    """A group of all ranks on the host, with the timeout that the user gave the default group."""
    try:
        return dist.new_group(backend="gloo", timeout=_timeout())
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise AutopilotError(
            f"the ranks could not connect over gloo, which autopilot needs besides NCCL ({cause}). "
            "Set GLOO_SOCKET_IFNAME to a network interface on which they reach each other, such "
            "as the one in NCCL_SOCKET_IFNAME"
        ) from error


def _timeout() -> timedelta:
    return private.group_timeout(dist.group.WORLD) or dist.constants.default_pg_timeout


def _absent(store: Any) -> str:
    absent = [str(rank) for rank in range(dist.get_world_size()) if not store.check([str(rank)])]
    return f"rank {', '.join(absent[:8])}{' and others' if absent[8:] else ''}"
