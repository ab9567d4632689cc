"""Scripts with one mistake each, in the model, the optimizer, the loss or the order of calls."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from benchmarks.mistakes.script import CLASSES, NO_TRAINER, OWN_LOOPS, Net, Script


class NoZeroGrad(Script):
    detector, styles = "stale_gradients", OWN_LOOPS

    def zero_grad(self, set_to_none):
        pass


class ZeroGradOnceAnEpoch(NoZeroGrad):
    def begin_epoch(self, epoch):
        self.model.train().zero_grad()


class ZeroGradOfOnePart(NoZeroGrad):
    def zero_grad(self, set_to_none):
        self.model.head.zero_grad(set_to_none)


class HeadReplacedLate(Script):
    detector = "untrained_parameters"

    def setup(self):
        self.model.head = nn.Linear(32, CLASSES)


class HeadLeftOut(Script):
    detector = "untrained_parameters"

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.body.parameters(), 3e-3)


class UnfrozenOutsideOptimizer(Script):
    detector, shows_after = "untrained_parameters", "epoch"

    def make_optimizer(self):
        self.model.body.requires_grad_(False)
        return torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 3e-3)

    def begin_epoch(self, epoch):
        self.model.train().body.requires_grad_(epoch > 0)


class DetachedBranch(Script):
    detector = "untrained_parameters"

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.branch = nn.Linear(32, 32)

        def forward(self, x):
            hidden = self.body(x)
            return self.head(hidden + self.branch(hidden).detach().tanh())

    def make_model(self):
        return self.Model()


class EncoderBehindData(DetachedBranch):
    class Model(Net):
        def forward(self, x):
            return self.head(self.body(x).data)


class LayersInPlainList(DetachedBranch):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.blocks = [nn.Linear(32, 32) for _ in range(2)]

        def forward(self, x):
            hidden = self.body(x)
            for block in self.blocks:
                hidden = hidden + block(hidden).relu()
            return self.head(hidden)


class LeftInEval(Script):
    detector, styles, shows_after = "wrong_mode", NO_TRAINER, "epoch"

    def begin_epoch(self, epoch):
        pass


class BatchNormValidatedInTrainMode(Script):
    detector, styles, shows_after = "wrong_mode", NO_TRAINER, "epoch"

    def make_model(self):
        return Net(nn.BatchNorm1d(32))

    def validate(self):
        return self.validation_loss()


class DropoutValidatedInTrainMode(BatchNormValidatedInTrainMode):
    make_model = Script.make_model


class FrozenBatchNormThawed(Script):
    detector, styles, shows_after = "wrong_mode", NO_TRAINER, "epoch"

    def make_model(self):
        model = Net(nn.BatchNorm1d(32))
        model.body.requires_grad_(False).eval()
        return model

    def begin_epoch(self, epoch):
        if epoch:
            self.model.train()


class ZeroGradBeforeStep(Script):
    detector, styles = "lost_updates", OWN_LOOPS

    def step(self):
        self.optimizer.zero_grad(set_to_none=self.scaler is None)
        super().step()


class Bfloat16NormsStuck(Script):
    detector, rate, dtype = "lost_updates", 2e-4, torch.bfloat16

    def make_model(self):
        return Net(nn.LayerNorm(32)).to(self.dtype)

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), self.rate)

    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0].to(self.dtype)).float(), batch[1])


class Bfloat16AllStuck(Bfloat16NormsStuck):
    def make_model(self):
        return Net().to(self.dtype)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 1e-4)


class AdamEpsInFloat16(Bfloat16NormsStuck):
    detector, rate, dtype = "scaler_misuse", 3e-3, torch.float16


class ClipBeforeUnscale(Script):
    detector, styles, scaled = "scaler_misuse", OWN_LOOPS, True

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)


class StepPastTheScaler(ClipBeforeUnscale):
    def clip(self):
        pass

    def step(self):
        self.optimizer.step()


class EpochStepsByBatch(Script):
    detector, shows_after = "schedule_misuse", 5

    def make_scheduler(self):
        return lr_scheduler.StepLR(self.optimizer, 5, 0.1)


class EpochCosineByBatch(Script):
    detector, shows_after = "schedule_misuse", 10

    def make_scheduler(self):
        return lr_scheduler.CosineAnnealingLR(self.optimizer, 10)


class DecayShorterThanRun(Script):
    detector, shows_after = "schedule_misuse", 25

    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, lambda step: max(0, 1 - step / 25))


class WarmupNeverStepped(Script):
    detector, schedule_by = "schedule_misuse", "never"

    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, lambda step: min(1, step / 10))


class OneCycleNeverStepped(WarmupNeverStepped):
    total_steps = 120

    def make_scheduler(self):
        return lr_scheduler.OneCycleLR(self.optimizer, 1e-2, total_steps=120)


class StepsNeverStepped(WarmupNeverStepped):
    styles, shows_after, epochs = NO_TRAINER, "epoch", 7

    def make_scheduler(self):
        return lr_scheduler.StepLR(self.optimizer, 1, 0.5)


class SchedulerNotResumed(Script):
    detector, loads_scheduler = "schedule_misuse", False

    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, lambda step: (1 + step) ** -0.5)

    def setup(self):
        for batch in self.loader:
            self.loss(batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        saved = self.optimizer.state_dict(), self.scheduler.state_dict()
        self.optimizer = self.make_optimizer()
        self.scheduler = self.make_scheduler()
        self.optimizer.load_state_dict(saved[0])
        if self.loads_scheduler:
            self.scheduler.load_state_dict(saved[1])


class SoftmaxBeforeCrossEntropy(Script):
    detector = "loss_misuse"

    def make_model(self):
        return nn.Sequential(Net(), nn.Softmax(dim=1))


class SoftmaxBeforeNll(SoftmaxBeforeCrossEntropy):
    def loss(self, batch):
        return F.nll_loss(self.model(batch[0]), batch[1])


class BroadcastMse(Script):
    detector = "loss_misuse"

    def make_model(self):
        return Net(outputs=1)

    def loss(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1].float())


class BroadcastByHand(BroadcastMse):
    def loss(self, batch):
        return (batch[1][:, None] - self.model(batch[0]).squeeze(1)).abs().mean()


class SigmoidBeforeLogitLoss(BroadcastMse):
    def loss(self, batch):
        output = self.model(batch[0]).sigmoid().squeeze(1)
        return F.binary_cross_entropy_with_logits(output, (batch[1] > 1).float())


class LossSummedWithItsGraph(Script):
    detector, total = "loss_misuse", 0

    def loss(self, batch):
        loss = super().loss(batch)
        self.total += loss
        return loss
