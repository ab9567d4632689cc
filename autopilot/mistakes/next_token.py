"""Measures a model whose targets are its input tokens: which token does each prediction see?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autopilot._torch.tensors import map_tensors, tensors_in
from autopilot.mistakes.loss_terms import Term
from autopilot.mistakes.probes import CannotProbe, Comparison, KeptCall, Probe, distance

_OFFSETS = (0, 1, 2)
_MIN_TARGETS = 12  # fewer could equal the inputs by chance
_ROWS = 3
_MIN_WIDTH = 4  # of a token's features
# Rounding carries a little backwards, as in a convolution by FFT.
_ROUNDING, _HALF_ROUNDING = 1e-3, 5e-2
# These choose among tokens on purpose, as a router with a capacity does.
_ROUTING = ("topk", "sort", "argsort", "kthvalue")


@dataclass(frozen=True, slots=True)
class Alignment:
    """The target at each position is the input token `offset` further on."""

    kept: KeptCall
    term: Term
    inputs: list[int]  # the places of those tokens among the call's tensors; they may come twice
    axis: int  # of the batch
    offset: int
    scored: Tensor  # rows by positions: where there is a target


def tokens_of(kept: KeptCall) -> dict[int, Tensor]:
    """The inputs that can be tokens, by their places among the call's tensors."""
    tensors = enumerate(tensors_in(kept.call.inputs))
    return {i: t for i, t in tensors if t.ndim == 2 and t.dtype in (torch.int32, torch.int64)}


def alignments(kept: KeptCall) -> list[Alignment]:
    """Each way in which a loss's targets equal the call's inputs."""
    tokens = tokens_of(kept)
    if tokens and not kept.terms and torch.Size() in kept.shapes:
        return alignments(_with_own_loss(kept, len(next(iter(tokens.values())))))
    found = []
    for term in (term for term in kept.terms if term.ignored is not None):
        for place, ids in tokens.items():
            same = [other for other, t in tokens.items() if torch.equal(t, ids)]
            matches = list(_matches(ids, term)) if place == same[0] else []
            if len(matches) == 1:
                found.append(Alignment(kept, term, same, *matches[0]))
    return found


def _with_own_loss(kept: KeptCall, batch: int) -> KeptCall:
    """The call on a few rows, with the loss terms that the model computes inside itself."""
    probe = Probe(kept, batch, min(batch, _ROWS))
    probe.run()
    rows = iter(probe.inputs)
    call = replace(kept.call, inputs=map_tensors(lambda _: next(rows), kept.call.inputs))
    return replace(kept, call=call, shapes=[], terms=probe.own_terms)


def _matches(ids: Tensor, term: Term) -> Iterator[tuple[int, int, Tensor]]:
    for axis, tokens in enumerate((ids, ids.T)):
        if term.targets.numel() % len(tokens):
            continue
        targets = term.targets.to(ids.device)
        targets = targets.reshape(-1, len(tokens)).T if axis else targets.reshape(len(tokens), -1)
        for offset in _OFFSETS:
            length = max(min(targets.shape[1], tokens.shape[1] - offset), 0)
            scored = targets[:, :length].ne(term.ignored or 0)
            equal = targets[:, :length] == tokens[:, offset : offset + length]
            # Targets that are not moved match along both axes. The first is the usual one.
            if (offset or not axis) and scored.sum() >= _MIN_TARGETS and equal[scored].all():
                yield axis, offset, scored


