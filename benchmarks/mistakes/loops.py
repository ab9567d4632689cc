"""Four styles of training loop, each of which runs a `Script` and sets its `pilot`."""

import logging

import torch

import autopilot

CONFIG = {"tracker": "none", "progress": "off", "report": False}


def wrap(script, run_dir):
    script.pilot = autopilot.wrap(
        script.model,
        script.optimizer,
        script.scheduler,
        scaler=script.scaler,
        config=CONFIG,
        run_dir=run_dir,
        total_steps=script.total_steps,
    )
    return script.pilot


def step_schedule(script, moment):
    if script.scheduler is not None and script.schedule_by == moment:
        script.scheduler.step()


def plain(script, run_dir):
    """The loop of the PyTorch tutorials, with `wrap` alone."""
    script.scaler = torch.amp.GradScaler("cpu") if script.scaled else None
    with wrap(script, run_dir):
        for epoch in range(script.epochs):
            script.begin_epoch(epoch)
            for batch in script.batches():
                script.zero_grad(set_to_none=True)
                script.backward(script.loss(batch))
                if script.scaled:
                    script.clip()
                script.step()
                script.after_update()
                step_schedule(script, "update")
            step_schedule(script, "epoch")
            script.validate()


def accumulating(script, run_dir):
    """Two batches an update, a GradScaler, its own clip, zeroing in place last, and `observe`."""
    full_precision = all(p.dtype == torch.float32 for p in script.model.parameters())
    script.scaler = torch.amp.GradScaler("cpu") if full_precision else None
    with wrap(script, run_dir) as pilot:
        for epoch in range(script.epochs):
            script.begin_epoch(epoch)
            for index, batch in enumerate(pilot.batches(script.batches())):
                loss = script.loss(batch)
                pilot.observe(loss=loss)
                script.backward(loss / 2)
                if index % 2:
                    script.clip()
                    script.step()
                    script.zero_grad(set_to_none=False)
                    script.after_update()
                    step_schedule(script, "update")
            step_schedule(script, "epoch")
            pilot.observe(val_loss=script.validate())


def managed(script, run_dir):
    """`pilot.batches` and `pilot.step`."""
    with wrap(script, run_dir) as pilot:
        for epoch in range(script.epochs):
            script.begin_epoch(epoch)
            for batch in pilot.batches(script.batches()):
                pilot.step(script.loss, batch)
                script.after_update()
                step_schedule(script, "update")
            step_schedule(script, "epoch")
            pilot.observe(val_loss=script.validate())


def lightning(script, run_dir):
    """A LightningModule around the script's model, with the callback."""
    import lightning.pytorch as pl

    from autopilot.integrations.lightning import AutopilotCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = script.model

        def training_step(self, batch):
            return script.loss(batch)

        def on_train_batch_end(self, *_):
            script.after_update()

        def on_train_epoch_start(self):
            script.begin_epoch(self.current_epoch)

        def configure_optimizers(self):
            if script.scheduler is None:
                return script.optimizer
            interval = "step" if script.schedule_by == "update" else "epoch"
            schedule = {"scheduler": script.scheduler, "interval": interval}
            return {"optimizer": script.optimizer, "lr_scheduler": schedule}

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    callback = AutopilotCallback(CONFIG, run_dir)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(
        max_epochs=script.epochs, callbacks=[callback], enable_model_summary=False, **quiet
    )
    try:
        trainer.fit(Module(), script.batches())
    finally:
        script.pilot = callback.pilot


def own(script, run_dir):
    """For a script that is a loop of its own."""
    with wrap(script, run_dir):
        script.run()


LOOPS = {
    "plain": plain,
    "accumulating": accumulating,
    "pilot.step": managed,
    "lightning": lightning,
    "own": own,
}
