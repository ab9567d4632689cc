"""Sound scripts for sequences, images, text and embeddings, for the cases to change."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.mistakes.script import BATCH, CLASSES, ROWS, Script

WORDS, LENGTH, WIDTH = 20, 10, 16
_generator = torch.Generator().manual_seed(1)


def _text(rows):
    """A Markov chain, so that the next token can be learned, though not exactly."""
    table = (3 * torch.randn(WORDS, WORDS, generator=_generator)).softmax(1)
    columns = [torch.randint(WORDS, (rows,), generator=_generator)]
    for _ in range(LENGTH + 1):
        columns.append(torch.multinomial(table[columns[-1]], 1, generator=_generator)[:, 0])
    return torch.stack(columns, 1)


TEXT = _text(ROWS + 96)
LABELS = torch.randint(CLASSES, (ROWS + 96,), generator=_generator)
_patterns = torch.randn(CLASSES, 1, 8, 8, generator=_generator)
_noise = torch.randn(ROWS + 96, 1, 8, 8, generator=_generator)
IMAGES = (0.3 + 0.2 * _patterns[LABELS] + 0.2 * _noise).clamp(0, 1)  # also 8 steps of 8 features


class Task(Script):
    """Trains on the first rows of its `columns`, and validates on the rest."""

    columns = ()
    epochs = 2

    def make_model(self):
        return self.Model()

    def make_loader(self):
        return DataLoader(TensorDataset(*(c[:ROWS] for c in self.columns)), BATCH, shuffle=True)

    def validation_batches(self):
        return zip(*(column[ROWS:].split(2 * BATCH) for column in self.columns), strict=True)

    @torch.no_grad()
    def validation_loss(self):
        losses = [float(self.loss(batch)) for batch in self.validation_batches()]
        return sum(losses) / len(losses)


class Mlp(nn.Module):
    def __init__(self, outputs=CLASSES):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(self.body(x))


class ConvNet(Mlp):
    def __init__(self, outputs=CLASSES):
        super().__init__(outputs)
        layers = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.AvgPool2d(4), nn.Flatten()
        self.body = nn.Sequential(*layers)


class Images(Task):
    columns, Model = (IMAGES, LABELS), Mlp
    models = (Mlp, ConvNet)


class Recurrent(nn.Module):
    """A layer from (batch, sequence, features) to the same, like the two below."""

    def __init__(self, batch_first=True, causal=True):
        super().__init__()
        width = WIDTH if causal else WIDTH // 2
        self.rnn = nn.GRU(WIDTH, width, batch_first=batch_first, bidirectional=not causal)

    def forward(self, x):
        return self.rnn(x)[0]


class Attending(nn.Module):
    def __init__(self, batch_first=True, causal=True):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.1, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.causal, self.dim = causal, int(batch_first)

    def mask(self, length):
        return nn.Transformer.generate_square_subsequent_mask(length) if self.causal else None

    def forward(self, x):
        return self.encoder(x, self.mask(x.shape[self.dim]))


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def weights(self, scores):
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(later, -1e9).softmax(-1)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + self.out(self.weights(q @ k.mT / WIDTH**0.5) @ v)


class SequenceClassifier(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.layer, self.head = nn.Linear(8, WIDTH), layer, nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.layer(self.embed(x))[:, -1])


class Sequences(Task):
    """`Model` is the layer in the middle."""

    columns, Model = (IMAGES[:, 0], LABELS), Recurrent
    models = (Recurrent, Attending)

    def make_model(self):
        return SequenceClassifier(self.Model())


class LanguageModel(nn.Module):
    def __init__(self, layer, outputs=WORDS):
        super().__init__()
        self.word, self.place = nn.Embedding(WORDS + 1, WIDTH), nn.Embedding(LENGTH + 2, WIDTH)
        self.layer, self.head = layer, nn.Linear(WIDTH, outputs)

    def forward(self, tokens):
        places = self.place(torch.arange(tokens.shape[1]))
        return self.head(self.layer(self.word(tokens) + places))


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Text(Task):
    """`Model` is the layer in the middle."""

    columns, Model = (TEXT,), Attending
    models = (Recurrent, Attending)

    def make_model(self):
        return LanguageModel(self.Model())

    def loss(self, batch):
        return token_loss(self.model(batch[0][:, :-1]), batch[0][:, 1:])


class Embeddings(Images):
    """Two noisy views of each image, with the other images as negatives."""

    epochs = 5

    def make_model(self):
        return self.Model(outputs=8)

    def views(self, x):
        return [F.normalize(self.model(x + 0.1 * torch.randn_like(x))) for _ in range(2)]

    def loss(self, batch):
        one, other = self.views(batch[0])
        return F.cross_entropy(one @ other.T / 0.2, torch.arange(len(one)))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, n_embd=WIDTH, n_layer=1, n_head=2))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes))


class HuggingFace(Task):
    columns, models = (TEXT,), (gpt2, llama)

    def loss(self, batch):
        return self.model(input_ids=batch[0], labels=batch[0]).loss
