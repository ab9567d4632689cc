"""The Lightning and Hugging Face scripts behind the stored samples. See `jobs.py`."""

import lightning
import torch
import torch.nn.functional as F
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from autopilot.integrations.lightning import AutopilotCallback as LightningCallback
from autopilot.integrations.transformers import AutopilotCallback as TrainerCallback
from tests.compat import jobs

CONFIG = jobs.QUIET | jobs.CUT_FOR_GOOD
SAVED_AT = 40
STORED = 43  # the journal goes on for a few steps after the trainer's checkpoint
_ruin = jobs.nan_weight(30)


def _rows():
    """One batch an epoch, so that no resume depends on a loader's position."""
    return [{"x": x, "labels": y} for x, y in zip(*jobs.batch(0), strict=True)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = jobs.network()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels)}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, batch_idx):
        return self.net(**batch)

    def on_train_epoch_end(self):
        _ruin(self.global_step, self.net.layers, None, None, None)
        if self.global_step == SAVED_AT:
            self.trainer.save_checkpoint("saved.ckpt")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), jobs.RATE)


def run_lightning(until, resume=True):
    callback, module = LightningCallback(CONFIG, "run"), Module()
    lightning.Trainer(
        accelerator="cpu",
        max_steps=until,
        gradient_clip_val=1.0,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(
        module,
        DataLoader(_rows(), 32),
        ckpt_path="saved.ckpt" if resume else None,
        weights_only=True,
    )
    return jobs.seen_by_user(callback.pilot, module)


class _RuinAndSave(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        _ruin(state.global_step, model.layers, None, None, None)
        control.should_save = state.global_step == SAVED_AT


def run_transformers(until, resume=True):
    callback, net = TrainerCallback(CONFIG, "run"), Net()
    arguments = transformers.TrainingArguments(
        "saved",
        use_cpu=True,
        max_steps=until,
        per_device_train_batch_size=32,
        learning_rate=jobs.RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        net, arguments, train_dataset=_rows(), callbacks=[callback, _RuinAndSave()]
    )
    try:
        trainer.train(f"saved/checkpoint-{SAVED_AT}" if resume else None)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    return jobs.seen_by_user(callback.pilot, net)


TRAINERS = {"lightning": run_lightning, "transformers": run_transformers}
