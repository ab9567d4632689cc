"""Reads what a training script printed: nanoGPT, the Trainer, Keras, Megatron, fairseq and others.

`_parse_line` knows no trainer. A value is a number after a name, as in `loss: 2.5`, `loss=2.5` or
`'loss': '2.5'`, and a counter is a bare `10/400`, as progress bars print. `_Log` adds what takes
several lines to know: the epoch in a heading, the step in a progress bar, and which are summaries.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path

from autopilot.scan import names
from autopilot.scan.source import (
    PROGRESS_BAR,
    Cells,
    Entry,
    HistoryError,
    Source,
    parse_number,
    read_lines,
)

_SAMPLE_LINES = 100_000  # a file is recognised by these; some trainers print thousands first
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 20  # of a line, which can be a whole JSON document
_BAR_STEP = "progress bar step"
_JSON = re.compile(r"""[\[{,\s]*"[^"]*"\s*:""")
_TQDM = re.compile(r"\d+/\d+ \[[\d:]+<")
_KERAS = re.compile(r"\s*\d+/(\d+|Unknown)\b.* - [\w ]+: ")
_KERAS_HEADING = re.compile(r"\s*Epoch \d+/\d+")
_BACKSPACES = re.compile("\x08+")

_MAX_LINE = 10_000  # characters; longer lines are dumps of data
_MAX_NAME_WORDS = 6

_NON_FINITE = r"(?<!of\ )(?:nan|inf(?:inity)?)(?!\w)"  # but not in "number of nan iterations"
_NUMBER = rf"[-+]?(?:(?:\d+(?:,\d+)*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|{_NON_FINITE})"
_TOKEN = re.compile(
    rf"""(?<![\w.@/-])(?:
        (?P<clock>\d+(?:[-/]\d+){{2}}(?:T[\d:.,]+)?|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?(?![\d/]))
      | (?P<number>{_NUMBER})
        (?:\s*(?:/|\ of\ )\s*(?P<total>\d+(?:,\d{{3}})*(?![\d.])|\?|unknown))?
        (?P<unit>%|[a-zµ]+(?:/[a-z]+)?)?
        (?:\ \((?P<mean>{_NUMBER})\))?)""",
    re.VERBOSE | re.IGNORECASE,
)
# Before a value: the end of its name, then perhaps `:` or `=`, a quote, a bracket or `tensor(`.
_LEAD_IN = re.compile(
    r"""(?:\ is|\ of)?['"\]]?\s*[:=]?\s*\#?(?:(?:tensor|array|np\.float\d+)\()?['"\[]?\s*$"""
)
_SEPARATOR = re.compile(r"""[|,;:={}\[\]'"<>\t*#]|\s-+\s|-{2,}|\.\s|\.{2,}|^\s*\)|\((?![^()]*\))""")
_BLANKS = re.compile(r"\s+")  # squeezed first, since `_LEAD_IN` backtracks over long runs of them
_LOG_LEVEL = re.compile(r".*\b(?:INFO|DEBUG|WARNING)\b")
_NAME = re.compile(r"[^\W\d_][\w ./@()%-]*$")
_COUNTED = re.compile(r"(?:^|(?<!per) )((?:global )?step|iter|iteration|epoch|batch)$", re.I)


@dataclass(slots=True)
class _ConsoleLine:
    """What one line holds."""

    values: dict[str, float | str] = field(default_factory=dict)  # text where it reads two ways
    step: float | None = None
    step_total: str | None = None  # the 400 of `step 10/400`
    epoch: float | None = None
    counters: list[tuple[float, str]] = field(default_factory=list)  # each count and its total


def is_console_log(path: Path) -> bool:
    """Whether more of the first lines are printed metrics than rows of a table or of JSON."""
    printed = structured = 0
    header, table = "", _BarTable()
    for text in _first_lines(path):
        if not text.strip():
            continue
        if (row := table.row(text)) or PROGRESS_BAR.search(text):  # it could pass for a header
            printed += _holds_metrics(row or _parse_line(text))
        elif _JSON.match(text):
            structured += any(map(names.is_known, re.findall(r'"([^"]*)"\s*:', text)))
        elif header and _is_row_under(header, text):
            structured += 1
        elif _holds_metrics(_parse_line(text)):
            printed += 1
        elif any(map(names.is_known, re.findall(r"\w+", text[:_MAX_LINE]))):
            header = text
        if max(printed, structured) >= _SAMPLE_ROWS:
            break
    return printed > structured


def read_console(path: Path) -> Source:
    # Buffering can write a whole block of printed lines far from the bar that counted them.
    sample = [cells for _, cells in islice(_entries(path), _SAMPLE_ROWS)]
    counts = [cells[_BAR_STEP] for cells in sample if cells.keys() >= {_BAR_STEP, "loss"}]
    bars_fit = sum(a == b for a, b in pairwise(counts)) <= len(counts) / 10
    entries = _with_bar_steps(_entries(path), bars_fit)
    aliases = {"norm": "grad_norm"}  # as llm.c and its relatives print it
    return Source("console log", entries, chronological=True, aliases=aliases)


