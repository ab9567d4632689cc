"""Healthy runs that are kept out of view while rules are written. `--held-out` selects them."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CyclicLR

from benchmarks.faults.data import Batch, take
from benchmarks.faults.jobs import perceptron
from benchmarks.faults.odd import OddJob, Run, accuracy, cross_entropy, digits, draw


def unfreezing(run: Run) -> float:
    """The head trains alone, then each lower layer joins as a new group. Returns the accuracy."""
    data, model = digits(), perceptron(64, 96, 96, 10)().requires_grad_(False)
    head, *lower = reversed([layer for layer in model.modules() if isinstance(layer, nn.Linear)])
    optimizer = Adam(head.requires_grad_().parameters(), 1e-2)
    learner, loss_fn = run.learner(model, optimizer), cross_entropy(model)
    for step in range(600):
        if step in (250, 425):
            optimizer.add_param_group({"params": [*lower.pop(0).requires_grad_().parameters()]})
        learner.update(loss_fn, draw(data.train))
        learner.validate(loss_fn, data.validation, every=50)
    return accuracy(model, data.validation)


def adversarial(run: Run) -> float:
    """Each batch is attacked through the present weights, ever harder. Returns the accuracy."""
    data, model = digits(), perceptron(64, 64, 10)()
    learner = run.learner(model, SGD(model.parameters(), 0.05, momentum=0.9))
    loss_fn = cross_entropy(model)
    for step in range(600):
        images, labels = draw(data.train)
        if size := 0.08 * (step // 200):
            (slope,) = torch.autograd.grad(loss_fn((images.requires_grad_(), labels)), images)
            images = images.detach() + size * slope.sign()
        learner.update(loss_fn, (images, labels))
    return accuracy(model, data.validation)


def differential_equation(run: Run) -> float:
    """A network solves u' = cos t over a span that grows in stages. Returns its mean error."""
    model = perceptron(1, 32, 32, 1, activation=nn.Tanh)()
    learner = run.learner(model, Adam(model.parameters(), 5e-3))

    def loss_fn(batch: Batch) -> Tensor:
        times = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(times).sum(), times, create_graph=True)
        return F.mse_loss(slope, batch[0].cos()) + model(torch.zeros(1, 1)).square().mean()

    for span in (1.0, 2.5, 4.0):
        for _ in range(200):
            learner.update(loss_fn, (span * (2 * torch.rand(32, 1) - 1),))
    times = torch.linspace(-4, 4, 100)[:, None]
    return (model(times) - times.sin()).abs().mean().item()


class QuantizedLinear(nn.Linear):
    """A linear layer whose forward pass can round the weights, with a straight-through gradient."""

    levels = 0  # on each side of zero; 0 leaves the weights as they are

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if self.levels:
            unit = weight.detach().abs().max() / self.levels
            weight = weight + ((weight / unit).round() * unit - weight).detach()
        return F.linear(x, weight, self.bias)


def quantization(run: Run) -> float:
    """Quantization-aware training goes to three bits and then to two. Returns the accuracy."""
    data, layers = digits(), (QuantizedLinear(64, 64), QuantizedLinear(64, 10))
    model = nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1])
    learner, loss_fn = run.learner(model, Adam(model.parameters(), 4e-3)), cross_entropy(model)
    for levels in (0, 3, 1):
        for layer in layers:
            layer.levels = levels
        for _ in range(200):
            learner.update(loss_fn, draw(data.train))
            learner.validate(loss_fn, data.validation, every=50)
    return accuracy(model, data.validation)


def federated(run: Run) -> float:
    """One model plays five clients with two classes each, and is averaged. Returns the accuracy."""
    data, model = digits(), perceptron(64, 64, 10)()
    learner, loss_fn = run.learner(model, SGD(model.parameters(), 0.2)), cross_entropy(model)
    clients = [take(data.train, data.train[1] // 2 == client) for client in range(5)]
    for _ in range(20):
        shared, results = copy.deepcopy(model.state_dict()), []
        for rows in clients:
            model.load_state_dict(shared)
            for _ in range(8):
                learner.update(loss_fn, draw(rows))
            results.append(copy.deepcopy(model.state_dict()))
        model.load_state_dict({name: sum(one[name] for one in results) / 5 for name in shared})
        learner.validate(loss_fn, data.validation, every=1)
    return accuracy(model, data.validation)


def active_learning(run: Run) -> float:
    """Each round adds the rows that the model is least sure of. Returns the accuracy."""
    data, model = digits(), perceptron(64, 64, 10)()
    learner, loss_fn = run.learner(model, AdamW(model.parameters(), 5e-3)), cross_entropy(model)
    labelled = torch.arange(len(data.train[0])) < 50
    for _ in range(6):
        rows = take(data.train, labelled)
        for _ in range(100):
            learner.update(loss_fn, draw(rows))
        learner.validate(loss_fn, data.validation, every=1)
        confidence = model(data.train[0]).detach().softmax(1).amax(1) + labelled
        labelled[confidence.argsort()[:50]] = True
    return accuracy(model, data.validation)


def normalizing_flow(run: Run) -> float:
    """A likelihood that crosses zero, under a cyclic rate. Returns the last validation loss."""
    model = nn.ModuleList(perceptron(1, 24, 2, activation=nn.Tanh)() for _ in range(2))
    optimizer = Adam(model.parameters())
    schedule = CyclicLR(optimizer, 1e-3, 2e-2, step_size_up=100, cycle_momentum=False)
    learner = run.learner(model, optimizer, schedule)

    def points(count: int) -> Batch:
        x = torch.randn(count, 1)
        return x, (2 * x).sin() + 0.03 * torch.randn(count, 1)

    def loss_fn(batch: Batch) -> Tensor:
        (x, y), volume = batch, torch.zeros(())
        for coupling in model:
            shift, log_scale = coupling(x).chunk(2, 1)
            x, y, volume = (y - shift) * (-log_scale).exp(), x, volume + log_scale
        return ((x.square() + y.square()) / 2 + volume).mean() + math.log(2 * math.pi)

    validation = points(512)
    for _ in range(600):
        learner.update(loss_fn, points(64))
        learner.validate(loss_fn, validation, every=50)
    return learner.curve[-1]


def langevin(run: Run) -> float:
    """Training turns into sampling, with noise added after each update. Returns the accuracy."""
    data, model = digits(), perceptron(64, 48, 10)()
    optimizer = SGD(model.parameters(), 0.3, weight_decay=1e-3)
    learner, ensemble = run.learner(model, optimizer), torch.zeros(len(data.validation[0]), 10)
    for step in range(800):
        learner.update(cross_entropy(model), draw(data.train))
        if step >= 350:
            with torch.no_grad():
                for weight in model.parameters():
                    weight.add_(torch.randn_like(weight), alpha=math.sqrt(0.6 / len(data.train[0])))
                if step % 25 == 0:
                    ensemble += model(data.validation[0]).softmax(1)
    return (ensemble.argmax(1) == data.validation[1]).float().mean().item()


JOBS: dict[str, OddJob] = {
    "unfreezing": unfreezing,
    "adversarial": adversarial,
    "differential_equation": differential_equation,
    "quantization": quantization,
    "federated": federated,
    "active_learning": active_learning,
    "normalizing_flow": normalizing_flow,
    "langevin": langevin,
}
