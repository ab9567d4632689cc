import csv
import gzip
import io
import json
from itertools import pairwise
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from autopilot.scan.source import HistoryError
from tests.scan.kit import open_history

VALUES = st.floats(width=32)
RUNS = st.dictionaries(
    st.integers(0, 10**6),
    st.fixed_dictionaries({"loss": VALUES}, optional={"val_loss": VALUES, "accuracy": VALUES}),
    min_size=1,
    max_size=12,
)


def rows_of(content):
    Path("history").write_bytes(content)
    return list(open_history("history").rows())


def comparable(rows):
    return [(step, {name: repr(value) for name, value in row.items()}) for step, row in rows]


def as_table(records, separator, mark):
    out = io.StringIO()
    writer = csv.DictWriter(out, ["accuracy", "step", "loss", "val_loss"], delimiter=separator)
    writer.writeheader()
    for record in records:
        cells = {k: str(v) if k == "step" else f"{v:.17e}" for k, v in record.items()}
        writer.writerow({name: cell.replace(".", mark) for name, cell in cells.items()})
    return out.getvalue()


@given(RUNS, st.data())
def test_a_run_reads_the_same_however_it_is_saved(run, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    records = [{"step": step, **row} for step, row in sorted(run.items())]
    if pick(False, True):
        records = [{"step": r["step"], k: v} for r in records for k, v in r.items() if k != "step"]
    shuffled = data.draw(st.permutations(records))
    records = pick(records, records[::-1], shuffled)
    content = pick(
        pick("", "My run\n\n") + as_table(records, pick(*",;\t|"), pick(*".,")),
        "\n".join(map(json.dumps, records)),
        json.dumps(records, indent=pick(None, 1)),
    ).encode(pick("utf-8", "utf-8-sig", "utf-16"))
    Path("history").write_bytes(pick(content, gzip.compress(content, mtime=0)))
    history = open_history("history")
    rows = list(history.rows())  # which completes the notes
    # By chance, a shuffle can look just like validation that is counted in epochs. That is noted.
    assume(records is not shuffled or "slower count" not in str(history.notes))
    assert comparable(rows) == comparable(sorted(run.items()))


@given(st.integers(4, 30), st.data())
def test_a_resumed_run_reads_like_one_that_never_stopped(killed, data):
    again = data.draw(st.integers(2, killed - 1))
    end = data.draw(st.integers(again + 1, 40))
    lines = [f"{step},{step if step < again else 'nan'}" for step in range(1, killed + 1)]
    lines += [f"{step},{step}" for step in range(again, end + 1)]
    rows = rows_of("\n".join(["step,loss", *lines]).encode())
    assert rows == [(step, {"loss": step}) for step in range(1, end + 1)]


CELLS = st.sampled_from(["", "0", "1", "2", "3", "7", "-1", "0.5", "nan", "1e400", "x", '"', "1,5"])


@settings(max_examples=300)
@given(
    st.sampled_from(["step,loss,val_loss", "epoch,step,loss", "loss,epoch,val_loss", "a,loss,"]),
    st.lists(st.lists(CELLS, min_size=2, max_size=3).map(",".join), max_size=10),
)
def test_any_table_gives_rising_steps_or_a_clear_error(header, lines):
    try:
        rows = rows_of("\n".join([header, *lines]).encode())
    except HistoryError as error:
        assert str(error).startswith("history: ")
    else:
        assert rows and all(type(step) is int for step, _ in rows)
        assert all(before[0] < after[0] for before, after in pairwise(rows))


def test_shuffled_validation_is_not_taken_for_a_slower_count():
    rows = rows_of(b"step,loss,val_loss\n0,1,\n3,,3\n4,1,\n1,,1\n9,1,\n2,,2\n")
    assert {step: row["val_loss"] for step, row in rows if "val_loss" in row} == {1: 1, 2: 2, 3: 3}
