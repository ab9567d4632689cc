from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from autopilot.scan.source import HistoryError
from tests.scan.kit import open_history


def write(folder, scalars, opened=1, tensors=False):
    path = Path(folder, f"events.out.tfevents.{opened}.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for step, tag, value in scalars:
            event = Event(step=step, wall_time=opened * 1000 + step)
            stored = {"tensor": make_tensor_proto(value)} if tensors else {"simple_value": value}
            event.summary.value.add(tag=tag, **stored)
            writer.write(event.SerializeToString())
    return path


def test_train_and_validation_folders_of_tensors():
    write("logs/train", [(0, "epoch_loss", 3.0), (1, "epoch_loss", 0.0)], tensors=True)
    validation = [(1, "epoch_loss", 4.0), (90, "evaluation_loss_vs_iterations", 4.0)]
    write("logs/validation", [*validation, (1, "weights", [1.0, 2.0])], tensors=True)
    assert list(open_history("logs").rows()) == [(0, {"loss": 3}), (1, {"loss": 0, "val_loss": 4})]


def test_a_later_file_resumes_an_earlier_one(series):
    write("logs", [(1, "loss", 5), (2, "loss", 4), (3, "loss", 9), (4, "loss", 9)], opened=1)
    write("logs", [(2, "loss", 3), (3, "loss", 2)], opened=2)
    assert series(open_history("logs")) == {1: 5, 2: 3, 3: 2}


def test_a_folder_of_runs_gives_each_with_its_subfolders(runs):
    write("logs/train_a/train", [(1, "loss", 5)])
    write("logs/train_a/validation", [(1, "loss", 6)])
    write("logs/train_b", [(1, "loss", 4)])
    write("logs/train_b/acc_top1", [(1, "acc", 0.5)])
    assert runs("logs") == {"logs/train_a": {1: 5}, "logs/train_b": {1: 4}}
    assert runs("logs", "acc_top1/acc")["logs/train_b"] == {1: 0.5}
    assert runs("logs", "val_loss")["logs/train_a"] == {1: 6}


def test_a_torn_record_is_left_out_and_a_damaged_one_is_refused(read, series):
    content = write("logs", [(1, "loss", 5), (2, "loss", 4)]).read_bytes()
    torn = read(content[:-7])
    assert series(torn) == {1: 5} and "cut short" in torn.notes[0]
    with pytest.raises(HistoryError, match=r"record 3 .* is damaged"):
        read(content[:-6] + b"\x01" + content[-5:])
