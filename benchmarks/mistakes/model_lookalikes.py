"""Sound scripts that resemble a mistake in the model or the data."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.mistakes import model_and_data, tasks
from benchmarks.mistakes.script import BATCH, CLASSES, NO_TRAINER, ROWS
from benchmarks.mistakes.tasks import IMAGES, LABELS, LENGTH, TEXT, WIDTH, WORDS, token_loss


class SoundSequences(tasks.Sequences):
    pass


class SoundText(tasks.Text):
    pass


class SoundHuggingFace(tasks.HuggingFace):
    pass


class SoundEmbeddings(tasks.Embeddings):
    pass


# Rows that mix on purpose.


class TimeFirstTagger(tasks.Sequences):
    def make_model(self):
        return nn.Sequential(nn.Linear(8, WIDTH), self.Model(batch_first=False), nn.Linear(16, 4))

    def loss(self, batch):
        return token_loss(self.model(batch[0].transpose(0, 1)), batch[1].expand(8, -1))


class TimeFirstAndSquare(TimeFirstTagger):
    def make_loader(self):
        return DataLoader(TensorDataset(*(c[:ROWS] for c in self.columns)), 8, shuffle=True)


class TimeFirstLanguageModel(tasks.Text):
    def make_model(self):
        layer = self.Model(batch_first=False)
        return nn.Sequential(nn.Embedding(WORDS, WIDTH), layer, nn.Linear(WIDTH, WORDS))

    def loss(self, batch):
        return token_loss(self.model(batch[0].T[:-1]), batch[0].T[1:])


class OneSequenceAtATime(TimeFirstTagger):
    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0][0]), batch[1][0].expand(8))


class Mixed(tasks.Images):
    """A base for the cases that put a `mix` after the body."""

    models = (tasks.Mlp,)

    class Layer(nn.Linear):
        def forward(self, x):
            return self.mix(x, super().forward(x))

    def make_model(self):
        model, layer = self.Model(), self.Layer(32, 32)
        layer.mix = type(self).mix
        model.body.append(layer)
        return model


class BatchStatisticsAlways(Mixed):
    def mix(x, h):
        return F.batch_norm(h, None, None, training=True)


class BatchNormByHand(Mixed):
    def mix(x, h):
        return (h - h.mean(0)) / (h.std(0) + 1e-3)


class MixupInside(Mixed):
    def mix(x, h):
        return 0.9 * h + 0.1 * h[torch.randperm(len(h))]


class RoutingWithCapacity(Mixed):
    def mix(x, h):
        chosen = F.one_hot(h[:, :2].argmax(1), 2)
        return x + h * ((chosen.cumsum(0) * chosen).sum(1, keepdim=True) <= len(x) // 3)


class NearestNeighbourGraph(Mixed):
    def mix(x, h):
        return x + h[torch.cdist(x, x).topk(2, largest=False).indices].mean(1)


class GraphWithAdjacency(tasks.Images):
    class Model(tasks.Mlp):
        def forward(self, x, adjacency):
            return self.head(adjacency @ self.body(x))

    models = (Model,)

    def loss(self, batch):
        linked = (batch[1][:, None] == batch[1]).float()
        return F.cross_entropy(self.model(batch[0], linked / linked.sum(1)), batch[1])


class OneSetWithAttentionPooling(tasks.Sequences):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.head = nn.Linear(8, 1), nn.Linear(8, CLASSES)

        def forward(self, x):
            return self.head(x + (self.score(x).softmax(0) * x).sum(0))

    models = (Model,)

    def make_model(self):
        return self.Model()

    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0][0]), batch[1][0].expand(8))


class SimilaritiesAsOutput(tasks.Images):
    class Model(tasks.Mlp):
        def forward(self, x):
            z = F.normalize(self.body(x))
            return (z @ F.normalize(self.body(x + 0.1)).T / 0.1).log_softmax(0)

    models = (Model,)

    def loss(self, batch):
        return F.nll_loss(self.model(batch[0]), torch.arange(len(batch[0])))


# Tokens that may be seen, and targets at other offsets.


class MaskedLanguageModel(tasks.Text):
    def make_model(self):
        return tasks.LanguageModel(self.Model(causal=False))

    def loss(self, batch):
        hidden = torch.rand(batch[0].shape) < 0.3
        inputs = batch[0].masked_fill(hidden & (torch.rand(hidden.shape) < 0.9), WORDS)
        return token_loss(self.model(inputs), batch[0].masked_fill(~hidden, -100))


class TokenAutoencoder(MaskedLanguageModel):
    def loss(self, batch):
        return token_loss(self.model(batch[0]), batch[0])


class PrefixSeesItself(tasks.Text):
    class Model(tasks.Attending):
        def mask(self, length):
            mask = super().mask(length)
            mask[:, :5] = 0
            return mask

    models = (Model,)

    def loss(self, batch):
        losses = F.cross_entropy(self.model(batch[0][:, :-1]).mT, batch[0][:, 1:], reduction="none")
        return losses[:, 4:].mean()


class SentenceAutoencoder(tasks.Text):
    """The decoder is taught token by token, from a summary of the whole sentence."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.word, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
            self.encoder, self.decoder = (nn.GRU(WIDTH, WIDTH, batch_first=True) for _ in "ed")

        def forward(self, tokens):
            words = self.word(tokens)
            return self.head(self.decoder(words, self.encoder(words)[1])[0])

    models = (Model,)

    def make_model(self):
        return self.Model()


