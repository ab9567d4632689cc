import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint

from autopilot.diagnostics.preflight import preflight
from autopilot.errors import AutopilotError
from tests.diagnostics.kit import Apply, classify, hook_count, mlp, rows, stateful_mlp, untouched


def run(model, batch=None, loss_fn=None, optimizer=None, **options):
    optimizer = optimizer or AdamW(model.parameters())
    batch = batch or rows()
    with untouched(model, optimizer, options.get("scheduler")):
        report = preflight(model, optimizer, loss_fn or classify(model), batch, **options)
    assert hook_count(model) == 0
    assert max(map(len, str(report).splitlines())) <= 80
    return report


def said(report, name, status="failed"):
    assert report.ok == (status != "failed"), report
    return " ".join(
        f"{c.message} {c.fix}" for c in report.checks if (c.name, c.status) == (name, status)
    )


def assert_healthy(report):
    assert report.ok, report
    assert {c.name for c in report.checks if c.status != "ok"} <= {"clipping", "weight decay"}


class Tagger(nn.Module):
    def __init__(self, body, sparse=False):
        super().__init__()
        self.embed = nn.Embedding(20, 16, sparse=sparse)
        self.body = body
        self.head = nn.Linear(16, 20)

    def forward(self, ids):
        hidden = self.body(self.embed(ids))
        return self.head(hidden[0] if isinstance(hidden, tuple) else hidden).transpose(1, 2)


def tokens():
    return torch.randint(20, (4, 6)), torch.randint(20, (4, 6))


def conv():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(64, 3)
    return nn.Sequential(*layers), (torch.randn(8, 1, 6, 6), torch.randint(3, (8,)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: (mlp(), rows()),
        conv,
        lambda: (Tagger(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)), tokens()),
        lambda: (Tagger(nn.LSTM(16, 16, batch_first=True)), tokens()),
    ],
    ids=["mlp", "conv", "transformer", "lstm"],
)
def test_healthy_models_pass(build):
    assert_healthy(run(*build()))


def test_a_hugging_face_model_with_tied_weights_passes():
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2))
    ids = torch.randint(30, (2, 6))
    batch = BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})
    assert_healthy(run(model, batch, lambda batch: model(**batch).loss))


def test_a_head_that_starts_at_zero_and_a_frozen_layer_pass():
    model = mlp(norm=nn.LayerNorm(32).requires_grad_(False))
    nn.init.zeros_(model.head.weight)
    assert said(run(model), "gradients", "ok")


def test_weights_that_cannot_matter_are_only_a_warning():
    score = nn.Linear(8, 1)
    pairs = torch.randn(1, 8), torch.randn(1, 8)
    report = run(score, pairs, lambda pair: F.softplus(score(pair[0]) - score(pair[1])).mean())
    assert "stays zero for bias," in said(report, "gradients", "warning")
    lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
    report = run(lstm, (torch.randn(2, 3, 8),), lambda b: lstm(b[0])[0][:, -1].square().mean())
    assert "stays zero for weight_hh_l0_reverse," in said(report, "gradients", "warning")


def test_a_layer_that_is_never_called_is_only_a_warning():
    model = nn.ModuleList([mlp(), nn.Linear(8, 3)])
    assert "1.weight" in said(run(model, rows(4), classify(model[0])), "gradients", "warning")


def test_a_second_optimizer_passes():
    model = mlp(odd=Apply(torch.Tensor.detach))
    optimizers = Adam(model.head.parameters()), Adam(model.first.parameters())
    assert said(run(model, optimizer=optimizers[0]), "gradients", "ok")
    model = mlp()
    optimizers = Adam(model.first.parameters()), Adam(model.head.parameters())
    assert "holds 288 trainable" in said(run(model, optimizer=optimizers[0]), "parameters", "ok")


def test_a_linear_probe_is_only_a_warning():
    model = mlp()
    report = run(model, optimizer=Adam(model.head.parameters()))
    assert "first.weight" in said(report, "parameters", "warning")


@pytest.mark.parametrize(("used", "status"), [(True, "warning"), (False, "failed")])
def test_a_parameter_outside_the_model_is_a_replaced_one_only_if_the_loss_ignores_it(used, status):
    model, temperature = mlp(), nn.Parameter(torch.ones(()))

    def loss_fn(batch):
        return F.cross_entropy(model(batch[0]) / (temperature if used else 1), batch[1])

    optimizer = Adam([*model.head.parameters(), temperature])
    report = run(model, loss_fn=loss_fn, optimizer=optimizer)
    assert ("after replacing the layer" in said(report, "parameters", status)) != used


@pytest.mark.parametrize(
    ("dtype", "words"),
    [(torch.bfloat16, "rounds away the updates of norm.weight"), (torch.float16, "eps of 1e-08")],
)
def test_half_precision_is_named_and_not_the_rate(dtype, words):
    model, (x, y) = mlp(norm=nn.LayerNorm(32)).to(dtype), rows()
    assert words in said(run(model, (x.to(dtype), y)), "rate")


