"""The recipes that only the quiet faults need: fine-tunes, and optimizers written by hand."""

import functools
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from benchmarks.faults import cache
from benchmarks.faults.data import Data, Digits, SourceCode, Text
from benchmarks.faults.jobs import Job, Transformer, constant, perceptron

classifier = perceptron(64, 64, 64, 10)


class SmearedDigits(Digits):
    """The digits smeared by a pixel to the right, as a near task for a trained classifier."""

    def __init__(self) -> None:
        super().__init__()
        for images, _ in (self.train, self.validation):
            images.lerp_(images.roll(1, 2), 0.6)


def pretrain(model: nn.Module, data: Data, rate: float, steps: int) -> dict[str, Tensor]:
    optimizer, random = AdamW(model.parameters(), rate), torch.Generator().manual_seed(0)
    for _ in range(steps):
        optimizer.zero_grad()
        data.loss(model, data.sample(16, random)).backward()
        optimizer.step()
    return model.state_dict()


def classifier_weights() -> dict[str, Tensor]:
    return pretrain(classifier(), Digits(), rate=3e-3, steps=800)


def transformer_weights() -> dict[str, Tensor]:
    return pretrain(Transformer(), Text(), rate=6e-3, steps=800)


class LowRankAdapter(nn.Module):
    """LoRA: a frozen linear layer plus a trained product of rank 4, which starts at zero."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x) + 2 * self.up(self.down(x))
        return output


def pretrained(
    build: Callable[[], nn.Module], weights: Callable[[], dict[str, Tensor]], lora: bool = False
) -> nn.Module:
    model = build()
    model.load_state_dict(cache.tensors(weights))
    if lora:
        model.requires_grad_(False)
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear):
                model.set_submodule(name, LowRankAdapter(layer))
    return model


class HeavyBall(Optimizer):
    """SGD with momentum, written by hand in the old style that updates through `.data`."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": 0.9})

    def direction(self, weight: Tensor, gradient: Tensor) -> Tensor:
        return gradient

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                    velocity.mul_(group["momentum"]).add_(self.direction(weight.data, weight.grad))
                    weight.data.sub_(velocity, alpha=group["lr"])


class Lars(HeavyBall):
    """LARS with its trust ratio capped at 1, so that a small gradient is never enlarged."""

    def direction(self, weight: Tensor, gradient: Tensor) -> Tensor:
        return gradient * (0.02 * weight.norm() / (gradient.norm() + 1e-8)).clamp(max=1)


_smeared, _code, _digits = map(functools.cache, (SmearedDigits, SourceCode, Digits))
_classifier = partial(pretrained, classifier, classifier_weights)
_transformer = partial(pretrained, Transformer, transformer_weights)
QUIET_JOBS = {
    "tuned_mlp": Job(_smeared, _classifier, partial(AdamW, lr=2e-3), 32, 400, 10, constant),
    "tuned_transformer": Job(_code, _transformer, partial(AdamW, lr=2e-3, fused=True), 8, 300, 10),
    "lora_mlp": Job(_smeared, partial(_classifier, lora=True), partial(AdamW, lr=4e-3), 32, 400),
    "lora_transformer": Job(
        _code, partial(_transformer, lora=True), partial(AdamW, lr=4e-3, fused=True), 8, 300, 10
    ),
    "heavy_ball": Job(_digits, perceptron(64, 64, 10), partial(HeavyBall, lr=0.05), 32, 600),
    "lars": Job(_digits, perceptron(64, 64, 10), partial(Lars, lr=0.2), 32, 600),
}
