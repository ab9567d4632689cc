"""Finding the runs in a file or folder, and keeping apart those that share one."""

import json
import math
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from autopilot import journal
from autopilot.records import Observation, Start
from autopilot.scan.history import Histories
from autopilot.scan.source import HistoryError
from tests.scan.kit import open_history

A, B = {1: 9, 2: 5, 3: 4}, {1: 8, 2: 6}
SAME = {
    "W&B export": "Step,a - loss,a - loss__MIN,b - loss\n1,9,0,8\n2,5,0,6\n3,4,0,\n",
    "run column": "run,step,loss\na,1,9\nb,1,8\na,2,5\nb,2,6\na,3,4\n",
    "JSON": json.dumps(
        {
            name: {"train": [{"step": step, "loss": loss} for step, loss in run.items()]}
            for name, run in (("a", A), ("b", B))
        },
        indent=1,
    ),
}


@pytest.mark.parametrize("kind", SAME)
def test_every_run_of_an_export_is_read(runs, kind):
    assert runs(SAME[kind]) == {"a": A, "b": B}


def test_a_column_choice_applies_to_every_run(runs):
    assert runs("Step,a - ce,b - ce\n1,9,8\n2,5,6\n3,4,\n", loss="ce") == {"a": A, "b": B}


def test_folds_are_runs_and_the_jobs_of_one_run_are_not(runs):
    table = "fold,step,loss\n0,1,9\n0,2,5\n0,3,4\n1,1,8\n1,2,6\n"
    assert runs(table) == {"fold 0": A, "fold 1": B}
    assert runs("run,step,loss\na,1,9\na,2,5\nb,3,4\nb,4,3\n") == {"": A | {4: 3}}


def test_a_run_that_cannot_be_read_spoils_no_other(series):
    Path("runs").mkdir()
    Path("runs/a.csv").write_text("loss\n1\n")
    Path("runs/b.csv").write_text("step,loss\n1,2\n2,oops\n")
    histories = Histories("runs")
    assert {history.name: series(history) for history in histories} == {"runs/a.csv": {1: 1}}
    assert "line 3: 'oops'" in histories.unreadable["runs/b.csv"]
    Path("runs/a.csv").write_text("")
    with pytest.raises(HistoryError, match=r"none of its 2 runs can be read; runs/a\.csv: .*empty"):
        list(Histories("runs"))


@pytest.mark.parametrize(
    "content",
    [
        "step,loss\n1,9\n2,5\n3,4\n1,8\n2,6\n",
        "step,loss\n2,6\n1,8\n3,4\n2,5\n1,9\n",
        "epoch,step,loss\n0,1,9\n0,2,5\n1,1,4\n0,1,8\n0,2,6\n",
        "loss = 0\nstep 1 loss 9\nstep 2 loss 5\nstep 3 loss 4\nstep 1 loss 8\nstep 2 loss 6\n",
    ],
)
def test_appended_runs_are_kept_apart(runs, content):
    assert runs(content) == {"attempt 1": A, "attempt 2": B}


def test_a_restart_after_a_nan_does_not_hide_it(runs):
    first, second = runs("step,loss\n1,9\n2,nan\n3,nan\n1,9\n2,5\n3,4\n").values()
    assert math.isnan(first[2]) and second == A


def test_a_run_that_restarts_from_better_weights_is_no_spike(runs):
    losses = [1 / epoch for epoch in range(1, 40)]
    rows = [*enumerate(losses), (0, 0.4), (1, 0.3)]
    found = runs("epoch,loss\n" + "".join(f"{epoch},{loss}\n" for epoch, loss in rows))
    assert found["attempt 2"] == {0: 0.4, 1: 0.3}


def test_a_validation_before_the_first_loss_goes_with_its_attempt(runs):
    log = "step 0 val loss {}\nstep 1 loss 9\nstep 2 loss 5\nstep 3 loss 4\n"
    assert runs(log.format(7) + log.format(8), "val_loss") == {
        "attempt 1": {0: 7},
        "attempt 2": {0: 8},
    }


