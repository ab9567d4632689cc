"""Which way an optimizer moves its objective, given torch's `maximize=True`."""

from typing import NamedTuple

from torch.optim import Optimizer


class Direction(NamedTuple):
    """Where groups differ, as in a Lagrangian, that of most of the weights in the update counts.

    The others are the model's opponent. Like the data, they are no part of a test.
    """

    sign: float = 1.0  # -1 where the objective is raised
    opponents: frozenset[int] = frozenset()  # parameters, by id


_DESCENT = Direction()


def direction_of(optimizer: Optimizer) -> Direction:
    groups = optimizer.param_groups
    if not any(group.get("maximize") for group in groups):
        return _DESCENT
    up, down = (
        [p for group in groups if bool(group.get("maximize")) is side for p in group["params"]]
        for side in (True, False)
    )
    if not down:
        return Direction(-1.0)
    sizes = [sum(p.numel() for p in side if p.grad is not None) for side in (up, down)]
    if sizes[0] > sizes[1]:
        return Direction(-1.0, frozenset(map(id, down)))
    return Direction(1.0, frozenset(map(id, up)))
