"""An Accelerate loop with gradient accumulation, on scikit-learn's digits."""

import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autopilot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--config", help="a policy file; without one, the default policies")
args = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
data = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
training, validation = torch.randperm(len(data)).split(1440)
loader = DataLoader(TensorDataset(*data[training]), batch_size=16, shuffle=True)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader) // 2)

accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)


@torch.no_grad()
def evaluate() -> dict[str, float]:
    images, labels = (tensor.to(accelerator.device) for tensor in data[validation])
    logits = model.eval()(images)
    model.train()
    return {
        "val_loss": F.cross_entropy(logits, labels).item(),
        "val_accuracy": (logits.argmax(1) == labels).float().mean().item(),
    }


# To clip, set `clip_norm` in the config: after `accelerator.clip_grad_norm_` the true norm is lost.
with autopilot.wrap(model, optimizer, scheduler, config=args.config) as pilot:
    for _ in range(args.epochs):
        for images, labels in pilot.batches(loader):
            with accelerator.accumulate(model):
                loss = F.cross_entropy(model(images), labels)
                pilot.observe(loss=loss)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        pilot.observe(**evaluate())
        if pilot.should_stop:
            break

accelerator.print(f"Validation accuracy: {evaluate()['val_accuracy']:.1%}")
accelerator.end_training()