def _first_lines(path: Path) -> Iterator[str]:
    # A JSON document may be one line of over the limit. Any other fault comes up again later.
    with contextlib.suppress(HistoryError):
        for text in islice(read_lines(path), _SAMPLE_LINES):
            yield text[:_SAMPLE_CHARACTERS]


class _BarTable:
    """A table whose rows lead a progress bar, under a header that begins with the epoch.

    Ultralytics prints one. A row is redrawn with the mean of the epoch so far.
    """

    def __init__(self) -> None:
        self._header: list[str] = []

    def row(self, text: str) -> _ConsoleLine | None:
        """The values of the next line, if it is such a row."""
        text = text[:_MAX_LINE]
        bar = PROGRESS_BAR.search(text)
        cells = text[: bar.start() if bar else None].rstrip(": ").split()
        if not bar and len(cells) > 1 and all(map(str.isidentifier, cells)):
            self._header = cells if names.rank(cells[0], "epoch") else self._header
        elif bar and len(cells) == len(self._header) > 0 and _TOKEN.fullmatch(cells[0]):
            return _parse_line(", ".join(map("{}={}".format, self._header, cells)))
        return None


def _is_row_under(header: str, text: str) -> bool:
    for separator in ",;\t|":
        cells = text.split(separator)
        if len(cells) == header.count(separator) + 1 > 1 and any(map(_is_number, cells)):
            return True
    cells = text.split()
    long_table = "value" in header.lower().split() and len(cells) == len(header.split())
    return long_table or all(map(_is_number, cells))


def _is_number(cell: str) -> bool:
    return isinstance(parse_number(cell.strip('" \n'), "."), float)


def _holds_metrics(line: _ConsoleLine) -> bool:
    counted = line.step is not None or line.epoch is not None
    losses = (names.rank(name, "loss") or names.rank(name, "val_loss") for name in line.values)
    return bool(line.values) and (counted or any(losses))


def _with_bar_steps(entries: Iterable[Entry], bars_fit: bool) -> Iterator[Entry]:
    for place, cells in entries:
        step = cells.pop(_BAR_STEP, None)
        if step is not None and bars_fit:
            cells["step"] = step
        yield place, cells


def _entries(path: Path) -> Iterator[Entry]:
    log = _Log()
    for number, whole in enumerate(read_lines(path), 1):
        text = _BACKSPACES.split(whole.rstrip("\x08\n"))[-1]  # a bar that redraws itself
        yield from log.read(number, text)
    yield from log.end_epoch()


class _Log:
    """Turns a log's lines into rows, remembering what earlier lines said."""

    def __init__(self) -> None:
        self._heading: float | None = None  # the latest epoch on a line without metrics
        self._bars: dict[str, float] = {}  # the count of each progress bar, by its total
        self._latest_bar = ""
        self._training_total: str | None = None  # of the counter on the lines with a training loss
        self._has_steps = False  # a training loss has come with a step
        self._has_inner = False  # fairseq's `train_inner` lines, beside which `train` is a summary
        self._shown: dict[str, float | str] = {}  # the values in the latest progress bar
        self._table = _BarTable()
        self._running_mean: tuple[object, Entry] | None = None  # the latest, and whose it is
        self._in_keras_epoch = False

    def read(self, number: int, text: str) -> Iterator[Entry]:
        if row := self._table.row(text):
            if self._running_mean and self._running_mean[0] != row.epoch:
                yield from self.end_epoch()
            self._running_mean = (row.epoch, (number, {**row.values, "epoch": row.epoch}))
            return
        line = _parse_line(text)
        in_bar = bool(_TQDM.search(text))
        if in_bar and line.counters:
            count, self._latest_bar = line.counters[-1]
            self._bars[self._latest_bar] = count
        is_heading = line.epoch is not None and line.step is None and not _holds_loss(line)
        if is_heading and (line.epoch != self._heading or _KERAS_HEADING.match(text)):
            yield from self.end_epoch()
            self._heading, self._in_keras_epoch = line.epoch, True
        if not _holds_metrics(line) or "train_runtime" in line.values:  # the Trainer's summary
            return
        if _KERAS.match(text) and line.counters and line.epoch is None:
            yield from self._keras_line(number, line)
            return
        if in_bar and not text.rstrip().endswith("}"):
            self._drop_stale(line)
        self._has_inner |= "train_inner" in text
        is_summary = self._has_inner and "train_inner" not in text
        if not (is_summary and any(names.rank(name, "loss") for name in line.values)):
            yield number, self._row(line)

    def end_epoch(self) -> Iterator[Entry]:
        """Yields the last of an epoch's running means, which is the only one that is a row."""
        if self._running_mean:
            yield self._running_mean[1]
        self._running_mean, self._in_keras_epoch = None, False

    def _keras_line(self, number: int, line: _ConsoleLine) -> Iterator[Entry]:
        total = line.counters[0][1]
        if self._running_mean and self._running_mean[0] not in (total, "Unknown"):
            yield from self.end_epoch()  # the bar of an `evaluate` call
        if self._in_keras_epoch:
            self._running_mean = (total, (number, {**line.values, "epoch": self._heading}))
            if any(names.rank(name, "val_loss") for name in line.values):
                yield from self.end_epoch()

    def _drop_stale(self, line: _ConsoleLine) -> None:
        """A progress bar shows the latest validation again each time that it is drawn."""
        earlier, self._shown = self._shown, line.values
        line.values = {
            name: value
            for name, value in line.values.items()
            if repr(earlier.get(name)) != repr(value) or not names.words(name) & names.HELD_OUT
        }

    def _row(self, line: _ConsoleLine) -> Cells:
        cells: Cells = dict(line.values)
        training = [name for name in cells if names.rank(name, "loss")]
        step, total, epoch = line.step, line.step_total, line.epoch
        if step is None and line.counters:
            step, total = line.counters[-1]
            if len(line.counters) > 1 and epoch is None:  # [3/300][10/1251]
                epoch = line.counters[0][0]
        if step is None and self._bars and cells.keys() & {"learning_rate", "eval_loss"}:
            # The Trainer prints no step, but its progress bar does.
            total = self._latest_bar if training else self._training_total
        if training and self._has_steps and step is None and total is None:
            for name in training:  # a mean over the epoch, among the losses of single steps
                cells[f"epoch_{name}"] = cells.pop(name)
        elif training:
            self._has_steps |= step is not None
            self._training_total = total
        elif total not in (None, self._training_total) and (self._has_steps or line.step is None):
            step = total = None  # it counts validation batches
        if step is not None:
            cells["step"] = step
        elif total in self._bars:
            cells[_BAR_STEP] = self._bars[total or ""]
        if (epoch := self._heading if epoch is None else epoch) is not None:
            cells["epoch"] = epoch
        return cells


