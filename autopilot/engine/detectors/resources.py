"""Detectors of memory that runs out or leaks, and of a loop that is slow, hung or idle."""

import math
from itertools import pairwise

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.engine.detectors.base import Detector
from autopilot.engine.registry import register
from autopilot.records import Finding, Observation

_WINDOWS = (2, 32, 512)  # samples to a window: for fast, slow and very slow leaks
_FLOORS = 7
_MB = 2**20


_PHASES = {
    "update": "in the optimizer's update",
    "backward": "in the backward pass, which cannot be run again",
    "validation": "in validation",
}


@register
class Oom(Detector):
    """Reports an allocation that failed.

    The evidence `phase` is `batch` in a pass that can be run again, `backward` in a backward pass
    of your own, `validation` in a call without gradients, and `update` inside the optimizer.
    `can_split` says whether `halve_batch` has a remedy. If it has none, or if no policy acts, the
    error is raised with its cause.

    It cannot see the system's own out-of-memory killer, which ends the process without an error.
    """

    name = "oom"
    sees = ("oom",)
    evidence = ("rows", "phase", "can_split")
    fatal = True
    rewinds = False

    def check(self, seen: Observation) -> Finding | None:
        facts = seen.facts
        rows, phase = facts.get("rows"), facts.get("phase", "batch")
        where = _PHASES.get(phase, "in a batch")
        if phase == "batch" and rows:
            where = f"with {rows} row{'s' if rows > 1 else ''} in one pass"
        obstacle = facts.get("obstacle")
        return self.found(
            seen,
            f"out of memory {where}",
            obstacle or "Mixed precision or shorter inputs would take less memory.",
            rows=rows,
            phase=phase,
            can_split=not obstacle,
            error=facts.get("error", ""),
        )


@register
class MemoryGrowth(Detector):
    """Reports a leak of host memory (loader workers included) or of device memory.

    The lowest use in a stretch of samples must have risen six times in a row, by `min_megabytes` in
    all, at a pace that exhausts the memory within `hours`. Stretches of three lengths are watched,
    for fast and slow leaks. The leak is reported again when the time left has halved.

    It gives a false alarm for a cache that fills during the first epoch and then stops growing.
    """

    class Settings(Detector.Settings):
        min_megabytes: PositiveFloat = 64.0
        """The least growth worth a report."""
        hours: PositiveFloat = 48.0
        """Report only if memory would run out within this time."""

    name = "memory_growth"
    sees = ("sample",)
    evidence = ("where", "seconds_left", "bytes_per_step")
    rewinds = False
    settings: Settings

    def reset(self) -> None:
        self.open: dict[str, list[float]] = {}  # samples so far, and their least
        self.floors: dict[str, list[list[float]]] = {}  # step, time, bytes
        self.told: dict[str, float] = {}

    def check(self, seen: Observation) -> Finding | None:
        finding = None
        for where in ("host", "device"):
            used = seen.metrics.get(f"{where}_memory")
            if used is None:
                continue
            for window in _WINDOWS:
                key = f"{where}/{window}"
                count, least = self.open.get(key, (0, used))
                self.open[key] = [count + 1, min(least, used)]
                if count + 1 == window:
                    floor = [seen.step, seen.time, self.open.pop(key)[1]]
                    self.floors[key] = [*self.floors.get(key, [])[1 - _FLOORS :], floor]
                    finding = finding or self._judge(seen, where, self.floors[key])
        return finding

    def _judge(self, seen: Observation, where: str, floors: list[list[float]]) -> Finding | None:
        steps, seconds, grown = (new - old for old, new in zip(floors[0], floors[-1], strict=True))
        if len(floors) < _FLOORS or grown < self.settings.min_megabytes * _MB or steps <= 0:
            return None
        # Steady, so that one large allocation among small ones is not taken for a leak.
        if any(new[2] - old[2] < grown / 30 for old, new in pairwise(floors)):
            return None
        free = seen.facts.get("host_free") if where == "host" else seen.facts.get("device_free")
        left = (math.inf if free is None else free) * seconds / grown
        if not left < min(3600 * self.settings.hours, self.told.get(where, math.inf) / 2):
            return None
        self.told[where] = left
        return self._finding(
            seen,
            f"{where} memory grows by {grown / steps / _MB:.3g} MB a step and will run out in "
            f"about {_duration(left)}",
            "Look for tensors kept from step to step, such as `total += loss` without `.item()`.",
            "Loader workers copy Python lists as they read them: hold the data in arrays."
            if where == "host" and seen.facts.get("workers")
            else "",
            evidence={"where": where, "seconds_left": left, "bytes_per_step": grown / steps},
            onset=int(floors[0][0]),
        )


