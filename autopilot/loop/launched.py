"""What `autopilot run` needs of a session, beyond what a script can ask of a pilot."""

from collections.abc import Callable, Iterable

from autopilot._torch.loop_hooks import ClipCall
from autopilot.config.trackers import Trackers
from autopilot.loop.assembly import Components
from autopilot.loop.loss_capture import LossCapture
from autopilot.records import Unprotected
from autopilot.state.checkpoint_folder import BEST

_LAST_PROTECTED = "last-protected.pt"


class LaunchedSession:
    """The extra methods of a session that was opened for a script, in the middle of an update."""

    def __init__(self, parts: Components, make_way: Callable[[], None]) -> None:
        self._parts = parts
        self.make_way = make_way

    @property
    def best(self) -> tuple[int, float] | None:
        """The step and value of the best validation."""
        return self._parts.controller.best

    def continue_update(self, capture: LossCapture, clips: Iterable[ClipCall]) -> None:
        """Takes in the backward passes and clips that came before the session was opened."""
        meter = self._parts.meter
        meter.loss_capture.continue_from(capture)
        for call in clips:  # each still holds the norms from before it
            meter.loop_clip.before_clip(call)
            meter.loop_clip.after_clip(call)

    def join_tracker_runs(
        self, settings: Trackers, mlflow_run: tuple[str | None, str] | None
    ) -> bool:
        """Returns whether the script has opened a tracker run that is new to the session."""
        return self._parts.recorder.join_tracker_runs(settings, mlflow_run)

    def record_unprotected(self, part: Unprotected, message: str) -> None:
        """Before an unprotected optimizer takes over, the weights are saved as they are."""
        parts = self._parts
        if part == "optimizer" and parts.ranks.size == 1:
            with parts.recorder.guarded("saving the last protected weights"):
                path = parts.final_weights.save_current(_LAST_PROTECTED, together=False)
                message += f"; the weights from before it are in {path.name}"
        parts.recorder.warn(message, part)

    def save_best_weights(self) -> None:
        with self._parts.recorder.guarded("saving the best weights"):
            self._parts.final_weights.save_best(BEST)
