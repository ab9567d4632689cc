"""One small task, trained under each framework through the same few settings."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import autopilot
from autopilot import journal
from autopilot._torch.private import local
from autopilot._torch.wrappers import reshard
from autopilot.integrations import lightning as for_lightning
from autopilot.integrations import transformers as for_transformers
from autopilot.journal.verify import replay
from autopilot.records import End, Note, Observation
from tests import toy
from tests.distributed.cluster import whole

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

QUIET = {"tracker": "none", "report": False}
ROWS = 8


def rows(count, seed, noise=0.0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 8, generator=generator)
    y = (x[:, 0] + x[:, 1] > 0).long()
    y = torch.where(torch.rand(count, generator=generator) < noise, 1 - y, y)
    return [{"x": a, "labels": b} for a, b in zip(x, y, strict=True)]


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.dropout = nn.Linear(8, 48), nn.Dropout(dropout)
        self.middle, self.last = nn.Linear(48, 48), nn.Linear(48, 2)

    def forward(self, x, labels):
        hidden = self.middle(self.dropout(self.first(x).relu())).relu()
        return {"loss": F.cross_entropy(self.last(hidden), labels)}


def nothing(*_):
    pass


@dataclass
class Job:
    steps: int = 12
    accumulate: int = 1
    precision: str = "fp32"
    clip: float = 0.0
    lr: float = 0.01
    sgd: bool = False
    dropout: float = 0.1
    data: list = field(default_factory=lambda: rows(20 * ROWS, 0))
    validate_every: int | None = None  # steps
    save_every: int | None = None
    resume_from: int | None = None
    after_step: Callable = nothing
    prepare: Callable = nothing
    damage: Callable | None = None  # what update 65 does to the net
    ranks: int = 1
    settings: dict = field(default_factory=dict)  # the framework's own

    def build(self):
        torch.manual_seed(0)
        net = Net(self.dropout)
        self.prepare(net)
        return net

    def optimize(self, net):
        # Two groups, so that the optimizer's order of parameters is not the model's.
        groups = [{"params": [p for p in net.parameters() if p.ndim == n]} for n in (1, 2)]
        optimizer = (torch.optim.SGD if self.sgd else torch.optim.AdamW)(groups, lr=self.lr)
        if self.damage:
            toy.damage(optimizer, lambda: self.damage(net), 65)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / 1000)


VALIDATION = rows(64, 1)


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=2.0**19)  # high enough to overflow at first


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def give_fp16(accelerator):
    """Accelerate builds no scaler on a CPU, so this does what it does on a GPU."""
    accelerator.state._mixed_precision = "fp16"
    accelerator.native_amp, accelerator.scaler = True, scaler()


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.net = job, job.build()

    def training_step(self, batch, batch_idx):
        return self.net(**batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(**batch)["loss"], sync_dist=True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (batch_idx + 1) % self.job.accumulate == 0:
            self.job.after_step(self.net, self.global_step)

    def configure_optimizers(self):
        optimizer, scheduler = self.job.optimize(self.net)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Lightning:
    Callback = for_lightning.AutopilotCallback
    batch_setting = "accumulate_grad_batches"

    def build(self, job, callbacks):
        settings = {"precision": "bf16-mixed"} if job.precision == "bf16" else {}
        if job.precision == "fp16":
            settings["plugins"] = MixedPrecision("16-mixed", "cpu", scaler())
        if job.validate_every:
            settings["val_check_interval"] = job.validate_every * job.accumulate
            settings["check_val_every_n_epoch"] = None
        if job.save_every:
            every = {"every_n_train_steps": job.save_every, "save_top_k": -1}
            callbacks = [*callbacks, ModelCheckpoint("saved", "{step}", **every)]
        if job.ranks > 1:
            settings |= {"strategy": "ddp", "devices": job.ranks}
        usual = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        self.trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=job.steps,
            accumulate_grad_batches=job.accumulate,
            gradient_clip_val=job.clip or None,
            enable_checkpointing=bool(job.save_every),
            callbacks=callbacks,
            **usual | settings | job.settings,
        )

    def train(self, job, *callbacks, module=Module):
        self.build(job, list(callbacks))
        model = module(job)
        self.net = model.net
        self.trainer.fit(
            model,
            DataLoader(job.data, ROWS),
            DataLoader(VALIDATION, 64) if job.validate_every else None,
            ckpt_path=job.resume_from and f"saved/step={job.resume_from}.ckpt",
            weights_only=True,
        )
        return self.net

    @property
    def steps(self):
        return self.trainer.global_step

    @property
    def clip(self):
        return self.trainer.gradient_clip_val


class AfterStep(transformers.TrainerCallback):
    def __init__(self, job):
        self.job = job

    def on_step_end(self, args, state, control, model, **kwargs):
        self.job.after_step(model, state.global_step)


class Transformers:
    Callback = for_transformers.AutopilotCallback
    batch_setting = "per_device_train_batch_size"

    def train(self, job, *callbacks, trainer=transformers.Trainer):
        if job.ranks == 1:
            reset_accelerate()
        arguments = transformers.TrainingArguments(
            "saved",
            use_cpu=True,
            max_steps=job.steps,
            per_device_train_batch_size=ROWS,
            per_device_eval_batch_size=32,
            gradient_accumulation_steps=job.accumulate,
            max_grad_norm=job.clip,
            bf16=job.precision == "bf16",
            eval_strategy="steps" if job.validate_every else "no",
            eval_steps=job.validate_every,
            save_strategy="steps" if job.save_every else "no",
            save_steps=job.save_every or 500,
            **{"report_to": "none", "disable_tqdm": True} | job.settings,
        )
        self.net = job.build()
        self.trainer = trainer(
            self.net,
            arguments,
            train_dataset=job.data,
            eval_dataset=VALIDATION,
            callbacks=[*callbacks, AfterStep(job)],
        )
        # Under FSDP its constructor refuses them.
        self.trainer.optimizer, self.trainer.lr_scheduler = job.optimize(self.net)
        if job.precision == "fp16":
            give_fp16(self.trainer.accelerator)
        self.trainer.train(job.resume_from and f"saved/checkpoint-{job.resume_from}")
        return self.net

    @property
    def steps(self):
        return self.trainer.state.global_step

    @property
    def clip(self):
        return self.trainer.args.max_grad_norm


class Accelerate:
    """The loop from Accelerate's own guide, with the added lines under `if pilot`."""

    class Callback:
        def __init__(self, config, run_dir=None):
            self.config, self.run_dir = config, run_dir

    def prepare(self, job):
        if job.ranks == 1:
            reset_accelerate()
        precision = "bf16" if job.precision == "bf16" else "no"
        self.accelerator = accelerator = Accelerator(
            cpu=True,
            mixed_precision=precision,
            gradient_accumulation_steps=job.accumulate,
            **job.settings,
        )
        if job.precision == "fp16":
            give_fp16(accelerator)
        self.net = net = job.build()
        loader = DataLoader(job.data, ROWS, shuffle=job.ranks > 1)
        return accelerator.prepare(net, *job.optimize(net), loader)

    def train(self, job, callback=None):
        model, optimizer, scheduler, loader = self.prepare(job)
        accelerator, net, pilot = self.accelerator, self.net, None
        if callback:
            saving = {"checkpoint": {"every_steps": job.save_every}} if job.save_every else {}
            callback.pilot = pilot = autopilot.wrap(
                model,
                optimizer,
                scheduler,
                config=callback.config | saving,
                run_dir=callback.run_dir,
                resume=bool(job.resume_from),
            )
        self.steps = pilot.steps if pilot else 0
        with pilot or contextlib.nullcontext():
            while self.steps < job.steps and not (pilot and pilot.should_stop):
                for batch in pilot.batches(loader) if pilot else loader:
                    with accelerator.accumulate(model):
                        accelerator.backward(model(**batch)["loss"])
                        if job.clip and accelerator.sync_gradients:
                            accelerator.clip_grad_norm_(model.parameters(), job.clip)
                        optimizer.step()
                        scheduler.step()
                        optimizer.zero_grad()
                    if accelerator.sync_gradients:
                        self.steps += 1
                        job.after_step(net, self.steps)
                        if job.validate_every and self.steps % job.validate_every == 0:
                            loss = validation_loss(net)
                            if pilot:
                                pilot.observe(val_loss=loss)
                        if self.steps == job.steps:
                            break
        return net


