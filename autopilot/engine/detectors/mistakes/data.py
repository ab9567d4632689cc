"""Mistakes in how data and gradients are shared out among epochs, workers and ranks."""

from autopilot.engine.detectors.mistakes.base import Measured, Mistake, MistakeDetector, named
from autopilot.engine.registry import register


@register
class RepeatedData(MistakeDetector):
    """The model is given the same inputs where they should differ.

    That is in every update (`one_batch`), in every epoch of a loader that shuffles (`same_order`),
    from each worker of a stream (`same_in_workers`) or on several ranks (`same_on_ranks`); or the
    data set draws from a generator that each worker has a copy of (`copied_generator`).

    Except for `same_on_ranks`, it needs a DataLoader. Random augmentation hides a repeated order.
    """

    name = "repeated_data"
    MIN_BATCHES = 3  # different ones, each of which came again

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        kind = measured["kind"]
        if kind == "one_batch" and (measured["batches"] or 0) > 1:
            return Mistake(
                f"{measured['updates']} updates in a row had the same batch, though the DataLoader "
                f"has {measured['batches']}",
                "Loop over the loader, since next(iter(loader)) starts it again each time, and "
                "check that the data set uses its index.",
            )
        if kind == "same_order":
            return Mistake(
                "the second epoch repeats the batches of the first, though the DataLoader shuffles",
                "Call sampler.set_epoch(epoch) before each epoch."
                if measured["distributed"]
                else "Do not set the seed again for each epoch, or wrap the loader in cycle().",
            )
        if kind == "same_in_workers":
            whole = measured["runs"][1:-1]  # the sample cuts the first and the last short
            if len(whole) >= 2 and set(whole) == {measured["workers"]}:
                return Mistake(
                    f"the DataLoader's {measured['workers']} workers all yield the same batches",
                    "Use get_worker_info() in __iter__ to give each worker its own share.",
                )
        if kind == "same_on_ranks" and measured["batches"] >= cls.MIN_BATCHES:
            return Mistake(
                f"{len(measured['ranks'])} ranks train on the same batches",
                "Use a DistributedSampler, or seed the data with the rank.",
            )
        if kind == "copied_generator":
            return Mistake(
                f"each DataLoader worker gets a copy of the random generator {named(measured)}, so "
                "its draws repeat across workers and epochs",
                "Draw from torch's or NumPy's global generator, which are seeded for each worker, "
                "or seed this one in a worker_init_fn.",
            )
        return None


@register
class ReplicaDrift(MistakeDetector):
    """DDP does not average the gradients: the ranks' norms differed in three updates of six.

    Updates under `no_sync`, as in local SGD, and a DDP with a communication hook or with ignored
    parameters are left alone. One rank's copy of the weights going bad is `nan`'s to repair.
    """

    name = "replica_drift"
    MIN_UPDATES = 3
    MIN_GAP = 1e-4  # of the norm; unlike devices may round differently

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        gaps = [gap for gap in measured["gaps"] if gap > cls.MIN_GAP]
        if len(gaps) < cls.MIN_UPDATES:
            return None
        return Mistake(
            "DDP is not averaging the gradients, so each rank trains a model of its own: their "
            f"norms differ by up to {max(gaps):.1%}",
            "Call the DistributedDataParallel object itself, not its .module or a method of that.",
        )
