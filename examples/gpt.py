"""A small GPT on Python's reference manual, in a loop of its own that autopilot watches."""

import argparse
import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import autopilot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--config", help="a policy file; without one, the default policies")
args = parser.parse_args()

CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
MICRO_BATCH, ACCUMULATION = 8, 2
PEAK_LR, EVALUATE_EVERY = 5e-3, 50
STEPS: int = args.steps
WARM_UP = STEPS // 10

text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
training, validation = text.split(len(text) * 9 // 10)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        x = self.tokens(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def sample(text: Tensor, rows: int) -> Tensor:
    return text[torch.randint(len(text) - CONTEXT, (rows, 1)) + torch.arange(CONTEXT + 1)]


def learning_rate(step: int) -> float:
    if step <= WARM_UP:
        return PEAK_LR * step / WARM_UP
    progress = (step - WARM_UP) / (STEPS - WARM_UP)
    return PEAK_LR * (0.55 + 0.45 * math.cos(math.pi * progress))  # down to a tenth


@torch.no_grad()
def evaluate() -> float:
    loss = float(model.eval()(held_out))
    model.train()
    return loss


torch.manual_seed(0)
held_out = sample(validation, 128)
model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)

with autopilot.wrap(model, optimizer, config=args.config, total_steps=STEPS) as pilot:
    for step in range(1, STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step)  # a cut by autopilot holds all the same
        optimizer.zero_grad()
        for _ in range(ACCUMULATION):
            loss = model(sample(training, MICRO_BATCH))
            pilot.observe(loss=loss)  # the losses of one update are averaged
            (loss / ACCUMULATION).backward()
        optimizer.step()
        if step % EVALUATE_EVERY == 0:
            pilot.observe(val_loss=evaluate())
        if pilot.should_stop:
            break

print(f"Validation loss: {evaluate():.3f} nats a byte")
