"""Sound scripts whose model, optimizer, schedule or loss resembles a mistake."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from benchmarks.mistakes import mistakes
from benchmarks.mistakes.script import CLASSES, FEATURES, NO_TRAINER, OWN_LOOPS, Net, Script


class Sound(Script):
    pass


class WithModel(Script):
    """A base for the cases that differ only in their `Model`."""

    def make_model(self):
        return self.Model()


class UnusedPooler(WithModel):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.pooler, self.never_called = nn.Linear(32, 32), nn.Linear(4, 4)

        def forward(self, x):
            hidden = self.body(x)
            self.logged = self.pooler(hidden).detach().norm()
            return self.head(hidden)


class IdleExperts(WithModel):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))

        def forward(self, x):
            hidden = self.body(x)
            return self.head(hidden + self.experts[int(hidden.detach().argmax()) % 2](hidden))


class AdapterFromZero(WithModel):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.requires_grad_(False)
            self.down, self.up = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            hidden = self.body(x)
            return self.head(hidden + self.up(self.down(hidden)))


class AttentionAndGates(WithModel):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(32, CLASSES)

        def forward(self, x):
            hidden = self.body(x)
            mixed = (hidden @ hidden.T).softmax(1) @ hidden
            return self.head(hidden + mixed) * self.gate(hidden).sigmoid()


class DoubleLogSoftmax(Script):
    def make_model(self):
        return nn.Sequential(Net(), nn.LogSoftmax(dim=1))


class ReentrantCheckpointing(WithModel):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(0.1))

        def forward(self, x):
            return self.head(checkpoint(self.block, self.body(x), use_reentrant=True))


class MomentumTeacher(WithModel):
    """The teacher is in the model and the optimizer, in training mode, and merely detached."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = Net(nn.BatchNorm1d(32), nn.Dropout(0.1))
            self.student = copy.deepcopy(self.teacher)

        def forward(self, x):
            return self.student(x) + 0.1 * self.teacher(x).detach()

    def after_update(self):
        pairs = zip(self.model.teacher.parameters(), self.model.student.parameters(), strict=True)
        for teacher, student in pairs:
            teacher.data.lerp_(student.data, 0.05)


class SelfDistillation(Script):
    def make_model(self):
        return Net(nn.BatchNorm1d(32), nn.Dropout(0.1))

    def loss(self, batch):
        with torch.no_grad():
            target = self.model(batch[0] + 0.1).softmax(1)
        return super().loss(batch) + 0.1 * F.cross_entropy(self.model(batch[0]), target)


class LinearProbe(Script):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.head.parameters(), 3e-3)


class StagedUnfreezing(mistakes.UnfrozenOutsideOptimizer):
    detector = None

    def begin_epoch(self, epoch):
        super().begin_epoch(epoch)
        if epoch == 1:
            self.optimizer.add_param_group({"params": self.model.body.parameters()})


class RareSecondOptimizer(mistakes.HeadLeftOut):
    detector = None

    def setup(self):
        self.second = torch.optim.Adam(self.model.head.parameters())

    def begin_epoch(self, epoch):
        self.model.train()
        self.second.step()
        self.second.zero_grad()


class HeadTrainedByHand(mistakes.HeadLeftOut):
    detector, styles = None, ("plain", "pilot.step")

    def after_update(self):
        for parameter in self.model.head.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.01)
            parameter.grad = None


class ZeroedThroughData(Script):
    styles = OWN_LOOPS

    def zero_grad(self, set_to_none):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()


class FrozenBatchNorm(mistakes.FrozenBatchNormThawed):
    detector = None

    def begin_epoch(self, epoch):
        self.model.train().body.eval()


class BatchNormFrozenLater(Script):
    def make_model(self):
        return Net(nn.BatchNorm1d(32))

    def begin_epoch(self, epoch):
        self.model.train().body[1].train(epoch < 1)


class UpdateBn(BatchNormFrozenLater):
    styles, begin_epoch = NO_TRAINER, Script.begin_epoch

    def validate(self):
        torch.optim.swa_utils.update_bn(self.loader, self.model)
        return super().validate()


class AlwaysInEval(Script):
    def begin_epoch(self, epoch):
        self.model.eval()


class MonteCarloDropout(Script):
    styles = NO_TRAINER

    @torch.no_grad()
    def validate(self):
        x, y = self.loader.dataset[:64]
        return float(F.cross_entropy(sum(self.model(x) for _ in range(8)) / 8, y))


class Bfloat16AtHighRate(mistakes.Bfloat16NormsStuck):
    detector, rate = None, 1e-2


class Bfloat16Warmup(Bfloat16AtHighRate):
    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, lambda step: min(1, step / 200))


class Bfloat16WarmupByHand(Bfloat16AtHighRate):
    styles, updates = NO_TRAINER, 0

    def begin_epoch(self, epoch):
        self.after_update()

    def after_update(self):
        self.updates += 1
        self.optimizer.param_groups[0]["lr"] = self.rate * min(1, self.updates / 400)


