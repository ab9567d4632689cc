"""Gives every rank the same observation, for one small collective a step."""

import contextlib
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autopilot.core.errors import AutopilotError

Result = TypeVar("Result")
Combine = Callable[[list[float]], float]


@dataclass(slots=True)
class StepMetrics:
    """What one rank has to say about a step, or what all of them said together."""

    numbers: dict[str, float]
    facts: dict[str, Any] = field(default_factory=dict)  # only when something is wrong
    validation: dict[str, float] = field(default_factory=dict)  # since the last update
    replicas: list[float] = field(default_factory=list)  # each rank's `_replica`, where given


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _worst(values: list[float]) -> float:
    return math.nan if any(value != value for value in values) else max(values)


def _hypot(values: list[float]) -> float:
    return math.hypot(*values)


_COMBINE: dict[str, Combine] = {
    "loss": _mean,
    "lr": _worst,
    "loss_scale": min,
    "step_time": max,
    "host_memory": max,
    "device_memory": max,
    "dead_fraction": min,
    "_rows": sum,
    "_host_free": min,
    "_device_free": min,
    "_workers": max,
    "_snapshot_interval": max,
    "_checkpoint": max,
    "_terminate": max,
    "_unfrozen": max,
    "_replica": max,
}


class Ranks:
    """With one process, every method returns what it was given."""

    def __init__(self) -> None:
        many = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.rank = dist.get_rank() if many else 0
        self.size = dist.get_world_size() if many else 1
        self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        # A group of its own, on the host: it cannot interleave with the model's collectives.
        self._group = dist.new_group(backend="gloo") if many else None
        self._combine = dict(_COMBINE)
        self._validated: list[str] = []
        self.is_alone = False
        self.background_group: Any = None
        # What must work while other ranks are stuck or gone goes through the rendezvous store.
        self._store: Any = None
        if many:
            shared: Any = dist.distributed_c10d._get_default_store()
            store = shared.clone()  # a connection that the loop cannot block
            prefix = f"autopilot/{self.gather(uuid.uuid4().hex)[0]}"
            self._store = torch._C._distributed_c10d.PrefixStore(prefix, store)

    def open_background_group(self) -> None:
        """For collectives on another thread."""
        self.background_group = dist.new_group(backend="gloo") if self.size > 1 else None

    def close(self) -> None:
        """Lets go of the connections, so that `destroy_process_group` ends them."""
        self._group = self.background_group = self._store = None
        self.is_alone = True

    @property
    def leads(self) -> bool:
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
        """Whether all ranks call this at `step` in time. All get the same answer, once a run."""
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
            for group, (_, store) in dist.distributed_c10d._world.pg_map.items():
                for interface in count():
                    if not store.delete_key(f"cpu//{interface}/{dist.get_rank(group)}"):
                        break
        self.gather(None)

    def publish_error(self, cause: str) -> None:
        """The others see only a broken connection when a rank fails, so it says why first."""
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                words = f"rank {self.rank} raised {cause}".encode(errors="replace")
                self._store.compare_set("word", "", words)
                self._store.compare_set("met", "", "no")

    def peer_error(self) -> str | None:
        """What the first rank to fail has said."""
        with contextlib.suppress(RuntimeError):
            if self._store is not None and self._store.check(["word"]):
                return str(self._store.get("word").decode())
        return None

    def share(self, metrics: list[str], sharded: bool) -> None:
        """Sets which of the user's metrics travel. The others stay on the rank that saw them."""
        self._validated = sorted({"val_loss", *metrics})
        self._combine = dict.fromkeys(metrics, _mean) | _COMBINE
        self._combine["grad_norm"] = _hypot if sharded else _worst

    def gather(self, value: Result) -> list[Result]:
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
        """What was merged is taken out of `mine`; what is left there was not shared."""
        names, validated = list(self._combine), self._validated
        values = [mine.numbers.pop(name, None) for name in names]
        values += [mine.validation.pop(name, None) for name in validated]
        row = [bool(mine.facts), *(v is not None for v in values), *(v or 0.0 for v in values)]
        table = torch.empty(self.size, len(row), dtype=torch.float64, device="cpu")
        dist.all_gather(list(table), table.new_tensor(row), group=self._group)
        rows: list[list[float]] = table.tolist()
        merged = StepMetrics({})
        by_rank: dict[str, dict[int, float]] = {}
        for index, name in enumerate([*names, *validated], start=1):
            given = {rank: r[index + len(values)] for rank, r in enumerate(rows) if r[index]}
            if given and index <= len(names):
                merged.numbers[name] = self._combine[name](list(given.values()))
                by_rank[name] = given
            elif given:
                merged.validation[name] = _mean(list(given.values()))
        merged.numbers.pop("_replica", None)
        if len(by_rank.get("_replica", ())) == self.size:
            merged.replicas = list(by_rank["_replica"].values())
        suspects = _outliers(by_rank.get("loss", {})) or _outliers(by_rank.get("grad_norm", {}))
        if any(r[0] for r in rows):
            reports = self.gather(mine.facts)
            for facts in reversed(reports):
                merged.facts.update({k: v for k, v in facts.items() if v or k not in merged.facts})
            struck = [
                r for r, facts in enumerate(reports) if facts.get("damaged") or "oom" in facts
            ]
            suspects = struck or suspects
            # A rank that cannot split its batch decides for all.
            ooms = [facts["oom"] for facts in reports if "oom" in facts]
            if ooms:
                merged.facts["oom"] = max(ooms, key=lambda oom: "obstacle" in oom)
        if suspects and len(suspects) < self.size:
            merged.facts["rank"] = suspects[0]
        return merged


def _outliers(values: dict[int, float]) -> list[int]:
    """The ranks whose value is not finite, or else the one that is far above all the others."""
    broken = [rank for rank, value in values.items() if not math.isfinite(value)]
    if broken or len(values) < 2:
        return broken
    *_, second, first = sorted(values, key=values.__getitem__)
    return [first] if values[first] > 3 * abs(values[second]) else []
