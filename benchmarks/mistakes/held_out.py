"""More mistakes in the model and the data, written after the checks were settled.

No check was changed for them, and the tests do not run them.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.mistakes import tasks
from benchmarks.mistakes.script import BATCH, NO_TRAINER, ROWS
from benchmarks.mistakes.tasks import IMAGES, LABELS, WIDTH, token_loss


class StatesViewedByRow(tasks.Sequences):
    """A time-first layer's outputs are flattened for the head without a transpose."""

    detector = "input_leak"

    class Classifier(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.embed, self.layer, self.head = nn.Linear(8, WIDTH), layer, nn.Linear(8 * WIDTH, 4)

        def forward(self, x):
            return self.head(self.layer(self.embed(x.transpose(0, 1))).reshape(len(x), -1))

    def make_model(self):
        return self.Classifier(self.Model(batch_first=False))


class PoolingWeightsOverBatch(tasks.Sequences):
    detector = "input_leak"

    class Pooling(nn.Linear):
        def forward(self, x):
            return (F.softmax(super().forward(x), dim=0) * x).sum(1, keepdim=True)

    def make_model(self):
        return tasks.SequenceClassifier(nn.Sequential(self.Model(), self.Pooling(WIDTH, 1)))


class ContextTiledForRepeated(tasks.Sequences):
    """`repeat` where `repeat_interleave` was meant gives each step another row's context."""

    detector = "input_leak"

    class WithContext(nn.Module):
        def forward(self, x):
            return (x.flatten(0, 1) + x.mean(1).repeat(x.shape[1], 1)).view(x.shape)

    def make_model(self):
        return tasks.SequenceClassifier(nn.Sequential(self.WithContext(), self.Model()))


class MaskOfOnesAndZeros(tasks.Text):
    """The mask is added to the scores, so ones and zeros hide nothing."""

    detector = "input_leak"

    class Torch(tasks.Attending):
        def mask(self, length):
            return torch.ones(length, length).tril()

    class Fused(tasks.OwnAttention):
        def forward(self, x):
            mask = torch.ones(x.shape[1], x.shape[1]).tril()
            return x + self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), mask))

    models = (Torch, Fused)


class NormalisedOverTime(tasks.Text):
    detector = "input_leak"

    class Norm(nn.GroupNorm):
        def forward(self, x):
            return super().forward(x.mT).mT

    def make_model(self):
        return tasks.LanguageModel(nn.Sequential(self.Model(), self.Norm(4, WIDTH)))


class ShiftedInTheDataAndTheLoss(tasks.Text):
    detector = "data_misuse"

    def loss(self, batch):
        inputs, labels = batch[0][:, :-1], batch[0][:, 1:]
        return token_loss(self.model(inputs)[:, :-1], labels[:, 1:])


class NegativesThenPositives(tasks.Images):
    detector, columns = "data_misuse", (IMAGES, (LABELS > 1).float())

    def make_model(self):
        return self.Model(outputs=1)

    def make_loader(self):
        order = self.columns[1][:ROWS].argsort(stable=True)
        return DataLoader(TensorDataset(*(column[order] for column in self.columns)), BATCH)

    def loss(self, batch):
        return F.binary_cross_entropy_with_logits(self.model(batch[0])[:, 0], batch[1])


class OnlyValidationCentred(tasks.Images):
    detector, styles, shows_after = "data_misuse", NO_TRAINER, "epoch"
    columns = (torch.cat([IMAGES[:ROWS], (IMAGES[ROWS:] - 0.5) / 0.5]), LABELS)


class CompiledKeysIntoTheBody(tasks.Images):
    detector = "weights_not_loaded"

    def setup(self):
        saved = {f"_orig_mod.{k}": v for k, v in self.Model().state_dict().items()}
        self.checkpoint = {"state_dict": saved, "epoch": 9}
        self.model.body.load_state_dict(self.checkpoint["state_dict"], strict=False)


class WarmupResumedWithoutAdam(tasks.Text):
    detector = "weights_not_loaded"

    def make_scheduler(self):
        for group in self.optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        return lr_scheduler.LambdaLR(self.optimizer, lambda s: min(1, s / 100), last_epoch=500)


class NoStopGradient(tasks.Embeddings):
    """SimSiam, with the gradient flowing through both branches."""

    detector, epochs = "collapse", 10

    def make_model(self):
        predictor = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
        return nn.ModuleDict({"encoder": self.Model(outputs=8), "predictor": predictor})

    def loss(self, batch):
        one, other = (self.model.encoder(batch[0] + 0.1 * torch.randn(1, 8, 8)) for _ in "ab")
        return -F.cosine_similarity(self.model.predictor(one), other).mean()
