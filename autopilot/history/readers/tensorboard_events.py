"""Reads scalars from TensorBoard event files.

The `tensorboard` package would bring gRPC and a web server, and loads TensorFlow where that is
installed. The few fields needed are declared here instead, and protobuf parses them.
"""

import os
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from autopilot.history.readers import names, text_files
from autopilot.history.readers.scalars import Scalar, merge_scalars
from autopilot.history.readers.source import HistoryError, Location, Source

_SCHEMA = """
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
MAX_EVENT = 1 << 20  # bytes; larger ones are images, graphs and the like
_SAMPLE_SCALARS = 200


def find_runs(files: list[Path]) -> list[Location]:
    """Groups event files into runs. Folders are separate runs if they log the same loss."""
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
        return [Location("", partial(_read, root, folders))]
    runs: dict[Path, dict[Path, list[Path]]] = {run: {} for run in run_of.values()}
    for folder, own in folders.items():
        above = (parent for parent in (folder, *folder.parents) if parent in runs)
        if run := run_of.get(folder) or next(above, None):
            runs[run][folder] = own
    return [
        Location(str(run), partial(_read, Path(os.path.commonpath([run, *own])), own))
        for run, own in runs.items()
    ]


def _loss_tags(files: list[Path]) -> set[str]:
    losses = (s.name for s in _scalars(files, Path(), []) if "loss" in names.words(s.name))
    try:
        return set(islice(losses, _SAMPLE_SCALARS))
    except HistoryError:
        return {"loss"}  # the damage is reported when that run is read


def _read(root: Path, folders: dict[Path, list[Path]], notes: list[str]) -> list[Source]:
    streams = [_scalars(own, folder.relative_to(root), notes) for folder, own in folders.items()]
    return [Source("TensorBoard events", merge_scalars(streams), "event", chronological=True)]


def _scalars(files: list[Path], folder: Path, notes: list[str]) -> Iterator[Scalar]:
    prefix = f"{folder.as_posix()}/" if folder.name else ""
    event = _event_class()()
    for file in files:
        for number, payload, checksum in _records(file, notes):
            try:
                event.ParseFromString(payload)
            except message.DecodeError:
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
    with text_files.open_bytes(path) as file:
        for number in count(1):
            if not (header := file.read(12)):
                return
            if len(header) < 12 or not any(header):
                break
            length, checksum = struct.unpack("<QI", header)
            if _checksum(header[:8]) != checksum:
                raise _damaged(path, number)
            if length > MAX_EVENT:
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
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))
