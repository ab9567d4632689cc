"""autopilot at its defaults, in each of the three styles of loop."""

from pathlib import Path

import autopilot
from benchmarks.faults.data import Batch
from benchmarks.faults.peers import Arm, Clipped, Event, LossFunction

QUIET = {"tracker": "none", "progress": "off", "report": False}


class Wrapped(Arm):
    """What the styles share: `wrap`, reporting validation losses, and stopping when asked."""

    total_steps: int | None = None

    def settings(self) -> dict[str, object]:
        return {
            **QUIET,
            "clip_norm": self.clip_norm,
            "defaults": "bold" if self.stops_early else True,
        }

    def open(self) -> None:
        self.pilot = autopilot.wrap(
            self.model,
            self.optimizer,
            self.scheduler,
            scaler=self.scaler if self.scaler.is_enabled() else None,
            config=self.settings(),
            total_steps=self.total_steps,
            run_dir=Path.cwd() / self.name,
        )

    @property
    def should_stop(self) -> bool:
        return self.pilot.should_stop

    def validated(self, loss: float) -> None:
        self.pilot.observe(val_loss=loss)

    def close(self) -> None:
        self.pilot.close()
        whose = "" if self.name == "run" else f"{self.name}: "
        for decision in self.pilot.decisions:
            summary = f"{whose}{decision.detector}: {'+'.join(decision.actions)}"
            if decision.intervention and decision.changes:
                summary += f" [{'; '.join(decision.changes)}]"
            if decision.outcome:
                summary += f" ({decision.outcome})"
            log = self.interventions if decision.intervention else self.alerts
            kind = decision.evidence.get("kind", "")
            log.append(Event(decision.step, summary, decision.message, kind))


class Piloted(Wrapped):
    """Hands the step to `pilot.step`."""

    def update(self, step: int, loss_fn: LossFunction, batch: Batch) -> None:
        self.pilot.step(loss_fn, batch)


class PilotedLoop(Wrapped):
    """Keeps the user's own loop, and reports its loss with `observe`."""

    def update(self, step: int, loss_fn: LossFunction, batch: Batch) -> None:
        self.pilot.observe(loss=self.backward(loss_fn, batch))
        self.apply()


class WrapAlone(Wrapped, Clipped):
    """Leaves the update as it was: the loop clips by itself, and reports no training loss."""

    def settings(self) -> dict[str, object]:
        return dict(QUIET)
