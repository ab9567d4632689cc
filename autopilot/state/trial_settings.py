"""The settings that a trial's action changes, so that undoing the trial can put them back.

A snapshot cannot do that alone: the loop's schedule sets some of the same values, and stays on
its own clock. So the settings are read just before and after the action, and compared.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autopilot._torch.tensors import children
from autopilot._torch.wrappers import named_modules
from autopilot.state.host_memory import host_copy, restored_into
from autopilot.state.objects import TrainingObjects
from autopilot.state.snapshot_store import SnapshotStore
from autopilot.state.train_state import Tree

Settings = dict[tuple[str, str], Any]  # by owner and key
# Has "owner" and "key", and "before" and "after" unless the key was missing then, or "lasting".
Change = dict[str, Any]


class TrialSettings:
    """Notes in the snapshot "trial" what the trial's actions change, and puts that back."""

    def __init__(self, objects: TrainingObjects, store: SnapshotStore) -> None:
        self._objects, self._store = objects, store
        self.is_new = False  # its snapshot is taken, and its first action is yet to run
        self._decision: int | None = None
        self._changes: list[Change] = []

    @contextlib.contextmanager
    def recording(self, decision: int) -> Iterator[None]:
        """Surrounds each action. Those of a `decision` that is not on trial pass unnoted."""
        if self.is_new:
            self.is_new, self._decision, self._changes = False, decision, []
        before = _read_settings(self._objects) if decision == self._decision else None
        try:
            yield
        finally:
            if before and (changes := _changes_between(before, _read_settings(self._objects))):
                self._changes += changes
                self._store.amend("trial", {"settings": self._changes})

    def put_back(self, snapshot: Tree) -> list[str]:
        """Undoes its changes, and returns a sentence on each that it could not undo exactly."""
        if not (changes := snapshot.get("settings")):
            return []
        tables, parameters = dict(_tables(self._objects)), self._objects.named_parameters()
        lasting, problems = {}, []
        for change in reversed(changes):
            owner, key = change["owner"], change["key"]
            if "lasting" in change or (owner not in tables and owner not in parameters):
                lasting[owner] = f"'{key}' of {owner}"
            elif owner in parameters:
                parameters[owner].requires_grad_(change["before"])
            elif "before" not in change:
                tables[owner].pop(key, None)
            else:
                now = tables[owner].get(key)
                if "after" in change and not _same(now, change["after"]):
                    problems.append(
                        f"the loop changed '{key}' of {owner} during the trial too, and it is now "
                        "back at its value from before the trial"
                    )
                tables[owner][key] = restored_into(now, change["before"])
        if lasting:
            problems.append(f"undoing the trial cannot put back {', '.join(lasting.values())}")
        return problems


class _Identity:
    """Stands for objects that cannot be stored, and tells whether they have been replaced."""

    def __init__(self, value: Any) -> None:
        parts = children(value)
        self.objects = [value] if parts is None else list(parts.values())


def _read_settings(objects: TrainingObjects) -> Settings:
    """A copy of the parameter groups' values, and of the scheduler's and modules' attributes."""
    settings: Settings = {
        (owner, key): host_copy(value) if _is_plain(value) else _Identity(value)
        for owner, table in _tables(objects)
        for key, value in table.items()
        if not key.startswith("_")
    }
    for name, parameter in objects.named_parameters().items():
        settings[name, "requires_grad"] = parameter.requires_grad
    settings["the model", "layers"] = _Identity(list(objects.model.modules()))
    return settings


def _changes_between(before: Settings, after: Settings) -> list[Change]:
    """What differs between two results of `_read_settings`, in a form that can be stored."""
    changes = []
    for owner, key in before | after:
        sides = {"before": before, "after": after}
        values = {side: held[owner, key] for side, held in sides.items() if (owner, key) in held}
        if len(values) == 2 and _same(*values.values()):
            continue
        is_new_owner = "before" not in values and all(owner != known for known, _ in before)
        if is_new_owner or any(isinstance(value, _Identity) for value in values.values()):
            values = {"lasting": True}
        changes.append({"owner": owner, "key": key, **values})
    return changes


def _tables(objects: TrainingObjects) -> Iterator[tuple[str, dict[str, Any]]]:
    for index, group in enumerate(objects.optimizer.param_groups):
        yield f"parameter group {index}", group
    yield "the scheduler", getattr(objects.scheduler, "__dict__", {})
    for name, module in named_modules(objects.model).items():
        yield f"the module '{name}'" if name else "the model", vars(module)


def _is_plain(value: Any) -> bool:
    """Whether it is a number, a string or a list of those. A rate may be a tensor."""
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.numel() == 1 and not value.requires_grad
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, _Identity) and isinstance(other, _Identity):
        return list(map(id, one.objects)) == list(map(id, other.objects))
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one.cpu(), other.cpu())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return one is other or (_is_plain(one) and _is_plain(other) and bool(one == other))
