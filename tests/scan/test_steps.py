import math

import pytest

CASES = {
    "newest first": ("step,loss 3,1 2,2 1,3", {1: 3, 2: 2, 3: 1}, "newest first"),
    "one late row": ("step,loss 1,4 3,2 2,3 4,1", {1: 4, 2: 3, 3: 2, 4: 1}, "out of order"),
    "repeated": ("step,loss 1,4 2,9 2,3 3,2", {1: 4, 2: 3, 3: 2}, "several losses"),
    "resumed": ("step,loss 1,5 2,4 3,nan 4,nan 2,3 3,2", {1: 5, 2: 3, 3: 2}, "went back"),
    "fitted twice": ("epoch,loss 0,9 1,5 0,4 1,3", {0: 9, 1: 5, 2: 4, 3: 3}, "carries on"),
    "each epoch, from 0": (
        "epoch,step,loss 0,0,4 0,10,3 1,0,2 1,10,1",
        {0: 4, 10: 3, 20: 2, 30: 1},
        "each epoch",
    ),
    "each epoch, resumed": (
        "epoch,step,loss 1,1,6 1,2,5 2,1,9 2,2,9 3,1,9 2,1,4 2,2,3 3,1,2",
        {1: 6, 2: 5, 3: 4, 4: 3, 5: 2},
        "went back",
    ),
    "epochs": ("epoch,loss 0,2 1,1", {0: 2, 1: 1}, "Steps are epochs"),
    "fractions": ("epoch,loss 0.5,3 1,2 1.5,1", {1: 3, 2: 2, 3: 1}, "has fractions"),
    "rows within epochs": ("epoch,loss 0,4 0,3 1,2 1,1", {1: 4, 2: 3, 3: 2, 4: 1}, "repeats"),
    "no steps": ("loss 3 2 1", {1: 3, 2: 2, 3: 1}, "counted from 1"),
    "steps and losses apart": ("step,loss 7, ,3 8, ,2", {1: 3, 2: 2}, "counted from 1"),
    "a step that never moves": ("step,loss 0,3 0,2", {1: 3, 2: 2}, "counted from 1"),
}


@pytest.mark.parametrize("case", CASES)
def test_steps_are_put_in_order_and_the_user_is_told(read, series, case):
    content, losses, note = CASES[case]
    history = read(content.replace(" ", "\n"))
    assert series(history) == losses
    notes = list(history.notes)
    assert any(note in text for text in notes)
    assert series(history) == losses and history.notes == notes


def test_a_step_that_spans_two_epochs_is_no_fresh_start(series):
    content = "epoch,step,loss\n0,10,5\n0,20,4\n1,20,3\n1,30,2\n"
    assert series(content) == {10: 5, 20: 3, 30: 2}


@pytest.mark.parametrize("setting", ["global_batch", "num_steps"])
def test_a_setting_is_not_taken_for_the_step(series, setting):
    assert series(f"iter,{setting},loss\n10,256,3\n20,256,2\n") == {10: 3, 20: 2}


def test_validations_that_fall_on_one_step_are_noted(read, series):
    history = read("step,loss,val_loss\n1,3,\n2,2,\n,,5\n,,4\n")
    assert series(history, "val_loss") == {2: 4} and "several losses" in history.notes[0]


def test_a_row_without_a_step_does_not_go_back(read):
    rows = read("step,loss,lr,val_loss\n1,3,,\n2,,0.1,\n,,,4\n").rows()
    assert list(rows) == [(1, {"loss": 3}), (2, {"lr": 0.1, "val_loss": 4})]


def test_a_repeat_does_not_hide_a_nan(series):
    assert math.isnan(series("step,loss\n1,2\n2,nan\n2,1\n3,1\n")[2])


def test_a_resume_drops_the_abandoned_validation_too(series):
    content = "step,loss,val_loss\n1,5,\n2,4,\n3,9,\n3,,9\n2,3,\n3,2,\n4,1,\n4,,1\n"
    assert series(content, "val_loss") == {4: 1}


def test_validation_counted_in_epochs_joins_the_steps(series):
    content = "step,loss,val_loss\n50,3,\n0,,4\n100,2,\n1,,3\n150,1,\n2,,2\n"
    assert series(content, "val_loss") == {50: 4, 100: 3, 150: 2}


def test_a_missing_loss_does_not_shift_counted_rows(series):
    assert series("loss,val_loss\n3,4\n,3\n1,2\n", "val_loss") == {1: 4, 2: 3, 3: 2}
