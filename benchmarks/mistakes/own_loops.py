"""Sound scripts whose order of calls resembles a mistake, and so need a loop of their own."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.mistakes.script import BATCH, FEATURES, Net, Script


class GanDiscriminator(Script):
    """The generator's pass leaves gradients in the discriminator, which are cleared later."""

    styles, watched = ("own",), "discriminator"

    def make_model(self):
        generator = Net(nn.BatchNorm1d(32), outputs=FEATURES)
        return nn.ModuleDict({"generator": generator, "discriminator": Net(outputs=1)})

    def make_optimizer(self):
        self.optimizers = {n: torch.optim.Adam(m.parameters()) for n, m in self.model.items()}
        return self.optimizers[self.watched]

    def run(self):
        generator, discriminator = self.model.values()
        for step, (real, _) in enumerate([*self.loader] * 2):
            fake = generator(torch.randn(BATCH, FEATURES))
            discriminator.zero_grad(set_to_none=False)
            F.softplus(-discriminator(real)).mean().backward()
            F.softplus(discriminator(fake.detach())).mean().backward()
            self.optimizers["discriminator"].step()
            generator.zero_grad()
            F.softplus(-discriminator(fake)).mean().backward()
            self.optimizers["generator"].step()
            if step % 25 == 24:
                with torch.no_grad():
                    self.samples = generator(torch.zeros(BATCH, FEATURES))


class GanGenerator(GanDiscriminator):
    watched = "generator"


class SharpnessAware(Script):
    styles = ("own",)

    def run(self):
        for batch in self.loader:
            self.loss(batch).backward()
            nudges = [0.01 * p.grad for p in self.model.parameters()]
            self.shift(nudges, 1)
            self.optimizer.zero_grad(set_to_none=False)
            self.loss(batch).backward()
            self.shift(nudges, -1)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)

    def shift(self, nudges, sign):
        for parameter, nudge in zip(self.model.parameters(), nudges, strict=True):
            parameter.data.add_(nudge, alpha=sign)


class AdversarialTraining(Script):
    """The attack runs in evaluation mode, and its backward pass fills the gradients."""

    styles = ("own",)

    def run(self):
        for x, y in self.loader:
            self.model.eval()
            self.loss((x.requires_grad_(), y)).backward()
            self.model.train().zero_grad()
            self.loss((x.detach() + 0.05 * x.grad.sign(), y)).backward()
            self.optimizer.step()


class GradientsAssigned(Script):
    styles = ("own",)

    def run(self):
        parameters = list(self.model.parameters())
        for batch in self.loader:
            found = torch.autograd.grad(self.loss(batch), parameters)
            for parameter, gradient in zip(parameters, found, strict=True):
                parameter.grad = gradient
            self.optimizer.step()


class MasterWeights(Script):
    """The optimizer has float32 copies of a bfloat16 head, whose gradients are overwritten."""

    styles = ("own",)

    def make_optimizer(self):
        self.master = copy.deepcopy(self.model.head)
        self.model.head.bfloat16()
        return torch.optim.AdamW([*self.model.body.parameters(), *self.master.parameters()], 1e-5)

    def run(self):
        pairs = list(zip(self.master.parameters(), self.model.head.parameters(), strict=True))
        for master, _ in pairs:
            master.grad = torch.zeros_like(master)
        for batch in self.loader:
            self.model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = self.loss(batch)
            loss.backward()
            for master, half in pairs:
                master.grad.copy_(half.grad)
            self.optimizer.step()
            for master, half in pairs:
                half.data.copy_(master)


class GrowingAccumulation(Script):
    styles = ("own",)

    def make_model(self):
        return Net(nn.BatchNorm1d(32))

    def run(self):
        for count in (1, 8):
            for index, batch in enumerate(self.loader, 1):
                self.loss(batch).backward()
                if index % count == 0:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
            self.pilot.observe(val_loss=self.validate())
            self.model.train()


class DisabledScaler(Script):
    styles = ("own",)

    def setup(self):
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)

    def run(self):
        for batch in self.loader:
            self.zero_grad(True)
            self.backward(self.loss(batch))
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
