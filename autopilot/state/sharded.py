"""Saving and loading sharded weights and optimizer state with torch.distributed.checkpoint."""

import contextlib
import pickle
from enum import Enum, EnumType
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.tensor import DTensor, distribute_tensor

from autopilot._torch import private
from autopilot._torch.wrappers import plain_name
from autopilot.state.host_memory import HostBuffer, bytes_needed, host_copy
from autopilot.state.objects import TrainingObjects
from autopilot.state.serialization import Fingerprints, fingerprint

FOLDER = "sharded"
_METADATA_CLASSES = {
    ("torch", "Size"),
    *private.DCP_INDEX_CLASSES,
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


def tensors_to_save(
    objects: TrainingObjects, weights: dict[str, Any], best: dict[str, Any]
) -> dict[str, Tensor]:
    """The live weights and optimizer state, and this rank's shards of the `best` weights."""
    tensors = {f"model/{name}": t for name, t in weights.items() if isinstance(t, Tensor)}
    for name, shard in best.items():
        if isinstance(shard, Tensor):
            tensors[f"best/{name}"] = sharded_like(weights[name], shard)
    for name, parameter in objects.named_parameters().items():
        for key, value in objects.backend.optimizer_state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"optimizer/{name}/{key}"] = value
    return tensors


def sharded_like(like: Tensor, shard: Tensor) -> Tensor:
    """`shard` as this rank's part of a DTensor such as `like`, though it may be on the host."""
    if not private.is_dtensor(like) or private.is_dtensor(shard):
        return shard
    spread = torch.empty_like(like, device=shard.device)  # `from_local` would move the shard
    private.local(spread).set_(shard)  # type: ignore[call-overload]
    return spread


def write_shards(tensors: dict[str, Any], folder: Path, group: Any) -> None:
    """Every rank writes its shards into `folder`. If one fails, all raise `OSError`."""
    # Copying ahead would open a CUDA context on GPU 0 from the checkpoint's thread.
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    planner = _OneAtATime(max(map(bytes_needed, tensors.values())))
    try:
        state_dict_saver.save(tensors, storage_writer=writer, planner=planner, process_group=group)
    except CheckpointException as error:  # not an Exception
        cause = next(iter(error.failures.values()))[0]
        raise OSError(str(cause.__context__ or cause)) from None


def save(tensors: dict[str, Tensor], draft: Path, rank: int, group: Any) -> Fingerprints:
    """Writes this rank's shards of a checkpoint, and returns the checksums of all ranks' files."""
    write_shards(tensors, draft / FOLDER, group)
    mine: Fingerprints = {}
    with contextlib.suppress(OSError):  # rank 0 then tries, and reports it
        mine = {f"{FOLDER}/{p.name}": fingerprint(p) for p in (draft / FOLDER).glob(f"__{rank}_*")}
    if group is None:
        return mine
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group=group)
    return {name: checksum for theirs in everyone for name, checksum in theirs.items()}


def load_best(objects: TrainingObjects, path: Path) -> dict[str, Tensor]:
    """This rank's shards of the best weights, on the host. Empty if they are not stored here."""
    stored = read_index(path).state_dict_metadata
    tensors = {
        key: sharded_like(live, torch.empty_like(private.local(live), device="cpu"))
        for name, live in objects.model.state_dict().items()
        if (key := f"best/{plain_name(name)}") in stored
    }
    if tensors:
        state_dict_loader.load(tensors, storage_reader=_Reader(path / FOLDER))
    return {key.removeprefix("best/"): private.local(tensor) for key, tensor in tensors.items()}


def plain_optimizer_state(objects: TrainingObjects) -> dict[str, Any]:
    """The optimizer's state other than tensors. It is kept out of DCP, which would pickle it."""
    state = objects.backend.optimizer_state
    return {
        "param_groups": objects.backend.state_dict()["param_groups"],
        "state": {
            name: {k: v for k, v in state[p].items() if not isinstance(v, Tensor)}
            for name, p in objects.named_parameters().items()
            if p in state
        },
    }


