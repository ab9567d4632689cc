"""Mistakes with the learning-rate scheduler."""

from autopilot.engine.detectors.mistakes.base import Measured, Mistake, MistakeDetector
from autopilot.engine.registry import register

_BY_EPOCH = "Call scheduler.step() once an epoch, or give the schedule its lengths in updates."


@register
class ScheduleMisuse(MistakeDetector):
    """The schedule does not fit the run.

    The rate stays under a millionth of its peak while the run goes on (`vanished`), a cosine that
    is stepped at each update is past its end (`overrun`), the scheduler is not stepped
    (`never_stepped`), or it starts again beside an optimizer that was resumed (`restarted`).

    A scheduler that could be one for epochs counts as never stepped only in the seventh pass
    through `pilot.batches`, after two validations.
    """

    name = "schedule_misuse"
    TAIL = 0.1  # the share of a run that a decay may spend near zero
    MIN_EPOCHS = 7  # a schedule is often held back for a few
    MAX_EPOCHS = 1000  # a longer one-cycle schedule counts updates

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        rule = {
            "vanished": cls._vanished,
            "overrun": cls._overrun,
            "never_stepped": cls._never_stepped,
            "restarted": cls._restarted,
        }
        return rule[measured["kind"]](measured)

    @classmethod
    def _vanished(cls, measured: Measured) -> Mistake | None:
        updates, low_for, scheduler = (measured[k] for k in ("updates", "low_for", "scheduler"))
        total, position = measured["total_steps"], measured["position"]
        if low_for < cls.TAIL * position or (total and position - low_for > (1 - cls.TAIL) * total):
            return None
        message = (
            f"the learning rate is {measured['rate']:.2g}, from a peak of {measured['peak']:.2g}, "
            f"so the last {low_for} updates have changed nothing"
        )
        if low_for > updates:  # it has been there from the start, as before a delayed warm-up
            if scheduler is None or measured["stepped"] != 0:
                return None
            return Mistake(
                f"the learning rate is still {measured['rate']:.2g} after {low_for} updates, "
                f"and {scheduler} has not been stepped",
                "Call scheduler.step() after each optimizer.step().",
            )
        if _stepped_each_update(measured):
            fix = f"{_BY_EPOCH} If it has them, the run has outlasted it."
            return Mistake(f"{message}; {scheduler} is stepped at every update", fix)
        if scheduler is None and not measured["rate"]:  # that is one way to freeze a model
            return None
        return Mistake(message, "Check how often the schedule is stepped, and its length.")

    @classmethod
    def _overrun(cls, measured: Measured) -> Mistake | None:
        if not _stepped_each_update(measured):
            return None
        return Mistake(
            f"{measured['scheduler']} ends after {measured['horizon']} steps but is stepped at "
            "every update, so the rate goes up and down again",
            _BY_EPOCH,
        )

    @classmethod
    def _never_stepped(cls, measured: Measured) -> Mistake | None:
        horizon, total = measured["horizon"] or 0, measured["total_steps"]
        too_long = measured["by_batch"] and horizon > cls.MAX_EPOCHS
        counts_updates = too_long or (total and abs(horizon - total) <= 2 * cls.TAIL * total)
        epochs_passed = measured["epochs"] >= cls.MIN_EPOCHS and measured["validations"] > 1
        if not (counts_updates or epochs_passed):
            return None
        return Mistake(
            f"{measured['scheduler']} has not been stepped in {measured['updates']} updates, so "
            f"the learning rate is still {measured['rate']:.2g}",
            "Step it after each update; under Lightning, set its interval to 'step'."
            if counts_updates
            else "Call scheduler.step(), after each update or each epoch as the schedule counts.",
        )

    @classmethod
    def _restarted(cls, measured: Measured) -> Mistake | None:
        return Mistake(
            f"the optimizer was resumed at a rate of {measured['rate']:.2g}, but "
            f"{measured['scheduler']} starts again, at {measured['expected']:.2g}",
            "Save scheduler.state_dict() with the checkpoint, and load it with the optimizer's.",
        )


def _stepped_each_update(measured: Measured) -> bool:
    return bool((measured["stepped"] or 0) > measured["updates"] / 2)
