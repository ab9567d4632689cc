"""A checkpoint's files with one rank's own weights or optimizer state.

Pipeline stages and experts have weights of their own, and ZeRO divides the optimizer's state.
"""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autopilot.core.errors import AutopilotError
from autopilot.training.checkpoints.manifest import Fingerprints, fingerprint
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.host_copy import host_copy
from autopilot.training.optimizer_state import parameters_of, zero_shard
from autopilot.training.serialization import load_file, save_file


def write(draft: Path, ranks: Ranks, own: dict[str, Any]) -> Fingerprints:
    """Every rank writes its file, and gets the checksums of all. It raises on all if one fails."""
    name, problem, mine = f"rank-{ranks.rank}.pt", None, {}
    try:
        save_file(own, draft / name)
        mine = fingerprint(draft / name)
    except Exception as error:
        problem = f"rank {ranks.rank}: {getattr(error, 'strerror', None) or error}"
    written = ranks.gather((name, mine, problem))
    if problems := [problem for _, _, problem in written if problem]:
        raise OSError(problems[0])
    return {name: checksum for name, checksum, _ in written}


def read(path: Path, rank: int) -> dict[str, Any]:
    """One rank's file, memory-mapped."""
    own: dict[str, Any] = load_file(path / f"rank-{rank}.pt")
    return own


def read_optimizer(
    path: Path, world_size: int, ranks: Ranks, optimizer: Optimizer
) -> dict[str, Any]:
    """This rank's optimizer state dict. At another world size it is put together from all files."""
    if world_size == ranks.size and zero_shard(optimizer) is None:
        return dict(host_copy(read(path, ranks.rank)["optimizer"]))
    stored = [read(path, rank)["optimizer"] for rank in reversed(range(world_size))]
    state = {number: values for each in stored for number, values in each["state"].items()}
    parameters = parameters_of(optimizer)
    if (shard := zero_shard(optimizer)) is not None:
        held = {id(p) for p in parameters_of(shard)}
        state = {
            number: values for number, values in state.items() if id(parameters[number]) in held
        }
    elif any(_is_sliced(values, parameters[number]) for number, values in state.items()):
        raise AutopilotError(
            f"{path} holds a slice of the optimizer's state for each of {world_size} ranks; "
            "resume it on as many"
        )
    return dict(host_copy({"state": state, "param_groups": stored[-1]["param_groups"]}))


def _is_sliced(state: dict[str, Any], parameter: Tensor) -> bool:
    tensors = [value for value in state.values() if isinstance(value, Tensor) and value.ndim]
    return bool(tensors) and all(value.shape != parameter.shape for value in tensors)