def load(objects: TrainingObjects, path: Path, plain: dict[str, Any]) -> None:
    """Loads into a model that is sharded over any number of ranks, or not at all."""
    stored = read_index(path).state_dict_metadata
    live = objects.model.state_dict()
    tensors = {f"model/{plain_name(name)}": t for name, t in live.items() if isinstance(t, Tensor)}
    named = objects.named_parameters()
    index = {id(p): number for number, p in enumerate(objects.optimized())}
    state = {index[id(named[name])]: dict(values) for name, values in plain["state"].items()}
    for entry, about in stored.items():
        if entry.startswith("optimizer/") and isinstance(about, TensorStorageMetadata):
            name, key = entry.removeprefix("optimizer/").rsplit("/", 1)
            parameter, dtype = named[name], about.properties.dtype
            tensors[entry] = state[index[id(parameter)]][key] = (
                torch.empty_like(parameter, dtype=dtype)
                if about.size == parameter.shape
                else torch.empty(about.size, dtype=dtype)
            )
    state_dict_loader.load(tensors, storage_reader=_Reader(path / FOLDER))
    objects.backend.load_state_dict(plain | {"state": state})


def full_tensor(like: Tensor, shard: Tensor) -> Tensor:
    """The full tensor of which each rank holds a `shard`. A collective."""
    spread = sharded_like(like, private.local(shard).detach().to(like.device))
    return spread.full_tensor().cpu() if isinstance(spread, DTensor) else shard


def shard_of(like: Any, full: Tensor) -> Tensor:
    """This rank's shard of `full`, if `like` is a DTensor. It needs no communication."""
    if not private.is_dtensor(like):
        return full
    spread = distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return private.local(spread)


def read_index(path: Path) -> Metadata:
    """DCP's index is a pickle. This reads it with nothing but DCP's own records allowed."""
    with (path / FOLDER / ".metadata").open("rb") as file:
        index: Metadata = _MetadataUnpickler(file).load()
    if not all(isinstance(v, TensorStorageMetadata) for v in index.state_dict_metadata.values()):
        raise pickle.UnpicklingError("DCP would unpickle the entries that are not tensors")
    return index


class _OneAtATime(DefaultSavePlanner):
    """A planner that brings each tensor to the host through one buffer of the `largest` size.

    DCP's writer would keep its own host copy of every tensor until the rank's file is complete.
    """

    def __init__(self, largest: int) -> None:
        super().__init__()
        self._buffer = HostBuffer(max(largest, 1))

    def resolve_data(self, write_item: Any) -> Any:
        data = super().resolve_data(write_item)
        return (
            host_copy(data, self._buffer) if isinstance(data, Tensor) and not data.is_cpu else data
        )


class _Reader(FileSystemReader):
    """A reader that takes the index from `read_index`."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return read_index(Path(self.path).parent)


class _MetadataUnpickler(pickle.Unpickler):
    """An unpickler that refuses every class that an index has no need of."""

    def find_class(self, module: str, name: str) -> Any:
        record = module == Metadata.__module__ and "." not in name
        found = super().find_class(module, name) if record or module == "torch" else None
        if isinstance(found, torch.dtype) or (
            record and isinstance(found, type) and found.__module__ == module
        ):
            return found
        if (module, name) == ("builtins", "getattr"):  # early Python 3.11 stores enums by name
            return _enum_member
        if (module, name) in _METADATA_CLASSES:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"the checkpoint's index refers to {module}.{name}")


def _enum_member(owner: Any, name: str) -> Enum:
    if not (isinstance(owner, EnumType) and name in owner.__members__):
        raise pickle.UnpicklingError(f"the checkpoint's index refers to the attribute {name}")
    member: Enum = owner.__members__[name]
    return member
