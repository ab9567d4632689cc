"""Opening autopilot's own gloo group, with a clear error where that cannot be done."""

import os
import time
import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from autopilot.core.errors import AutopilotError
from autopilot.torch_utils import compat

_WARN_AFTER_SECONDS = 30.0
_POLL_SECONDS = 0.01
# How often `wrap` has been called under each default process group.
_calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def wait_for_all_ranks() -> None:
    """Returns when every rank has called `wrap`. Raises after the default group's timeout."""
    world = dist.group.WORLD
    call = _calls[world] = _calls.get(world, 0) + 1
    # torchrun's store outlives a restart, so each attempt has keys of its own.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"autopilot/wrap/{attempt}/{call}"
    store = dist.PrefixStore(prefix, compat.default_store())  # type: ignore[attr-defined]
    limit, began = _timeout().total_seconds(), time.monotonic()
    advice = "every rank must call autopilot.wrap, and only rank 0 prints and logs"
    warned = False
    try:
        store.set(str(dist.get_rank()), "")
        arrived = store.add("arrived", 1)
        while arrived < dist.get_world_size():
            if (waited := time.monotonic() - began) > limit:
                raise AutopilotError(f"{_absent(store)} did not come in {limit:.0f} s; {advice}")
            if waited > _WARN_AFTER_SECONDS and not warned:
                warnings.warn(f"autopilot is waiting for {_absent(store)}; {advice}", stacklevel=1)
                warned = True
            time.sleep(min(max(_POLL_SECONDS, waited / 10), 1.0))
            arrived = store.add("arrived", 0)
    except dist.DistError as error:
        raise AutopilotError(f"another rank has exited without calling wrap; {advice}") from error


def new_gloo_group() -> Any:
    """A group of all ranks on the host, with the timeout that the user gave the default group."""
    try:
        return dist.new_group(backend="gloo", timeout=_timeout())
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise AutopilotError(
            f"the ranks could not connect over gloo, which autopilot needs besides NCCL ({cause}). "
            "Set GLOO_SOCKET_IFNAME to a network interface on which they reach each other, such "
            "as the one in NCCL_SOCKET_IFNAME"
        ) from error


def _timeout() -> timedelta:
    return compat.group_timeout(dist.group.WORLD) or dist.constants.default_pg_timeout


def _absent(store: Any) -> str:
    absent = [str(rank) for rank in range(dist.get_world_size()) if not store.check([str(rank)])]
    return f"rank {', '.join(absent[:8])}{' and others' if absent[8:] else ''}"
