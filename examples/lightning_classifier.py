"""A Lightning classifier on scikit-learn's digits."""

import argparse

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from autopilot.integrations.lightning import AutopilotCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--config", help="a policy file; without one, the default policies")
args = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        logits = self.net(images)
        self.log("val_loss", F.cross_entropy(logits, labels), prog_bar=True)
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


torch.manual_seed(0)
digits = load_digits()
data = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
training, validation = random_split(data, [0.8, 0.2])
loaders = DataLoader(training, batch_size=32, shuffle=True), DataLoader(validation, batch_size=128)

model = Classifier()
trainer = lightning.Trainer(
    max_epochs=args.epochs,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    callbacks=[AutopilotCallback(args.config)],  # the one added line
)
trainer.fit(model, *loaders)

(scores,) = trainer.validate(model, loaders[1], verbose=False)
print(f"Validation accuracy: {scores['val_accuracy']:.1%}")