def test_a_deep_plain_network_has_its_vanishing_gradient_named():
    model = mlp(body=nn.Sequential(*(m for _ in range(14) for m in (nn.ReLU(), nn.Linear(32, 32)))))
    text = said(run(model, rows(8), optimizer=SGD(model.parameters(), 0.01)), "gradients")
    assert "vanishes on its way to first, body.1" in text


def test_unusual_but_sound_batches_and_losses_pass():
    model, (x, y) = mlp(), rows(16)
    extras = torch.eye(16).to_sparse(), np.arange(3, dtype=">i4"), np.ones(2, np.longdouble)
    assert_healthy(run(model, (x, y, *extras), total_steps=np.int64(10)))
    model.head.bias.data[0] = 30
    loss_fn = lambda b: F.nll_loss(model(b[0]).softmax(1).add(1e-6).log(), b[1])  # noqa: E731
    assert "not log-probabilities" not in " ".join(str(run(model, (x, y * 0), loss_fn)).split())


def test_an_optimizer_that_chooses_its_own_rate_passes():
    from transformers import Adafactor

    model = mlp()
    assert_healthy(run(model, optimizer=Adafactor(model.parameters())))


def test_sparse_gradients_pass_only_with_an_optimizer_that_takes_them():
    model = Tagger(nn.Identity(), sparse=True)
    clip = {"clip_norm": 1.0}
    assert_healthy(run(model, tokens(), optimizer=SGD(model.parameters(), 0.1), config=clip))
    assert "sparse" in said(run(model, tokens()), "rate")


def test_lbfgs_autocast_and_checkpointing_pass():
    model = mlp()
    assert_healthy(run(model, optimizer=torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)))
    with torch.autocast("cpu", torch.bfloat16):
        assert_healthy(run(model))

    def checkpointed(batch):
        hidden = checkpoint(model[1:], model.first(batch[0]), use_reentrant=True)
        return F.cross_entropy(hidden, batch[1])

    assert_healthy(run(model, loss_fn=checkpointed))


def test_a_run_in_progress_is_left_as_it_was():
    model = stateful_mlp()
    optimizer = AdamW(model.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=50)
    classify(model)(rows()).backward()
    optimizer.step()
    scheduler.step()
    model.eval()
    updates = []
    optimizer.register_step_pre_hook(lambda *_: updates.append(1))
    x, y = rows()
    batch, original = {"x": x, "y": y}, x.clone()

    def unruly(batch):
        model.calls = getattr(model, "calls", 0) + 1
        noise = (random.random() + np.random.rand()) / 100
        return F.cross_entropy(model(batch["x"].add_(noise)), batch.pop("y"))

    report = run(model, batch, unruly, optimizer, scheduler=scheduler)
    assert "model.train()" in said(report, "forward", "warning")
    assert "0.01 at 15" in said(report, "schedule", "ok")
    assert not updates and not hasattr(model, "calls")
    assert torch.equal(batch["x"], original) and "y" in batch


@pytest.mark.parametrize(
    ("spoil", "check", "words"),
    [
        (lambda x, y: (x.index_fill(0, y[:1], torch.nan), y), "data", ["batch[0]", "NaN"]),
        (lambda x, y: (x.double(), y), "forward", ["first (Linear)", "batch[0] to float32"]),
        (lambda x, y: (x[:, :5], y), "forward", ["first (Linear)", "batch[0] is 32x5"]),
        (lambda x, y: (x, y[:5]), "forward", ["loss_fn", "batch[1] is 5 int64"]),
        (lambda x, y: (x, y + 1), "forward", ["batch[1] holds the class 3"]),
        (lambda x, y: (x, y.float()), "forward", ["batch[1] is float32", "int64"]),
        (lambda x, y: (x, y * 0 - 100), "loss", ["nan", "all ignored"]),
        (lambda x, y: (x[:1].repeat(30, 1), torch.arange(30) % 3), "overfit", ["targets"]),
    ],
)
def test_a_bad_batch_is_named(spoil, check, words):
    text = said(run(mlp(), spoil(*rows())), check)
    assert [word for word in words if word not in text] == [], text


def test_an_id_beyond_the_embedding_is_named():
    ids, labels = tokens()
    text = said(run(Tagger(nn.Identity()), (ids + 20, labels)), "forward")
    assert "embed (Embedding)" in text and "batch[0] goes outside the 20 rows" in text


def test_unscaled_inputs_are_a_warning():
    x, y = rows()
    report = run(mlp(), (x * 255, y))
    assert "batch[0] runs from" in said(report, "data", "warning")
    assert "3 classes gives 1.1" in said(report, "loss", "warning")


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda out, y: F.cross_entropy(out, y).item(), "returned a float"),
        (lambda out, y: F.cross_entropy(out, y, reduction="none"), "shape (32,)"),
        (lambda out, y: F.cross_entropy(out.detach(), y), "not connected"),
        (lambda out, y: F.cross_entropy(out.softmax(1).view(-1, 3), y), "softmax again"),
        (lambda out, y: F.nll_loss(out, y), "not log-probabilities"),
        (lambda out, y: F.cross_entropy(out[:, :1], y * 0), "single class"),
        (lambda out, y: F.binary_cross_entropy_with_logits(out.sigmoid(), out * 0), "sigmoid"),
        (lambda out, y: (out[:, :1] - y).square().mean(), "broadcast against its target"),
        pytest.param(
            lambda out, y: F.mse_loss(out[:, :1], y.float()),
            "same shape",
            marks=pytest.mark.filterwarnings("ignore:Using a target size"),
        ),
    ],
)
def test_a_misused_loss_is_named(loss, words):
    model = mlp()
    assert words in said(run(model, loss_fn=lambda b: loss(model(b[0]), b[1])), "loss")


