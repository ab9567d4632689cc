"""Reads the scalars in TensorBoard's event files and in a local MLflow store, without either.

MLflow takes seconds to import, and opening a store can write to it. TensorBoard would bring gRPC
and a web server, and loads TensorFlow where that is installed, so the few fields that are needed
are declared here for protobuf.
"""

import math
import os
import sqlite3
import struct
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from autopilot.scan import names
from autopilot.scan.source import (
    HistoryError,
    Location,
    NoteCounter,
    Scalar,
    Source,
    merge_scalars,
    open_bytes,
    read_lines,
)

_EVENT_SCHEMA = """
name: "event.proto"
message_type { name: "Event"
  field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "summary" number: 5 type_name: "Summary" } }
message_type { name: "Summary"
  field { name: "value" number: 1 type_name: "Value" label: LABEL_REPEATED } }
message_type { name: "Value"
  field { name: "tag" number: 1 type: TYPE_BYTES }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT }
  field { name: "tensor" number: 8 type_name: "Tensor" } }
message_type { name: "Tensor"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "content" number: 4 type: TYPE_BYTES }
  field { name: "floats" number: 5 type: TYPE_FLOAT label: LABEL_REPEATED }
  field { name: "doubles" number: 6 type: TYPE_DOUBLE label: LABEL_REPEATED } }
"""
_PACKED = {(1, 4): "<f", (2, 8): "<d"}  # by dtype and size: one float32, one float64
_MAX_EVENT = 1 << 20  # bytes; larger ones are images, graphs and the like
_SAMPLE_SCALARS = 200

MLFLOW_DATABASE = "mlflow.db"
_SYSTEM = "system/"  # the steps of these metrics count samples, not updates


def find_tensorboard_runs(files: list[Path]) -> list[Location]:
    """Groups event files into runs. Folders are separate runs if they log the same loss."""
    if not files:
        return []
    root = Path(os.path.commonpath([file.parent for file in files]))
    folders: dict[Path, list[Path]] = defaultdict(list)
    for file in sorted(files):  # a file's name begins with the time at which it was opened
        folders[file.parent].append(file)
    run_of: dict[Path, Path] = {}
    logged: set[tuple[Path, str]] = set()
    for folder, own in folders.items() if len(folders) > 1 else ():
        if tags := _loss_tags(own):
            # Keras has `train` and `validation` folders, and `add_scalars` makes `Loss_train`.
            plain = names.PHASES.union(["inner"], *map(names.words, tags))
            parts = folder.relative_to(root).parts
            kept = [
                p for p in parts if not (names.words(p) & names.PHASES and names.words(p) <= plain)
            ]
            run_of[folder] = root.joinpath(*kept)
            logged |= {(run_of[folder], tag) for tag in tags}
    if max(Counter(tag for _, tag in logged).values(), default=0) < 2:
        return [Location("", partial(_read_events, root, folders))]
    runs: dict[Path, dict[Path, list[Path]]] = {run: {} for run in run_of.values()}
    for folder, own in folders.items():
        above = (parent for parent in (folder, *folder.parents) if parent in runs)
        if run := run_of.get(folder) or next(above, None):
            runs[run][folder] = own
    return [
        Location(str(run), partial(_read_events, Path(os.path.commonpath([run, *own])), own))
        for run, own in runs.items()
    ]


def _loss_tags(files: list[Path]) -> set[str]:
    losses = (s.name for s in _scalars(files, Path(), []) if "loss" in names.words(s.name))
    try:
        return set(islice(losses, _SAMPLE_SCALARS))
    except HistoryError:
        return {"loss"}  # the damage is reported when that run is read


def _read_events(root: Path, folders: dict[Path, list[Path]], notes: list[str]) -> list[Source]:
    streams = [_scalars(own, folder.relative_to(root), notes) for folder, own in folders.items()]
    return [Source("TensorBoard events", merge_scalars(streams), "event", chronological=True)]


def _scalars(files: list[Path], folder: Path, notes: list[str]) -> Iterator[Scalar]:
    from google.protobuf.message import DecodeError

    prefix = f"{folder.as_posix()}/" if folder.name else ""
    event = _event_class()()
    for file in files:
        for number, payload, checksum in _records(file, notes):
            try:
                event.ParseFromString(payload)
            except DecodeError:
                raise _damaged(file, number) from None
            for item in event.summary.value:
                if (value := _value(item)) is None:
                    continue
                if _checksum(payload) != checksum:
                    raise _damaged(file, number)
                tag = item.tag.decode(errors="replace")
                if not tag.endswith("_vs_iterations"):  # Keras's copies, on another step axis
                    yield Scalar(event.wall_time, event.step, prefix + tag, value)


def _value(item: Any) -> float | None:
    if item.HasField("simple_value"):
        return float(item.simple_value)
    tensor = item.tensor
    if layout := _PACKED.get((tensor.dtype, len(tensor.content))):
        return float(struct.unpack(layout, tensor.content)[0])
    values = tensor.floats or tensor.doubles
    return float(values[0]) if len(values) == 1 else None


