"""Training code that knows nothing of autopilot, run scene by scene in one process.

Each scene has a folder of its own, and leaves what it returns there in `result.pt`.
"""

import contextlib
import copy
import gc
import math
import multiprocessing
import os
import random
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_


@contextlib.contextmanager
def importing():
    """A library's millions of objects are no garbage, and no run need search them."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def network(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 1))


def batch(rows=16):
    x = torch.randn(rows, 8)
    return x, x.sum(1, keepdim=True) / 3


def train(model, optimizer, steps, before=lambda step: None):
    for step in range(steps):
        before(step)
        x, y = batch()
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


def error_of(model):
    x, y = batch(256)
    return mse_loss(model.eval()(x), y).item()


def poison(model):
    next(model.parameters()).data[0, 0] = math.nan


def short_of_memory(rows=4):
    """The first batch does not fit, in the forward pass and then in a backward pass."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    weights = []
    for in_forward in (True, False):
        seed()
        model = network()
        check = fail if in_forward else lambda output: output.register_hook(fail) and None
        model[0].register_forward_hook(
            lambda module, args, output, check=check: check(output) if len(output) > rows else None
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if not in_forward and rows == math.inf:
            batch()  # the one that is dropped
        train(model, optimizer, 3 + (not in_forward and rows < math.inf))
        weights.append(model.state_dict())
    return {"weights": weights}


def by_hand():
    model = network()
    for _ in range(120):
        model(batch()[0]).sum().backward()


def healthy():
    """Accumulation, a clip, an enabled scaler, a chain of schedulers and a dropped optimizer."""
    model = copy.deepcopy(network(nn.BatchNorm1d(16), nn.Dropout(0.1)))
    unused = torch.optim.SGD(model.parameters(), lr=1.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedules = torch.optim.lr_scheduler
    parts = [schedules.LinearLR(optimizer), schedules.CosineAnnealingLR(optimizer, 60)]
    scheduler = schedules.SequentialLR(optimizer, parts, [5])
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    losses, norms = [], []
    for _ in range(60):
        losses.append(0.0)
        for _ in range(2):
            x, y = batch()
            loss = mse_loss(model(x + random.random() * np.random.rand() / 100), y) / 2
            scaler.scale(loss).backward()
            losses[-1] += loss.item()
        scaler.unscale_(optimizer)
        norms.append(clip_grad_norm_(model.parameters(), 0.1).item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
    draws = [random.random(), float(np.random.rand()), torch.rand(1).item(), len(unused.state)]
    return {"weights": model.state_dict(), "losses": losses, "norms": norms, "draws": draws}


class StrictAdam(torch.optim.Adam):
    """Its body must never run for an update that is skipped."""

    def step(self):
        assert self.param_groups[0]["params"][0].grad.any()
        super().step()


def faults():
    """A NaN in the very first batch, and later in a weight; the rate is set by hand."""
    model = network(nn.BatchNorm1d(16))
    compiled = compiled_eagerly(model)
    optimizer = StrictAdam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 200)
        if step == 100:
            poison(model)
        x, y = batch()
        scaler.scale(mse_loss(compiled(x * math.nan if step == 0 else x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return error_of(model)


def probabilities():
    """Its loss raises on a NaN, in a batch or from a weight. Other errors must still raise."""
    model, criterion = nn.Sequential(network(), nn.Sigmoid()), nn.BCELoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(150):
        if step == 80:
            poison(model)
        x, y = batch()
        optimizer.zero_grad()
        criterion(model(x * math.nan if step == 20 else x), (y > 0).float()).backward()
        optimizer.step()
    x, y = batch(256)
    accuracy = ((model(x) > 0.5) == (y > 0)).float().mean().item()
    half = torch.full((2,), 0.5)
    script = getattr(torch.jit, "script", compiled_eagerly)  # it is gone under Python 3.15
    same = [wrap(criterion)(half, half).item() for wrap in (script, compiled_eagerly)]
    try:
        criterion(torch.tensor([math.nan, 2.0]), half)
    except RuntimeError as error:
        return accuracy, same, str(error)


def compiled_eagerly(module):
    return torch.compile(module, backend="eager", fullgraph=True)


def gan():
    generator, critic = nn.Linear(4, 8), network()
    optimizers = [torch.optim.Adam(m.parameters(), lr=1e-3) for m in (critic, generator)]
    losses = []
    for _ in range(60):
        fake = generator(torch.randn(16, 4))
        critic.zero_grad()
        real_loss = bce(critic(batch()[0]), torch.ones(16, 1))
        real_loss.backward()
        fake_loss = bce(critic(fake.detach()), torch.zeros(16, 1))
        fake_loss.backward()
        optimizers[0].step()
        generator.zero_grad()
        own_loss = bce(critic(fake), torch.ones(16, 1))
        own_loss.backward()
        optimizers[1].step()
        losses.append([(real_loss + fake_loss).item(), own_loss.item()])
    return {"weights": generator.state_dict(), "losses": losses}


def own_pilot():
    import autopilot

    for updates_before in (0, 3):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        autopilot.preflight(model, optimizer, lambda b, m=model: mse_loss(m(b[0]), b[1]), batch())
        train(model, optimizer, updates_before)
        with autopilot.wrap(model, optimizer, config={"tracker": None}):
            train(model, optimizer, 10)


def unserved():
    image = torch.zeros(3, requires_grad=True)
    for _ in range(3):
        optimizer = torch.optim.SGD([image], lr=0.25)
        optimizer.zero_grad()
        (image - 1).square().sum().backward()
        optimizer.step()
    model, (x, y) = nn.Linear(8, 1), batch(64)
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        return loss

    optimizer.step(closure)
    return image[0].item(), error_of(model)


def phases():
    """The first optimizer stays alive while a second takes over. Then the model is dropped."""
    model = network()
    first = torch.optim.SGD(model[2].parameters(), lr=0.05)
    train(model, first, 100)
    second = torch.optim.Adam(model.parameters(), lr=0.01)
    train(model, second, 400)
    alive = weakref.ref(model)
    del model, first, second
    gc.collect()
    return alive() is None


def trackers():
    """It opens its tracker runs after the first updates, and overfits to the end."""
    with importing():
        import mlflow
        import wandb

    model, (x, y), (val_x, val_y) = network(), batch(12), batch(128)
    y = y + torch.randn_like(y)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    logged = {}
    for step in range(1, 301):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        if step == 5:
            mlflow.set_tracking_uri(f"sqlite:///{Path.cwd().parent}/theirs.db")
            run_id = mlflow.start_run().info.run_id
        if step == 15:
            wandb_id = wandb.init(dir=".", settings=wandb.Settings(console="off", silent=True)).id
        if step % 10 == 0:
            logged[step] = mse_loss(model(val_x), val_y).item()
            mlflow.log_metrics({"val/loss": logged[step], "loss": 123.0}, step)
            if wandb.run:
                wandb.log({"val": {"mae": step / 100}, "epoch": step})
    mlflow.end_run()
    wandb.finish()
    data = {"x": val_x, "y": val_y}
    return {"logged": logged, "run_id": run_id, "wandb_id": wandb_id, **data}


def lightning():
    with importing():
        from lightning.pytorch import LightningModule, Trainer

        from autopilot.integrations.lightning import AutopilotCallback

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, rows, index):
            if self.global_step == 60:
                poison(self)
            return mse_loss(self.net(rows[0]), rows[1])

        def validation_step(self, rows, index):
            self.log("val_loss", mse_loss(self.net(rows[0]), rows[1]), batch_size=16)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.02)

    def loader(batches):
        return torch.utils.data.DataLoader([batch() for _ in range(batches)], batch_size=None)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    module, trainer = Module(), Trainer(max_epochs=3, gradient_clip_val=1.0, **quiet)
    before = list(trainer.callbacks)
    trainer.fit(module, loader(50), loader(2))
    own = AutopilotCallback({"tracker": None}, "own")
    Trainer(max_steps=5, callbacks=[own], **quiet).fit(Module(), loader(5))
    return error_of(module.net), trainer.callbacks == before


def hugging_face():
    with importing():
        from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = network(), 0

        def forward(self, x, labels):
            self.calls += self.training
            if self.calls == 60:
                poison(self)
            return {"loss": mse_loss(self.net(x), labels)}

    rows = [{"x": x, "labels": y} for x, y in zip(*batch(800), strict=True)]
    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=16,
        learning_rate=0.02,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(Model(), arguments, train_dataset=rows, eval_dataset=rows[:32])
    trainer.train()
    return error_of(trainer.model.net)


def accelerate():
    with importing():
        from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for step in range(150):
        if step == 60:
            poison(model)
        x, y = batch()
        accelerator.backward(mse_loss(model(x), y))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return error_of(model)


def rounds():
    """A new optimizer for each round, as in federated learning, and then one that lasts."""
    model = network()
    for steps in [2] * 30 + [110]:
        train(model, torch.optim.SGD(model.parameters(), lr=0.05), steps)


def two_optimizers():
    """One model, whose matrices and biases have an optimizer each."""
    model = network()
    optimizers = [
        torch.optim.Adam([p for p in model.parameters() if p.ndim == ndim], lr=0.02)
        for ndim in (2, 1)
    ]
    for step in range(150):
        if step == 60:
            poison(model)
        x, y = batch()
        model.zero_grad()
        mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    return error_of(model)


def forked():
    """A worker process trains and then fails."""

    def work():
        model = network()
        train(model, torch.optim.SGD(model.parameters(), lr=0.05), 5)
        raise ValueError("in the worker")

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    return worker.exitcode


def trial(fails):
    model = network()
    train(model, torch.optim.SGD(model.parameters(), lr=0.05), 7)
    if fails:
        raise ValueError("in the trial")


def pool():
    """Leaving the block kills the worker."""
    with multiprocessing.get_context("fork").Pool(1) as workers:
        with contextlib.suppress(ValueError):
            workers.apply(trial, [True])
        workers.apply(trial, [False])


def dropped():
    """A worker frees its model just before it ends."""
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: (trial(False), gc.collect())
    )
    worker.start()
    worker.join()


def inherited():
    """A child goes on with its copy of the parent's model, and meets a NaN."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    train(model, optimizer, 5)
    arguments = model, optimizer, 8, lambda step: step == 3 and poison(model)
    child = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    child.start()
    child.join()
    train(model, optimizer, 5)


def prefetched():
    """A thread draws batches all the while, also as the run opens."""
    drawn, done = [], threading.Event()

    def draw():
        while not done.wait(0.001):
            drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))

    model, x = network(), torch.ones(2, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    seed()
    (thread := threading.Thread(target=draw)).start()
    model(x).square().mean().backward()
    optimizer.step()
    count = len(drawn)
    while len(drawn) < count + 3:
        time.sleep(0.001)
    done.set()
    thread.join()
    seed()
    return drawn == [(random.random(), np.random.rand(), torch.rand(()).item()) for _ in drawn]


def last():
    """Its run is still open when the script exits."""
    global kept
    model = network()
    train(model, kept := torch.optim.SGD(model.parameters(), lr=0.05), 5)


def play(scene, folder):
    Path(folder).mkdir()
    with contextlib.chdir(folder):
        seed()
        torch.save(result := scene(), "result.pt")
    return result


if __name__ == "__main__":
    for name in sys.argv[1:]:
        os.write(2, f"\n== {name}\n".encode())
        play(globals()[name], name)
        gc.collect()
        gc.freeze()  # each run searches the interpreter's objects, among them the libraries'
    raise SystemExit(3)
