import gzip
import math

import pytest

from autopilot.scan import source
from autopilot.scan.source import HistoryError

CLEAN = "step,loss,val_loss\n500,2.5,\n1000,1.125,1.75\n"
ROWS = [(500, {"loss": 2.5}), (1000, {"loss": 1.125, "val_loss": 1.75})]
SAME = {
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": "step;loss;val_loss\n500;2,5;\n1.000;1,125;1,75\n",
    "quoted decimal commas": 'step,loss,val_loss\n500,"2,5",\n1000,"1,125","1,75"\n',
    "thousands": 'step,loss,val_loss\n500,2.5,\n"1,000",1.125,1.75\n',
    "markdown": "|step|loss|val_loss|\n|-|-|-|\n| 500 | 2.5 | |\n| 1 000 | 1.125 | 1.75 |\n",
    "spaces": "# step  loss  val_loss\n 500   2.5   -\n 1000  1.125  1.75\n",
    "titles": "Training loss, by step\nseed,42\nlr,0.1\n\n" + CLEAN,
    "units": CLEAN.replace("\n", "\nupdates,nats,nats\n", 1),
    "no log": CLEAN.replace("2.5,", "2.5,No log"),
    "footer": CLEAN + "mean,1.8,1.75\n",
    "other names": CLEAN.replace("step,loss,val_loss", " Global Step , TRAIN_LOSS ,valLoss"),
    "header again": "step,loss\n500,2.5\nstep,val_loss,loss\n1000,1.75,1.125\n",
    "printed values": "step,loss,val_loss\n500/2000,tensor(2.5),NA\n1000/2000,[1.125],1.75\n",
    "torn last line": CLEAN + "1500,0.",
    "crlf and bom": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "among progress bars": CLEAN.replace("\n", "\n 50%|##  | 2/4 [00:01<00:01, 2.0it/s]\n"),
    "cp1252": ("Résumé\n" + CLEAN).encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


@pytest.mark.parametrize("kind", SAME)
def test_an_untidy_table_reads_like_the_clean_one(read, kind):
    assert list(read(SAME[kind]).rows()) == ROWS


def test_an_empty_cell_is_absent_and_a_logged_nan_is_kept(series):
    losses = series("step,loss,lr\n1,,0.1\n2,nan,0.1\n3,-inf,0.1\n")
    assert list(losses) == [2, 3] and math.isnan(losses[2]) and losses[3] == -math.inf


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("step,loss\n", "no header with rows"),
        ("1,2.5\n2,2.4\n", "no header with rows"),
        ("step,loss\n1,2.5\n2,#DIV/0!\n", "line 3: '#DIV/0!' in column 'loss' is not a number"),
        ("loss,step\n2.5,1\n#REF!,2\n", "line 3: '#REF!' in column 'loss'"),
        ("step;loss\n1;2,125\n2;1,875\n", "line 2: '2,125' .* decimal comma or a thousands"),
        ("step;loss;lr\n1.000;2,5;0.1\n2.000;1,5;0.1\n", "line 2: '1.000' .* thousands"),
        ("step;loss;lr\n5;2,5;0.1\n1.000;2,5;0.1\n2.000;1,5;0.1\n", "line 3: '1.000'"),
        ("step,loss\n1,3\ntwo,2\n3,1\n", "line 3: 'two' in column 'step'"),
        ("step,loss\n1,2,5\n2,2,4\n", "line 2 has 3 cells and the header has 2"),
        ('step,loss,note\n1,2.5,a\n2,2.4,"b\n3,2.3,c\n', "line 3: a quote is never closed"),
        ("step loss val_loss\n1 2 3\n2 3\n", "line 3 has 2 cells"),
        ("step,loss\n1,2\ninf,1\n", "line 3: inf in column 'step' is not a step"),
        (b"PK\x03\x04....", "zip archive"),
        (b"\x80\x02\x00\x00\x8a\x01", "no header with rows"),
        pytest.param("step,loss" + ",c" * 60_000 + "\n", "over the limit of 50,000", id="wide"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "gzip file is damaged"),
    ],
)
def test_an_unreadable_table_names_the_cause(read, content, message):
    with pytest.raises(HistoryError, match=f"^history: .*{message}"):
        read(content)


def test_an_endless_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE", 50)
    with pytest.raises(HistoryError, match="line 2 is over the limit"):
        read("step,loss\n" + "1," * 100)