class EncoderReadsTheTargets(SentenceAutoencoder):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.word, self.head = nn.Embedding(WORDS + 1, WIDTH), nn.Linear(WIDTH, WORDS)
            self.both = nn.Transformer(WIDTH, 2, 1, 1, 32, batch_first=True)

        def forward(self, source, written):
            mask = nn.Transformer.generate_square_subsequent_mask(written.shape[1])
            return self.head(self.both(self.word(source), self.word(written), tgt_mask=mask))

    models = (Model,)

    def loss(self, batch):
        written = F.pad(batch[0][:, 1:-1], (1, 0), value=WORDS)
        return token_loss(self.model(batch[0], written), batch[0][:, 1:])


class ExpertsChooseTokens(tasks.Text):
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)

        def forward(self, x):
            chosen = x[..., 0].softmax(1)
            least = chosen.topk(LENGTH // 2).values[:, -1:]
            return x + super().forward(x) * (chosen * (chosen >= least))[..., None]

    models = (Model,)


class CausalConvolutionByFft(tasks.Text):
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, LENGTH + 1)

        def forward(self, x):
            both = (torch.fft.rfft(t, 2 * LENGTH + 2, -2) for t in (x, self.weight))
            return torch.fft.irfft(torch.mul(*both), dim=-2)[:, : x.shape[1]]

    models = (Model,)


class MaskOnlyInTraining(tasks.Text):
    class Model(tasks.Attending):
        def mask(self, length):
            return super().mask(length) if self.training else None

    models = (Model,)


class HeadsForSeveralTokens(tasks.Text):
    def make_model(self):
        return tasks.LanguageModel(self.Model(), outputs=2 * WORDS)

    def loss(self, batch):
        first, second = self.model(batch[0][:, :-2]).chunk(2, -1)
        return token_loss(first, batch[0][:, 1:-1]) + token_loss(second, batch[0][:, 2:])


class FirstPredictionDropped(tasks.Text):
    def loss(self, batch):
        return token_loss(self.model(batch[0])[:, 1:-1], batch[0][:, 2:])


class ShiftedInsideTheModel(tasks.Text):
    def make_model(self):
        return nn.Sequential(nn.ConstantPad1d((1, -1), WORDS), super().make_model())

    def loss(self, batch):
        return token_loss(self.model(batch[0]), batch[0])


class PaddedAndIgnored(tasks.HuggingFace):
    def loss(self, batch):
        real = torch.arange(TEXT.shape[1]) < 4 + batch[0][:, :1] % 8
        tokens, labels = batch[0] * real, batch[0].masked_fill(~real, -100)
        return self.model(input_ids=tokens, attention_mask=real.long(), labels=labels).loss


# Labels that come in runs, and validations on other inputs.


class Ordered(tasks.Images):
    """A base for the cases that read their rows in the `order` that they give."""

    models = (tasks.Mlp,)

    def make_loader(self):
        order = self.order(LABELS[:ROWS])
        return DataLoader(TensorDataset(*(column[order] for column in self.columns)), BATCH)


