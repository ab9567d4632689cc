import math

import pytest

from autopilot.scan.source import HistoryError

BAR = "{}%|##   | {}/20 [00:01<00:39, 10.0it/s]"
# Each log holds the losses 3.5 and 2.5 at steps 10 and 20, and a validation loss of 2.75 at 20.
LOGS = {
    "nanoGPT": """learning_rate = 1e-3
max_iters = 5000
number of parameters: 0.80M
iter 10: loss 3.5000, time 21.68ms, mfu -100.00%
step 20: train loss 2.6000, val loss 2.7500
saving checkpoint to out
iter 20: loss 2.5000, time 21.04ms, mfu 12.50%
""",
    "Trainer": f"""Map: 100%|#####| 64/64 [00:00<00:00, 900 examples/s]
{BAR.format(50, 10)}\r{{'loss': 3.5, 'grad_norm': 0.6, 'learning_rate': 5e-05, 'epoch': 0.5}}
{BAR.format(100, 20)}\r{{'loss': '2.5', 'grad_norm': '0.6', 'learning_rate': '0', 'epoch': '1'}}
100%|#####| 4/4 [00:00<00:00, 90it/s]\x1b[A
{{'eval_loss': 2.75, 'eval_runtime': 0.1, 'epoch': 1.0}}
{{'train_runtime': 2.0, 'train_loss': 3.0, 'epoch': 1.0}}
""",
    "Keras": """Epoch 10/20
 1/50 [>.....] - ETA: 9s - loss: 9.0\b\b\b\r50/50 [======] - 1s 2ms/step - loss: 3.5000
Epoch 20/20
49/50 \x1b[32m━━━━━━\x1b[0m 0s 2ms/step - accuracy: 0.4 - loss: 2.6000
Epoch 20: saving model to out.keras
50/50 \x1b[32m━━━━━━\x1b[0m 1s 2ms/step - accuracy: 0.5 - loss: 2.5000 - val_loss: 2.7500
50/50 - 0s - 2ms/step - accuracy: 0.5 - loss: 7.0000
""",
    "Megatron": """  lr ...................... 0.0001
 [2025-01-02 10:00:00] iteration       10/     500 | elapsed time per iteration (ms): 99.5 | \
learning rate: 1.0E-05 | lm loss: 3.500000E+00 | loss scale: 1.0 | number of nan iterations:   0 |
 [2025-01-02 10:00:09] iteration       20/     500 | elapsed time per iteration (ms): 98.5 | \
learning rate: 1.0E-05 | lm loss: 2.500000E+00 | loss scale: 1.0 | number of nan iterations:   0 |
 validation loss at iteration 20 | lm loss value: 2.750000E+00 | lm loss PPL: 1.564263E+01 |
 validation loss at iteration 20 on test set | lm loss value: 9.0E+00 | lm loss PPL: 8.1E+03 |
""",
    "fairseq": """\
2025-01-02 10:00:00 | INFO | train_inner | epoch 001:  10 / 15 loss=3.5, nll_loss=3, num_updates=10
2025-01-02 10:00:05 | INFO | train | epoch 001 | loss 4.0 | nll_loss 3.5 | num_updates 15
2025-01-02 10:00:09 | INFO | train_inner | epoch 002:   5 / 15 loss=2.5, nll_loss=2, num_updates=20
2025-01-02 10:00:10 | INFO | valid | epoch 002 | valid on 'valid' subset | loss 2.75 | \
nll_loss 2.2 | num_updates 20 | best_loss 2.7
""",
    "fairseq's JSON": """\
[2025-01-02 10:00:00,1][train_inner][INFO] - {"update": 0.5, "loss": "3.5", "num_updates": "10"}
[2025-01-02 10:00:09,1][train_inner][INFO] - {"update": 1.0, "loss": "2.5", "num_updates": "20"}
[2025-01-02 10:00:10,1][valid][INFO] - {"valid_loss": "2.75", "valid_num_updates": "20"}
""",
    "name=value": """{"lr": 0.1, "seed": 1}
INFO:root:step=10 loss=tensor(3.5, grad_fn=<MeanBackward0>) acc=10%
INFO:root:step=20 loss=tensor(2.5, grad_fn=<MeanBackward0>) acc=20%
INFO:root:step=20 val_loss=2.75
""",
    "name:value": "step:10/20 train_loss:3.5\nstep:20/20 train_loss:2.5\nstep:20/20 val_loss:2.75",
    "bare counters, and a validation loop": """\
Train: [0/2][10/20]\tTime 0.3 (0.4)\tLoss 3.5 (3.9)
Train: [0/2][20/20]\tTime 0.3 (0.4)\tLoss 2.5 (2.5)
Test: [0/2]\tLoss 2.5 (2.5)
Test: [1/2]\tLoss 3.0 (2.75)
""",
    "means over an epoch": """Epoch [1/1], Step [10/20], Loss: 3.5
Epoch [1/1], Step [20/20], Loss: 2.5
Epoch 1 | Train: loss 3.0 acc 0.1 | Val: loss 2.75 acc 0.2
""",
    "among bars without values": f"""{BAR.format(0, 0)}\r{BAR.format(100, 20)}
Epoch 10: train loss 3.5
{BAR.format(0, 0)}\r{BAR.format(50, 10)}\r{BAR.format(100, 20)}
7it [00:01, 6.0it/s]
Epoch 20: train loss 2.5, val loss 2.75
""",
    "a loss named by its kind": "Step 10/ 20; ppl: 33.1; xent: 3.5;\n"
    "Step 20/ 20; ppl: 12.2; xent: 2.5;\nStep 20/ 20; valid xent: 2.75\n",
    "a bar's postfix": """\
Epoch 0:  50%|#| 10/20 [00:01<00:01, 9it/s, v_num=0, train_loss=3.5]\r\
Epoch 0: 100%|#| 20/20 [00:02<00:00, 9it/s, v_num=0, train_loss=2.5, val_loss=2.75]
""",
}
SAVED = {
    "as is": str.encode,
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "NULs from a crash": lambda log: log.replace("\n", "\n\0\0\0", 1).encode(),
    "a torn character": lambda log: "▏█".encode()[:-1] + b"\n" + log.encode(),
    "utf-16": lambda log: log.encode("utf-16"),
    "colours": lambda log: "".join(f"\x1b[1;32m{w}\x1b[0m " for w in log.split(" ")).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("trainer", LOGS)
def test_a_log_gives_its_losses_however_it_was_saved(read, series, trainer, saved):
    history = read(SAVED[saved](LOGS[trainer]))
    assert history.format == "console log"
    assert series(history) == {10: 3.5, 20: 2.5}
    assert series(history, "val_loss") == {20: 2.75}


def test_other_values_keep_their_names_and_roles(read):
    _, metrics = next(read(LOGS["Megatron"]).rows())
    assert (metrics["lr"], metrics["loss_scale"]) == (1e-5, 1)
    assert metrics["elapsed time per iteration (ms)"] == 99.5


def test_non_finite_values_and_thousands(series):
    losses = series("step 1,000 loss inf\nstep 2,000 loss -nan\nstep 3,000 loss -0.5\n")
    assert (losses[1000], losses[3000]) == (math.inf, -0.5) and math.isnan(losses[2000])


def test_a_value_that_reads_two_ways_is_refused(read):
    with pytest.raises(HistoryError, match=r"line 2: '1,234' .* decimal comma"):
        read("step 1 loss 2,5\nstep 2 loss 1,234\n")


def test_a_progress_bar_that_buffering_left_behind_gives_no_steps(series):
    lines = [f"{{'loss': {9 - n}, 'learning_rate': 0.1, 'epoch': 0.{n}}}" for n in (1, 2, 3)]
    assert series("\n".join([BAR.format(100, 20), *lines])) == {1: 8, 2: 7, 3: 6}


def test_a_validation_that_stays_in_the_bar_counts_once(series):
    bar = "Epoch 1: 10%|#| {}/20 [00:01<00:01, 9it/s, loss=2, val_loss={}]\n"
    log = "".join(bar.format(step, 3 if step < 3 else 4) for step in (1, 2, 3, 4))
    assert series(log, "val_loss") == {1: 3, 3: 4}


def test_a_loss_of_another_name_can_be_chosen(read, series):
    assert series(read("it 1 ce=3\nit 2 ce=2\n", loss="ce")) == {1: 3, 2: 2}


def test_a_table_with_a_printed_title_is_still_a_table(read):
    assert read("Final loss: 2.0\nstep,loss,note\n1,3,loss 3\n2,2,loss 2\n").format == "CSV"


@pytest.mark.parametrize(
    ("names", "bar"),
    [
        ("gpu_mem box obj cls labels", "100%|##| 8/8 [00:02<00:00,  3.1it/s]"),
        ("GPU_mem box_loss cls_loss dfl_loss Instances", "100% ━━━━━━ 8/8 3.1it/s 2.6s"),
    ],
)
def test_a_table_that_leads_a_progress_bar_gives_the_sum_of_each_epochs_last_row(
    series, names, bar
):
    def epoch(number, box):
        rows = "\r".join(f"  {number}/9  2.1G  {value}  2  0.5  31: {bar}" for value in (9, box))
        return f"\n  Epoch {names}\n{rows}\n  Class Images P R: {bar}\n  all 128 0.6 0.5\n"

    assert series("anchors: n=9, 8,9, 12,20\n" + epoch(1, 3) + epoch(2, 1)) == {1: 5.5, 2: 3.5}


def test_attempts_that_count_batches_within_epochs_are_kept_apart(runs):
    attempts = [[4, 3.9, 3.8, 3.7], [4, 3.9, 3.7, 3.7], [2.1, 2.05, 2, 1.95]]
    log = "".join(
        f"Epoch: [{row // 2}][{row % 2 * 30}]\tLoss {loss}\n"
        for losses in attempts
        for row, loss in enumerate(losses)
    )
    found = runs(log)
    assert [list(one.values()) for one in found.values()] == attempts
    assert list(found["attempt 1"]) == [0, 30, 60, 90]
