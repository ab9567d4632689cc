import pytest

from autopilot.scan.source import HistoryError


def table(header):
    width = header.count(",") + 1
    rows = (",".join(str(row * 100 + cell) for cell in range(width)) for row in (1, 2, 3))
    return "\n".join([header, *rows, ""])


@pytest.mark.parametrize(
    ("header", "taken"),
    [
        (
            "step,loss,val_loss,grad_norm,lr,grad_scale",
            "step,loss,val_loss,grad_norm,lr,grad_scale",
        ),
        ("epoch,accuracy,learning_rate,loss,val_loss", "epoch,loss,val_loss,learning_rate"),
        (
            "_step,trainer/global_step,Loss/train,Loss/test",
            "trainer/global_step,Loss/train,Loss/test",
        ),
        (
            "iter,step_time,aux_loss,total_loss,best_val_loss,loss_scale",
            "iter,total_loss,loss_scale",
        ),
        ("step,lm loss,lm loss validation,gnorm", "step,lm loss,lm loss validation,gnorm"),
        ("step,test_loss,valid_loss,grad_norm/layer1", "step,valid_loss"),
        ("step,train/value_loss,train/loss,lr_value", "step,train/loss,lr_value"),
        ("Step,Train - Loss,Val - Loss", "Step,Train - Loss,Val - Loss"),
        (
            "step,loss,autopilot/loss,autopilot/2/lr,autopilot/lr",
            "step,autopilot/loss,autopilot/lr",
        ),
    ],
)
def test_columns_are_found_by_name(read, header, taken):
    assert list(read(table(header)).columns.values()) == taken.split(",")


def test_other_numeric_columns_keep_their_names(read):
    rows = read("step,loss,Top-1,host\n1,2.5,40%,a\n").rows()
    assert list(rows) == [(1, {"loss": 2.5, "Top-1": 0.4})]


def test_a_column_may_first_appear_late(series):
    rows = "".join(f'{{"step": {step}, "loss": 1}}\n' for step in range(12_000))
    assert series(rows + '{"step": 12000, "val_loss": 3}\n', "val_loss") == {12_000: 3}


def test_choices_replace_roles_and_rename_other_columns(read):
    history = read(table("step,loss,ce,eval_top1"), loss="CE", accuracy="eval_top1")
    assert history.columns["loss"] == "ce"
    assert next(history.rows()) == (100, {"logged_loss": 101, "loss": 102, "accuracy": 103})


@pytest.mark.parametrize(
    ("header", "choices", "message"),
    [
        ("step,reward", {}, "no loss .* 'step', 'reward'.* --column loss=NAME"),
        ("step,kl_loss,ce_loss", {}, "'ce_loss', 'kl_loss' fit loss equally .*loss=ce_loss"),
        ("step,policy_loss,value_loss", {}, "fit loss equally"),
        ("step,loss,loss", {}, "fit loss equally"),
        ("step,train_loss", {"loss": "trian_loss"}, "Did you mean 'train_loss'"),
        ("step,ce", {"loss": "ce", "val_loss": "ce"}, "'ce' more than one name"),
    ],
)
def test_no_column_is_guessed(read, header, choices, message):
    with pytest.raises(HistoryError, match=message):
        read(table(header), **choices)


def test_a_misspelt_role_is_pointed_out(read):
    assert "Did you mean 'val_loss'" in read(table("step,loss,x"), val_los="x").notes[0]


def test_a_closing_summary_or_a_copy_is_no_rival(read):
    summary = read("step,train/train_loss,train/loss\n1,,3\n2,2.5,2\n")
    assert summary.columns["loss"] == "train/loss"
    assert read("step,train_loss,loss\n1,3,3\n2,2,2\n").notes == []


def test_ultralytics_losses_are_sums(read):
    header = (
        "   epoch,  train/box_loss,  train/cls_loss,  val/box_loss,  val/cls_loss,lr/pg1,lr/pg0"
    )
    history = read(table(header))
    _, metrics = next(history.rows())
    assert (metrics["loss"], metrics["val_loss"], metrics["lr"]) == (203, 207, 106)
    assert history.format == "Ultralytics results"
    assert history.columns["loss"] == "train/box_loss + train/cls_loss"
    assert "Took 'lr/pg0' as lr, not 'lr/pg1'" in history.notes[0]


def test_a_sum_can_be_chosen(read, series):
    assert series(read(table("step,a,b"), loss="a + b"))[100] == 203


def test_a_wandb_export_gives_the_chosen_run_alone(read):
    header = "Step,a - loss,a - loss__MIN,a - lr,b - loss,b - loss__MAX,b - acc"
    assert next(read(table(header), loss="b - loss").rows()) == (100, {"loss": 104, "acc": 106})


@pytest.mark.parametrize(
    "content",
    [
        "key,value,step\nloss,3,1\nloss,2,2\nval_loss,4,2\n",
        "step,split,loss\n1,train,3\n2,train,2\n2,val,4\n",
    ],
)
def test_long_tables(read, content):
    assert list(read(content).rows()) == [(1, {"loss": 3}), (2, {"loss": 2, "val_loss": 4})]
