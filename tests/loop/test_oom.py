"""Out of memory: the batch is split and tried again."""

import resource
import sys
import weakref

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopilot._torch import private
from autopilot.diagnostics.sandbox import in_sandbox
from autopilot.loop.oom.recovery import FIRST_RETRY
from tests import toy
from tests.survival import launch


def allocate_too_much():
    torch.empty(1 << 60, dtype=torch.uint8)  # a real failure of the real allocator


def fits_in(most, loss_fn, where="forward"):
    def limited(part):
        loss = loss_fn(part)
        rows = len(part["x"] if isinstance(part, dict) else part[0])
        if rows > most and where == "forward":
            allocate_too_much()
        return loss

    return limited


def test_a_batch_of_long_rows_leaves_shorter_ones_whole():
    model, passes = nn.Linear(4, 1), []

    def loss_fn(x):
        if x.numel() > 8 * 10 * 4:
            allocate_too_much()
        passes.append(len(x))
        return model(x).square().mean()

    with toy.wrap(model, torch.optim.SGD(model.parameters(), 0.1)) as pilot:
        pilot.step(loss_fn, torch.randn(8, 40, 4))
        passes.clear()
        pilot.step(loss_fn, torch.randn(8, 10, 4))
    assert passes == [8]


@pytest.mark.parametrize(("room_later", "last_pass"), [(32, 32), (16, 16)])
def test_a_whole_batch_is_tried_again_later(room_later, last_pass):
    model, passes = toy.network(), []

    def loss_fn(part):
        passes.append(len(part[0]))
        return fits_in(room_later if pilot.steps else 16, toy.loss_of(model))(part)

    with toy.wrap(model, torch.optim.SGD(model.parameters(), 0.1)) as pilot:
        for step in range(FIRST_RETRY + 2):
            pilot.step(loss_fn, toy.batch(step))
    assert passes[-1] == last_pass and len(pilot.decisions) == 1


def test_parts_survive_a_graph_that_reuses_the_memory_of_its_gradients(monkeypatch):
    """As under `mode="reduce-overhead"`, whose next run overwrites what the last has returned."""
    monkeypatch.setattr(private, "has_compiled", lambda: True)
    pool = torch.zeros(4)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, x):
            pool.fill_(torch.nan)
            ctx.x = x
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            own = model.weight.grad is None and not in_sandbox()
            return pool.copy_(gradient @ ctx.x)[:] if own else gradient @ ctx.x, None

    model, x = nn.LayerNorm(4, bias=False), torch.randn(8, 4)
    with toy.wrap(model, torch.optim.SGD(model.parameters(), 1.0)) as pilot:
        pilot.step(fits_in(4, lambda part: Graphed.apply(model.weight, part[0]).mean()), (x,))
    torch.testing.assert_close(model.weight.detach(), 1 - x.mean(0))


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("scaled", [False, True])
def test_the_update_equals_the_full_batchs(where, scaled):
    def run(most):
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def fail_late(module, args, output):  # the last layer has its gradients by then
            if where == "backward" and len(output) > most:
                output.register_hook(lambda grad: allocate_too_much())

        model[0].register_forward_hook(fail_late)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        loss_fn = fits_in(most, toy.loss_of(model), where)
        with toy.wrap(model, optimizer, scaler=scaler, clip_norm=0.5) as pilot:
            losses = [pilot.step(loss_fn, toy.batch(rows, rows)) for rows in (32, 31, 5, 32)]
        return pilot, toy.weights(model), losses

    (_, *whole), (pilot, *parts) = run(32), run(9)
    torch.testing.assert_close(parts, whole)
    assert toy.acts(pilot) == [(1, "oom", ["halve_batch"])] * 2
    assert pilot.steps == 4 and toy.verified(pilot)


@pytest.mark.parametrize("pad", [-100, 0, 4])
@pytest.mark.parametrize("weighted", [False, True])
def test_padding_that_comes_after_the_measurement_gives_no_other_update(pad, weighted):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(16, 12, 4, generator=generator)
    full = torch.randint(1, 4, (16, 12), generator=generator)
    padded = full.clone()
    padded[13, 2:] = pad

    def run(most):
        torch.manual_seed(0)
        model = nn.Linear(4, 5)
        loss_fn = fits_in(most, lambda b: F.cross_entropy(model(b[0]).mT, b[1], ignore_index=pad))
        weight = (lambda part: (part[1] != pad).sum()) if weighted else None
        with toy.wrap(model, torch.optim.SGD(model.parameters(), 1.0)) as pilot:
            for labels in (full, padded):
                pilot.step(loss_fn, (x, labels), weight=weight)
        return toy.weights(model)

    if weighted:
        torch.testing.assert_close(run(2), run(16))
    else:
        with pytest.raises(RuntimeError, match="weight="):
            run(2)


