"""Reads scalars from TensorBoard event files.

The `tensorboard` package would bring gRPC and a web server, and loads TensorFlow where that is
installed. The few fields needed are declared here instead, and protobuf parses them.
"""

import heapq
import os
import struct
from collections.abc import Iterator
from functools import cache
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from autopilot.history.readers import names, text_files
from autopilot.history.readers.source import Cells, Entry, HistoryError, Source, quote_all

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


class _Scalar(NamedTuple):
    """One logged value. The time comes first so that streams merge in the order written."""

    time: float
    step: int
    folder: Path
    tag: str
    value: float


def read_events(files: list[Path], notes: list[str]) -> Source:
    return Source("TensorBoard events", _entries(files, notes), "event")


def _entries(files: list[Path], notes: list[str]) -> Iterator[Entry]:
    root = Path(os.path.commonpath([file.parent for file in files]))
    # A file's name begins with the time at which it was opened.
    ordered = sorted(files, key=lambda file: (file.parent, file.name))
    streams = [
        _scalars(list(group), folder.relative_to(root), notes)
        for folder, group in groupby(ordered, key=lambda file: file.parent)
    ]
    labels: dict[tuple[Path, str], str] = {}
    cells: Cells = {}
    place = 0
    for number, (_, step, folder, tag, value) in enumerate(heapq.merge(*streams), 1):
        if (name := labels.get((folder, tag))) is None:
            name = labels[folder, tag] = (folder / tag).as_posix() if folder.name else tag
            if "loss" in names.words(tag):
                _require_one_run([other for other, same in labels if same == tag], root)
        if cells and (cells["step"] != step or name in cells):
            yield place, cells
            cells = {}
        if not cells:
            place, cells = number, {"step": float(step)}
        cells.setdefault(name, value)
    if cells:
        yield place, cells


def _require_one_run(folders: list[Path], root: Path) -> None:
    phases = names.TRAINING | names.HELD_OUT
    runs = {
        root.joinpath(*(part for part in folder.parts if not names.words(part) & phases))
        for folder in folders
    }
    if len(runs) > 1:
        raise HistoryError(
            f"it holds several runs; give one, as {quote_all(map(str, sorted(runs)))}"
        )


def _scalars(files: list[Path], folder: Path, notes: list[str]) -> Iterator[_Scalar]:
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
                    yield _Scalar(event.wall_time, event.step, folder, tag, value)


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