class TokenProbe:
    """Changes one token in each of a few rows, and follows one prediction in each.

    It is the row's last with a target, since a prefix may see itself on purpose.
    """

    def __init__(self, alignment: Alignment, training: bool = False) -> None:
        self._alignment, self._training = alignment, training
        kept, axis, batch = alignment.kept, alignment.axis, len(alignment.scored)
        try:
            self._probe = Probe(kept, batch, min(batch, _ROWS), axis)
            predictions = self._predict()
        except (RuntimeError, AssertionError, ValueError):  # it is written for one size of batch
            self._probe = Probe(kept, batch, batch, axis)
            predictions = self._predict()
        self._tokens = self._probe.inputs[alignment.inputs[0]].movedim(axis, 0)
        self._rows, self._at = self._choose_positions(predictions.shape[1])
        self._first = {step: predictions[self._rows, self._at + step] for step in (-1, 0, 1)}

    def influence(self, step: int) -> float:
        """How far the token `step` further on moves a prediction, over how far it moves its own.

        It is 0 where rounding could account for it, or where some rows do not move at all.
        """
        again = self._predict(self._changed(step))
        moved, own = (distance(self._first[s], again[self._rows, self._at + s]) for s in (0, step))
        share = float((moved / own.maximum(moved)).nan_to_num().median())
        rounding = _HALF_ROUNDING if self._probe.half_precision else _ROUNDING
        return share if share > rounding and (step < 1 or moved.all()) else 0.0

    def repeats(self) -> bool:
        """Whether the same inputs give the same predictions, without which nothing is shown."""
        moved = distance(self._first[0], self._predict()[self._rows, self._at])
        return bool((moved <= 1e-5 * self._first[0].float().norm(dim=1)).all())

    def first_to_see_ahead(self) -> str | None:
        """The first module whose output depends on a later token. None where that is by design."""
        comparison, length = Comparison(), self._tokens.shape[1]
        earlier = int(self._at.min()) + 1
        seeing, by_design = [], []

        def enter(name: str, inputs: list[Tensor]) -> None:
            for tensor in filter(Tensor.is_floating_point, inputs):
                differs = comparison.differs(tensor)
                # An autoencoder passes a summary of the whole row on to its decoder.
                if differs is not None and differs.any() and not self._is_per_token(tensor):
                    by_design.append(name)

        def leave(name: str, outputs: list[Tensor]) -> None:
            for tensor in filter(self._is_per_token, outputs):
                differs = comparison.differs(tensor)
                dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
                if differs is None or not dims:
                    continue
                if all(differs.narrow(dim, 0, earlier).any() for dim in dims):
                    seeing.append(name)

        def observe(operation: str, given: Tensor | None, results: list[Tensor]) -> None:
            if operation in _ROUTING and given is not None and given.is_floating_point():
                by_design.append(operation)

        with self._probe.hooked(enter, leave):
            for changed in (None, self._changed(1)):
                self._probe.run(changed, observe, self._training)
                comparison.begin_again()
        return None if by_design else next(iter(seeing), self._probe.kept.name)

    def _is_per_token(self, tensor: Tensor) -> bool:
        rows, length = self._tokens.shape
        has_positions = length in tensor.shape or rows * length in tensor.shape
        return has_positions and tensor.numel() >= _MIN_WIDTH * rows * length

    def _predict(self, changed: dict[int, Tensor] | None = None) -> Tensor:
        """Rows by positions by classes."""
        term, axis, rows = self._alignment.term, self._alignment.axis, self._probe.rows
        scores = self._probe.run(changed, training=self._training)[term.output or 0]
        if scores.ndim == 2:
            scores = scores.unflatten(0, (-1, rows) if axis else (rows, -1))
        elif scores.shape[-1] != term.classes:
            scores = scores.movedim(1, -1)
        if scores.ndim != 3 or (scores.shape[axis], scores.shape[2]) != (rows, term.classes):
            raise CannotProbe
        return scores.movedim(axis, 0)

    def _choose_positions(self, predicted: int) -> tuple[Tensor, Tensor]:
        tokens, scored = self._tokens, self._alignment.scored
        # A run of one token may be padding, which a mask hides.
        new = (tokens != tokens.roll(1, 1)) & (tokens != tokens.roll(-1, 1)) & (tokens >= 0)
        length = min(scored.shape[1], tokens.shape[1] - 1, predicted - 1)
        usable = scored[: len(tokens), :length] & (new & new.roll(-1, 1))[:, :length]
        last = (usable * torch.arange(length, device=usable.device)).amax(1)
        if not last.any():
            raise CannotProbe
        return last.nonzero()[:, 0], last[last > 0]

    def _changed(self, step: int) -> dict[int, Tensor]:
        tokens = self._tokens.clone()
        tokens[self._rows, self._at + step] = tokens[self._rows, self._at + (step == 0)]
        tokens = tokens.movedim(0, self._alignment.axis).contiguous()
        return dict.fromkeys(self._alignment.inputs, tokens)


def find_lookahead(found: list[Alignment]) -> tuple[str, float] | None:
    """The module where a next-token model first sees its target, and that token's `influence`."""
    alignment = next((one for one in found if one.offset == 1), None)
    if alignment is None or not TokenProbe(alignment).influence(1):
        return None
    probe = TokenProbe(alignment, training=True)  # some models mask only in training
    # Where a decoder reads the targets too, these tokens are its encoder's.
    others = [one for one in found if one.inputs != alignment.inputs]
    if not probe.repeats() or any(TokenProbe(one).influence(-1) for one in others):
        return None
    if (share := probe.influence(1)) and (name := probe.first_to_see_ahead()) is not None:
        return name, share
    return None


def find_wrong_offset(kept: KeptCall) -> int | None:
    """The offset, if a causal model is trained on other tokens than the next ones alone."""
    found = alignments(kept)
    if all(one.offset == 1 for one in found) or len(found[0].kept.terms) > 1:
        return None
    # Labels that are passed along move no prediction, and a model that shifts the tokens itself
    # does not see the one at its own position.
    probes = [(one.offset, TokenProbe(one)) for one in found]
    match [(offset, probe) for offset, probe in probes if probe.influence(0)]:
        case [(offset, probe)] if offset != 1 and probe.influence(-1) and not probe.influence(1):
            return offset if probe.repeats() else None
    return None
