"""Healthy runs in which the user loads, resets or edits the weights on purpose."""

from statistics import mean
from typing import Any

import torch
from torch import nn
from torch.optim import Adam

from benchmarks.faults import cache
from benchmarks.faults.data import take
from benchmarks.faults.jobs import perceptron
from benchmarks.faults.odd import OddJob, Run, accuracy, cross_entropy, digits, draw

classifier = perceptron(64, 64, 64, 10)


def trained_checkpoint() -> dict[str, Any]:
    model = classifier()
    optimizer = Adam(model.parameters(), 2e-3)
    for _ in range(600):
        optimizer.zero_grad()
        cross_entropy(model)(draw(digits().train)).backward()
        optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def continued(run: Run) -> float:
    """A trained model goes on under a new `wrap`, on batches of 8. Returns the accuracy."""
    data, model, checkpoint = digits(), classifier(), cache.tensors(trained_checkpoint)
    optimizer = Adam(model.parameters())
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    learner = run.learner(model, optimizer)
    for _ in range(400):
        learner.update(cross_entropy(model), draw(data.train, 8))
    return accuracy(model, data.validation)


def k_fold(run: Run) -> float:
    """One model is reset between four folds. Returns the mean held-out accuracy."""
    rows, model = digits().train, classifier()
    optimizer = Adam(model.parameters(), 5e-3)
    learner, loss_fn = run.learner(model, optimizer), cross_entropy(model)
    folds, scores = torch.randperm(len(rows[0])) % 4, []
    for fold in range(4):
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        optimizer.state.clear()
        training, held_out = take(rows, folds != fold), take(rows, folds == fold)
        for _ in range(150):
            learner.update(loss_fn, draw(training))
            learner.validate(loss_fn, held_out)
        scores.append(accuracy(model, held_out))
    return mean(scores)


def pruning(run: Run) -> float:
    """Rounds of magnitude pruning, with the masks applied after each step. Returns the accuracy."""
    data, model = digits(), classifier()
    learner, loss_fn = run.learner(model, Adam(model.parameters(), 3e-3)), cross_entropy(model)
    weights = [weight for weight in model.parameters() if weight.ndim == 2]
    for step in range(600):
        if step % 150 == 0:
            sparsity = (0.0, 0.6, 0.8, 0.9)[step // 150]
            masks = [weight.abs() >= weight.abs().quantile(sparsity) for weight in weights]
        if sparsity:
            with torch.no_grad():
                for weight, mask in zip(weights, masks, strict=True):
                    weight.mul_(mask)
        learner.update(loss_fn, draw(data.train))
        learner.validate(loss_fn, data.validation, every=50)
    return accuracy(model, data.validation)


JOBS: dict[str, OddJob] = {"continued": continued, "k_fold": k_fold, "pruning": pruning}
