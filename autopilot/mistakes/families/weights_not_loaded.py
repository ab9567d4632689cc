"""Saved state that the script meant to load, and did not."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from autopilot._torch.user_code import user_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import (
    NEVER,
    LoopCheck,
    Measurement,
    Mistake,
    MistakeDetector,
    Values,
    named,
)
from autopilot.mistakes.lazy import torch, unloaded
from autopilot.redact import redact

_UPDATES = 16  # to wait for the optimizer's state, since a GradScaler skips the first few


@dataclass
class NoKeyMatched(Measurement):
    """A state dict that has none of a module's keys. Its load was heard, or is inferred."""

    kind = "no_key_matched"
    names: list[str]
    keys: int
    given: str
    wanted: str
    heard: bool

    def judge(self) -> Mistake:
        subject = named(self.names)
        if self.heard:
            message = f"load_state_dict matched 0 of {self.keys} keys, so {subject} got no weights"
        else:
            message = f"the script holds {self.keys} saved tensors that never reached {subject}"
        return Mistake(
            f"{message}: they have names like '{self.given}', and it has '{self.wanted}'",
            "Rename the keys to match, and check the missing_keys that load_state_dict returns, "
            "since strict=False hides them.",
        )


@dataclass
class OptimizerNotResumed(Measurement):
    """The scheduler had been `stepped` so often before an optimizer's first update."""

    kind = "optimizer_not_resumed"
    optimizer: str
    scheduler: str
    stepped: int
    per_update: int

    def judge(self) -> Mistake | None:
        # A loop may step its scheduler first, and once for each accumulated batch.
        if self.stepped <= max(self.per_update, 1):
            return None
        return Mistake(
            f"{self.scheduler} was resumed at step {self.stepped}, but {self.optimizer} starts "
            "from step 0, without its moments",
            "Save optimizer.state_dict() with the checkpoint, and load it with the scheduler's.",
        )


def measure_loads(model: torch.nn.Module) -> NoKeyMatched | None:
    """Looks among the model's loads, or if none was heard, for the remains of an earlier one."""
    with suppress(Exception):  # the process may hold any kind of object
        heard = bool(unloaded.loads_into(model))
        if found := unloaded.find_heard(model) if heard else unloaded.find_unheard(model):
            module, keys, given, wanted, where = found
            return NoKeyMatched([module], keys, redact(given), wanted, heard, where=where)
    return None


def steps_of(scheduler: Any) -> int:
    count = getattr(scheduler, "last_epoch", 0)
    return count if isinstance(count, int) else 0


def measure_resume(
    optimizer: torch.optim.Optimizer, scheduler: Any, stepped: int, per_update: int = 0
) -> OptimizerNotResumed:
    """For an optimizer that keeps moments and had none."""
    names = type(optimizer).__name__, type(scheduler).__name__
    return OptimizerNotResumed(*names, stepped, per_update)


class LoadCheck(LoopCheck):
    """Judges the loads up to the first update, and then compares two counts of steps."""

    def setup(self) -> None:
        self._wrapped_at = user_line()
        self._early_loads = unloaded.loads_into(self.objects.outer)
        self._unloaded = measure_loads(self.objects.outer)
        # Where a run opens at its first update, a count with no load is of a late start.
        has_begun = any(self.gradient(p) is not None for p in self.objects.optimized())
        self._stepped = (
            steps_of(self.objects.scheduler) if self._early_loads or not has_begun else 0
        )

    def after_read(self, values: Values) -> None:
        if self.updates == 1:
            return self._judge_loads()
        if self.updates == 2:
            self._per_update = steps_of(self.objects.scheduler) - self._first_count
        state = self.objects.backend.optimizer_state
        if not state and self.updates < _UPDATES:
            return None
        if any("step" in one and "exp_avg" in one for one in state.values()):
            optimizer, scheduler = self.objects.optimizer, self.objects.scheduler
            found = measure_resume(optimizer, scheduler, self._stepped, self._per_update)
            lines = [load.where for load in unloaded.loads_into(self.objects.outer)]
            self.report(replace(found, where=lines[-1] if lines else self._wrapped_at))
        return self.sleep(NEVER)

    def _judge_loads(self) -> None:
        self._first_count = steps_of(self.objects.scheduler)
        if unloaded.loads_into(self.objects.outer) != self._early_loads:
            self._unloaded, self._stepped = measure_loads(self.objects.outer), self._first_count
        if self._unloaded:
            self.report(self._unloaded)
        if self._stepped < 2 or self.objects.backend.optimizer_state:
            self.sleep(NEVER)


@register
class WeightsNotLoaded(MistakeDetector):
    """Saved state did not arrive.

    `load_state_dict(strict=False)` matched no key (`no_key_matched`), or the scheduler was resumed
    and an optimizer with moments was not (`optimizer_not_resumed`).

    It hears each load from `import autopilot` to the first update. For an earlier one, the script
    must still hold the state dict, whose keys differ by a prefix.
    """

    name = "weights_not_loaded"
    checks = (LoadCheck,)
    kinds = (NoKeyMatched, OptimizerNotResumed)
    explains_the_curve = True
