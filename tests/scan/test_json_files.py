import json
import math

import pytest

from autopilot.scan import json_files, source
from autopilot.scan.source import HistoryError

RECORDS = [{"step": 1, "loss": 3}, {"step": 2, "loss": 2, "val_loss": 4}]
COLUMNS = {"loss": [3, 2], "val_loss": [None, 4]}
SAME = {
    "lines": "\n".join(map(json.dumps, RECORDS)),
    "nested": '{"step":1,"train":{"loss":3}}\n{"step":2,"train":{"loss":"2"},"val":{"loss":4}}',
    "title": "Starting the run\n" + "\n".join(map(json.dumps, RECORDS)),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in RECORDS),
    "list": json.dumps(RECORDS, indent=2),
    "list, a row a line": "[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]",
    "wrapped list": json.dumps({"config": {"betas": [0.9, 0.99]}, "history": RECORDS}),
    "wrapped list, a row a line": '{"log": [\n' + ",\n".join(map(json.dumps, RECORDS)) + "\n]}",
    "spaced lines, torn": '{ "step": 1, "loss": 3 }\n{ "step": 2, "loss": 2, "val_loss": 4 }\n{ "s',
    "columns": json.dumps(COLUMNS),
    "wrapped columns": json.dumps({"history": COLUMNS, "seed": 1}),
    "pandas": '{"loss": {"0": 3, "1": 2}, "val_loss": {"0": null, "1": 4}}',
    "by phase": '{"train":[{"step":1,"loss":3},{"step":2,"loss":2}],"val":[{"step":2,"loss":4}]}',
}


@pytest.mark.parametrize("shape", SAME)
def test_shapes(read, shape):
    assert list(read(SAME[shape]).rows()) == [(1, {"loss": 3}), (2, {"loss": 2, "val_loss": 4})]


@pytest.mark.parametrize(
    ("train", "val", "steps"),
    [
        ([{}, {}], [{}, {}], [1, 2]),
        (
            [{"step": 10, "epoch": 1}, {"step": 20, "epoch": 2}],
            [{"epoch": 1}, {"epoch": 2}],
            [10, 20],
        ),
        ([{"epoch": e} for e in (1, 1, 2, 2)], [{"epoch": 1}, {"epoch": 2}], [2, 4]),
        ([{}, {}, {}], [{}], [3]),
    ],
)
def test_a_list_of_validations_without_steps_is_matched_to_training(series, train, val, steps):
    tables = {"val": val, "train": train}
    document = {k: [{**row, "loss": n} for n, row in enumerate(v)] for k, v in tables.items()}
    assert series(json.dumps(document), "val_loss") == {step: n for n, step in enumerate(steps)}


def test_lines_with_non_finite_literals_and_a_torn_end(read, series):
    history = read('{"step":1,"loss":Infinity}\n{"step":2,"loss":NaN}\n{"step":3,"lo')
    assert repr(series(history)) == "{1: inf, 2: nan}"
    assert "cut short" in history.notes[0] and "line 3" in history.notes[0]


def test_a_null_loss_is_pointed_out(read, series):
    history = read('{"step":1,"loss":2}\n{"step":2,"loss":null}\n')
    assert series(history) == {1: 2} and "NaN as null" in history.notes[0]


def test_a_chosen_column_of_nulls_is_refused(read):
    with pytest.raises(HistoryError, match="'ce' holds no number"):
        read('[{"step": 1, "ce": null}]', loss="ce")


def test_in_a_trainer_state_a_null_loss_was_nan_and_the_summary_is_no_step(read):
    log = [
        {"step": 5, "loss": None, "grad_norm": None},
        {"step": 7, "train_loss": 1.5, "train_runtime": 3.0},
    ]
    [(step, metrics)] = read(json.dumps({"log_history": log})).rows()
    assert step == 5 and list(metrics) == ["loss"] and math.isnan(metrics["loss"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"loss": 1},\n{"loss"', "line 3, column 8: .*cut short"),
        ('{"loss": [3, 2, 1], "val_loss": [2]}', "'loss' has 3, 'val_loss' has 1"),
        (json.dumps({"train": [{"loss": 1}] * 3, "val": [{"loss": 2}] * 2}), "differ in length"),
        ('{"log_history": []}', "no logged values"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_unreadable_documents_name_the_cause(read, content, message):
    with pytest.raises(HistoryError, match=message):
        read(content)


def test_a_document_on_one_line_is_not_held_to_the_limit_on_lines(series, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE", 20)
    assert series(SAME["wrapped list"]) == {1: 3, 2: 2}


def test_the_size_limit_is_for_documents_only(read, series, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_DOCUMENT", 20)
    assert series(SAME["lines"]) == {1: 3, 2: 2}
    with pytest.raises(HistoryError, match="limited to 20 characters; write it as JSON Lines"):
        read(SAME["list"])