def _records(path: Path, notes: list[str]) -> Iterator[tuple[int, bytes, int]]:
    """Yields each TFRecord: on disk a length, its checksum, the payload and its checksum."""
    with open_bytes(path) as file:
        for number in count(1):
            if not (header := file.read(12)):
                return
            if len(header) < 12 or not any(header):
                break
            length, checksum = struct.unpack("<QI", header)
            if _checksum(header[:8]) != checksum:
                raise _damaged(path, number)
            if length > _MAX_EVENT:
                file.seek(length + 4, os.SEEK_CUR)
                continue
            if len(body := file.read(length + 4)) < length + 4:
                break
            yield number, body[:length], int.from_bytes(body[length:], "little")
    notes.append(f"Left out the last record of {path.name}, which is cut short.")


def _damaged(path: Path, number: int) -> HistoryError:
    return HistoryError(f"record {number} of {path.name} is damaged, or is not a TensorBoard event")


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as TFRecord stores it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _event_class() -> Any:
    # It is slow to import, and only event files need it.
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EVENT_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))


def is_mlflow_store(folder: Path) -> bool:
    """Whether this is an `mlruns` folder, or the folder of one experiment or run in it."""
    return (
        folder.resolve().name == "mlruns"
        or any(folder.glob("[0-9]*/meta.yaml"))
        or bool(_run_folders(folder, depth=2))
    )


def find_mlflow_runs(folder: Path) -> list[Location]:
    runs = [run for run in _run_folders(folder, depth=3) if not _is_deleted(run)]
    if runs:
        return [Location(_folder_label(run), partial(_read_mlflow_folder, run)) for run in runs]
    # With a database, which is MLflow's default, `mlruns` holds nothing but artifacts.
    if (database := folder.resolve().parent / MLFLOW_DATABASE).is_file():
        return find_mlflow_runs_in_database(database)
    raise HistoryError(
        "this MLflow folder holds no run with metrics. If they are in a database or on a server, "
        f"give its {MLFLOW_DATABASE}, or set MLFLOW_TRACKING_URI and give mlflow:RUN_ID"
    )


def find_mlflow_runs_in_database(path: Path) -> list[Location]:
    query = "SELECT run_uuid, name FROM runs WHERE lifecycle_stage = 'active' ORDER BY start_time"
    try:
        runs = list(_select(path, query))
    except sqlite3.DatabaseError as error:
        raise HistoryError(f"this SQLite database is not an MLflow store ({error})") from None
    if not runs:
        raise HistoryError("this MLflow store holds no run")
    return [
        Location(_label(str(name or ""), str(run)), partial(_read_mlflow_database, path, str(run)))
        for run, name in runs
    ]


def _run_folders(folder: Path, depth: int) -> list[Path]:
    patterns = ["*/" * level + "metrics" for level in range(depth)]
    found = [metrics.parent for pattern in patterns for metrics in folder.glob(pattern)]
    return sorted(run for run in found if "run_uuid" in (meta := _meta(run)) or "run_id" in meta)


def _meta(run: Path) -> str:
    file = run / "meta.yaml"
    return file.read_text("utf-8", "replace") if file.is_file() else ""


def _is_deleted(run: Path) -> bool:
    return ".trash" in run.parts[-3:] or "lifecycle_stage: deleted" in _meta(run)


def _folder_label(run: Path) -> str:
    tag = run / "tags" / "mlflow.runName"
    name = tag.read_text("utf-8", "replace").strip() if tag.is_file() else ""
    return _label(name, run.resolve().name)


def _label(name: str, run_id: str) -> str:
    return f"{name} ({run_id[:8]})" if name else run_id  # names need not be unique


def _read_mlflow_folder(run: Path, notes: list[str]) -> list[Source]:
    scalars: list[Scalar] = []
    for file in sorted((run / "metrics").rglob("*")):
        name = file.relative_to(run / "metrics").as_posix()
        if not file.is_file() or name.startswith(_SYSTEM) or file.name.startswith("."):
            continue
        broken = NoteCounter(f"Left out lines of the metric {name!r} that are damaged or cut short")
        for number, line in enumerate(read_lines(file), 1):
            try:
                time, value, step = map(float, line.split()[:3])
                scalars.append(Scalar(time, step, name, value))
            except ValueError:
                broken.add(number)
        broken.report(notes)
    return [_mlflow_source(scalars)]


def _read_mlflow_database(path: Path, run: str, notes: list[str]) -> list[Source]:
    query = "SELECT timestamp, step, key, value, is_nan FROM metrics WHERE run_uuid = ?"
    scalars = []
    for time, step, name, value, is_nan in _select(path, query, run):
        if abs(value) == sys.float_info.max:  # how a database stores an infinity
            value *= math.inf
        if not name.startswith(_SYSTEM):
            scalars.append(Scalar(time, step, name, math.nan if is_nan else float(value)))
    return [_mlflow_source(scalars)]


def _mlflow_source(scalars: list[Scalar]) -> Source:
    scalars.sort(key=lambda scalar: (scalar.time, scalar.step))
    return Source("MLflow run", merge_scalars([scalars]), "value", chronological=True)


def _select(path: Path, query: str, *values: str) -> Iterator[sqlite3.Row]:
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
        yield from database.execute(query, values)
