"""A small convolutional network on scikit-learn's digits, with the step handed to autopilot."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import autopilot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--config", help="a policy file; without one, the default policies")
args = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
data = TensorDataset(images, torch.tensor(digits.target))
training, validation = torch.randperm(len(data)).split(1440)
loader = DataLoader(TensorDataset(*data[training]), batch_size=32, shuffle=True)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(512, 10),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))


def loss_fn(batch: list[Tensor]) -> Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


@torch.no_grad()
def evaluate() -> dict[str, float]:
    images, labels = data[validation]
    logits = model.eval()(images)
    model.train()
    return {
        "val_loss": F.cross_entropy(logits, labels).item(),
        "val_accuracy": (logits.argmax(1) == labels).float().mean().item(),
    }


with autopilot.wrap(model, optimizer, scheduler, config=args.config) as pilot:
    for _ in range(args.epochs):
        for batch in pilot.batches(loader):
            pilot.step(loss_fn, batch)  # zero_grad, forward, backward, clip, update
            scheduler.step()
        pilot.observe(**evaluate())
        if pilot.should_stop:
            break

print(f"Validation accuracy: {evaluate()['val_accuracy']:.1%}")