def test_a_batch_index_that_wraps_is_one_run(series):
    noise = random.Random(0)
    losses = [0.5 + 3 * 0.97**step + noise.gauss(0, 0.05) for step in range(600)]
    rows = "".join(f"{step % 50},{loss}\n" for step, loss in enumerate(losses))
    assert series("step,loss\n" + rows) == dict(enumerate(losses))


def test_one_stray_row_is_no_restart(series):
    assert series("step,loss\n1,9\n2,5\n1,9\n3,4\n") == A


def download(name, *rows):
    lines = [f"{1000 + n},{step},{value}" for n, (step, value) in enumerate(rows)]
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(["Wall time,Step,Value", *lines, ""]))
    return name


def test_a_tensorboard_download_is_named_by_its_file_and_split_by_time(runs):
    file = download("run-.-tag-Loss_train (1).csv", (4, 9), (11, 5), (30, 4), (7, 8), (12, 6))
    assert runs(file) == {"attempt 1": {4: 9, 11: 5, 30: 4}, "attempt 2": {7: 8, 12: 6}}
    assert runs(download("run-validation-tag-epoch_loss.csv", (1, 2)), "val_loss") == {"": {1: 2}}
    assert runs(download("run-a-tag-ce.csv", (1, 2)), loss="Value") == {"": {1: 2}}
    assert runs(download("run-a-tag-loss.csv", (1, ""), (2, 3))) == {"": {2: 3}}
    assert "does not say what 'Value' is" in open_history(download("a.csv", (1, 2))).notes[0]
    with pytest.raises(HistoryError, match=r"no loss .* 'accuracy'"):
        open_history(download("run-a-tag-accuracy.csv", (1, 2)))


def test_a_folder_of_downloads_is_joined_by_run(runs):
    download("logs/run-a_train-tag-loss.csv", *A.items())
    download("logs/run-a_val-tag-loss.csv", (3, 7))
    download("logs/run-b-tag-loss.csv", *B.items())
    assert runs("logs") == {"logs/a": A, "logs/b": B}
    assert runs("logs", "val_loss")["logs/a"] == {3: 7}


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    """Migrating a new database takes seconds; copying one does not."""
    import mlflow

    file = tmp_path_factory.mktemp("empty") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{file}").get_experiment("0")
    return file


@pytest.mark.parametrize("store", ["mlruns", "mlflow.db"])
def test_every_run_of_an_mlflow_store(runs, monkeypatch, empty_database, store):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    path = Path(store).absolute()
    if path.suffix:
        shutil.copyfile(empty_database, path)
    client = mlflow.MlflowClient(f"sqlite:///{path}" if path.suffix else path.as_uri())
    ids = {}
    for name, losses in (("a", A), ("b", {1: math.inf, 2: math.nan}), ("deleted", B)):
        ids[name] = run = client.create_run("0", run_name=name).info.run_id
        for step, loss in losses.items():
            client.log_metric(run, "train/loss", loss, step=step)
    client.delete_run(ids["deleted"])
    Path("mlruns").mkdir(exist_ok=True)  # beside a database, it holds only artifacts
    for source in (store, "mlruns", "."):
        found = runs(source)
        assert found.pop(f"a ({ids['a'][:8]})") == A
        assert repr(list(found.values())) == "[{1: inf, 2: nan}]"


def test_an_mlruns_folder_without_metrics_says_where_to_look():
    Path("mlruns/1/abc/artifacts").mkdir(parents=True)
    with pytest.raises(HistoryError, match=r"MLflow folder holds no run.*mlflow:RUN_ID"):
        open_history("mlruns")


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


def test_an_mlflow_run(monkeypatch, tmp_path, empty_database):
    import mlflow

    shutil.copyfile(empty_database, "mlflow.db")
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
        "import sys; from autopilot.scan.history import Histories;"
        "[list(run.rows()) for run in Histories('log.csv')]; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "pandas", "tensorflow", "tensorboard", "mlflow", "wandb"} & set(loaded)
