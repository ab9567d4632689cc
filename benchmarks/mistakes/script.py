"""A small, sound training script in parts. Each case of the benchmark overrides one or two."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROWS, FEATURES, CLASSES, BATCH = 480, 12, 4, 12
_generator = torch.Generator().manual_seed(0)
X = torch.randn(ROWS + 96, FEATURES, generator=_generator)
Y = (X @ torch.randn(FEATURES, CLASSES, generator=_generator)).argmax(1)
TRAIN, VALID = TensorDataset(X[:ROWS], Y[:ROWS]), TensorDataset(X[ROWS:], Y[ROWS:])

OWN_LOOPS = ("plain", "accumulating")  # the styles in which the script calls backward itself
ALL_LOOPS = (*OWN_LOOPS, "pilot.step", "lightning")
NO_TRAINER = ALL_LOOPS[:3]


class Net(nn.Module):
    def __init__(self, *middle, outputs=CLASSES):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, 32), *middle, nn.ReLU())
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(self.body(x))


class Script:
    """The parts of a training script. The functions in `loops.py` put them together."""

    detector: ClassVar[str | None] = None  # the one that should speak; None for a sound script
    styles: ClassVar[tuple[str, ...]] = ALL_LOOPS
    shows_after: ClassVar[int | str] = 0  # the updates before the mistake first shows, or "epoch"
    models: ClassVar[tuple] = ()  # where it has several styles of model, each is `Model` in turn
    ranks: ClassVar[int] = 1
    epochs = 3
    scaled = False  # it uses a GradScaler in every style, and not only when accumulating
    schedule_by = "update"
    total_steps = None
    pilot = None

    def __init__(self, model=0):
        torch.manual_seed(0)
        if self.models:
            self.Model = self.models[model]
        self.model = self.make_model()
        self.optimizer = self.make_optimizer()
        self.scheduler = self.make_scheduler()
        self.loader = self.make_loader()
        self.scaler = None
        self.setup()

    def make_model(self):
        return Net(nn.Dropout(0.1))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 3e-3)

    def make_scheduler(self):
        return None

    def make_loader(self):
        return DataLoader(TRAIN, BATCH, shuffle=True)

    def setup(self):
        """What the script does just before it calls `wrap`."""

    def begin_epoch(self, epoch):
        self.model.train()

    def batches(self):
        return self.loader

    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def zero_grad(self, set_to_none):
        self.optimizer.zero_grad(set_to_none)

    def backward(self, loss):
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def clip(self):
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)

    def step(self):
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def after_update(self):
        """Runs after each update, and before the scheduler's step."""

    def validate(self):
        self.model.eval()
        return self.validation_loss()

    @torch.no_grad()
    def validation_loss(self):
        batches = DataLoader(VALID, BATCH)
        return sum(float(self.loss(batch)) for batch in batches) / len(batches)
