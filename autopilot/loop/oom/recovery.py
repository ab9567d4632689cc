"""Recovers from a lack of memory at the model's call, in any loop.

A call that fails is made again with a remedy from its `Ladder`, and from then on each call gets
the cheapest that fits. That needs no other rank. A backward pass of the loop's own cannot be made
again, so its update is dropped.
"""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import filterfalse
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autopilot._torch import call_hook, forward_hooks, loop_hooks, private, rng
from autopilot._torch.graph import graph_nodes, leaves
from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot._torch.tensors import tensors_in
from autopilot._torch.wrappers import is_sharded, wrapper_chain
from autopilot.config.model import Config
from autopilot.diagnostics.sandbox import NeedsOtherRanks
from autopilot.distributed.ddp import CutShortBackward
from autopilot.engine.overrides import Overrides, Recomputation
from autopilot.loop.oom import errors
from autopilot.loop.oom.errors import OomInfo, free_memory, without_tensors
from autopilot.loop.oom.ladder import Ladder, Size
from autopilot.loop.oom.recompute import PLAIN, run_with
from autopilot.loop.oom.rehearsal import leaves_room_for_a_loss
from autopilot.loop.oom.rows import Call, RowTests
from autopilot.loop.oom.spill import spill_saved_tensors
from autopilot.state.train_state import Buffers

FIRST_RETRY = 20  # updates until a cheaper remedy is tried again; the wait then doubles
_LONGEST_WAIT = 64 * FIRST_RETRY
_MOST_FAILURES = 4  # in a row and outside the model's call, after which the model is not the cause
_MOST_CALLS = 4  # of those before one backward pass, that are told apart and rehearsed together
_shape, _numel = attrgetter("shape"), torch.Size.numel


class Rewind:
    """What a forward pass changes, to be put back if it fails: small buffers and generators."""

    def __init__(self, module: nn.Module) -> None:
        with torch.inference_mode(False):
            self._buffers = Buffers(cast(nn.Module, weakref.proxy(module)))
        self._devices = {p.device for p in module.parameters() if not (p.is_cpu or p.is_meta)}
        self.mark(with_buffers=False)

    def mark(self, with_buffers: bool) -> None:
        self._on_host = torch.default_generator.get_state()
        self._on_devices = rng.accelerator_states(self._devices) if self._devices else {}
        self._has_buffers = with_buffers and self._buffers.has_copies
        if self._has_buffers:
            self._buffers.keep()

    def rewind(self) -> None:
        rng.rewind(self._on_host, self._on_devices)
        if self._has_buffers:
            self._buffers.restore()


class _Claimed(NamedTuple):
    """What is kept for a module that the loop calls. None of it keeps the module alive."""

    rewind: Rewind
    trained: Tensor | None  # one of its parameters, whose gradient shows that they take memory
    ladders: dict[Hashable, Ladder]
    row_tests: RowTests


@dataclasses.dataclass(slots=True)
class _Made:
    """A call, and how it was made."""

    ladder: Ladder
    remedy: Recomputation
    shapes: list[torch.Size]  # of its tensors

    @property
    def size(self) -> Size:
        return Size.of(self.shapes)


