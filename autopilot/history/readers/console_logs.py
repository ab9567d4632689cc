"""Reads what a training script printed: nanoGPT, the Trainer, Keras, Megatron, fairseq and others.

`console_lines` parses each line. This module adds what takes several lines to know: the epoch in
a heading, the step in a progress bar, and which lines are summaries.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path

from autopilot.history.readers import names, numbers, text_files
from autopilot.history.readers.console_lines import ConsoleLine, parse_line
from autopilot.history.readers.source import Cells, Entry, HistoryError, Source

SAMPLE_LINES = 100_000  # a file is recognised by these; some trainers print thousands first
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 20  # of a line, which can be a whole JSON document
_BAR_STEP = "progress bar step"
_JSON = re.compile(r"""[\[{,\s]*"[^"]*"\s*:""")
_TQDM = re.compile(r"\d+/\d+ \[[\d:]+<")
_KERAS = re.compile(r"\s*\d+/(\d+|Unknown)\b.* - [\w ]+: ")
_KERAS_HEADING = re.compile(r"\s*Epoch \d+/\d+")
_BACKSPACES = re.compile("\x08+")


def is_console_log(path: Path) -> bool:
    """Whether more of the first lines are printed metrics than rows of a table or of JSON."""
    printed = structured = 0
    header = ""
    for text in _first_lines(path):
        if not text.strip():
            continue
        if _JSON.match(text):
            structured += any(map(names.is_known, re.findall(r'"([^"]*)"\s*:', text)))
        elif header and _is_row_under(header, text):
            structured += 1
        elif _holds_metrics(parse_line(text)):
            printed += 1
        elif any(map(names.is_known, re.findall(r"\w+", text))):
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
        for text in islice(text_files.lines(path), SAMPLE_LINES):
            yield text[:_SAMPLE_CHARACTERS]


def _is_row_under(header: str, text: str) -> bool:
    for separator in ",;\t|":
        cells = text.split(separator)
        if len(cells) == header.count(separator) + 1 > 1 and any(map(_is_number, cells)):
            return True
    cells = text.split()
    long_table = "value" in header.lower().split() and len(cells) == len(header.split())
    return long_table or all(map(_is_number, cells))


def _is_number(cell: str) -> bool:
    return isinstance(numbers.parse(cell.strip('" \n'), "."), float)


def _is_loss(name: str, role: str) -> bool:
    return names.rank(name, role) is not None


def _holds_metrics(line: ConsoleLine) -> bool:
    counted = line.step is not None or line.epoch is not None
    losses = (_is_loss(name, "loss") or _is_loss(name, "val_loss") for name in line.values)
    return bool(line.values) and (counted or any(losses))


def _with_bar_steps(entries: Iterable[Entry], bars_fit: bool) -> Iterator[Entry]:
    for place, cells in entries:
        step = cells.pop(_BAR_STEP, None)
        if step is not None and bars_fit:
            cells["step"] = step
        yield place, cells


def _entries(path: Path) -> Iterator[Entry]:
    log = _Log()
    for number, whole in enumerate(text_files.lines(path), 1):
        text = _BACKSPACES.split(whole.rstrip("\x08\n"))[-1]  # a bar that redraws itself
        yield from log.read(number, text)
    yield from log.end_keras_epoch()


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
        self._keras: tuple[str, Entry] | None = None  # the epoch's latest line, and its total
        self._in_keras_epoch = False

    def read(self, number: int, text: str) -> Iterator[Entry]:
        line = parse_line(text)
        in_bar = bool(_TQDM.search(text))
        if in_bar and line.counters:
            count, self._latest_bar = line.counters[-1]
            self._bars[self._latest_bar] = count
        is_heading = line.epoch is not None and line.step is None and not _holds_loss(line)
        if is_heading and (line.epoch != self._heading or _KERAS_HEADING.match(text)):
            yield from self.end_keras_epoch()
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
        if not (is_summary and any(_is_loss(name, "loss") for name in line.values)):
            yield number, self._row(line)

    def end_keras_epoch(self) -> Iterator[Entry]:
        if self._keras:
            yield self._keras[1]
        self._keras, self._in_keras_epoch = None, False

    def _keras_line(self, number: int, line: ConsoleLine) -> Iterator[Entry]:
        """Keras redraws the mean of the epoch so far, so only an epoch's last line is a row."""
        total = line.counters[0][1]
        if self._keras and self._keras[0] not in (total, "Unknown"):
            yield from self.end_keras_epoch()  # the bar of an `evaluate` call
        if self._in_keras_epoch:
            self._keras = (total, (number, {**line.values, "epoch": self._heading}))
            if any(_is_loss(name, "val_loss") for name in line.values):
                yield from self.end_keras_epoch()

    def _drop_stale(self, line: ConsoleLine) -> None:
        """A progress bar shows the latest validation again each time that it is drawn."""
        earlier, self._shown = self._shown, line.values
        line.values = {
            name: value
            for name, value in line.values.items()
            if repr(earlier.get(name)) != repr(value) or not names.words(name) & names.HELD_OUT
        }

    def _row(self, line: ConsoleLine) -> Cells:
        cells: Cells = dict(line.values)
        training = [name for name in cells if _is_loss(name, "loss")]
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


def _holds_loss(line: ConsoleLine) -> bool:
    return any("loss" in names.words(name) for name in line.values)
