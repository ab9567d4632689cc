"""Whatever is in a file, reading it gives rows or a `HistoryError`."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from autopilot.scan.history import Histories
from autopilot.scan.source import HistoryError
from tests.scan.test_console_logs import LOGS
from tests.scan.test_history import SAME

ROWS = [{"epoch": n // 2, "step": n % 4, "loss": 9 - n, "run": "ab"[n % 2]} for n in range(8)]
SEEDS = [
    *LOGS.values(),
    *SAME.values(),
    "Wall time,Step,Value\n1,4,9\n2,8,5\n3,9,4\n4,5,8\n5,7,6\n",
    "epoch;step;loss;val_loss\n0;1;9,5;\n0;2;5;6\n1;1;4;\n0;1;8;\n0;2;6;7\n",
    "\n".join(map(json.dumps, ROWS)),
    json.dumps({"log_history": ROWS}),
    json.dumps({"loss": [3, 2, 1], "val_loss": [4, None, 2]}),
]
PIECES = [
    *(b"nan", b"-inf", b"1e999", b"-1", b"0", b"1,234", b"null", b"loss", b"step", b"epoch"),
    *(bytes([byte]) for byte in b'\n\r\t,;:="{}[]/|\0\x08\x1b\xff'),
    b"9" * 400,
    b" - ",
]


def mutate(content, choose):
    for _ in range(choose.randint(1, 4)):
        start = choose.randrange(len(content) + 1)
        end = start + choose.choice([0, 1, 3, 20])
        lines = content.splitlines(keepends=True)
        content = choose.choice(
            [
                content[:start] + choose.choice(PIECES) + content[end:],
                content[:start] + content[end:],
                content + content[start:],
                b"".join(choose.sample(lines, len(lines))),
            ]
        )
    return content


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_a_damaged_history_gives_rows_or_a_named_error(seed, cases=40):
    choose = random.Random(seed)
    for _ in range(cases):
        Path("history").write_bytes(mutate(SEEDS[seed].encode(), choose))
        try:
            runs = [list(history.rows()) for history in Histories("history")]
        except HistoryError as error:
            assert str(error).startswith("history: ")
            continue
        assert runs
        for rows in runs:
            assert all(before[0] < after[0] for before, after in pairwise(rows))
            assert all(type(value) is float for _, row in rows for value in row.values())
