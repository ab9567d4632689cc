"""Healthy runs whose data changes on the way, or is awkward from the start."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR

from benchmarks.faults import cache
from benchmarks.faults.data import SourceCode, Text, bundled, take
from benchmarks.faults.jobs import perceptron
from benchmarks.faults.odd import OddJob, Run, accuracy, cross_entropy, digits, draw


def curriculum(run: Run) -> float:
    """Two classes first, then four, seven and all ten. Returns the accuracy."""
    data, model = digits(), perceptron(64, 64, 10)()
    learner, loss_fn = run.learner(model, Adam(model.parameters(), 3e-3)), cross_entropy(model)
    for classes in (2, 4, 7, 10):
        rows = take(data.train, data.train[1] < classes)
        for _ in range(150):
            learner.update(loss_fn, draw(rows))
            learner.validate(loss_fn, data.validation)
    return accuracy(model, data.validation)


class CharacterConvolution(nn.Module):
    """A language model that predicts each character from the three before it."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(Text.vocabulary, 12)
        self.head = nn.Sequential(nn.Linear(36, 48), nn.GELU(), nn.Linear(48, Text.vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        windows = nn.functional.pad(tokens, (2, 0)).unfold(1, 3, 1)
        logits: Tensor = self.head(self.tokens(windows).flatten(2))
        return logits


def corpus_change(run: Run) -> float:
    """A language model moves from prose to source code. Returns its loss on source code."""
    model = CharacterConvolution()
    learner = run.learner(model, AdamW(model.parameters(), 1e-2))
    for corpus, steps in ((Text(), 300), (SourceCode(), 200)):
        loss_fn = partial(corpus.loss, model)
        for _ in range(steps):
            learner.update(loss_fn, draw(corpus.train, 8))
            learner.validate(loss_fn, corpus.validation, every=50)
    return learner.curve[-1]


def augment(images: Tensor) -> Tensor:
    """Adds noise, and erases a fifth of the pixels."""
    return (images + 0.25 * torch.randn_like(images)) * (torch.rand_like(images) > 0.2)


def augmentation(run: Run) -> float:
    """Strong augmentation is switched on half-way. Returns the accuracy."""
    data, model = digits(), perceptron(64, 64, 10)()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    learner = run.learner(model, optimizer, CosineAnnealingLR(optimizer, 700))
    loss_fn = cross_entropy(model)
    for step in range(700):
        images, labels = draw(data.train)
        learner.update(loss_fn, (augment(images) if step >= 350 else images, labels))
        learner.validate(loss_fn, data.validation, every=50)
    return accuracy(model, data.validation)


def tasks_in_turn(run: Run) -> float:
    """Three orders of the pixels take turns, twice over. Returns the last task's accuracy."""
    data, model = digits(), perceptron(64, 64, 10)()
    learner = run.learner(model, SGD(model.parameters(), 0.05, momentum=0.9))
    loss_fn = cross_entropy(model)
    for order in [torch.randperm(64) for _ in range(3)] * 2:
        rows, validation = ((x.flatten(1)[:, order], y) for x, y in (data.train, data.validation))
        for _ in range(125):
            learner.update(loss_fn, draw(rows))
            learner.validate(loss_fn, validation)
    return accuracy(model, validation)


def short_last_batch(run: Run) -> float:
    """Each epoch ends in a batch of two rows, under BatchNorm. Returns the accuracy."""
    data, model = digits(), perceptron(64, 48, 48, 10, norm=nn.BatchNorm1d)()
    learner, loss_fn = run.learner(model, Adam(model.parameters(), 2e-3)), cross_entropy(model)
    for _ in range(11):
        for indices in torch.randperm(44 * 32 + 2).split(32):
            learner.update(loss_fn, take(data.train, indices))
        learner.validate(loss_fn, data.validation, every=1)
    return accuracy(model, data.validation)


def raw_inputs(run: Run) -> float:
    """Features up to 4,000 are not scaled, so the loss opens wildly. Returns the accuracy."""
    features, labels = cache.tensors(bundled)["cancer"]
    order = torch.randperm(len(labels))
    rows, validation = (take((features, labels.long()), part) for part in order.split(420))
    model = perceptron(30, 64, 64, 2)()
    optimizer = Adam(model.parameters(), 5e-3)
    learner = run.learner(model, optimizer, CosineAnnealingLR(optimizer, 500))
    loss_fn = cross_entropy(model)
    for _ in range(500):
        learner.update(loss_fn, draw(rows))
        learner.validate(loss_fn, validation, every=50)
    return accuracy(model, validation)


JOBS: dict[str, OddJob] = {
    "curriculum": curriculum,
    "corpus_change": corpus_change,
    "augmentation": augmentation,
    "tasks_in_turn": tasks_in_turn,
    "short_last_batch": short_last_batch,
    "raw_inputs": raw_inputs,
}