@register
class Slowdown(Detector):
    """Reports steps that have become much slower than usual.

    The median step must take `ratio` times as long as usual for three windows in a row, with
    `min_seconds` lost in all. The new pace then counts as usual.

    It also reports sequences or images that grow by design, and other jobs on the machine.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(2.0, gt=1)
        """How many times the usual step time is slow."""
        min_seconds: PositiveFloat = 2.0
        """The least lost time worth a report."""

    name = "slowdown"
    sees = ("window",)
    evidence = ("usual", "ratio")
    rewinds = False
    settings: Settings

    def reset(self) -> None:
        self.usual = math.nan
        self.streak = self.onset = 0
        self.lost = 0.0

    def check(self, seen: Observation) -> Finding | None:
        window = self.run.loss_stats.windows[-1]
        pace, usual = window.step_time, self.usual
        if not pace > self.settings.ratio * usual > 0:
            # Up slowly, so that a creeping slowdown still comes to stand out.
            self.usual = usual + (pace - usual) * (0.002 if pace > usual else 0.2)
            if math.isnan(self.usual):
                self.usual = pace
            self.streak, self.lost = 0, 0.0
            return None
        if not self.streak:
            self.onset = window.first_step
        self.streak += 1
        self.lost += (pace - usual) * (window.last_step - window.first_step + 1)
        if self.streak < 3 or self.lost < self.settings.min_seconds:
            return None
        self.usual, self.streak, self.lost = pace, 0, 0.0
        return self._finding(
            seen,
            f"a step takes {_duration(pace)}, {pace / usual:.1f} times the usual "
            f"{_duration(usual)}",
            "Look for a starved loader, swapping, throttling or another job on the device.",
            evidence={"step_time": pace, "usual": usual, "ratio": pace / usual},
            onset=self.onset,
        )


def _duration(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms"


_HANG_ADVICE = {
    "data": "Look for a deadlocked loader worker or a stalled file system; try num_workers=0.",
    "collective": "Another rank is stuck, dead or on a different code path: read its stacks.",
}


@register
class Hang(Detector):
    """Reports a loop in which no batch, update, metric or forward pass has come for too long.

    The timeout is `seconds` if that is set. Otherwise it is `factor` times the longest pause so
    far, and at least `min_seconds`. Compiling, saving and the time inside `pilot.long_phase()` do
    not count, and a model in eval mode gets five times as long.

    Every thread's stack is saved in the run folder, and `where` names what the loop is waiting for:
    `data`, `forward`, `backward`, `update`, `collective`, `between_epochs` or `loop`.

    The first long pause that does not call the model is reported, unless you declare it with
    `pilot.long_phase()`. Native code that hangs while it holds the interpreter lock stops the
    watchdog too, so only `autopilot run --restarts` notices it.
    """

    class Settings(Detector.Settings):
        seconds: PositiveFloat | None = None
        """A fixed timeout."""
        factor: PositiveFloat = 10.0
        """How many times the longest pause so far is a hang."""
        min_seconds: PositiveFloat = 300.0
        """The shortest learned timeout."""

    name = "hang"
    sees = ("hang",)
    evidence = ("where", "seconds")
    rewinds = False

    def check(self, seen: Observation) -> Finding | None:
        facts = seen.facts
        where = facts["where"]
        finding = self.found(
            seen,
            f"nothing has moved for {facts['seconds']:.0f} s; the loop is waiting in: "
            + where.replace("_", " "),
            _HANG_ADVICE.get(where, "If this pause is meant, put it inside pilot.long_phase()."),
        )
        finding.evidence.update(facts)
        return finding


@register
class NoUpdates(Detector):
    """Reports a loop in which batches or losses keep coming and the optimizer does not step.

    It gives a false alarm if the first update accumulates more than `batches` batches. It sees
    nothing in a loop that uses neither `pilot.batches` nor `pilot.observe`.
    """

    class Settings(Detector.Settings):
        batches: PositiveInt = 200
        """Batches without an update; at least ten times the most that an update has taken."""

    name = "no_updates"
    sees = ("no_updates",)
    evidence = ("batches",)
    rewinds = False

    def check(self, seen: Observation) -> Finding | None:
        return self.found(
            seen,
            f"{seen.facts['batches']} batches have gone by without an update",
            "Check the accumulation condition, and any `continue` before optimizer.step()."
            if seen.step > 1
            else "Check that the loop steps the optimizer that was wrapped.",
            batches=seen.facts["batches"],
        )
