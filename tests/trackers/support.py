"""Writes journals as a pilot would, and reads trackers back."""

import contextlib
import json
import sqlite3
import struct
import tempfile
import time
import uuid
from functools import cache
from pathlib import Path

from autopilot import journal, trackers
from autopilot.config.trackers import Trackers
from autopilot.records import Decision, End, Observation, Start
from autopilot.trackers import mlflow_store
from tests.journal.editing import engine_state

EPOCH = 1_800_000_000.0
PATIENCE = 300  # seconds; only a failing test waits that long


class Run:
    def __init__(self, folder="run", tracker="none", resume_at=None, decisions=0, **keywords):
        self.dir = Path(folder).absolute()
        self.dir.mkdir(exist_ok=True)
        self.journal = self.dir / journal.FILE_NAME
        self.warnings = []
        self.step = resume_at or 0
        self.decisions = decisions
        run_id = uuid.uuid4().hex if resume_at is None else next(journal.read(self.dir)).run_id
        settings = Trackers.model_validate(tracker)
        self.writer = journal.Writer(self.journal, self.warnings.append)
        config = {"tracker": settings.model_dump(), "report": True}
        engine = engine_state(decisions) if resume_at else None
        setup = {"model": "Linear"}
        self.writer.write(Start(1, "0.1.0", run_id, self.step, EPOCH, config, setup, engine))
        self.publisher = trackers.Publisher(
            settings, Path(folder), self.warnings.append, flush=self.writer.flush, **keywords
        )

    def train(self, steps, **metrics):
        for _ in range(steps):
            self.step += 1
            values = {"loss": 1 / self.step, "lr": 0.1, **metrics}
            self.writer.write(Observation("step", self.step, EPOCH + self.step / 1000, values))
        return self

    def validate(self, **metrics):
        self.writer.write(Observation("eval", self.step, EPOCH + self.step / 1000, metrics))
        return self

    def decide(self, detector="nan", message="The loss is NaN.", actions=("skip_step",), **fields):
        self.decisions += 1
        fields = {"changes": ["skipped the update"], "time": EPOCH + self.step / 1000, **fields}
        self.writer.write(
            Decision(self.decisions, self.step, detector, list(actions), message, **fields)
        )
        return self

    def end(self, status="finished", deadline=PATIENCE):
        """Without a status, the journal ends as a killed run's does."""
        if status:
            self.writer.write(End(self.step, EPOCH + self.step / 1000, status))
        self.writer.close()
        self.publisher.close(deadline)
        return self

    @property
    def cursor(self):
        return json.loads((self.dir / "trackers.json").read_text())["places"][-1]

    @property
    def id(self):
        return self.cursor["run_id"]


def new_store(file):
    """The URI of an empty MLflow store. Migrating a database takes seconds; a copy does not."""
    file = Path(file).absolute()
    file.write_bytes(_empty_database())
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.execute(
            "UPDATE experiments SET artifact_location = ?", [f"{file.parent}/mlruns/0"]
        )
    return f"sqlite:///{file}"


@cache
def _empty_database():
    with tempfile.TemporaryDirectory() as folder:
        mlflow_store.connect(f"sqlite:///{folder}/mlflow.db")
        return Path(folder, "mlflow.db").read_bytes()


def until(condition):
    for _ in range(20 * PATIENCE):
        if result := condition():
            return result
        time.sleep(0.05)
    raise AssertionError("the condition never held")


def curve(client, run_id, name):
    return sorted((p.step, p.value) for p in client.get_metric_history(run_id, name))


class OfflineRun:
    """What the real client wrote to disk for `wandb sync`."""

    def __init__(self, run_id):
        (file,) = Path().glob(f"wandb/offline-run-*/run-{run_id}.wandb")
        self.files = file.parent / "files"
        records = list(_records(file.read_bytes()))
        self.history = [_items(r.history.item) for r in records if r.HasField("history")]
        self.axes = {
            r.metric.name or r.metric.glob_name: r.metric.step_metric
            for r in records
            if r.HasField("metric")
        }
        self.alerts = [r.alert for r in records if r.HasField("alert")]
        self.exit_codes = [r.exit.exit_code for r in records if r.HasField("exit")]
        self.summary, self.config = {}, {}
        for record in records:
            self.summary |= _items(record.summary.update)
            self.config |= _items(record.config.update)

    def curve(self, name, axis="autopilot/step"):
        return [(row[axis], row[name]) for row in self.history if name in row]


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """The file is a LevelDB log: 32 KiB blocks of fragments, each with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    fragments = []
    for start in range(0, len(data), 32768):
        block, position = data[start : start + 32768], 0 if start else 7
        while position + 7 <= len(block):
            size, kind = struct.unpack_from("<HB", block, position + 4)
            position += 7 + size
            fragments.append(block[position - size : position])
            if kind in (1, 4):  # whole, or the last part
                yield Record.FromString(b"".join(fragments))
                fragments = []
