"""A pretend accelerator, on which device code can be tested without one. Its numbers are real.

It is as strict as CUDA where mistakes hide on a CPU:

- an operation that mixes its tensors with the host's raises;
- each wait of the host for the device is counted;
- a non-blocking copy to the host holds garbage until its stream is waited for, and one on a side
  stream reads its source as late as it can, so that a race always goes wrong;
- waits, streams and pinning open a context on the selected device, whichever holds the tensors;
- a `_foreach_copy_` over several dtypes launches a kernel for each tensor;
- an allocation beyond `capacity` runs out of memory, though not in a backward pass, where torch
  aborts on any error of a backend that is written in Python.

`install` changes torch for good, so call it only in a process of its own.
"""

import contextlib
import functools
import math
import weakref

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "pretend"
aten = torch.ops.aten
_TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
_libraries = []  # their kernels last as long as they do


class Stream:
    """A queue of copies to the host that have not arrived yet."""

    def __init__(self, device=None):
        self.copies = []
        backend.streams.append(self)

    def is_capturing(self):
        return False

    def wait_stream(self, other):
        """Kernels run at once here, so there is nothing to wait for."""
        backend.open_context()

    def __enter__(self):
        self.before, backend.current = backend.current, self

    def __exit__(self, *error):
        backend.current = self.before
        backend.open_context()

    def deliver(self):
        while self.copies:
            target, source = self.copies.pop(0)
            target.copy_(source)

    def synchronize(self):
        backend.waits += 1
        self.deliver()


class Backend:
    """The device module, `torch.pretend`, with the counters that tests read."""

    def __init__(self):
        self.streams = []
        self.current = None
        self.selected = 0  # the index of the current device; all tensors are on device 0
        self.contexts = set()
        self.waits = 0
        self.copy_kernels = 0
        self.pinned = {}  # the size of each range of host memory, by its address
        self.registrations = 0
        self.bytes_to_pageable = 0
        self.bytes_on_side_streams = 0
        self.allocated = self.peak = 0
        self.capacity = math.inf
        self.has_float64 = True  # MPS has none
        self.storages = {}

    def open_context(self):
        self.contexts.add(self.selected)

    def synchronize(self, device=None):
        self.open_context()
        self.waits += 1
        for stream in self.streams:
            stream.deliver()

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def device_index(self, index):
        before, self.selected = self.selected, index
        try:
            yield
        finally:
            self.selected = before

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, flags):
        self.open_context()
        self.pinned[address] = size
        self.registrations += 1
        return 0

    def cudaHostUnregister(self, address):
        self.open_context()
        del self.pinned[address]
        return 0

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.pinned.items())

    def account_for(self, storage):
        key, size = storage.data_ptr(), storage.nbytes()
        if size and key not in self.storages:
            in_backward = torch._C._current_graph_task_id() >= 0
            if self.allocated + size > self.capacity and not in_backward:
                raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} B")
            self.storages[key] = size
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
            weakref.finalize(storage, self._free, key)

    def _free(self, key):
        self.allocated -= self.storages.pop(key)

    def memory_allocated(self, device=None):
        return self.allocated

    def max_memory_allocated(self, device=None):
        return self.peak

    def reset_peak_memory_stats(self, device=None):
        self.peak = self.allocated

    def get_device_properties(self, device=None):
        return type("Properties", (), {"total_memory": min(self.capacity, 2**36)})

    # Its kernels draw from the host's generator, which stands in for its own.
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed_all(self, seed):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0


backend = Backend()