@pytest.mark.parametrize(
    ("middle", "check", "words"),
    [
        (torch.Tensor.detach, "gradients", "No gradient reaches first.weight and first.bias"),
        (lambda x: F.relu(x - 1e4), "gradients", "stays zero for first.weight"),
        (lambda x: (x * 0).sqrt(), "gradients", "odd (Apply), in SqrtBackward0"),
        (lambda x: x.sigmoid().mul_(2), "gradients", "in-place"),
        (torch.log, "loss", "odd (Apply) was the first"),
    ],
)
def test_a_broken_layer_is_named(middle, check, words):
    assert words in said(run(mlp(odd=Apply(middle))), check)


def test_stale_gradients_are_not_blamed():
    model = mlp(odd=Apply(lambda x: (x * 0).sqrt()))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    assert "SqrtBackward0" in said(run(model), "gradients")


def test_a_parameter_outside_the_optimizer_is_named():
    model = mlp()
    report = run(model, optimizer=Adam(model.first.parameters()))
    assert "head.weight and head.bias" in said(report, "parameters")
    assert not report and "FAIL  parameters" in str(report)


@pytest.mark.parametrize(
    ("kind", "settings", "check", "status", "words"),
    [
        (SGD, {"lr": 0.0}, "rate", "failed", "changes nothing"),
        (SGD, {"lr": 100.0}, "rate", "failed", "takes the loss from"),
        (Adam, {"lr": 10.0}, "rate", "failed", "takes the loss from"),
        (Adam, {"lr": 1e-9}, "rate", "warning", "very low"),
        (AdamW, {"weight_decay": 500}, "weight decay", "failed", "wipes out"),
        (Adam, {"weight_decay": 0.1}, "weight decay", "warning", "Use AdamW"),
        (AdamW, {}, "weight decay", "warning", "norm.weight, norm.bias"),
        (AdamW, {}, "clipping", "warning", "clip_norm is not set"),
    ],
)
def test_optimizer_settings(kind, settings, check, status, words):
    model = mlp(norm=nn.LayerNorm(32), act=nn.ReLU())
    assert words in said(run(model, optimizer=kind(model.parameters(), **settings)), check, status)


@pytest.mark.parametrize(
    ("schedule", "status", "words"),
    [
        (lambda o: lr_scheduler.LambdaLR(o, lambda s: min(s / 10, 1)), "ok", "0 at 1, 0.01 at 11"),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o), "ok", "follows a metric"),
        (lambda o: lr_scheduler.StepLR(o, 2), "warning", "near zero"),
        (lambda o: lr_scheduler.LambdaLR(o, lambda s: 1 - s / 50), "failed", "negative"),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.01, total_steps=20), "failed", "total_steps=100"),
        (lambda o: lr_scheduler.StepLR(SGD(mlp().parameters()), 2), "failed", "another optimizer"),
    ],
)
def test_schedules(schedule, status, words):
    model = mlp()
    optimizer = AdamW(model.parameters(), 0.01)
    report = run(model, optimizer=optimizer, scheduler=schedule(optimizer), total_steps=100)
    assert words in said(report, "schedule", status)


def test_a_schedule_does_not_fail_beyond_a_length_that_was_not_given():
    model = mlp()
    optimizer = AdamW(model.parameters())
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 50)
    report = run(model, optimizer=optimizer, scheduler=scheduler)
    assert "pass total_steps" in said(report, "schedule", "warning")


def test_a_scheduler_may_drive_the_optimizer_inside_a_wrapper():
    class Wrapper(AdamW):
        def __init__(self, inner):
            self.inner = inner

        param_groups = property(lambda self: self.inner.param_groups)
        state = property(lambda self: self.inner.state)

        def step(self):
            self.inner.step()

    model, batch = mlp(), rows()
    inner = AdamW(model.parameters(), 0.01)
    scheduler = lr_scheduler.LinearLR(inner, 0.1, total_iters=10)
    with untouched(model, inner, scheduler):
        report = preflight(model, Wrapper(inner), classify(model), batch, scheduler=scheduler)
    assert "0.001 at 1, 0.01 at 11" in said(report, "schedule", "ok")


def test_bad_arguments_are_refused():
    model = mlp()
    with pytest.raises(AutopilotError, match="loss_fn must be a function"):
        preflight(model, SGD(model.parameters()), rows(), classify(model))
    lazy = nn.LazyLinear(3)
    with pytest.raises(AutopilotError, match="lazy"):
        preflight(lazy, SGD(lazy.parameters()), classify(lazy), rows())