def test_a_mean_over_tokens_is_weighted_by_tokens():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(5, (8, 6), generator=generator)
    labels[:2] = -100  # a whole part with nothing to learn from
    labels[2:5, 1:] = -100
    data = {"x": torch.randn(8, 6, 4, generator=generator), "labels": labels, "name": "tokens"}

    def run(most, weight):
        torch.manual_seed(0)
        model = nn.Linear(4, 5)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        loss_fn = fits_in(most, lambda b: F.cross_entropy(model(b["x"]).mT, b["labels"]))
        with toy.wrap(model, optimizer) as pilot:
            return pilot.step(loss_fn, data, weight=weight), toy.weights(model)

    tokens = lambda part: (part["labels"] != -100).sum()  # noqa: E731
    torch.testing.assert_close(run(2, tokens), run(8, None))
    with pytest.raises(RuntimeError, match="weight="):
        run(4, None)


def test_a_sum_over_rows_gives_the_whole_batchs_update():
    def run(most):
        model = toy.network()
        loss_fn = fits_in(most, lambda b: F.cross_entropy(model(b[0]), b[1], reduction="sum"))
        with toy.wrap(model, torch.optim.SGD(model.parameters(), 0.01)) as pilot:
            return [pilot.step(loss_fn, toy.batch(step)) for step in range(3)], toy.weights(model)

    torch.testing.assert_close(run(9), run(32))


def pairwise(model):
    return lambda part: (-torch.cdist(model(part[0]), model(part[0]) + 0.1)).logsumexp(1).mean()


@pytest.mark.parametrize("batch_norm", [False, True], ids=["pairwise", "BatchNorm"])
def test_a_loss_that_itself_does_not_fit_or_add_up_gets_the_error_and_no_update(batch_norm):
    model = toy.network(batch_norm=batch_norm)
    loss_fn = toy.loss_of(model) if batch_norm else pairwise(model)
    before = toy.weights(model)
    with (
        pytest.raises(RuntimeError, match="alloc"),
        toy.wrap(model, torch.optim.SGD(model.parameters(), 0.1)) as pilot,
    ):
        pilot.step(fits_in(16, loss_fn), toy.batch(0))
    assert not pilot.decisions[-1].evidence["can_split"]
    assert "accumulat" not in pilot.decisions[-1].advice[0].lower()
    assert toy.same(before, model.state_dict()) and toy.verified(pilot)


def test_another_loss_function_is_measured_before_it_is_split():
    model = toy.network()
    with toy.wrap(model, torch.optim.SGD(model.parameters(), 0.1)) as pilot:
        pilot.step(fits_in(16, toy.loss_of(model)), toy.batch(0))
        whole = pairwise(model)(toy.batch(1)).detach()
        assert pilot.step(pairwise(model), toy.batch(1)) == whole


def test_a_resume_does_not_split_a_mean_that_lacks_its_weight():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_fn, (x, y) = fits_in(16, toy.loss_of(model)), toy.batch(1)
    with toy.wrap(model, optimizer) as pilot:
        pilot.step(loss_fn, toy.batch(0))
    y[20:] = -100
    with pytest.raises(RuntimeError, match="weight="), toy.wrap(model, optimizer) as resumed:
        resumed.load_state_dict(pilot.state_dict())
        resumed.step(loss_fn, (x, y))


def test_a_resume_does_not_split_rows_that_now_affect_each_other():
    model = toy.network(batch_norm=True).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        pilot.step(fits_in(16, toy.loss_of(model)), toy.batch(0))
    with toy.wrap(model.train(), optimizer) as resumed:
        resumed.load_state_dict(pilot.state_dict())
        resumed.step(toy.loss_of(model), toy.batch(1))
    assert model[1].num_batches_tracked == 1


