"""Contract tests: each fails if torch renames a private name, or changes what it means."""

import ast
import copy
import datetime
import importlib
import re
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.join import Join, JoinHook
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing._internal.two_tensor import TwoTensor

import autopilot
from autopilot._torch import patching, private

PACKAGE = Path(autopilot.__file__).parent


@pytest.fixture
def world():
    """A process group of this process alone."""
    timeout = datetime.timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield
    dist.destroy_process_group()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
    sys.modules["torch._dynamo.utils"].counters.clear()


def test_foreach_operators():
    tensors = [torch.zeros(4), torch.zeros(1)]
    private.foreach_copy_(tensors, [torch.ones(4), torch.ones(1)], non_blocking=True)
    private.foreach_mul_(tensors, torch.tensor(3.0))
    assert torch.stack(private.foreach_norm(tensors)).tolist() == [6.0, 3.0]
    assert private.flatten([torch.eye(2), tensors[1]]).tolist() == [1, 0, 0, 1, 3]


def test_a_tensor_without_values_is_known():
    with FakeTensorMode():
        fake = torch.ones(2)
    assert private.is_fake(fake) and not private.is_fake(torch.ones(2))


def test_pinning_registers_a_range_for_all_devices_and_raises_if_refused(monkeypatch):
    runtime = mock.Mock(
        **{"cudaHostRegister.return_value": 0, "cudaHostUnregister.return_value": 0}
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    private.pin_memory(4096, 64)
    private.unpin_memory(4096)
    runtime.cudaHostRegister.assert_called_once_with(4096, 64, 1)  # cudaHostRegisterPortable
    runtime.cudaHostUnregister.assert_called_once_with(4096)
    runtime.cudaHostRegister.return_value = runtime.cudaHostUnregister.return_value = 2
    with pytest.raises(RuntimeError):
        private.pin_memory(4096, 64)
    with pytest.raises((RuntimeError, AssertionError)):
        private.unpin_memory(4096)


def test_plain_types_are_those_of_ordinary_weights_and_gradients():
    weight = torch.nn.Linear(2, 2).weight
    weight.sum().backward()
    assert {type(weight), type(weight.grad)} == private.PLAIN_TYPES
    assert private.local(weight) is weight and not hasattr(weight, "__tensor_flatten__")


def test_a_call_can_be_patched_on_a_class_or_wrapped_on_a_module():
    class Double(nn.Module):
        def forward(self, x):
            return 2 * x

    module = Double()
    with private.call_patch(Double, lambda _: lambda m, x: private.uncompiled_call(m)(x) + 1):
        assert module(3) == 7 and not private.is_compiled_in_place(module)
    with private.call_wrapped(module, lambda call: lambda x: -call(x)):
        assert module(3) == -6 and copy.deepcopy(module)(3) == 6
    assert module(3) == 6
    module.compile(backend="eager")
    assert private.is_compiled_in_place(module)


def test_the_parameter_table_is_the_live_one():
    layer, other = nn.Linear(2, 2), torch.ones(2)
    private.parameter_table(layer)["bias"] = other
    assert layer.bias is other


def test_views_and_writes_return_no_new_tensors():
    aten = torch.ops.aten
    operators = aten.add.Tensor, aten.add_.Tensor, aten.t.default
    assert list(map(private.returns_new_tensors, operators)) == [True, False, False]


def test_tensors_that_are_saved_already_can_be_packed():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x.exp()
    y.register_hook(lambda _: seen.append(private.in_backward()))
    private.pack_saved_tensors(y.grad_fn, lambda _: 5.0, lambda packed: torch.full((2,), packed))
    y.sum().backward()
    assert x.grad.tolist() == [5, 5] and seen == [True] and not private.in_backward()
    with torch.autograd.graph.save_on_cpu():
        assert private.saves_through_hooks()
    assert not private.saves_through_hooks()


def test_ddp_lists_the_parameters_that_it_reduces(world):
    layer = nn.Linear(2, 2)
    layer.bias.requires_grad_(False)
    assert private.reduced_parameters(DistributedDataParallel(layer)) == [layer.weight]


def test_version_counts_tracked_writes_only():
    tensor = torch.zeros(2)
    before = private.version(tensor)
    tensor.data.add_(1)
    assert private.version(tensor) == before
    tensor.add_(1)
    assert private.version(tensor) > before


def test_versions_can_be_put_back():
    tensor = torch.zeros(2)
    with private.preserve_versions((tensor,)):
        tensor.add_(1)
    assert private.version(tensor) == 0


def test_aliases_share_a_storage_and_are_counted():
    weight = nn.Parameter(torch.zeros(4))
    assert private.storage_users(weight) == 1
    alias = private.unwatched_data(weight)
    assert private.storage_users(weight) == 2 and not alias.requires_grad
    assert private.storage_of(alias) == private.storage_of(weight) != private.storage_of(alias + 1)
    assert private.storage_of(torch.eye(2).to_sparse()) == 0
    assert not private.has_views(alias)
    view = alias[1:]
    assert private.has_views(alias) and not private.has_views(view)


def test_a_dtensors_local_shard_shares_its_memory(world):
    plain = torch.zeros(4)
    spread = distribute_tensor(torch.zeros(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert private.is_dtensor(spread) and not private.is_dtensor(plain)
    assert type(private.local(spread)) is torch.Tensor and private.local(plain) is plain
    private.local(spread).fill_(2)
    assert spread.full_tensor().tolist() == [2] * 4


def test_a_wrapper_subclass_is_taken_apart_and_put_together():
    pair = TwoTensor(torch.zeros(2), torch.ones(2))
    inner = private.inner_tensors(pair)
    assert inner["b"] is pair.b and private.inner_tensors(nn.Parameter(pair.a)) is None
    rebuilt = private.with_inner_tensors(pair, {name: part + 1 for name, part in inner.items()})
    assert type(rebuilt) is TwoTensor and rebuilt.b.tolist() == [2, 2]


def test_saved_input():
    scores = torch.randn(2, 3, requires_grad=True)
    loss = nn.functional.nll_loss(scores, torch.tensor([0, 1]))
    assert torch.equal(private.saved_input(loss.grad_fn), scores)


def test_a_products_saved_factor_and_shape():
    product = torch.ones(2, 3, requires_grad=True) * torch.tensor(4.0)
    assert private.saved_factor(product.grad_fn) == 4
    assert private.output_shape(product.grad_fn) == (2, 3)


def test_a_losss_saved_target_and_numbers():
    scores, target = torch.randn(2, 3, requires_grad=True), torch.tensor([0, 1])
    node = nn.functional.nll_loss(scores, target).grad_fn
    assert torch.equal(private.saved_target(node), target)
    assert private.saved_number(node, "ignore_index") == -100
    assert private.saved_number(node, "dim") is None
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        assert private.saved_target(nn.functional.nll_loss(scores, target).grad_fn) is None


def test_a_modules_forward_hooks():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(print)
    layer.register_forward_pre_hook(repr)
    assert private.forward_hooks(layer) == [repr, print]


def test_layer_families():
    assert all(issubclass(k, private.BatchNorm) for k in (nn.BatchNorm2d, nn.SyncBatchNorm))
    assert all(issubclass(k, private.Dropout) for k in (nn.Dropout, nn.AlphaDropout))
    assert not issubclass(nn.LayerNorm, private.BatchNorm | private.Dropout)


def test_a_modules_tables_are_live():
    module = nn.BatchNorm1d(2)
    buffers, children = private.buffer_table(module), private.child_table(module)
    module.running_mean, module.child = torch.ones(2), nn.ReLU()
    assert buffers["running_mean"] is module.running_mean and children == {"child": module.child}


def test_each_wrapper_holds_its_module_under_the_known_name(world):
    def held(wrapper):
        return [name for name, child in wrapper.named_children() if child is module]

    module = nn.Linear(2, 2)
    assert held(torch.compile(module)) == [private.COMPILED_CHILD]
    assert held(checkpoint_wrapper(module)) == [private.CHECKPOINTED_CHILD]
    assert not any(map(private.is_fsdp1_parameter, module.parameters()))
    wrapper = FullyShardedDataParallel(module, device_id=torch.device("cpu"))
    assert held(wrapper) == [private.FSDP1_CHILD]
    assert private.is_fsdp1(wrapper) and not private.is_fsdp1(module)
    assert all(map(private.is_fsdp1_parameter, wrapper.parameters()))
    assert private.is_fsdp2(fully_shard(nn.Linear(2, 2))) and not private.is_fsdp2(wrapper)


def test_fsdp2_says_when_it_keeps_gradients_back(world):
    outer = fully_shard(nn.Sequential(module := fully_shard(nn.Linear(2, 2))))
    for reduces in (False, True):
        outer.set_requires_gradient_sync(reduces)
        outer(torch.ones(2)).sum().backward()
        assert private.fsdp2_defers_gradients(module) == (module.weight.grad is None) != reduces
        assert not private.fsdp2_defers_gradients(outer)  # it has no parameters of its own


def test_the_step_that_builds_an_optimizers_state_is_told_from_an_update():
    model, seen = nn.Linear(2, 2), []
    optimizer = torch.optim.Adam(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # which wraps `step`
    optimizer.register_step_pre_hook(
        lambda *_: seen.append(private.only_builds_state(sys._getframe(1)))
    )
    state_dict.get_state_dict(model, optimizer)
    optimizer.step()
    assert seen == [True, False] and hasattr(state_dict, private.STATE_BUILDER)


def test_the_three_ways_to_compile_a_module_are_seen():
    plain, in_place, by_method = (nn.Linear(2, 2) for _ in range(3))
    in_place.compile()
    by_method.forward = torch.compile(by_method.forward)
    assert all(map(private.is_compiled, (torch.compile(plain), in_place, by_method)))
    assert not private.is_compiled(plain)


def test_a_modules_call_is_on_the_stack_and_can_be_replaced(fresh_compiler):
    module, names = nn.Identity(), []
    module.register_forward_hook(lambda *_: names.extend(f.name for f in traceback.extract_stack()))
    assert module(1) == 1 and private.MODULE_CALL_FRAME in names
    compiled = nn.Identity()
    compiled.compile(backend="eager")
    with private.call_replaced(compiled, lambda x: x + 1):
        assert compiled(1) == 2
    assert compiled(1) == 1 and private.is_compiled(compiled)


def test_a_dispatch_mode_sees_what_an_operator_writes():
    class Watching(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            written.extend(map(id, private.tensors_written_by(func, args, kwargs or {})))
            return func(*args, **(kwargs or {}))

    written, (a, b, c) = [], (torch.ones(1) for _ in range(3))
    with Watching():
        a.add_(b + c)
        torch.add(a, a, out=b)
        private.foreach_mul_([c], 2.0)
    assert written == [id(a), id(b), id(c)]


@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(
            lambda f: torch.jit.trace(f, torch.ones(1), check_trace=False),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript"),
        ),
        torch.fx.symbolic_trace,
        lambda f: torch.vmap(f)(torch.ones(1)),
    ],
)
def test_each_kind_of_tracing_is_seen(trace):
    def function(x):
        seen.append(private.is_tracing())
        return x + 1

    seen = []
    trace(function)
    assert seen == [True] and not private.is_tracing()


def test_compiling_shows_in_the_counters_and_on_the_stack(fresh_compiler):
    def backend(graph, inputs):
        files.extend(frame.filename for frame in traceback.extract_stack())
        return graph

    files = []
    sys.modules["torch._dynamo.utils"].counters.clear()
    assert not private.has_compiled()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert private.has_compiled()
    assert any(private.COMPILER_FILES[0] in file for file in files)
    root = Path(torch.__file__).parents[1]
    assert all(list(root.glob(f"{name}*")) for name in private.COMPILER_FILES)


def test_frames_can_be_kept_from_the_compiler(fresh_compiler):
    def graphs_under(mark):
        def callee(x):
            return x * 2

        def marked(x):
            return callee(x + 1)

        def caller(x):
            for _ in range(1):
                torch._dynamo.graph_break()  # in a loop, so that this frame runs eagerly
                x = marked(x)
            return x

        graphs = []
        torch.compiler.reset()
        mark(marked)
        torch.compile(caller, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
        return [node.name for g in graphs for node in g.graph.nodes if node.op == "call_function"]

    assert graphs_under(lambda function: None) == ["add", "mul"]
    assert graphs_under(private.never_compile) == ["mul"]
    assert graphs_under(private.never_compile_below) == []


def test_backward_and_clipping_go_through_the_patched_names():
    def recorded(patch, note):
        return patch(lambda entry: lambda *a, **k: seen.append(note(k)) or entry(*a, **k))

    seen, weight = [], torch.ones(1, requires_grad=True)
    with (
        recorded(patching.BACKWARD, private.is_outer_backward),
        recorded(patching.NORM_IN_CLIP, lambda _: "norm"),
        recorded(patching.FOREACH_NORM, lambda _: "each norm"),
        recorded(patching.SCALING_IN_CLIP, lambda _: "scaling"),
    ):
        torch.autograd.grad(weight.sum(), weight)
        torch.utils.checkpoint.checkpoint(torch.sin, weight, use_reentrant=True).sum().backward()
        nn.utils.clip_grad_norm_(weight, 1.0)
    assert seen == [False, True, False, "norm", "each norm", "scaling"]


def test_an_operators_argument_names():
    assert private.argument_names(torch.ops.aten.native_dropout.default) == ["input", "p", "train"]


def test_autograd_nodes_are_numbered_in_order():
    earlier = torch.ones(1, requires_grad=True).exp()
    between = private.node_number()
    assert (
        private.node_number(earlier.grad_fn) < between <= private.node_number(earlier.exp().grad_fn)
    )


def test_an_optimizers_hooks():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    holders = [n for n, v in vars(optimizer).items() if isinstance(v, dict) and print in v.values()]
    assert len(holders) == 2 and all(map(private.is_hook_table, holders))
    assert private.takes_step_hooks(optimizer)
    assert not private.takes_step_hooks(object.__new__(torch.optim.SGD))


def test_global_post_hooks_run_last():
    def own(*_):
        order.append(own)

    def everyones(*_):
        order.append(everyones)

    order, optimizer = [], torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with register_optimizer_step_post_hook(everyones), optimizer.register_step_post_hook(own):
        optimizer.step()
        assert private.last_step_post_hook(optimizer) is order[-1] is everyones


def test_the_body_of_a_step_can_be_replaced_from_a_pre_hook():
    class Own(torch.optim.SGD):
        def step(self):
            return "own"

    optimizer = Own([nn.Parameter(torch.ones(1))])
    cell = private.step_body(Own.step)
    assert private.step_body(cell.cell_contents) is None
    optimizer.register_step_pre_hook(lambda *_: setattr(cell, "cell_contents", lambda _: "other"))
    assert optimizer.step() == "other"


def test_persistent_workers_are_seen_once_they_have_started():
    loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
    assert not private.has_started_workers(loader)
    list(loader)
    assert private.has_started_workers(loader)


def test_the_scalers_state():
    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = torch.optim.SGD([weight]), GradScaler("cpu", init_scale=8.0)
    assert private.loss_scale(scaler) is None and private.initial_loss_scale(scaler) == 8
    scaler.scale(weight * torch.inf).backward()
    assert private.scaler_stage(scaler, optimizer) is OptState.READY
    scaler.unscale_(optimizer)
    assert private.scaler_stage(scaler, optimizer) is OptState.UNSCALED
    private.mark_stepped_without_overflow(scaler, optimizer)
    scaler.update()
    assert scaler.get_scale() == 8 and int(private.growth_tracker(scaler)) == 1
    private.loss_scale(scaler).fill_(2)
    assert scaler.get_scale() == 2


def test_process_groups(world):
    assert private.group_timeout(dist.group.WORLD).total_seconds() == 77
    group = dist.new_group(backend="gloo")
    dict(private.group_stores())[group].set("key", "value")
    private.default_store().set("other", "value")
    assert private.default_store().check(["other"])


def test_ddps_buckets_and_hooks(world):
    ddp = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False)))
    assert private.bucket_order(ddp) == [] and not private.has_comm_hook(ddp)
    for _ in range(3):
        ddp(torch.ones(2)).sum().backward()
    assert private.bucket_order(ddp) == [1, 0]
    hooked = DistributedDataParallel(copy.deepcopy(ddp.module))
    hooked.register_comm_hook(None, lambda state, bucket: None)
    assert private.has_comm_hook(hooked)


def test_zeros_overlap(world):
    parameters = list(nn.Linear(2, 2).parameters())
    for overlap in (False, True):
        zero = ZeroRedundancyOptimizer(parameters, torch.optim.SGD, overlap_with_ddp=overlap)
        assert private.zero_overlaps_with_ddp(zero) is overlap


def test_a_join_runs_an_added_hook_before_its_own(world):
    class Recording(JoinHook):
        def __init__(self, name):
            self.name = name

        def post_hook(self, is_last_joiner):
            order.append(self.name)

    order, ddp = [], DistributedDataParallel(nn.Linear(2, 2))
    ddp.join_hook = lambda **_: Recording("ddp's")
    with (join := Join([ddp])):
        assert private.shadowed_joinables(join) == [ddp]
        private.prepend_join_hook(join, Recording("ours"))
    assert order == ["ours", "ddp's"]
    assert private.shadowed_joinables(Join([ddp], enable=False)) == []
    assert private.shadowed_joinables(Join([ddp], throw_on_early_termination=True)) == []


def test_the_classes_of_a_distributed_checkpoints_index():
    from torch.distributed import checkpoint

    checkpoint.save({"weight": torch.ones(2)}, checkpoint_id="saved", no_dist=True)
    index = Path("saved/.metadata").read_bytes()
    for module, name in private.DCP_INDEX_CLASSES:
        assert hasattr(importlib.import_module(module), name) and name.encode() in index


# Python documents these, though they begin with an underscore.
DOCUMENTED = {"_asdict", "_replace", "_fields", "_getframe", "_current_frames", "_exit"}
DOCUMENTED |= {"_clear_type_cache", "_clear_internal_caches"}
# The few private names of Python and tqdm, each in the one module that may use it.
ELSEWHERE = {
    "loop/exit_status.py": {"_bootstrap"},
    "loop/memory.py": {"_children"},
    "signals.py": {"_signal"},
    "loop/hangs.py": {"_find_and_load"},
    "views/stderr_writer.py": {"_instances"},
}
# Strings that name no attribute of another library: endings, W&B's keys, and our own.
MERE_TEXT = {"_like", "_scale", "_memory", "_mask", "_run", "_vs_iterations"}
MERE_TEXT |= {"_step", "_epoch", "_loss", "_registry"}


def private_names(source):
    """The private names that a module takes from outside, as attributes, imports or strings."""
    nodes = list(ast.walk(ast.parse(source)))
    own, used = set(DOCUMENTED), set()
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name) | ast.FunctionDef(name):
                own.add(name)
            case ast.ClassDef(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.ImportFrom(module, names) if not module.startswith("autopilot"):
                used.update(module.split("."), (alias.name for alias in names))
            case ast.Import(names):
                used.update(part for alias in names for part in alias.name.split("."))
            case ast.Constant(str(text)) if re.fullmatch(r"_\w+|torch[\w./]+", text):
                used.update(set(re.split(r"[./]", text)) - MERE_TEXT)
    return {name for name in used - own if re.match(r"_[A-Za-z]", name)}


def test_the_search_for_private_names_finds_each_way_to_use_one():
    source = "from torch._a import b\nimport torch._c\nx._d\ngetattr(x, '_e')\n'torch/_f'\nself._g"
    assert private_names(source) == {"_a", "_c", "_d", "_e", "_f"}


def test_private_names_are_used_only_in_the_modules_for_them():
    found = {
        path.relative_to(PACKAGE).as_posix(): names
        for path in PACKAGE.rglob("*.py")
        if not path.name.endswith(("private.py", "patching.py"))
        if (names := private_names(path.read_text()))
    }
    assert found == ELSEWHERE


def test_each_name_in_private_is_used_by_the_code_of_a_contract_test():
    defined = set()
    for node in ast.parse(Path(private.__file__).read_text()).body:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
                defined.add(name)
            case ast.AnnAssign(ast.Name(name)):
                defined.add(name)
    used = {
        node.attr
        for node in ast.walk(ast.parse(Path(__file__).read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "private"
    }
    assert defined - used == {"Function"}  # a type variable
