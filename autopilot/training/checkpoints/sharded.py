"""Sharded weights and optimizer state, through torch.distributed.checkpoint."""

import pickle
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.tensor import DTensor, distribute_tensor

from autopilot.training.parts import Parts, is_sharded, local, plain_name

FOLDER = "sharded"
_METADATA_CLASSES = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


def start_saving(parts: Parts, weights: dict[str, Any], draft: Path, group: Any) -> Future[Any]:
    """Copies the shards to the host, and writes them in the background."""
    tensors = {f"model/{name}": t for name, t in weights.items() if isinstance(t, Tensor)}
    for name, parameter in parts.named_parameters().items():
        for key, value in parts.optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"optimizer/{name}/{key}"] = value
    saving: Any = dcp.async_save(tensors, checkpoint_id=draft / FOLDER, process_group=group)
    future: Future[Any] = saving
    return future


def plain_optimizer_state(parts: Parts) -> dict[str, Any]:
    """What is not a tensor. It is stored apart, since DCP would pickle it."""
    optimizer = parts.optimizer
    return {
        "param_groups": optimizer.state_dict()["param_groups"],
        "state": {
            name: {k: v for k, v in optimizer.state[p].items() if not isinstance(v, Tensor)}
            for name, p in parts.named_parameters().items()
            if p in optimizer.state
        },
    }


def load(parts: Parts, path: Path, plain: dict[str, Any]) -> None:
    """Into a model that is sharded over any number of ranks, or not at all."""
    reader = _Reader(path / FOLDER)
    stored = reader.read_metadata().state_dict_metadata
    live = parts.model.state_dict()
    tensors = {f"model/{plain_name(name)}": t for name, t in live.items() if isinstance(t, Tensor)}
    named = parts.named_parameters()
    index = {id(p): number for number, p in enumerate(parts.optimized())}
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
    dcp.load(tensors, storage_reader=reader)
    parts.optimizer.load_state_dict({"state": state, "param_groups": plain["param_groups"]})


def whole(like: Tensor, shard: Tensor) -> Tensor:
    """The full tensor of which each rank holds a `shard`. A collective."""
    if not isinstance(like, DTensor):
        return shard
    spread = DTensor.from_local(
        local(shard).detach().to(like.device),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )
    return spread.full_tensor().cpu()


def shard_of(like: Any, full: Tensor) -> Tensor:
    if not is_sharded(like):
        return full
    return local(distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None))


class _Reader(dcp.FileSystemReader):
    """DCP's index is a pickle. This reads it with nothing but DCP's own records allowed."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata: Metadata = _MetadataUnpickler(file).load()
        return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        record = module == Metadata.__module__ and "." not in name
        found = super().find_class(module, name) if record or module == "torch" else None
        if isinstance(found, torch.dtype) or (
            record and isinstance(found, type) and found.__module__ == module
        ):
            return found
        if (module, name) in _METADATA_CLASSES:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"the checkpoint's index refers to {module}.{name}")