class SeveralOfEachClass(Ordered):
    def order(self, labels):
        groups = [g for c in range(CLASSES) for g in (labels == c).nonzero()[:, 0].split(6)]
        return torch.cat([groups[index] for index in torch.randperm(len(groups))])


class OneClassInEachBatch(Ordered):
    def order(self, labels):
        rows = [(labels == c).nonzero()[:96, 0].view(-1, BATCH) for c in range(CLASSES)]
        return torch.stack(rows, 1).flatten()


class TasksInTurn(Ordered):
    def order(self, labels):
        return (labels // 2).argsort(stable=True)


class RareClass(Ordered):
    columns = (IMAGES, (torch.arange(len(IMAGES)) % 150 == 100).long())

    def make_model(self):
        return self.Model(outputs=2)

    def order(self, labels):
        return torch.arange(ROWS)


class LabelsThatLast(RareClass):
    columns = (IMAGES, torch.arange(len(IMAGES)) // 40 % 2)


class StrongAugmentation(tasks.Images):
    def loss(self, batch):
        x = batch[0]
        if self.model.training:
            x = (x + 0.5 * torch.randn_like(x)) * (torch.rand_like(x) > 0.2)
        return F.cross_entropy(self.model(x), batch[1])


class ValidatedOnAnotherDomain(tasks.Images):
    columns = (torch.cat([IMAGES[:ROWS], 0.4 + 0.6 * IMAGES[ROWS:]]), LABELS)


class ValidatedAtTheEndOfATrend(tasks.Images):
    columns = (IMAGES / 4 + torch.linspace(-2, 2, len(IMAGES)).view(-1, 1, 1, 1), LABELS)


class SelfConditioning(tasks.Images):
    """Now and then a first pass without gradients, with dropout on."""

    calls, models = 0, (tasks.Mlp,)

    def make_model(self):
        return nn.Sequential(nn.Dropout(0.1), self.Model())

    def loss(self, batch):
        self.calls += 1
        with torch.no_grad():
            first = self.model(batch[0]).mean() if self.calls % 16 == 0 else 0
        return F.cross_entropy(self.model(batch[0] + 0.01 * first), batch[1])


# Loads that leave some keys out.


class LoadedWithNewHead(model_and_data.KeysWithPrefix):
    detector = None

    def load(self):
        body = {k.removeprefix("module."): v for k, v in self.saved.items() if "body" in k}
        self.model.load_state_dict(body, strict=False)


class LoadedIntoTheTeacher(LoadedWithNewHead):
    def load(self):
        self.teacher = self.Model()
        renamed = {key.removeprefix("module."): value for key, value in self.saved.items()}
        self.teacher.load_state_dict(renamed, strict=False)


class LoadedAtTheSecondTry(tasks.Images):
    styles = NO_TRAINER

    def begin_epoch(self, epoch):
        saved = {f"module.{key}": value for key, value in self.Model().state_dict().items()}
        if not epoch and self.model.load_state_dict(saved, strict=False).missing_keys:
            self.model.load_state_dict({key[7:]: value for key, value in saved.items()})
        self.model.train()


class LoadedShardByShard(LoadedAtTheSecondTry):
    def begin_epoch(self, epoch):
        saved = self.Model().state_dict() | {"old_head.weight": torch.ones(9, 32)}
        for key in () if epoch else saved:
            self.model.load_state_dict({key: saved[key]}, strict=False)
        self.model.train()


class OptimizerResumedToo(model_and_data.OptimizerNotResumed):
    detector = None

    def setup(self):
        self.loss(next(iter(self.loader))).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        super().setup()


# Outputs that are alike.


class HeadFromZero(tasks.Images):
    def setup(self):
        nn.init.zeros_(self.model.head.weight)


class ValuesNearAConstant(tasks.Images):
    epochs = 5

    def make_model(self):
        return self.Model(outputs=1)

    def loss(self, batch):
        return F.mse_loss(self.model(batch[0])[:, 0], torch.full((len(batch[0]),), 3.0))


class TargetsWithLargeOffset(ValuesNearAConstant):
    def make_model(self):
        return self.Model(outputs=8)

    def loss(self, batch):
        return (self.model(batch[0]) - 20 - 0.2 * batch[0][:, 0, 0]).square().mean()


class EveryBatchOfOneClass(tasks.Images):
    columns, epochs = (IMAGES, torch.zeros_like(LABELS)), 5


BASES = (Mixed, Ordered)