class Bfloat16GroupAtRateZero(Bfloat16AtHighRate):
    def make_optimizer(self):
        groups = [{"params": self.model.body.parameters(), "lr": 0.0}]
        return torch.optim.AdamW([*groups, {"params": self.model.head.parameters()}], self.rate)


class UnseenEmbeddingRows(Bfloat16AtHighRate):
    def make_model(self):
        layers = nn.Embedding(99, 4), nn.Flatten(), nn.Linear(4 * FEATURES, CLASSES)
        return nn.Sequential(*layers).to(self.dtype)

    def loss(self, batch):
        return F.cross_entropy(self.model((batch[0] > 0) + 97).float(), batch[1])


class StochasticRounding(mistakes.Bfloat16NormsStuck):
    detector = None

    class Optimizer(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                if p.grad is not None:
                    bits = (p.float() - 1e-3 * p.grad).view(torch.int32)
                    p.copy_(((bits + torch.randint_like(bits, 65536)) & -65536).view(torch.float32))

    def make_optimizer(self):
        return self.Optimizer(self.model.parameters(), 1e-3)


class Float16WithLargeEps(mistakes.AdamEpsInFloat16):
    detector = None

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), self.rate, eps=1e-4)


class ClipTimesTheScale(mistakes.ClipBeforeUnscale):
    detector = None

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), self.scaler.get_scale())


class FusedOptimizer(Script):
    styles, scaled = OWN_LOOPS, True

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 3e-3, fused=True)

    def clip(self):
        pass


class UnscaledByHand(mistakes.StepPastTheScaler):
    detector = None

    def clip(self):
        for parameter in self.model.parameters():
            parameter.grad.data.div_(self.scaler.get_scale())


class ScalerSkips(Script):
    styles, scaled = OWN_LOOPS, True

    def loss(self, batch):
        with torch.autocast("cpu", torch.float16):
            return 30 * super().loss(batch)


class EpochSchedule(Script):
    schedule_by = "epoch"

    def make_scheduler(self):
        return lr_scheduler.OneCycleLR(self.optimizer, 1e-2, total_steps=self.epochs + 1)


class PlateauSchedule(Script):
    styles, schedule_by, epochs = NO_TRAINER, "validation", 9

    def make_scheduler(self):
        return lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=0, threshold=0.9, eps=0)

    def validate(self):
        self.scheduler.step(loss := super().validate())
        return loss


class WarmRestarts(Script):
    def make_scheduler(self):
        return lr_scheduler.CosineAnnealingWarmRestarts(self.optimizer, 16)


class WarmupAndDecayToZero(Script):
    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, lambda s: min(s / 20, (1 - s / 120) ** 3))


class SteppedOnceForEachProcess(Script):
    """Accelerate steps a scheduler as many times an update as there are processes."""

    def make_scheduler(self):
        return lr_scheduler.CosineAnnealingLR(self.optimizer, 2 * 120)

    def after_update(self):
        self.scheduler.step()


class CosineAfterWarmupByHand(Script):
    schedule_by, total_steps, updates = "hand", 120, 0
    styles = NO_TRAINER

    def make_scheduler(self):
        return lr_scheduler.CosineAnnealingLR(self.optimizer, 100)

    def after_update(self):
        self.updates += 1
        if self.updates <= 20:
            self.optimizer.param_groups[0]["lr"] = 3e-3 * self.updates / 20
        else:
            self.scheduler.step()


class SchedulerResumed(mistakes.SchedulerNotResumed):
    detector, loads_scheduler = None, True


class PairwiseLoss(mistakes.BroadcastMse):
    detector = None

    def loss(self, batch):
        scores, ranks = self.model(batch[0]), batch[1][:, None].float()
        return ((scores - scores.T) - (ranks - ranks.T)).square().mean()


class ScalarTarget(PairwiseLoss):
    def loss(self, batch):
        return (self.model(batch[0]) - 1).square().mean()


class CentreOfASquareBatch(Script):
    """The batch has as many rows as features, so a learned centre broadcasts to a square."""

    def make_model(self):
        model = super().make_model()
        model.centre = nn.Parameter(torch.zeros(FEATURES))
        return model

    def loss(self, batch):
        return super().loss(batch) + (batch[0] - self.model.centre).square().mean()


class OccasionalPenaltyPass(BatchNormFrozenLater):
    """As in lazy regularisation. The extra pass falls on the update after each validation too."""

    begin_epoch, passes = Script.begin_epoch, 0

    def loss(self, batch):
        self.passes += self.model.training
        extra = self.model(batch[0]).square().mean() if self.passes % 20 == 1 else 0
        return super().loss(batch) + 0.01 * extra


class LossesKeptForOneLog(Script):
    recent = ()

    def loss(self, batch):
        self.recent = [*self.recent[-9:], loss := super().loss(batch)]
        return loss
