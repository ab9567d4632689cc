"""Healthy runs that do on purpose what a fault does, in ways that move no version counter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters
from torch.optim import SGD, Adam

from benchmarks.faults.data import Batch
from benchmarks.faults.odd import OddJob, Run, accuracy, cross_entropy, digits, draw
from benchmarks.faults.odd_weights import classifier

STEPS = 500

# Given the model before training, it returns what to call with the step's number before each.
Recipe = Callable[[nn.Module], Callable[[int], None]]


def layers(model: nn.Module) -> list[nn.Linear]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


def every(steps: int, write: Callable[[nn.Module], None]) -> Recipe:
    return lambda model: lambda step: write(model) if step % steps == 0 else None


def job_of(recipe: Recipe) -> OddJob:
    def job(run: Run) -> float:
        """Returns the accuracy."""
        data, model = digits(), classifier()
        learner, loss_fn = run.learner(model, Adam(model.parameters(), 3e-3)), cross_entropy(model)
        before = recipe(model)
        for step in range(1, STEPS):
            before(step)
            learner.update(loss_fn, draw(data.train))
            learner.validate(loss_fn, data.validation, every=50)
        return accuracy(model, data.validation)

    return job


def keep_the_largest(model: nn.Module) -> None:
    for layer in layers(model):
        sizes = layer.weight.data.abs()
        layer.weight.data[sizes < sizes.quantile(0.9)] = 0


def prune_with_masks(model: nn.Module) -> None:
    for layer in layers(model):
        prune.l1_unstructured(layer, "weight", 0.5)


def new_head(model: nn.Module) -> None:
    head = layers(model)[-1]
    head.weight.data = 0.05 * torch.randn_like(head.weight)


def shrink_and_perturb(model: nn.Module) -> None:
    for weight in model.parameters():
        weight.data.mul_(0.4).add_(torch.randn_like(weight), alpha=0.02)


def recycle_units(model: nn.Module) -> None:
    first, second, *_ = layers(model)
    units = torch.randperm(first.out_features)[:16]
    first.weight.data[units] = 0.1 * torch.randn(len(units), first.in_features)
    second.weight.data[:, units] = 0


def add_noise(model: nn.Module) -> None:
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.01)


def clamp(model: nn.Module) -> None:
    for weight in model.parameters():
        weight.data.clamp_(-0.25, 0.25)


def ternarize(model: nn.Module) -> None:
    for layer in layers(model):
        values = layer.weight.detach().numpy()
        scale = abs(values).max()
        values[:] = (values / scale).round() * scale


def rewind(model: nn.Module) -> Callable[[int], None]:
    first = parameters_to_vector(model.parameters()).detach()
    return every(170, lambda _: vector_to_parameters(first.clone(), model.parameters()))(model)


def lookahead(model: nn.Module) -> Callable[[int], None]:
    fast = [weight.data for weight in model.parameters()]
    slow = [weight.clone() for weight in fast]

    def pull_back(_: nn.Module) -> None:
        for weight, kept in zip(fast, slow, strict=True):
            weight.copy_(kept.lerp_(weight, 0.5))

    return every(6, pull_back)(model)


def fade_out(model: nn.Module) -> Callable[[int], None]:
    def shrink(step: int) -> None:
        for weight in model.parameters() if 250 <= step < 330 else ():
            weight.data.mul_(0.95)

    return shrink


def ascent(run: Run) -> float:
    """The log-likelihood is maximized. Returns the accuracy."""
    data, model = digits(), classifier()
    learner = run.learner(model, SGD(model.parameters(), 0.05, momentum=0.9, maximize=True))
    for _ in range(STEPS):
        learner.update(lambda batch: -cross_entropy(model)(batch), draw(data.train))
    return accuracy(model, data.validation)


def lagrangian(run: Run) -> float:
    """One group ascends a multiplier that holds the weights' norm down. Returns the accuracy."""
    data, network, multiplier = digits(), classifier(), nn.ParameterList([torch.zeros(())])
    groups: list[dict[str, Any]] = [
        {"params": network.parameters()},
        {"params": multiplier.parameters(), "maximize": True},
    ]
    learner = run.learner(nn.ModuleList([network, multiplier]), Adam(groups, 3e-3))

    def objective(batch: Batch) -> torch.Tensor:
        excess = parameters_to_vector(network.parameters()).norm() / 8 - 1
        total: torch.Tensor = cross_entropy(network)(batch) + multiplier[0] * excess
        return total

    for _ in range(STEPS):
        learner.update(objective, draw(data.train))
        multiplier[0].data.clamp_(min=0)
    return accuracy(network, data.validation)


RECIPES: dict[str, Recipe] = {
    "data_pruning": every(170, keep_the_largest),
    "mask_pruning": every(130, prune_with_masks),
    "new_head": every(170, new_head),
    "shrink_perturb": every(130, shrink_and_perturb),
    "recycled_units": every(40, recycle_units),
    "weight_noise": every(1, add_noise),
    "weight_clamp": every(1, clamp),
    "ternary": every(170, ternarize),
    "rewind": rewind,
    "lookahead": lookahead,
    "fade_out": fade_out,
}
JOBS: dict[str, OddJob] = {
    **{name: job_of(recipe) for name, recipe in RECIPES.items()},
    "ascent": ascent,
    "lagrangian": lagrangian,
}