def _holds_loss(line: _ConsoleLine) -> bool:
    return any("loss" in names.words(name) for name in line.values)


def _parse_line(text: str) -> _ConsoleLine:
    line = _ConsoleLine()
    text = text[:_MAX_LINE].replace("\u2212", "-").replace("\u00a0", " ")
    phase = ""  # such as "val", after a word that says that the values from there on are held out
    steps: list[tuple[names.Rank, float, str | None]] = []
    end = 0
    for token in _TOKEN.finditer(text):
        before, end = text[end : token.start()], token.end()
        name, named_phase = _read_name(before[-200:])
        phase = phase if named_phase is None else named_phase
        if token["clock"]:
            continue
        if before == "][" and line.epoch is not None and not token["total"]:  # Epoch: [3][50]
            name = "batch"
        step_rank = names.rank(name.removeprefix("valid_"), "step")  # fairseq's valid_num_updates
        is_epoch = names.rank(name, "epoch")
        if step_rank or is_epoch or (token["total"] and not name):
            count = float(token["number"].replace(",", ""))
            if token["unit"]:  # as in "step 25ms"
                continue
            if step_rank:
                steps.append((step_rank, count, token["total"]))
            elif is_epoch:
                line.epoch = count
            else:
                line.counters.append((count, token["total"]))
        elif name and not token["total"]:
            if phase and not names.words(name) & names.PHASES:
                name = names.in_phase(name, phase)
            # A validation loop prints each batch's value, then the mean so far in brackets.
            written = token["mean"] if phase and token["mean"] else token["number"]
            value = parse_number(written + ("%" if token["unit"] == "%" else ""))
            if value is not None:
                line.values.setdefault(name, value)
    if steps:
        # Of equals the last is taken: fairseq's `update` counts epochs, and `num_updates` steps.
        _, line.step, line.step_total = min(reversed(steps), key=lambda step: step[0])
    return line


@lru_cache(maxsize=4096)
def _read_name(before: str) -> tuple[str, str | None]:
    """Splits the text before a number into the number's name, and the phase that it announces.

    The phase is a word such as "val", empty for training, and None where the text names neither.
    """
    text = _BLANKS.sub(lambda blanks: "\t" if "\t" in blanks[0] else " ", before)
    text = _LEAD_IN.sub("", _LOG_LEVEL.sub("", text), count=1)
    *context, last = _SEPARATOR.split(text)
    found = _NAME.search(last)
    name = " ".join(found[0].split()).removesuffix(" value") if found else ""
    if counted := _COUNTED.search(name):  # "validation loss at iteration" names a step
        context.append(name[: counted.start()])
        name = counted[1]
    elif names.words(name) <= names.PHASES:
        context.append(name)
        name = ""
    elif name.count(" ") >= _MAX_NAME_WORDS:
        name = ""
    phase = None
    for word in re.findall(r"[^\W\d_]+", " ".join(p for p in context if not _is_path(p)).lower()):
        if word in names.HELD_OUT:
            phase = word
        elif word in names.TRAINING:
            phase = ""
    return name, phase


def _is_path(text: str) -> bool:
    """A logger may print `eval.py` or `/data/test/`, which says nothing about the values."""
    return "/" in text or ".py" in text
