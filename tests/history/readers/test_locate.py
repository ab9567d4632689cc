"""Folders, and files that the real trainers write."""

import subprocess
import sys
from pathlib import Path

import pytest

from autopilot import journal
from autopilot.core.records import Observation, Start
from autopilot.history.readers import HistoryError, open_history


def test_lightning_csv_and_events_give_the_losses_of_the_run(series):
    import lightning
    import torch
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    losses = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.log("train_loss", loss, on_step=True, on_epoch=True)
            losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.layer(batch).square().mean(), on_step=True, on_epoch=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        log_every_n_steps=1,
        logger=[CSVLogger("csv"), TensorBoardLogger("events")],
        callbacks=[lightning.pytorch.callbacks.LearningRateMonitor("step")],
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Model(), *(torch.utils.data.DataLoader(torch.ones(rows, 2)) for rows in (3, 8)))

    for folder in ("csv", "events"):
        history = open_history(folder)
        assert history.columns == {
            "step": "step",
            "loss": "train_loss_step",
            "val_loss": "val_loss_epoch",
            "lr": "lr-AdamW",
        }
        assert series(history) == dict(enumerate(losses))
        assert list(series(history, "val_loss")) == [2, 5]
        assert [step for step, _ in history.rows()] == list(range(6))


def test_a_trainer_folder_gives_its_newest_checkpoint(series):
    from transformers import TrainerState

    for last in (9, 10):
        Path(f"out/checkpoint-{last}").mkdir(parents=True)
        log = [{"step": last, "loss": 2.0}, {"step": last, "eval_loss": 3.0}]
        TrainerState(log_history=log).save_to_json(f"out/checkpoint-{last}/trainer_state.json")
    assert list(open_history("out").rows()) == [(10, {"loss": 2, "val_loss": 3})]


def test_an_mlflow_run(monkeypatch, tmp_path):
    import mlflow

    # A URI that was set in this process would come before the variable.
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    client = mlflow.MlflowClient()
    run = client.create_run("0").info.run_id
    for name, value, step in [("train_loss", 3, 10), ("train_loss", 2, 20), ("eval_loss", 4, 20)]:
        client.log_metric(run, name, value, step=step)
    client.log_metric(run, "autopilot/step_time", 0.5, step=10)
    assert list(open_history(f"mlflow:{run}").rows()) == [
        (10, {"loss": 3, "step_time": 0.5}),
        (20, {"loss": 2, "val_loss": 4}),
    ]


def test_a_run_folder():
    Path("run").mkdir()
    writer = journal.Writer(Path("run", journal.FILE_NAME), pytest.fail)
    writer.write(Start(journal.FORMAT, "0", "id", 0, 0.0, {}, {}))
    writer.write(Observation("step", 1, 0.0, {"loss": 2.0, "lr": 0.1}))
    writer.write(Observation("eval", 1, 0.0, {"val_loss": 3.0}))
    writer.write(Observation("oom", 2, 0.0, {"host_memory": 1e9}))
    writer.close()
    for source in ("run", f"run/{journal.FILE_NAME}"):
        assert list(open_history(source).rows()) == [(1, {"loss": 2, "lr": 0.1, "val_loss": 3})]


def test_sources_that_hold_no_history():
    Path("runs").mkdir()
    with pytest.raises(HistoryError, match="no such file or folder"):
        open_history("missing.csv")
    with pytest.raises(HistoryError, match="this folder holds no"):
        open_history("runs")


def test_a_plain_file_loads_no_heavy_library():
    Path("log.csv").write_text("step,loss\n1,2\n")
    script = (
        "import sys; from autopilot.history.readers import open_history;"
        "list(open_history('log.csv').rows()); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "pandas", "tensorflow", "tensorboard", "mlflow", "wandb"} & set(loaded)
