"""Scripts with one mistake in the model or the data. Each runs with two `models`."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.mistakes import tasks
from benchmarks.mistakes.script import BATCH, NO_TRAINER, ROWS
from benchmarks.mistakes.tasks import IMAGES, LABELS, WIDTH, token_loss


class ViewForPermute(tasks.Sequences):
    detector = "input_leak"

    class TimeFirst(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.inner = layer

        def forward(self, x):
            rows, length, width = x.shape
            return self.inner(x.view(length, rows, width)).transpose(0, 1)

    def make_model(self):
        return tasks.SequenceClassifier(self.TimeFirst(self.Model(batch_first=False)))


class BatchFirstForgotten(tasks.Sequences):
    detector = "input_leak"

    def make_model(self):
        return tasks.SequenceClassifier(self.Model(batch_first=False))


class BatchFirstForgottenInLanguageModel(tasks.Text):
    detector = "input_leak"

    def make_model(self):
        return tasks.LanguageModel(self.Model(batch_first=False))


class GateSoftmaxOverBatch(tasks.Images):
    detector = "input_leak"

    class Gate(nn.Linear):
        def forward(self, x):
            return x * super().forward(x).softmax(0) * 12

    def make_model(self):
        model = self.Model()
        model.body.append(self.Gate(32, 32))
        return model


class BothDirectionsViewed(tasks.Sequences):
    """The final states are (2, batch, width), and are viewed as (batch, 2 * width)."""

    detector, models = "input_leak", (nn.GRU, nn.RNN)

    class Classifier(nn.Module):
        def __init__(self, kind):
            super().__init__()
            self.rnn = kind(8, WIDTH, batch_first=True, bidirectional=True)
            self.head = nn.Linear(2 * WIDTH, 4)

        def forward(self, x):
            return self.head(self.rnn(x)[1].view(len(x), -1))

    def make_model(self):
        return self.Classifier(self.Model)


class NotCausal(tasks.Text):
    detector = "input_leak"

    def make_model(self):
        return tasks.LanguageModel(self.Model(causal=False))


class MaskOffByOne(tasks.Text):
    detector = "input_leak"

    class Torch(tasks.Attending):
        def mask(self, length):
            return torch.ones(length, length, dtype=torch.bool).triu(2)

    class Own(tasks.OwnAttention):
        def weights(self, scores):
            return (scores + torch.full_like(scores, -1e9).triu(2)).softmax(-1)

    models = (Torch, Own)


class ConvolutionPaddedOnBothSides(tasks.Text):
    detector = "input_leak"

    class Plain(nn.Conv1d):
        def __init__(self):
            super().__init__(WIDTH, WIDTH, 3, padding=1)

        def forward(self, x):
            return super().forward(x.mT).mT.relu()

    class BeforeAttention(nn.Sequential):
        def __init__(self):
            super().__init__(ConvolutionPaddedOnBothSides.Plain(), tasks.Attending())

    models = (Plain, BeforeAttention)


class ShiftedForHuggingFace(tasks.HuggingFace):
    detector = "data_misuse"

    def loss(self, batch):
        return self.model(input_ids=batch[0][:, :-1], labels=batch[0][:, 1:].clone()).loss


class LabelsNotShifted(tasks.Text):
    detector = "data_misuse"

    def loss(self, batch):
        return token_loss(self.model(batch[0]), batch[0])


class SortedAndNotShuffled(tasks.Images):
    detector = "data_misuse"

    def make_loader(self):
        order = LABELS[:ROWS].argsort(stable=True)
        return DataLoader(TensorDataset(IMAGES[order], LABELS[order]), BATCH)


class ValidationNotNormalised(tasks.Images):
    detector, styles, shows_after = "data_misuse", NO_TRAINER, "epoch"
    columns = (torch.cat([(IMAGES[:ROWS] - 0.3) / 0.25, IMAGES[ROWS:]]), LABELS)


class ValidationNotDivided(ValidationNotNormalised):
    columns = (torch.cat([IMAGES[:ROWS], 255 * IMAGES[ROWS:]]), LABELS)


class KeysWithPrefix(tasks.Images):
    detector = "weights_not_loaded"

    def setup(self):
        self.saved = {f"module.{k}": v for k, v in self.Model().state_dict().items()}
        self.load()

    def load(self):
        self.model.load_state_dict(self.saved, strict=False)


class WholeCheckpointLoaded(tasks.Images):
    """It comes after `wrap`, where the call is seen."""

    detector, styles = "weights_not_loaded", NO_TRAINER

    def begin_epoch(self, epoch):
        if not epoch:
            checkpoint = {"model": self.Model().state_dict(), "epoch": 3}
            self.model.load_state_dict(checkpoint, strict=False)
        self.model.train()


class OptimizerNotResumed(tasks.Images):
    detector = "weights_not_loaded"

    def make_scheduler(self):
        return lr_scheduler.CosineAnnealingLR(self.optimizer, 1000)

    def setup(self):
        self.earlier, schedule = copy.deepcopy((self.optimizer, self.scheduler.state_dict()))
        self.scheduler.load_state_dict(schedule | {"last_epoch": 200})


class PositivesOnly(tasks.Embeddings):
    detector, epochs = "collapse", 10

    def loss(self, batch):
        one, other = self.views(batch[0])
        return -(one * other).sum(1).mean()


class HardestTriplets(tasks.Embeddings):
    """The labels have nothing to do with the images."""

    detector, columns, epochs = "collapse", (IMAGES, LABELS.flip(0)), 8

    def loss(self, batch):
        z, same = F.normalize(self.model(batch[0])), batch[1][:, None] == batch[1]
        apart = (z[:, None] - z).square().sum(2).add(1e-12).sqrt()
        return ((apart * same).amax(1) - (apart + 9 * same).amin(1) + 0.2).relu().mean()


class LogSoftmaxOverBatch(tasks.Images):
    detector = "loss_misuse"

    def loss(self, batch):
        return F.nll_loss(self.model(batch[0]).log_softmax(0), batch[1])


class UnreportedValidationWithDropout(tasks.Images):
    detector, styles, shows_after = "wrong_mode", ("plain",), "epoch"

    def make_model(self):
        return nn.Sequential(nn.Dropout(0.2), self.Model())

    def validate(self):
        return self.validation_loss()


class TrunkDetachedInTheLoop(tasks.Images):
    detector = "untrained_parameters"

    def loss(self, batch):
        features = self.model.body(batch[0]).detach().tanh()
        return F.cross_entropy(self.model.head(features), batch[1])
