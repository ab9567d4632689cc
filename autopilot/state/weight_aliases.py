"""Finds writes to the weights that pass by their version counters, however few elements they touch.

An alias from `.data` is kept until the next update, when its own counter shows a write. Memory that
is shared in any other way, as with NumPy or a flat vector, is summed before and after.
"""

import contextlib
import weakref
from collections import Counter

import torch
from torch import Tensor

from autopilot._torch import aliases, private
from autopilot.state.weight_sample import sample_of

_MOST_ALIASES = 4096  # more are looked through at once, since a long evaluation may take millions


class WeightAliases:
    """Watches the aliases of some tensors. A script that takes none pays nothing."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.any_taken = False  # if so, the methods below have something to do
        self._by_id = {id(weight): weight for weight in weights}
        self._by_storage: dict[int, list[Tensor]] = {}
        self._taken: list[tuple[Tensor, int, list[Tensor]]] = []  # alias, its version, its weights
        self._review_at = _MOST_ALIASES
        self._written: set[int] = set()
        # Aliases from before now are unknown, so every weight begins as one that may have some.
        self._fingerprints: dict[int, Tensor | None] = dict.fromkeys(self._by_id)
        self.mark()
        aliases.watchers.add(self)

    def close(self) -> None:
        aliases.watchers.remove(self)

    def data_taken(self, tensor: Tensor, alias: Tensor) -> None:
        if (weights := self._weights_behind(tensor)) and not alias.is_inference():
            self.any_taken = True
            self._taken.append((alias, private.version(alias), weights))
            if len(self._taken) > self._review_at:
                self._review()
        elif weights:  # it has no counter
            self.before_sharing(tensor, None)

    def before_sharing(self, tensor: Tensor, replacement: Tensor | None) -> None:
        weights = self._weights_behind(tensor)
        if weights and replacement is not None:
            if private.storage_of(replacement) == private.storage_of(tensor) != 0:
                return  # as in `weight.data -= change`
            self._review()  # the old memory must be free to go, as when a model is offloaded
            self._taken = [one for one in self._taken if one[2][0] is not weights[0]]
        for weight in weights:
            if id(weight) not in self._fingerprints:
                self.any_taken, self._fingerprints[id(weight)] = True, _fingerprint(weight)

    def mark(self) -> None:
        """Forgets the writes so far."""
        self._review()
        self._written = set()
        if self._fingerprints:
            self._fingerprints = {id(w): _fingerprint(w) for w in self._still_shared()}
        self.any_taken = bool(self._taken or self._fingerprints)

    def written(self) -> set[int]:
        """The ids of the weights written through `.data` since the last `mark` or call."""
        self._review()
        written, self._written = self._written, set()
        return written

    def changed(self) -> set[int]:
        """The ids of the weights with otherwise shared memory whose values have changed since."""
        changed = set()
        for key, then in list(self._fingerprints.items()):
            now = self._fingerprints[key] = _fingerprint(self._by_id[key])
            if then is not None and now is not None and not torch.equal(then, now.to(then)):
                changed.add(key)
        return changed

    def _weights_behind(self, tensor: Tensor) -> list[Tensor]:
        """The tensor itself, or those whose memory it has, as an entry of a state dict does."""
        if id(tensor) in self._by_id:
            return [tensor]
        return self._by_storage.get(private.storage_of(tensor), [])

    def _review(self) -> None:
        """Notes which aliases were written, and lets go of those that nobody else holds."""
        taken, self._taken = self._taken, []
        while taken:
            alias, version, weights = taken.pop()
            if private.version(alias) != version:
                self._written.update(map(id, weights))
            held = weakref.ref(alias)
            if not private.has_views(alias):
                del alias  # which frees it, unless the script holds it too
            if (kept := held()) is not None:
                self._taken.append((kept, private.version(kept), weights))
        self._review_at = _MOST_ALIASES + 2 * len(self._taken)

    def _still_shared(self) -> list[Tensor]:
        """Of the weights with fingerprints, those whose memory some unknown tensor has too."""
        self._by_storage = {}
        for weight in self._by_id.values():
            if storage := private.storage_of(weight):
                self._by_storage.setdefault(storage, []).append(weight)
        known = Counter(private.storage_of(alias) for alias, _, _ in self._taken)
        return [
            weight
            for storage, weights in self._by_storage.items()
            for weight in weights
            if id(weight) in self._fingerprints
            and private.storage_users(weight) > len(weights) + known[storage]
        ]


def _fingerprint(weight: Tensor) -> Tensor | None:
    """The sum shows a change anywhere, and the sample one of order. None for a freed weight."""
    with contextlib.suppress(RuntimeError):
        total = private.local(weight).detach().sum(dtype=torch.float32)
        return torch.cat([sample_of(weight).float(), total.reshape(1)]).nan_to_num()
    return None
