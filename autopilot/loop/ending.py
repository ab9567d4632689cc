"""What follows a stop or a give-up at once: the status, the weights on disk, and the error."""

from pathlib import Path

from autopilot.errors import TrainingStopped
from autopilot.loop import searches
from autopilot.loop.recorder import Recorder
from autopilot.state.checkpoint_folder import BEST
from autopilot.state.weights_files import LAST, FinalWeights


class Ending:
    """Makes sure that a stopped run's weights are saved, whatever the script does next."""

    def __init__(self, weights: FinalWeights, recorder: Recorder) -> None:
        self._weights, self._recorder = weights, recorder
        self._name: str | None = None  # of the file, while it is yet to be written
        self._path: Path | None = None
        self._has_best_file = False

    def stopped(self, reason: str, gave_up: bool, restored_best: bool) -> None:
        """Any thread may call it."""
        self._recorder.set_status("gave_up" if gave_up else "stopped", reason)
        self._name = BEST if restored_best else LAST

    def save_weights(self, together: bool) -> None:
        """After `stopped`, writes them once. `together` says that every rank is calling it."""
        name, self._name = self._name, None
        if name is not None:
            with self._recorder.guarded("saving the final weights"):
                self._path = self._weights.save_current(name, together)
                message = f"the weights that the run ended with are in {self._path}"
                self._recorder.announce(message, weights_file=str(self._path))

    def keep_best(self) -> None:
        """Writes the best weights at once, since the run may be killed. Every rank must call it."""
        self._has_best_file = True
        with self._recorder.guarded("saving the best weights"):
            if path := self._weights.save_best(BEST, together=True):
                self._recorder.announce(f"the best validation's weights so far are in {path}")

    def renew_best(self) -> None:
        """After a better validation. Shards cannot wait for `close`, as they need all ranks."""
        if self._has_best_file and self._weights.sharded:
            self.keep_best()

    def error(self, reason: str, gave_up: bool) -> TrainingStopped:
        """The exception for a loop that goes on after the stop."""
        self.save_weights(together=False)
        if self._path is not None:
            reason += f". The weights that the run ended with are in {self._path}"
        return searches.stop_error_class()(reason, gave_up)
