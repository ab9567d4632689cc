"""Weight averages, such as an EMA: telling them from other copies, and rolling them back.

An average is known by how it moves. Between two updates every element goes the same share of the
way to the model's weights, and not the whole way. A frozen teacher does not move, and a copy of
the best weights so far jumps to the model's values or to those of an average.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import copy_data, is_wrapper_subclass, same_form, tensors_in
from autopilot.state import model_copies
from autopilot.state.objects import TrainingObjects
from autopilot.state.train_state import TrainState, Tree, names_not_finite

_ELEMENTS = 64  # sampled of each of three tensors
_FIRST_REVIEW = 4  # updates after a search; many averages begin by copying the model
_REVIEW_EVERY = 25  # updates; the samples stay on the device in between
_OTHER_MOVES = 4  # seen of a copy before it is sampled less; an SWA's first move is a jump too
_LONGEST_REST = 800  # updates for which such a copy is then sampled only at the reviews
_SEARCH_BACKOFF = 4  # the run must become this many times longer before the next search
_ROUNDINGS = 4  # that one update of an average may differ by from the exact result


class _WatchedCopy:
    """A copy of the model, with samples of it and of the model from one update to the next."""

    def __init__(
        self, match: model_copies.Match, model: dict[str, Tensor], trained: set[int], step: int
    ) -> None:
        self.holder, self.prefix, self.sources = match
        self.name: str | None = None  # in snapshots, once it is known to be an average
        self.in_snapshots = False  # already, as a part of the model or of a `state` object
        self.moves = 0  # seen so far, none of them an average's
        self.rests_until = self._found_at = step
        self._mirrored = 0  # samples in a row that equalled the model's
        self.unrelated = False  # it keeps moving in some other way, as gradients do
        self.resembles_model = self.holder.is_module
        self.was_finite = True
        self.was_resumed = False  # by the script itself, which is exact
        self.has_discarded_steps = False
        keys = [
            key
            for key, name in self.sources.items()
            if id(model[name]) in trained and private.local(model[name]).numel()
        ]
        device = model[self.sources[keys[0]]].device
        keys = [key for key in keys if model[self.sources[key]].device == device]
        self._keys = list(dict.fromkeys(keys[i] for i in (0, len(keys) // 2, -1)))
        self._weights = [model[self.sources[key]] for key in self._keys]
        own = self._sampled()
        self.on_host = own[0].is_cpu
        self._rounding = max(torch.finfo(tensor.dtype).eps for tensor in own)
        self._places = [_spread_over(tensor) for tensor in (*own, *self._weights)]
        self._samples: list[tuple[int, Tensor, Tensor]] = []
        self.seen: dict[int, tuple[Tensor, Tensor]] = {}  # its values and the model's, by step

    @torch.no_grad()
    def sample(self, step: int) -> None:
        pairs = zip((*self._sampled(), *self._weights), self._places, strict=True)
        values = [private.local(tensor).take(places) for tensor, places in pairs]
        half = len(values) // 2
        self._samples.append((step, torch.cat(values[:half]), torch.cat(values[half:])))

    def holds(self, saved: dict[str, Tensor]) -> bool:
        """Whether its sampled tensors have these values."""
        pairs = zip(self._sampled(), (saved.get(self.sources[k]) for k in self._keys), strict=True)
        return all(old is not None and _equal(private.local(now).cpu(), old) for now, old in pairs)

    def read_samples(self) -> None:
        """Brings them to the host. The last one stays, to be compared with the next."""
        steps, *sides = zip(*self._samples, strict=True)
        own, model = (torch.stack(side).cpu() for side in sides)
        self.seen = dict(zip(steps, zip(own, model, strict=True), strict=True))
        del self._samples[:-1]

    def review(self, others: list["_WatchedCopy"]) -> bool:
        """Notes what the samples show, and returns whether it has moved as an average does."""
        strange = 0
        steps = list(self.seen)
        own, model = self.seen[steps[0]]
        self.resembles_model |= bool((own.double() - model).norm() < model.double().norm() / 2)
        for earlier, step in pairwise(steps):
            before, (after, model) = self.seen[earlier][0], self.seen[step]
            mirrors = _equal(after, model)
            if self._mirrored >= _REVIEW_EVERY and not mirrors:  # its warm-up may just have ended
                self.rests_until = step
            self._mirrored = self._mirrored + 1 if mirrors else 0
            if _equal(before, after):
                continue
            self.moves += 1
            rivals = [other.seen[step][0] for other in others if step in other.seen]
            if mirrors or any(_equal(after, values) for values in rivals):
                self.has_discarded_steps = False
            elif earlier == step - 1 and self._is_averaging(before, after, model):
                return True
            else:
                strange += 1
        self.unrelated = strange >= _REVIEW_EVERY and not self.resembles_model
        # A rest is noticed to be over at a review, so this leaves a whole stretch between two.
        if self.moves >= _OTHER_MOVES and steps[-1] >= self.rests_until + 2 * _REVIEW_EVERY:
            self.rests_until = steps[-1] + min(steps[-1] - self._found_at, _LONGEST_REST)
        return False

    def _is_averaging(self, before: Tensor, after: Tensor, model: Tensor) -> bool:
        usable = before.isfinite() & after.isfinite() & model.isfinite()
        before, after, model = (values[usable].double() for values in (before, after, model))
        move, gap = after - before, model - before
        share = float(move @ gap / (gap @ gap))
        rounding = _ROUNDINGS * self._rounding * (before.norm() + after.norm()) / 2
        return 0 < share < 1 and bool((move - share * gap).norm() <= min(rounding, move.norm() / 2))

    def _sampled(self) -> list[Tensor]:
        return [self.holder.get(key) for key in self._keys]


class WeightAverages:
    """Finds the averages that follow the model, and gives snapshots their values.

    A job with no copy of the model pays for a search or two. An error turns it off, with a warning.
    """

    def __init__(
        self, objects: TrainingObjects, train_state: TrainState, warn: Callable[[str], None]
    ) -> None:
        self._objects, self._train_state, self._warn = objects, train_state, warn
        self._copies: list[_WatchedCopy] = []
        self.resumed: Tree = {}  # a checkpoint's averages, loaded once their copies are found
        self.watch_at: float = 0  # the step from which `watch` has something to do
        self._step = 0
        self._review_due: float = 0
        self._new = False  # the latest search has not been followed by a review
        self._tensor_count: int | None = None  # the lowest since the latest search
        self._latest_count = math.inf  # of those tensors; infinite just after a search
        self._began_at = 0  # the first update since the start or the resume
        self._search_due = 0  # in updates since then

    def watch(self, step: int, snapshot_due: bool) -> None:
        """Samples and reviews the copies. Call it before a snapshot, and from `watch_at` on."""
        if not self._began_at:
            self._began_at = step
        self._step = step
        with self._guarded():
            self._copies = [copy for copy in self._copies if copy.holder.is_alive()]
            if step >= self._review_due or snapshot_due:
                self._review()
                watched = step - self._began_at + 1
                if self._may_have_new_copy() and watched >= self._search_due:
                    self._search_due = _SEARCH_BACKOFF * watched
                    self._search()
            elif self._needs_each_step():
                self._sample([c for c in self._copies if self._new or c.moves or c.in_snapshots])

    def view(self) -> Tree:
        """The part of a snapshot that holds the averages, as references."""
        saved = {}
        with self._guarded():
            saved = {copy.name: self._followers(copy) for copy in self._copies if copy.name}
        return {"averages": saved} if saved else {}

    def before_rollback(self, step: int) -> bool:
        """Reviews the copies before the model changes. Returns `model_was_damaged` for `load`."""
        self._step = step
        with self._guarded():
            self._review()
            known = list(self._copies)
            self._search()
            for copy in self._undecided():
                copy.has_discarded_steps = copy.moves > 0 or copy not in known
                copy.rests_until = step
        return bool(self._undecided()) and self._train_state.damage() is not None

    def load(self, saved: Tree, model_was_damaged: bool = False) -> None:
        """Restores a copy of `view()`, after the model. What that lacks starts from the model."""
        with self._guarded():
            for copy in self._copies:
                if copy.name:
                    self._restore(copy, saved.get("averages", {}).get(copy.name, {}))
            # It may be an average that has not yet shown itself, and it is of no use as it is.
            for copy in self._undecided() if model_was_damaged else ():
                if copy.was_finite and copy.resembles_model and self._is_damaged(copy):
                    self._restore(copy, {})

    def _undecided(self) -> list[_WatchedCopy]:
        return [c for c in self._copies if not (c.name or c.in_snapshots or c.unrelated)]

    def _needs_each_step(self) -> bool:
        """Only two samples in a row can show a move to be an average's."""
        undecided = self._undecided()
        return any(self._new or (c.moves and self._step >= c.rests_until) for c in undecided)

    def _may_have_new_copy(self) -> bool:
        if self._tensor_count is None:
            return True
        count = model_copies.count_other_tensors(self._objects)
        self._tensor_count = min(self._tensor_count, count)
        # A copy stays, unlike what a sampled check holds for a few updates.
        grown, self._latest_count = min(count, self._latest_count) - self._tensor_count, count
        return 2 * grown > sum(p.requires_grad for p in self._objects.optimized())

    def _search(self) -> None:
        objects, first = self._objects, self._tensor_count is None
        if matches := model_copies.find_copies(objects, [copy.holder for copy in self._copies]):
            model, view = model_copies.model_tensors(objects), self._train_state.view()
            plain = [p for p in objects.optimized() if not is_wrapper_subclass(p)]
            trained = {id(p) for p in plain if p.requires_grad}
            held = {
                private.local(t).data_ptr() for t in tensors_in([view["weights"], view["objects"]])
            }
            for match in matches:
                try:
                    copy = _WatchedCopy(match, model, trained, self._step)
                    copy.sample(self._step)
                    places = {private.local(t).data_ptr() for t in self._followers(copy).values()}
                    copy.in_snapshots = places <= held
                    copy.was_finite = not (first and self._is_damaged(copy))
                    copy.was_resumed = any(map(copy.holds, self.resumed.values()))
                except Exception:  # it has the shapes, and cannot be read as the weights can
                    continue
                self._copies.append(copy)
                self._new, self._review_due = True, self._step + _FIRST_REVIEW
        self._tensor_count, self._latest_count = model_copies.count_other_tensors(objects), math.inf

    def _sample(self, copies: list[_WatchedCopy]) -> None:
        for copy in copies:
            try:
                if not copy.unrelated:
                    copy.sample(self._step)
            except Exception:  # the script has emptied it, or moved it to another device
                self._copies.remove(copy)

    def _review(self) -> None:
        self._new, self._review_due = False, self._step + _REVIEW_EVERY
        if not self._undecided():
            return
        self._sample(list(self._copies))
        for copy in self._copies:
            copy.read_samples()
        for copy in self._undecided():
            others = [other for other in self._copies if other.holder is not copy.holder]
            if copy in self._copies and copy.review(others):
                self._copies = [*others, copy]  # it follows this part, and no other of its shapes
                self._accept(copy)
            elif not (copy.moves or copy.on_host):
                copy.holder.hold_weakly()
        for copy in self._copies:
            copy.seen = {}  # these tensors would count as the script's, and bring on a search

    def _accept(self, average: _WatchedCopy) -> None:
        taken = {copy.name for copy in self._copies}
        names = (f"{average.prefix}average {number}" for number in range(len(self._copies)))
        average.name = next(name for name in names if name not in taken)
        saved = self.resumed.pop(average.name, {})
        if (saved and not average.was_resumed) or average.has_discarded_steps:
            self._restore(average, saved)

    def _followers(self, copy: _WatchedCopy) -> dict[str, Tensor]:
        """Its tensors that can change, by the names of the model's, or else by its own keys."""
        parameters, owned = self._objects.named_parameters(), self._train_state.owned
        return {
            name or f"({key})": tensor
            for key, tensor in copy.holder.tensors().items()
            if (name := copy.sources.get(key)) in owned or name not in parameters
        }

    def _restore(self, copy: _WatchedCopy, saved: dict[str, Tensor]) -> None:
        damaged = names_not_finite(saved)
        restored = self._train_state.owned | self._train_state.buffers.live()
        for key, tensor in copy.holder.tensors().items():
            name = copy.sources.get(key) or f"({key})"
            if name in saved and name not in damaged:
                value = saved[name]
            elif name in restored:
                value = restored[name]
            else:
                continue
            if same_form(tensor, value):
                with torch.inference_mode(tensor.is_inference()):
                    copy_data(tensor.data, value)

    def _is_damaged(self, copy: _WatchedCopy) -> bool:
        """Whether it is not finite somewhere that the model is."""
        model = model_copies.model_tensors(self._objects)
        damaged = names_not_finite(self._followers(copy)) & model.keys()
        return bool(damaged - names_not_finite({name: model[name] for name in damaged}))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Surrounds each look at the copies, and plans the next. An error stops the watching."""
        try:
            yield
        except Exception as error:
            self._copies, self._review_due = [], math.inf
            self._warn(
                f"weight averages cannot be followed ({type(error).__name__}: {error}); to have "
                'one rolled back, pass it as state={"ema": ema}'
            )
        self.watch_at = 0 if self._needs_each_step() else self._review_due


def _spread_over(tensor: Tensor) -> Tensor:
    size = private.local(tensor).numel()
    count = min(size, _ELEMENTS)
    return torch.arange(count, device=tensor.device) * (size // count)


def _equal(values: Tensor, other: Tensor) -> bool:
    """Whether `values` could be a copy of `other`, which may have another precision."""
    return values.shape == other.shape and torch.allclose(
        values, other.to(values.dtype), rtol=0, atol=0, equal_nan=True
    )
