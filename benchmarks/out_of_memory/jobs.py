"""The jobs. Each has made-up data, and comes in any `size`: 1 for tests, 8 for the benchmark."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS = 64


class Job(NamedTuple):
    model: nn.Module
    batch: Callable[[], tuple[Tensor, ...]]  # draws from torch's generator
    loss: Callable[..., Tensor]
    accumulation: int = 1
    autocast: bool = False


class Block(nn.Module):
    """A transformer's."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
        scores = (query @ key.mT / x.size(-1) ** 0.5).masked_fill(future, -torch.inf)
        x = x + scores.softmax(-1) @ value
        out: Tensor = x + self.mlp(x)
        return out


class Decoder(nn.Module):
    """A causal language model that takes keywords, and returns a dict with its own loss."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(8))

    def forward(self, *, tokens: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        found = {"logits": self.head(x)}
        if labels is not None:
            predicted = found["logits"][:, :-1].flatten(0, 1)
            found["loss"] = F.cross_entropy(predicted, labels[:, 1:].flatten())
        return found


class FlatNetwork(nn.Module):
    """It has no blocks: its layers are called one by one, with functions in between."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(16, width), nn.Linear(width, 4)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(16))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(16))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = x + F.silu(norm(layer(x)))
        out: Tensor = self.last(x)
        return out


def encoder(width: int, outputs: int) -> nn.Module:
    layers = [layer for _ in range(10) for layer in (nn.GELU(), nn.Linear(width, width))]
    model = nn.Sequential(nn.Linear(16, width), *layers, nn.Linear(width, outputs))
    for layer in model:
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model


def labelled(rows: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, 16)
    return x, x[:, :4].argmax(1)


def classify(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def language_loss(model: nn.Module, tokens: Tensor, labels: Tensor) -> Any:
    return model(tokens=tokens, labels=labels)["loss"]


def text(rows: int, length: int) -> tuple[Tensor, Tensor]:
    """Tokens and their labels. Every row but the first ends in padding."""
    tokens = torch.randint(1, WORDS, (rows, length))
    lengths = torch.randint(length // 4, length, (rows, 1)).index_fill(0, torch.tensor(0), length)
    padding = torch.arange(length) >= lengths
    return tokens.masked_fill(padding, 0), tokens.masked_fill(padding, -100)


def classifier(size: int) -> Job:
    return Job(encoder(16 * size, 4), lambda: labelled(512 * size), classify)


def batch_norm(size: int) -> Job:
    width = max(4, 2 * size)

    def unit(inputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.SiLU(),
        ]

    stages = [nn.Sequential(*unit(inputs), *unit(width)) for inputs in (3, *[width] * 5)]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4))
    rows = 8 + 8 * size
    return Job(model, lambda: (torch.randn(rows, 3, 16, 16), torch.randint(4, (rows,))), classify)


def batch_norm_without_blocks(size: int) -> Job:
    return Job(FlatNetwork(16 * size), lambda: labelled(256 * size), classify)


def info_nce(size: int) -> Job:
    def views() -> tuple[Tensor, Tensor]:
        x = torch.randn(32 + 16 * size, 16, 16)
        return x, x + 0.3 * torch.randn_like(x)

    def loss(model: nn.Module, one: Tensor, other: Tensor) -> Tensor:
        one, other = (F.normalize(model(view).mean(1), dim=1) for view in (one, other))
        return F.cross_entropy(one @ other.T / 0.2, torch.arange(len(one)).to(one.device))

    return Job(encoder(16 * size, 16), views, loss)


def triplet(size: int) -> Job:
    def loss(model: nn.Module, *rows: Tensor) -> Tensor:
        anchor, near, far = map(model, rows)
        return F.softplus((anchor - near).norm(dim=1) - (anchor - far).norm(dim=1)).mean()

    return Job(encoder(16 * size, 4), lambda: tuple(torch.randn(3, 192 * size, 16)), loss)


def preference(size: int) -> Job:
    """Direct preference optimization: chosen and rejected rows in one call, and a reference."""
    models = nn.ModuleDict({"policy": Decoder(8 + 8 * size)})
    models["reference"] = copy.deepcopy(models["policy"]).requires_grad_(False)

    def loss(models: Any, tokens: Tensor, labels: Tensor) -> Tensor:
        def likelihood(model: nn.Module) -> Tensor:
            logits = model(tokens=tokens)["logits"][:, :-1].flatten(0, 1)
            each = F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="none")
            return -each.view(len(tokens), -1).sum(1)

        with torch.no_grad():
            before = likelihood(models["reference"])
        chosen, rejected = (likelihood(models["policy"]) - before).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    return Job(models, lambda: text(16 + 2 * size, 32 + 2 * size), loss)


def padded_language_model(size: int) -> Job:
    return Job(
        Decoder(8 + 8 * size, 0.1), lambda: text(16 + 2 * size, 32 + 2 * size), language_loss
    )


def one_long_row(size: int) -> Job:
    return Job(Decoder(8 + 4 * size), lambda: text(1, 128 + 80 * size), language_loss)


def accumulation_and_autocast(size: int) -> Job:
    return padded_language_model(size)._replace(accumulation=2, autocast=True)


JOBS: dict[str, Callable[[int], Job]] = {
    job.__name__: job
    for job in (
        classifier,
        batch_norm,
        batch_norm_without_blocks,
        info_nce,
        triplet,
        preference,
        padded_language_model,
        one_long_row,
        accumulation_and_autocast,
    )
}


def build(name: str, size: int, device: torch.device) -> tuple[Job, torch.optim.Optimizer]:
    torch.manual_seed(0)
    job = JOBS[name](size)
    trained = [p for p in job.model.to(device).parameters() if p.requires_grad]
    return job, torch.optim.SGD(trained, 0.003, momentum=0.9, foreach=False)


def train(job: Job, optimizer: torch.optim.Optimizer, steps: int) -> None:
    """The loop, which is the same with and without autopilot."""
    device = next(job.model.parameters()).device
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(job.accumulation):
            batch = [tensor.to(device) for tensor in job.batch()]
            with torch.autocast(device.type, torch.bfloat16, job.autocast):
                loss = job.loss(job.model, *batch)
            (loss / job.accumulation).backward()
        optimizer.step()
