"""What follows a stop or a give-up at once: the status, the weights on disk, and the error."""

from pathlib import Path

from autopilot.errors import TrainingStopped
from autopilot.loop import run_kinds
from autopilot.loop.recorder import Recorder
from autopilot.records import Decision
from autopilot.state.checkpoint_folder import BEST
from autopilot.state.weights_files import LAST, WeightsFiles


class Ending:
    """Makes sure that a stopped run's weights are saved, whatever the script does next."""

    def __init__(self, weights: WeightsFiles, recorder: Recorder) -> None:
        self.weights, self._recorder = weights, recorder
        self._name: str | None = None  # of the file, while it is yet to be written
        self._path: Path | None = None
        self._has_best_file = False
        self.always_saves_best = False  # for a script that has no pilot to ask for them

    def stopped(self, reason: str, gave_up: bool, restored_best: bool) -> None:
        """Any thread may call it."""
        self._recorder.set_status("gave_up" if gave_up else "stopped", reason)
        self._name = BEST if restored_best else LAST

    def renew_last(self) -> None:
        """At close, where the weights in `last.pt`, or those that the script saved, are stale."""
        self._name = LAST

    def save_weights(self, together: bool) -> None:
        """After `stopped`, writes them once. `together` says that every rank is calling it."""
        name, self._name = self._name, None
        if name is not None:
            with self._recorder.guarded("saving the final weights"):
                self._path = self.weights.save(name, together)
                message = f"the weights that the run ended with are in {self._path}"
                self._recorder.announce(message, weights_file=str(self._path))

    def after_validation(self, decisions: list[Decision], improved: bool) -> None:
        """Writes the best weights once the run overfits, since it may be killed. All ranks call it.

        Shards are renewed after each better validation too: they need all ranks, unlike `close`.
        """
        renews = improved and self._has_best_file and self.weights.sharded
        if renews or any(map(_leaves_overfitting, decisions)):
            self._has_best_file = True
            self._save_best("the best validation's weights so far", together=True)

    def save_at_close(self, stopped: bool) -> None:
        self.save_weights(together=False)  # after a stop that another thread decided
        # A run that was only told of its overfitting ends on worse weights than it had.
        overfitted = any(one.detector == "overfitting" for one in self._recorder.decisions)
        if (overfitted or self.always_saves_best) and not stopped:
            self._save_best("the best validation's weights", together=False)

    def _save_best(self, what: str, together: bool) -> None:
        with self._recorder.guarded("saving the best weights"):
            if path := self.weights.save_best(together):
                self._recorder.announce(f"{what} are in {path}")

    def error(self, reason: str, gave_up: bool) -> TrainingStopped:
        """The exception for a loop that goes on after the stop."""
        self.save_weights(together=False)
        if self._path is not None:
            reason += f". The weights that the run ended with are in {self._path}"
        return run_kinds.stop_error_class()(reason, gave_up)


def _leaves_overfitting(decision: Decision) -> bool:
    """Whether the model is left with worse weights than it had."""
    return decision.detector == "overfitting" and not (
        decision.acted and "restore_best" in decision.actions
    )