class CallRecovery(call_hook.CallListener, loop_hooks.LoopListener):
    """Serves the outermost calls to modules that hold any of `parameters()`.

    `allowed` says whether a policy may halve the batch. `decide` asks the engine about a remedy.
    Without it, as on several ranks or before a run is open, the facts wait in `unreported`.
    """

    muted: tuple[str, ...] = ("before_backward",)  # which only DDP needs

    def __init__(
        self,
        parameters: Callable[[], Iterable[Tensor]],
        allowed: Callable[[], bool],
        decide: Callable[[dict[str, Any]], bool] | None = None,
    ) -> None:
        self._parameters, self._allowed, self._decide = parameters, allowed, decide
        self.may_split = True  # by rows
        self.on_inference: Callable[[nn.Module, Any], None] | None = None  # hears no_grad calls
        self.unreported: list[dict[str, Any]] = []
        self._dropped: dict[str, Any] | None = None  # the facts of a failed backward pass
        self.refusal: str | None = None  # why the latest lack of memory has no remedy
        self.is_short = False  # memory has run out, so each new kind of call is rehearsed
        self.needs_updates = True  # `note_update` has something to do
        self._modules: weakref.WeakKeyDictionary[nn.Module, _Claimed | None]
        self._modules = weakref.WeakKeyDictionary()
        self._compiled = contextlib.ExitStack()
        self._backward = CutShortBackward()
        self._stored: tuple[Recomputation, Size] | None = None  # by the run that this one resumes
        self._reported: set[tuple[Recomputation, bool]] = set()
        self._in_retry_loop = False
        self._calls: dict[Ladder, _Made] = {}  # since the last backward pass
        self._call_count = self._calls_in_a_pass = 0
        self._passes = loop_hooks.backward_calls
        self._latest: _Made | None = None
        # The module and its arguments, until the update, so that a NaN can be traced to a sample.
        self.latest_call: tuple[nn.Module, Any, Any] | None = None
        self._versions: list[int] = []  # of the latest call's tensors
        self._error: Exception | None = None
        self._failures = 0
        self._updates = self._short_since = 0
        call_hook.subscribe(self, [nn.Module])  # until the first update shows what the loop calls
        loop_hooks.subscribe(self)

    def close(self) -> None:
        call_hook.unsubscribe(self)
        loop_hooks.unsubscribe(self)
        self._compiled.close()

    def follow_compiled(self, model: nn.Module) -> None:
        """Also hooks the parts of `model` on which `compile()` has been called."""
        self._compiled.close()
        for module in filter(private.is_compiled_in_place, model.modules()):
            self._compiled.enter_context(call_hook.around_compiled(module))

    def resume(self, overrides: Overrides) -> None:
        """Goes on with the remedy that the engine has stored, if it has one."""
        if (remedy := overrides.recomputation) and self._allowed():
            self._stored = remedy, Size(*overrides.call_size)
            self._reported.add((remedy, True))
            self._become_short()
            for ladder in self._ladders():
                ladder.begin_at(*self._stored)

    def continue_from(self, earlier: "CallRecovery") -> None:
        """Takes over what another has learned of the same model, before the run was open."""
        self._modules.update({module: one for module, one in earlier._modules.items() if one})
        self._reported |= earlier._reported
        self._backward, self.muted = earlier._backward, earlier.muted
        loop_hooks.subscribe(self)
        self.unreported, self._dropped = earlier.unreported, earlier._dropped
        self.is_short |= earlier.is_short
        self.latest_call, earlier.latest_call = earlier.latest_call, None
        self._calls_in_a_pass = earlier._call_count

    def note_update(self, model: nn.Module) -> dict[str, Any] | None:
        """An update is in hand. Returns the facts of a lack of memory that must go with it."""
        self._updates += 1
        if self._updates == 1:
            called = [module for module, claimed in self._modules.items() if claimed]
            call_hook.subscribe(self, map(type, [model, *called]))
            self.follow_compiled(model)
        if dropped := self._dropped:
            self._updates -= self._updates == 1  # the optimizer has yet to make its state
            self._dropped = None
            return dropped
        self._end_pass()
        self._failures, self.needs_updates, self.refusal = 0, self.is_short, None
        if self._updates == 1:  # the optimizer is about to allocate its state
            for ladder in self._ladders():
                ladder.forget_fits()
        if is_retry_due(self._updates - self._short_since):
            self._forget_failures()
            for claimed in filter(None, self._modules.values()):
                claimed.row_tests.forget()
        if self._stored:  # a resumed script may find it again before its run is open
            known = dataclasses.asdict(self._stored[0])
            self.unreported = [one for one in self.unreported if one["recomputation"] != known]
        return self.unreported.pop(0) if self.unreported else None

    # For `pilot.step` and the trainers, which can run a whole batch again.

    @contextlib.contextmanager
    def in_retry_loop(self) -> Iterator[None]:
        """A context around one pass, whose lack of memory is raised so that it can be split."""
        self._end_pass()
        self._in_retry_loop, self.refusal = True, None
        try:
            yield
        except BaseException:
            self._passes = -1
            raise
        finally:
            self._in_retry_loop = False

    def descend(self, for_good: bool = False) -> bool:
        """After a pass has failed: whether its calls have a thriftier remedy left to try."""
        self._failures += 1
        if self.refusal or not self._calls or not self._allowed():
            return False
        if self._failures > _MOST_FAILURES:
            self.refusal = errors.NOT_THE_MODEL
            return False
        self._become_short()
        for made in self._calls.values():
            made.ladder.failed(made.remedy, made.size, for_good)
        self._calls.clear()
        return True

    # The model's call.

    @private.never_compile_below
    def claims(self, module: nn.Module) -> bool:
        try:
            claimed = self._modules[module]
        except KeyError:
            claimed = self._modules[module] = self._claim(module)
        # Under DDP, Lightning has one call to its module run a whole `training_step` instead.
        is_redirected = "forward" in vars(module) and hasattr(module, "training_step")
        return claimed is not None and not is_redirected

    def _claim(self, module: nn.Module) -> _Claimed | None:
        with contextlib.suppress(Exception):  # a module of any kind may be called, by anyone
            if set(map(id, module.parameters())).isdisjoint(map(id, self._parameters())):
                return None
            if isinstance(module, DistributedDataParallel):
                self._backward.follow(module)
                loop_hooks.unmute(self)
            has_ddp = any(isinstance(m, DistributedDataParallel) for m in module.modules())
            if not (has_ddp or is_sharded(module)):  # whose calls begin with collectives
                trained = next((p for p in module.parameters() if p.requires_grad), None)
                return _Claimed(Rewind(module), trained, {}, RowTests())
        return None

    @private.never_compile_below
    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        if self._passes != loop_hooks.backward_calls:
            self._end_pass()
        claimed, training = self._modules[module], module.training
        assert claimed is not None
        with_gradients, self._latest, self.hears_output = torch.is_grad_enabled(), None, False
        if with_gradients:
            self.latest_call = module, args, kwargs
        elif self.on_inference:
            self.on_inference(module, (args, kwargs))
        self._call_count += with_gradients and training
        place = min(self._call_count, _MOST_CALLS) if with_gradients else None
        try:
            tensors = tensors_in([*args, *kwargs.values()])
            accumulates = claimed.trained is not None and claimed.trained.grad is not None
            key = place, training, accumulates, len(tensors), *kwargs
            ladder = claimed.ladders.get(key) or self._add_ladder(claimed, key)
            made = _Made(ladder, PLAIN, [*map(_shape, tensors)])
            if not self._in_retry_loop:
                claimed.rewind.mark(with_buffers=training)
                self._versions = _versions(tensors)
                self.hears_output = with_gradients and sum(map(_numel, made.shapes)) > ladder.roomy
        except Exception:  # such as nested tensors, or the capture of a CUDA graph
            return True
        self._latest = made
        if with_gradients or self._in_retry_loop:
            self._calls[ladder] = made
        return not self.is_short

    @private.never_compile_below
    def after_call(self, output: Any) -> None:
        """Makes room for the loop's loss, in which a lack of memory could not be caught."""
        made = self._latest
        if made is None or made.remedy != PLAIN:
            return
        if not self._allowed() or leaves_room_for_a_loss(output):
            made.ladder.roomy = made.size.entries
        else:
            self._become_short()
            made.ladder.failed(PLAIN, made.size)
            spill_saved_tensors()

    @private.never_compile_below
    def takes_over(self, error: Exception) -> bool:
        if self._latest is None or self._in_retry_loop or not is_out_of_memory(error):
            return False
        if not self._allowed():
            return False
        self._error = without_tensors(error)
        return True

    @private.never_compile_below
    def run_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        made, claimed, call = self._latest, self._modules[module], Call(module, args, kwargs)
        assert made is not None and claimed is not None
        error, self._error, self.refusal = self._error, None, None
        follows_others = self._call_count > (module.training and torch.is_grad_enabled())
        while True:
            if error is not None:
                self._become_short()
                claimed.rewind.rewind()
                if follows_others:
                    spill_saved_tensors()
                    made.ladder.forget_failures()
                    follows_others = False
                made.ladder.failed(made.remedy, made.size)
                free_memory()
            remedy = self._choose(call, made, error)
            if remedy is None and error is not None:
                error.args = (f"{error}\nautopilot: out of memory. {self.refusal}",)
                raise error
            made.remedy = remedy or PLAIN  # else only the call can tell for sure
            try:
                # The checks of the loop have heard of a call that failed.
                with forward_hooks.muted() if error else contextlib.nullcontext():
                    given = _without_cache(call) if made.remedy != PLAIN else call
                    return run_with(made.remedy, given, made.ladder.rows)
            except Exception as again:
                if self._in_retry_loop or not is_out_of_memory(again):
                    raise
                stripped = without_tensors(again)
                error = error or stripped

    def _choose(self, call: Call, made: _Made, error: Exception | None) -> Recomputation | None:
        """The remedy to take, which the policies have allowed. If None, `refusal` says why."""
        written = error is not None and _versions(tensors_in(call.inputs)) != self._versions
        has_cache = call.kwargs.get("past_key_values") is not None
        if has_cache or private.saves_through_hooks() or written:
            self.refusal = errors.NOT_REPEATABLE
            return None
        calls = max(1, min(self._calls_in_a_pass, _MOST_CALLS) - self._call_count + 1)
        try:
            remedy = made.ladder.choose(_without_cache(call), made.size, self.may_split, calls)
        except NeedsOtherRanks:
            self.refusal = errors.STRANDED
            return None
        if remedy is None:
            self.refusal = errors.NOTHING_FITS if torch.is_grad_enabled() else errors.IN_VALIDATION
        elif remedy != PLAIN and not self._report(remedy, call, made.size, error):
            self.refusal = errors.NO_POLICY
            return None
        return remedy

    def _report(self, remedy: Recomputation, call: Call, size: Size, error: Any) -> bool:
        """Has the policies decide on a remedy that this run has not used before."""
        if (key := (remedy, torch.is_grad_enabled())) in self._reported:
            return True
        phase = "batch" if torch.is_grad_enabled() else "validation"
        facts = OomInfo(RuntimeError, str(error or ""), call.rows or None, phase).facts()
        facts |= {"recomputation": dataclasses.asdict(remedy), "call_size": list(size)}
        if not (self._decide(facts) if self._decide else self._allowed()):
            return False
        if not self._decide:
            self.unreported.append(facts)
        self._reported.add(key)
        return True

    # The loop's own backward pass.

    def before_backward(self, tensors: Sequence[Any]) -> None:
        self._backward.begin()

    def backward_failed(self, tensors: Sequence[Any], error: Exception) -> bool:
        if self._in_retry_loop or not self._calls or not is_out_of_memory(error):
            return False
        roots = [root for root in tensors if isinstance(root, Tensor)]
        reached = {leaf for root in roots for leaf in leaves(root)}
        if reached.isdisjoint(self._parameters()):  # another model's, whose update we cannot skip
            return False
        if not self._backward.can_complete():
            self.refusal = errors.STRANDED
        if not self.descend(for_good=True):
            return False
        facts = OomInfo(RuntimeError, str(without_tensors(error)), None, "backward").facts()
        for root in roots:  # the loop holds on to its loss, and so to the rest of the graph
            for node in graph_nodes(root):
                private.pack_saved_tensors(node, lambda _: None, lambda _: None)
        free_memory()
        with loop_hooks.unheard():
            self._backward.complete(reached)
        self._dropped = facts | {"dropped": True}
        return True

    def _end_pass(self) -> None:
        """The calls so far have had their backward pass."""
        if self.is_short and self._passes >= 0:
            for made in self._calls.values():
                made.ladder.fitted(made.remedy, made.size)
        if self.is_short and self._call_count > max(self._calls_in_a_pass, 1):
            # The later calls had to fit beside the first, which can now make room for them.
            self._forget_failures()
            for ladder in self._ladders():
                ladder.forget_fits()
        self._calls.clear()
        self._calls_in_a_pass = self._call_count or self._calls_in_a_pass
        self._call_count, self._passes = 0, loop_hooks.backward_calls

    def _become_short(self) -> None:
        if not self.is_short:
            self.is_short = self.needs_updates = True
            self._short_since = self._updates

    def _forget_failures(self) -> None:
        self._stored = None
        for ladder in self._ladders():
            ladder.forget_failures()

    def _add_ladder(self, claimed: _Claimed, key: Hashable) -> Ladder:
        ladder = claimed.ladders[key] = Ladder(claimed.row_tests)
        if self._stored and torch.is_grad_enabled():
            ladder.begin_at(*self._stored)
        return ladder

    def _ladders(self) -> list[Ladder]:
        claimed = filter(None, self._modules.values())
        return [ladder for one in claimed for ladder in one.ladders.values()]


def may_halve(config: Config) -> bool:
    """Whether any policy answers a lack of memory with `halve_batch`."""
    return not config.dry_run and config.uses("halve_batch")


def is_retry_due(updates: int) -> bool:
    """Whether to see if memory has come free, this many updates after it ran out."""
    waits, rest = divmod(updates, FIRST_RETRY)
    return not rest and (waits.bit_count() == 1 or (waits > 0 and not updates % _LONGEST_WAIT))


def _versions(tensors: list[Tensor]) -> list[int]:
    return [*map(private.version, filterfalse(Tensor.is_inference, tensors))]


def _without_cache(call: Call) -> Call:
    """A Transformers model returns all its keys and values by default, which training never reads.

    Its own checkpointing turns that off too.
    """
    *_, model = wrapper_chain(call.module)
    uses_cache = getattr(getattr(model, "config", None), "use_cache", False) is True
    if uses_cache and (torch.is_grad_enabled() or "labels" in call.kwargs):
        with contextlib.suppress(TypeError):  # it takes no such keyword
            inspect.signature(model.forward).bind_partial(*call.args, use_cache=False)
            return call._replace(kwargs={"use_cache": False} | call.kwargs)
    return call
