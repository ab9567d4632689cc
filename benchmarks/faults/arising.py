"""Faults that nobody injects: a poor setting, or a type too narrow for what the model learns."""

import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.faults.data import Batch
from benchmarks.faults.faults import Fault


class SmallBeta2(Fault):
    """Adam's second moment forgets faster than its first, so a quiet gradient makes a long step."""

    window = (0.0, 0.0)
    jobs = ("transformer", "mlp_adam", "autoencoder", "friedman")
    setting: tuple[str, object] = "betas", (0.9, 0.5)

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        key, value = self.setting
        for group in optimizer.param_groups:
            group[key] = value


class LargeEps(SmallBeta2):
    """Adam's eps is far above the gradients, which makes it SGD at a low rate."""

    setting = "eps", 1.0


class HalfAttention(Fault):
    """Attention's logits grow in training, until they overflow float16."""

    window = (0.0, 0.0)
    duration = sys.maxsize
    jobs = ("transformer",)
    gain = 64.0  # stands for a large model's activations; it is divided out again

    def attend(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
        products = (self.gain * q).half() @ (self.gain * k).half().mT
        logits = products.float() / (self.gain**2 * q.shape[-1] ** 0.5)
        future = torch.ones_like(logits, dtype=torch.bool).triu(1)
        return logits.masked_fill(future, -torch.inf).softmax(-1) @ v

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        with mock.patch.object(F, "scaled_dot_product_attention", self.attend):
            return super().loss(model, batch)


ARISING_FAULTS: dict[str, type[Fault]] = {
    "small_beta2": SmallBeta2,
    "large_eps": LargeEps,
    "half_attention": HalfAttention,
}
