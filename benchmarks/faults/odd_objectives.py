"""Healthy runs whose objective moves, or whose loss says little about progress."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from benchmarks.faults.data import Batch
from benchmarks.faults.jobs import perceptron
from benchmarks.faults.odd import OddJob, Run, accuracy, cross_entropy, digits, draw


def loss_term(run: Run) -> float:
    """A heavy reconstruction term joins the classification loss half-way. Returns the accuracy."""
    data = digits()
    trunk = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU())
    head, decoder = nn.Linear(48, 10), nn.Linear(48, 64)
    model, classifier = nn.ModuleList([trunk, head, decoder]), nn.Sequential(trunk, head)
    learner = run.learner(model, Adam(model.parameters(), 3e-3))

    def loss_fn(batch: Batch) -> Tensor:
        features = trunk(batch[0])
        loss = F.cross_entropy(head(features), batch[1])
        if learner.steps > 300:
            loss = loss + 20 * F.mse_loss(decoder(features), batch[0].flatten(1))
        return loss

    for _ in range(600):
        learner.update(loss_fn, draw(data.train))
        learner.validate(cross_entropy(classifier), data.validation)
    return accuracy(classifier, data.validation)


def kl_annealing(run: Run) -> float:
    """A VAE's KL weight rises late, and both losses with it. Returns the last validation loss."""
    data = digits()
    encoder, decoder = perceptron(64, 48, 16)(), perceptron(8, 48, 64)()
    model = nn.ModuleList([encoder, decoder])
    learner = run.learner(model, Adam(model.parameters(), 1e-2))

    def loss_fn(batch: Batch) -> Tensor:
        mean, log_variance = encoder(batch[0]).chunk(2, 1)
        logits = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        reconstruction = 64 * F.binary_cross_entropy_with_logits(logits, batch[0].flatten(1))
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        weight = min(max((learner.steps - 200) / 250, 0.0), 1.0)
        return reconstruction + weight * kl

    for _ in range(550):
        learner.update(loss_fn, draw(data.train))
        learner.validate(loss_fn, data.validation)
    return learner.curve[-1]


def gan(run: Run) -> float:
    """Two networks and two optimizers compete. Returns how far samples are from real digits."""
    data = digits()
    generator = nn.Sequential(perceptron(16, 64, 64)(), nn.Sigmoid())
    discriminator = perceptron(64, 64, 1)()
    generating, discriminating = (
        run.learner(model, Adam(model.parameters(), 2e-3, (0.5, 0.999)), name=name)
        for name, model in (("generator", generator), ("discriminator", discriminator))
    )

    def discriminator_loss(batch: Batch) -> Tensor:
        real, fake = map(discriminator, batch)
        return F.softplus(-real).mean() + F.softplus(fake).mean()

    def generator_loss(batch: Batch) -> Tensor:
        return F.softplus(-discriminator(generator(batch[0]))).mean()

    for _ in range(450):
        noise = torch.randn(32, 16)
        discriminating.update(discriminator_loss, (draw(data.train)[0], generator(noise).detach()))
        generating.update(generator_loss, (noise,))
    samples = generator(torch.randn(256, 16)).detach()
    return torch.cdist(samples, data.train[0].flatten(1)).amin(1).mean().item()


class MomentumContrast(nn.Module):
    """Contrasts two views against a queue of old keys. As in MoCo, `forward` updates the queue."""

    queue: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder = perceptron(64, 64, 32)()
        self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(1024, 32)))

    def forward(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            pairs = zip(self.key_encoder.parameters(), self.encoder.parameters(), strict=True)
            for average, weight in pairs:
                average.data.lerp_(weight, 0.02)
            keys = F.normalize(self.key_encoder(batch[1]))
        queries = F.normalize(self.encoder(batch[0]))
        logits = torch.cat([(queries * keys).sum(1, True), queries @ self.queue.clone().T], 1)
        self.queue.copy_(torch.cat([keys, self.queue[: -len(keys)]]))
        return -(logits / 0.1).log_softmax(1)[:, 0].mean()


def contrastive_queue(run: Run) -> float:
    """The loss climbs while real keys fill the queue. Returns the nearest-neighbour accuracy."""
    data, model = digits(), MomentumContrast()
    learner = run.learner(model, SGD(model.encoder.parameters(), 0.03, momentum=0.9))
    for _ in range(450):
        images = draw(data.train, 16)[0]
        learner.update(model, tuple(images + 0.15 * torch.randn_like(images) for _ in range(2)))
    known, unknown = (F.normalize(model.encoder(x)) for x, _ in (data.train, data.validation))
    guesses = data.train[1][(unknown @ known.T).argmax(1)]
    return (guesses == data.validation[1]).float().mean().item()


def diffusion(run: Run) -> float:
    """Denoising at random noise levels, weighted by SNR. Returns the last validation loss."""
    data, model = digits(), perceptron(65, 96, 64, activation=nn.SiLU)()
    learner = run.learner(model, AdamW(model.parameters(), 3e-3))

    def loss_fn(batch: Batch) -> Tensor:
        images = 2 * batch[0].flatten(1) - 1
        angle = (0.05 + 0.95 * torch.rand(len(images), 1)) * torch.pi / 2
        noisy = angle.cos() * images + angle.sin() * torch.randn_like(images)
        error = (model(torch.cat([noisy, angle], 1)) - images).square()
        return (error * (1 + angle.tan() ** -2)).mean()

    for _ in range(600):
        learner.update(loss_fn, draw(data.train, 8))
        learner.validate(loss_fn, data.validation, every=50)
    return learner.curve[-1]


JOBS: dict[str, OddJob] = {
    "loss_term": loss_term,
    "kl_annealing": kl_annealing,
    "gan": gan,
    "contrastive_queue": contrastive_queue,
    "diffusion": diffusion,
}