class DeviceTensor(torch.Tensor):
    """A tensor on the pretend device. Its numbers are in `hidden`, a tensor on the host."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, hidden):
        if hidden.dtype is torch.float64 and not backend.has_float64:
            raise TypeError(f"{NAME} does not support float64")
        backend.account_for(hidden.untyped_storage())
        shape = hidden.shape, hidden.stride(), hidden.storage_offset()
        made = torch.Tensor._make_wrapper_subclass(
            cls, *shape, dtype=hidden.dtype, device=f"{NAME}:0"
        )
        made.hidden = hidden
        return made

    def __repr__(self):
        return f"DeviceTensor({self.hidden})"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        made = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(made, self.requires_grad) if is_parameter else made

    def tolist(self):
        backend.current.synchronize()
        return self.hidden.tolist()

    def data_ptr(self):
        return self.hidden.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten.copy_.default:
            return _copy(*args, **kwargs)
        if operator is aten._foreach_copy_.default:
            kinds = {(tensor.device, tensor.dtype) for tensor in (*args[0], *args[1])}
            backend.copy_kernels += 1 if len(kinds) == 1 else len(args[0])
            for pair in zip(args[0], args[1], strict=True):
                _copy(*pair, *args[2:], **kwargs)
            return None
        if (
            operator is aten._to_copy.default
            and (kwargs.get("device") or args[0].device).type == "cpu"
        ):
            target = torch.empty_like(args[0].hidden, dtype=kwargs.get("dtype"))
            return _copy(target, args[0], kwargs.get("non_blocking", False))
        return _run(operator, args, kwargs)


def _map(change, tree):
    """Over an operator's arguments or results. torch's `tree_map` takes longer than most do."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, list | tuple):
        return type(tree)([_map(change, part) for part in tree])
    return {key: _map(change, part) for key, part in tree.items()} if type(tree) is dict else tree


@functools.cache
def _traits(operator):
    """Whether it writes to an argument, and whether the host waits for its result."""
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    return operator._schema.is_mutable, bool(waits)


def _hidden(item):
    return item.hidden if isinstance(item, DeviceTensor) else item


def _copy(target, source, non_blocking=False):
    if isinstance(target, DeviceTensor):
        target.hidden.copy_(_hidden(source))
    elif isinstance(source, DeviceTensor):
        backend.bytes_to_pageable += 0 if backend.is_pinned(target) else target.nbytes
        on_side = backend.current is not backend.streams[0]
        backend.bytes_on_side_streams += target.nbytes if on_side else 0
        late = source.hidden if on_side else source.hidden.clone()
        backend.current.copies.append(
            (target.fill_(math.nan if target.is_floating_point() else 1), late)
        )
        if not non_blocking:
            backend.current.synchronize()
    else:
        target.copy_(source)
    return target


def _run(operator, args, kwargs):
    tensors, (writes, waits) = [], _traits(operator)
    _map(tensors.append, (args, kwargs))
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    # As on CUDA, a host tensor of no dimensions may be an operand, though not a part or a target.
    as_operand = operator not in (aten.stack.default, aten.cat.default) and not (
        writes and any(args[0] is tensor for tensor in on_host)
    )
    if operator not in _TAKE_HOST_INDICES and any(t.ndim or not as_operand for t in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    if waits:
        backend.current.synchronize()
    leaves = (device := kwargs.get("device")) is not None and device.type != NAME
    if device is not None and not leaves:
        kwargs = kwargs | {"device": torch.device("cpu")}
    result = operator(*_map(_hidden, args), **_map(_hidden, kwargs))
    given = {id(_hidden(tensor)): tensor for tensor in tensors} if writes else {}

    def on_device(item):
        return given[id(item)] if id(item) in given else DeviceTensor(item)

    return result if leaves else _map(on_device, result)


def install():
    """Adds the device to torch, and returns it."""
    backend.current = Stream()
    _setup_privateuseone_for_python_backend(NAME, backend)
    _libraries.append(library := torch.library.Library("aten", "IMPL"))

    def allocator(make):
        return lambda *shape, dtype=None, **_: DeviceTensor(make(*shape, dtype=dtype, device="cpu"))

    library.impl("empty.memory_format", allocator(torch.empty), "PrivateUse1")
    library.impl("empty_strided", allocator(torch.empty_strided), "PrivateUse1")
    library.impl("_copy_from", lambda source, target, *_: _copy(target, source), "PrivateUse1")
    _libraries.append(any_operator := torch.library.Library("_", "IMPL"))
    any_operator.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # no casts
    for name in ("synchronize", "current_stream", "device_index"):
        setattr(torch.accelerator, name, getattr(backend, name))
    torch.Stream, torch.cuda.cudart = Stream, backend.cudart
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # `.data` cannot change a class
    return torch.device(NAME, 0)
