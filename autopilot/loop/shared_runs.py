"""Makes one run of those that `wrap` has opened for several optimizers of one model."""

import weakref

from autopilot.loop import optimizers
from autopilot.loop.run import Run

_runs: list["weakref.ref[Run]"] = []  # in the order in which they were opened


def offer_to_older_runs(new: Run) -> None:
    """Lets an open run of the same model take this one's optimizer over, if they share a loss."""
    model = new.updates.objects.model
    alive = [run for held in _runs if (run := held()) and not run.closed]
    _runs[:] = map(weakref.ref, [*alive, new])
    if not (older := [run for run in alive if run.updates.objects.model is model]):
        return
    controllers = [run.updates.controller for run in (new, *older)]
    new.listeners.append(
        optimizers.SharedLossWatch(controllers, lambda index: _take_over(older[index], new))
    )
    checkpointer, steps = older[0].updates.checkpointer, older[0].updates.controller.steps
    if checkpointer.files.awaits_optimizers and steps == checkpointer.resumed_step:
        _take_over(older[0], new)  # it has just resumed a checkpoint of more optimizers


def _take_over(run: Run, later: Run) -> None:
    """Guards the optimizer of a later run of the same model too, and closes that one."""
    mine, theirs = run.updates, later.updates
    obstacle = optimizers.obstacle_to_sharing(mine.controller, theirs.controller)
    if obstacle is None and theirs.in_batches:
        obstacle = "the later pilot runs the batches"
    if obstacle is not None:
        mine.recorder.warn(
            f"another pilot's optimizer trains this model too, but {obstacle}, so each is "
            "rolled back on its own; wrap(model, [one, other]) guards them together"
        )
        return
    mine.objects.add_optimizer(theirs.objects)
    files = mine.checkpointer.files
    if files.awaits_optimizers:  # the checkpoint that was resumed has its state
        mine.snapshots.train_state.refresh()
        files.load_newest()
    else:
        mine.snapshots.absorb(theirs.snapshots)
    theirs.recorder.set_status("finished", f"went on as a part of {run.recorder.run_dir}")
    later.successor = run
    run.on_close, later.on_close = run.on_close + later.on_close, []
    later.close()
    mine.add_optimizer(theirs.objects.optimizer)