@torch.no_grad()
def validation_loss(net):
    was_training = net.training
    loss = net.eval()(**torch.utils.data.default_collate(VALIDATION))["loss"].item()
    net.train(was_training)
    return loss


def overfitting(**settings):
    usual = {"steps": 300, "validate_every": 4, "dropout": 0.0, "data": rows(32, 0, noise=0.25)}
    return Job(**usual | settings)


def ruin_at(when):
    def after_step(net, step):
        if step == when:
            local(net.first.weight).data[0, 0] = torch.nan

    return after_step


def weights(net):
    reshard(net)
    return torch.cat([whole(p).flatten() for p in net.parameters()])


def observed(pilot, kind="step"):
    records = journal.read(pilot.run_dir)
    return [r for r in records if isinstance(r, Observation) and r.kind == kind]


def series(pilot, name, kind="step"):
    return [seen.metrics[name] for seen in observed(pilot, kind)]


def warnings(pilot):
    notes = (r for r in journal.read(pilot.run_dir) if isinstance(r, Note))
    return "\n".join(note.message for note in notes if note.topic == "warning")


def ending(pilot):
    *_, last = journal.read(pilot.run_dir)
    assert isinstance(last, End)
    return last


def decided(pilot):
    return [(d.step, d.detector, d.actions) for d in pilot.decisions]


def replays(pilot):
    result = replay(journal.read(Path(pilot.run_dir)))
    return result.verified and decided(result) == decided(pilot)
