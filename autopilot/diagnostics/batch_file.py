"""Saves a faulty batch to the run folder, so that the fault can be reproduced."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopilot._torch.tensors import children, named_tensors
from autopilot.errors import AutopilotError
from autopilot.state.serialization import replacing

MAX_BYTES = 64 * 2**20
MAX_FILES = 5


def save_batch(run_dir: Path, step: int, batch: Any, rng_state: Tensor | None) -> Path:
    """Writes a file that loads with `weights_only=True`, or raises with the reason not to."""
    folder = run_dir / "batches"
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = f"-rank-{torch.distributed.get_rank()}" if distributed else ""
    path = folder / f"step-{step}{rank}.pt"
    if not path.exists() and len(list(folder.glob(f"step-*{rank}.pt"))) >= MAX_FILES:
        raise AutopilotError(f"{MAX_FILES} batches are saved already")
    _check_size(sum(t.nbytes for _, t in named_tensors(batch) if t.layout == torch.strided))
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        torch.save({"step": step, "batch": _plain(batch), "rng_state": rng_state}, draft)
        _check_size(draft.stat().st_size)
    return path


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise AutopilotError(f"it takes {size / 2**20:.0f} MiB, over {MAX_BYTES / 2**20:.0f} MiB")


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        for _, tensor in named_tensors(value):
            # A copy, since saving a view would save the whole data set behind it.
            saved = tensor.detach().to("cpu", copy=True)
            return saved.as_subclass(Tensor) if saved.layout == torch.strided else saved
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    parts = children(value)
    if parts is None:
        return f"<{type(value).__name__}>"
    if isinstance(value, list | tuple) and not isinstance(value, Mapping):
        items = [_plain(part) for part in parts.values()]
        return items if isinstance(value, list) else tuple(items)
    return {k if type(k) in (str, int) else str(k): _plain(part) for k, part in parts.items()}
