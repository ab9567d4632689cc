"""autopilot at its defaults, in both of its styles."""

from collections.abc import Iterable

import autopilot
from benchmarks.faults.data import Batch
from benchmarks.faults.peers import Arm, LossFunction

QUIET = {"tracker": "none", "progress": "off", "report": False}


class Piloted(Arm):
    """Hands the step to `pilot.step`."""

    def open(self) -> None:
        self.pilot = autopilot.wrap(
            self.model,
            self.optimizer,
            self.scheduler,
            scaler=self.scaler if self.scaler.is_enabled() else None,
            config={**QUIET, "clip_norm": self.clip_norm},
        )

    def batches(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        for batch in batches:
            if self.pilot.should_stop:
                return
            yield batch

    def update(self, step: int, loss_fn: LossFunction, batch: Batch) -> None:
        self.pilot.step(loss_fn, batch)

    def validated(self, loss: float) -> None:
        self.pilot.observe(val_loss=loss)

    def close(self) -> None:
        self.pilot.close()
        for decision in self.pilot.decisions:
            done = "; ".join(decision.changes or decision.actions)
            outcome = f" ({decision.outcome})" if decision.outcome else ""
            log = self.interventions if decision.intervention else self.alerts
            log.append(
                f"step {decision.step}: {decision.detector}: {done}{outcome}. {decision.message}"
            )


class PilotedLoop(Piloted):
    """Keeps the user's own loop, which cannot recover from out-of-memory."""

    def update(self, step: int, loss_fn: LossFunction, batch: Batch) -> None:
        self.pilot.observe(loss=self.backward(loss_fn, batch))
        self.apply()
