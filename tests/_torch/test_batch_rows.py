import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from autopilot._torch.batch_rows import count_rows, obstacle_to_splitting, split

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Example:
    x: torch.Tensor
    names: list
    temperature: float


def ids(rows):
    return torch.arange(rows)


def wide(rows):
    return ids(rows)[:, None].expand(rows, 3)


def ragged(rows):
    return [torch.full((row + 1,), row) for row in range(rows)]


def names(rows):
    return [str(row) for row in range(rows)]


# How to build a batch, and how to read the row numbers from each of its batched fields.
SHAPES = {
    "tensor": (wide, lambda b: [b[:, 0]]),
    "tuple": (lambda n: (wide(n), ids(n)), lambda b: [b[0][:, 0], b[1]]),
    "collated list": (lambda n: [wide(n), ids(n), tuple(names(n))], lambda b: b[1:]),
    "named tuple": (lambda n: Pair(wide(n), np.arange(n)), lambda b: [b.x[:, 0], b.y]),
    "dataclass": (lambda n: Example(ids(n), names(n), 0.5), lambda b: [b.x, b.names]),
    "nested": (
        lambda n: {"in": {"x": ids(n), "text": names(n)}, "y": ids(n), "table": torch.ones(99)},
        lambda b: [b["in"]["x"], b["in"]["text"], b["y"]],
    ),
    "ragged": (lambda n: (ragged(n), ids(n)), lambda b: [[row[0] for row in b[0]], b[1]]),
    "detection": (
        lambda n: (ragged(n), [{"id": torch.tensor(row)} for row in range(n)]),
        lambda b: [[row[0] for row in b[0]], [target["id"] for target in b[1]]],
    ),
    "two views": (lambda n: [[ids(n), ids(n)], ids(n)], lambda b: [*b[0], b[1]]),
    "texts": (names, lambda b: [b]),
}


@pytest.mark.parametrize("shape", SHAPES)
@given(rows=st.integers(2, 40), most=st.integers(1, 40))
def test_every_row_is_in_exactly_one_part_in_every_field(shape, rows, most):
    build, read = SHAPES[shape]
    batch = build(rows)
    assert count_rows(batch) == rows
    parts = split(batch, rows, most)
    sizes = [size for _, size in parts]
    assert max(sizes) <= most and max(sizes) - min(sizes) <= 1
    assert all(type(part) is type(batch) for part, _ in parts)
    for field in zip(*(read(part) for part, _ in parts), strict=True):
        assert [len(piece) for piece in field] == sizes
        assert [int(row) for piece in field for row in piece] == list(range(rows))


def test_unbatched_values_reach_every_part_whole():
    batch = {"x": wide(4), "y": ids(4), "weights": torch.ones(3), "size": (8, 8), "task": "copy"}
    for part, _ in split(batch, count_rows(batch), 1):
        assert part["weights"] is batch["weights"]
        assert (part["size"], part["task"]) == ((8, 8), "copy")


def test_a_batch_encoding_stays_one_and_is_not_changed():
    from transformers import BatchEncoding

    batch = BatchEncoding({"input_ids": wide(4), "attention_mask": wide(4)})
    parts = split(batch, count_rows(batch), 2)
    assert [part.input_ids[:, 0].tolist() for part, _ in parts] == [[0, 1], [2, 3]]
    assert len(batch.input_ids) == 4


@pytest.mark.parametrize("batch", [3, object(), {}, (pack_sequence(ragged(3)[::-1]), ids(3))])
def test_what_has_no_rows_is_not_split(batch):
    assert count_rows(batch) is None


GRID = torch.tensor([[1, 2, 2], [1, 4, 2], [1, 2, 2], [1, 2, 4]])


@pytest.mark.parametrize(
    "extra",
    [
        {"pixel_values": torch.zeros(64, 12)},
        {"patches": torch.zeros(24, 12), "grid": GRID},
        {"nested": {"nodes": torch.zeros(9, 5), "counts": torch.tensor([1, 2, 3, 3])}},
        {"tokens": ids(9), "offsets": torch.tensor([0, 1, 3, 6, 9])},
    ],
)
def test_items_that_lie_end_to_end_forbid_splitting(extra):
    assert "for 4 rows" in obstacle_to_splitting({"x": wide(4), "y": ids(4), "z": ids(4)} | extra)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_usual_batches_have_no_obstacle(shape):
    assert obstacle_to_splitting(SHAPES[shape][0](5)) is None