def test_the_failed_pass_leaves_no_tensor_and_no_statistics_behind():
    model = toy.network()
    model.register_buffer("rows", torch.zeros(()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    earlier = []

    def loss_fn(part):
        assert all(tensor() is None for tensor in earlier)
        hidden = model(part[0])
        model.rows += len(hidden)
        if len(hidden) > 3:
            earlier.append(weakref.ref(hidden))
            allocate_too_much()
        return F.cross_entropy(hidden, part[1])

    with toy.wrap(model, optimizer) as pilot:
        pilot.step(loss_fn, toy.batch(0, rows=7))
    assert model.rows == 7


@pytest.mark.parametrize(("without_gradients", "halvings"), [(0, 0), (4, 2)])
def test_where_not_even_one_row_fits_it_raises(without_gradients, halvings):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = toy.weights(model)

    def loss_fn(part):
        return fits_in(0 if torch.is_grad_enabled() else without_gradients, toy.loss_of(model))(
            part
        )

    with (
        pytest.raises(RuntimeError, match="shorter inputs"),
        toy.wrap(model, optimizer) as pilot,
    ):
        pilot.step(loss_fn, toy.batch(0, rows=4))
    assert pilot.decisions[-1].actions == ["alert"]
    assert len({d.effects["micro_batch"] for d in pilot.decisions} - {None}) == halvings
    assert toy.same(before, model.state_dict()) and pilot.summary().status == "failed"


@pytest.mark.parametrize(
    "config",
    [
        {"defaults": False},
        {"dry_run": True},
        {"policies": {"when": "oom", "do": "halve_batch", "limit": 1}},
    ],
)
def test_it_raises_when_the_policies_cannot_or_may_not_help(config):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer, **config) as pilot, pytest.raises(RuntimeError, match="alloc"):
        pilot.step(fits_in(4, toy.loss_of(model)), toy.batch(0))
    assert toy.verified(pilot)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 8 GB)"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Invalid buffer size: 18.00 GB"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("shapes cannot be multiplied"),
        ValueError("out of memory"),
    ],
)
def test_other_devices_messages_count_and_other_errors_pass_untouched(error):
    model = toy.network()

    def loss_fn(part):
        if len(part[0]) > 16:
            raise error
        return toy.loss_of(model)(part)

    with toy.wrap(model, torch.optim.SGD(model.parameters(), 0.1)) as pilot:
        if "shapes" in str(error) or isinstance(error, ValueError):
            with pytest.raises(type(error)) as raised:
                pilot.step(loss_fn, toy.batch(0))
            assert raised.value is error and pilot.decisions == []
        else:
            assert pilot.step(loss_fn, toy.batch(0)).isfinite() and len(pilot.decisions) == 1


@pytest.mark.parametrize("error", [None, KeyError("typo")])
def test_a_script_that_catches_it_and_trains_on_still_gets_its_last_checkpoint(error):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pilot = toy.wrap(model, optimizer)
    toy.train(pilot, model, optimizer, 3, style="step")
    with pytest.raises(RuntimeError):
        pilot.step(lambda part: allocate_too_much(), toy.batch(0))
    toy.train(pilot, model, optimizer, 4, style="step")
    pilot.close(error)
    assert launch.checkpoints(pilot.run_dir) == [3, 7]


def test_a_failure_inside_the_update_leaves_no_half_updated_model():
    class Greedy(torch.optim.SGD):
        def step(self, closure=None):
            self.param_groups[0]["params"][0].data.add_(1.0)
            allocate_too_much()

    model = toy.network()
    before = toy.weights(model)
    with (
        toy.wrap(model, Greedy(model.parameters(), 0.1)) as pilot,
        pytest.raises(RuntimeError, match="smaller batch cannot cure"),
    ):
        pilot.step(toy.loss_of(model), toy.batch(0))
    assert toy.same(before, model.state_dict())
    assert [d.evidence["phase"] for d in pilot.decisions] == ["update"] and toy.verified(pilot)


def test_outside_the_models_call_it_is_recorded_with_advice():
    model = toy.network()
    with pytest.raises(RuntimeError), toy.wrap(model, torch.optim.SGD(model.parameters())) as pilot:
        allocate_too_much()
    assert "pilot.step" in pilot.decisions[0].advice[0] and toy.verified(pilot)


def step_under_a_real_limit():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8192), nn.Tanh(), nn.Linear(8192, 1))
        return model, torch.optim.SGD(model.parameters(), 1e-3)

    x = torch.randn(4096, 4)  # 128 MB for each activation
    whole, optimizer = build()
    whole(x).square().mean().backward()
    optimizer.step()
    model, optimizer = build()
    pilot = toy.wrap(model, optimizer)
    limit = psutil.Process().memory_info().vms + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    pilot.step(lambda part: model(part).square().mean(), x)
    assert pilot.decisions and "allocate" in pilot.decisions[0].evidence["error"]
    torch.testing.assert_close(model.state_dict(), whole.state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is only enforced on Linux")
def test_a_real_memory_limit():
    assert launch.run(step_under_a_real_limit) == 0
