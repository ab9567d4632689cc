"""Reads CSV and other delimited text, including the series that TensorBoard's page downloads."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from autopilot.scan import names
from autopilot.scan.source import (
    MAX_COLUMNS,
    MIXED,
    PROGRESS_BAR,
    Cells,
    Entry,
    HistoryError,
    Location,
    NoteCounter,
    Scalar,
    Source,
    decimal_mark,
    merge_scalars,
    parse_number,
    read_lines,
)

_SAMPLE_LINES = 1000  # the layout is worked out from these
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")  # such as #DIV/0!, which is no comment
_FORMATS = {",": "CSV", ";": "CSV", "\t": "TSV", "|": "text table", " ": "text table"}

_DOWNLOAD = "TensorBoard download"
# A browser adds " (1)" to the name of a second download.
_DOWNLOAD_NAME = re.compile(
    r"run[-_](?P<run>.*?)[-,]tag[-_](?P<tag>.+?)( ?\(\d+\))?\.csv(\.gz)?", re.I
)


class _Layout(NamedTuple):
    """A candidate separator and header line. The one with the highest `fit` is used."""

    fit: tuple[int, bool, int]  # known names, whether the rows fit under it, width
    separator: str
    line: int
    header: list[str]


def read_table(path: Path, notes: list[str]) -> Source:
    """Reads CSV or other delimited text, finding the separator, header and decimal mark."""
    sample = list(islice(read_lines(path), _SAMPLE_LINES))
    if any(max(len(line.split()), *map(line.count, ",;|")) > MAX_COLUMNS for line in sample):
        raise HistoryError(f"it is over the limit of {MAX_COLUMNS:,} columns")
    layouts = [layout for separator in ",;\t|" if (layout := _find_header(sample, separator))]
    # Spaces come last, since they also occur inside names.
    if not any(layout.fit[2] > 1 for layout in layouts) and (spaced := _find_header(sample, " ")):
        layouts.append(spaced)
    if not layouts:
        raise HistoryError(
            f"found no header with rows of numbers under it in the first {_SAMPLE_LINES:,} lines "
            f"(it begins {''.join(sample).strip()[:60]!r}); a table needs a line such as "
            "'step,loss', then a row for each step, and a console log needs lines such as "
            "'step 10, loss 2.5'"
        )
    layout = max(layouts, key=lambda layout: layout.fit)
    namesakes: set[str] = set()
    entries = _csv_entries(path, layout, sample, notes, namesakes)
    return Source(_FORMATS[layout.separator], entries, namesakes=namesakes)


def _split_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str], bool]]:
    """Yields each row's line number, its cells, and whether its line has a line end."""
    finished = True

    def prepared() -> Iterator[str]:
        nonlocal finished
        for line in lines:
            finished = line.endswith("\n")
            if line.startswith("#") and not _SPREADSHEET_ERROR.match(line):
                line = line[1:] if _is_header(line[1:].split(separator)) else ""
            elif PROGRESS_BAR.search(line):  # a table that was printed among progress bars
                line = ""
            yield line.strip() if separator == " " else line

    reader = csv.reader(prepared(), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            if reader.line_num > start and not _quotes_close(row, separator):
                raise csv.Error("a quote is never closed")
            yield start, row, finished
            start = reader.line_num + 1
    except csv.Error as error:
        raise HistoryError(f"line {start}: {error}; check its quotes") from None


def _quotes_close(row: list[str], separator: str) -> bool:
    """An open quote swallows the rows after it, which then show as lines of numbers in a cell."""
    swallowed = (line for cell in row for line in cell.splitlines()[1:])
    return not any(_count_numbers(line.split(separator)) > 1 for line in swallowed)


def _count_numbers(row: list[str]) -> int:
    return sum(isinstance(parse_number(cell, "."), float) for cell in row)


def _is_header(row: list[str]) -> bool:
    return sum(map(names.is_known, row)) > 1 and not _count_numbers(row)


def _width(row: list[str]) -> int:
    return max((place for place, cell in enumerate(row, 1) if cell.strip()), default=0)


def _find_header(sample: list[str], separator: str) -> _Layout | None:
    """Finds the first line with a known column name and numbers under it, else the likeliest."""
    found: list[_Layout] = []
    above: list[_Layout] = []
    try:
        for line, row, _ in _split_rows(sample, separator):
            known, count = sum(map(names.is_known, row)), _count_numbers(row)
            if not count or known > count:
                if _width(row):
                    above.append(_Layout((known, False, _width(row)), separator, line, row))
            elif above:
                best = max(above, key=lambda layout: layout.fit)
                known, _, width = best.fit
                found.append(best._replace(fit=(known, _width(row) <= width, width)))
                if known and width > 1 and _width(row) <= width:
                    return found[-1]
                above = []
    except HistoryError:
        pass  # quotes need not pair up under the wrong separator
    return max(found, key=lambda layout: layout.fit, default=None)


def _column_names(header: list[str], namesakes: set[str]) -> list[str]:
    """Tells blank and repeated names apart by their places, and adds those to `namesakes`."""
    taken: dict[str, None] = {}
    for place, cell in enumerate(header, 1):
        name = " ".join(cell.split())
        if not name or name in taken:
            name = f"{name} (column {place})".strip()
            namesakes.add(name)
        taken[name] = None
    return list(taken)


def _decimal_marks(sample: list[str], layout: _Layout) -> dict[int, str | None]:
    """Finds each column's decimal mark from its own numbers, or else from the whole table's."""
    proved: dict[int, set[str]] = {}
    try:
        for line, row, _ in _split_rows(sample, layout.separator):
            for place, cell in enumerate(row if line > layout.line else ()):
                marks = proved.setdefault(place, set())
                if mark := decimal_mark(cell):
                    marks.add(mark)
    except HistoryError:
        pass  # reported when the rows are read
    overall = set().union(*proved.values())
    settled = {place: marks or overall for place, marks in proved.items()}
    return {
        place: MIXED if len(marks) > 1 else min(marks, default=None)
        for place, marks in settled.items()
    }


def _csv_entries(
    path: Path, layout: _Layout, sample: list[str], notes: list[str], namesakes: set[str]
) -> Iterator[Entry]:
    header = _column_names(layout.header, namesakes)
    width = _width(layout.header)
    marks = _decimal_marks(sample, layout)
    text_rows = NoteCounter("Left out rows that hold no number")
    for line, row, finished in _split_rows(read_lines(path), layout.separator):
        if line <= layout.line:
            continue
        cells: Cells = {}
        for place, (name, cell) in enumerate(zip(header, row, strict=False)):
            if cell and (value := parse_number(cell, marks.get(place))) is not None:
                cells[name] = value
        if float not in map(type, cells.values()) and not _count_numbers(row):
            if _is_header(row):  # a resumed run writes its header again, perhaps another one
                header, width = _column_names(row, namesakes), _width(row)
            elif cells:
                text_rows.add(line)
        elif len(row) > width and _width(row) > len(header):
            raise HistoryError(
                f"line {line} has {_width(row)} cells and the header has {len(header)}: "
                f"{layout.separator.join(row)[:80]!r}. Name every column in the header, and put "
                f"quotes around values that hold {layout.separator!r}"
            )
        elif len(row) < width and not finished:
            notes.append(f"Left out line {line}, the last, which is cut short.")
        elif len(row) < width and layout.separator == " ":
            raise HistoryError(
                f"line {line} has {len(row)} cells and the header has {width}, and spaces do not "
                "show which are empty: separate the cells with commas or tabs"
            )
        else:
            yield line, cells
    text_rows.report(notes)


def name_download(table: Source, path: Path, notes: list[str]) -> Source:
    """Gives the `Value` column of a TensorBoard download its tag's name, which is in the file's.

    A download's columns are always `Wall time,Step,Value`. Other tables are left as they are.
    """
    entries = iter(table.entries)
    first = list(islice(entries, 100))
    table = replace(table, entries=chain(first, entries))
    columns = {name.lower().replace("_", " "): name for _, cells in first for name in cells}
    if (
        not columns.keys() >= {"wall time", "step", "value"}
        or columns.keys() & names.METRIC_COLUMNS
    ):
        return table
    if parsed := _run_and_tag(path):
        name = parsed[1]
    elif "loss" in names.words(path.stem):
        name = path.stem
    else:
        name = "loss"
        notes.append(
            "The file's name does not say what 'Value' is. It is taken as the training loss "
            "unless --column val_loss=Value is given."
        )
    return replace(table, format=_DOWNLOAD, chronological=True, aliases={columns["value"]: name})


def find_downloads(files: list[Path]) -> list[Location]:
    """Groups the downloads among `files` by run, so that a run's series are read together."""
    runs: dict[str, dict[Path, str]] = defaultdict(dict)
    for file in files:
        if parsed := _run_and_tag(file):
            run, metric = parsed
            runs[str(file.parent / run)][file] = metric
    return [Location(run, partial(_read_downloads, series)) for run, series in runs.items()]


def _run_and_tag(path: Path) -> tuple[str, str] | None:
    """Returns the run and the metric: `run-a_val-tag-loss.csv` gives `a` and `val/loss`."""
    if not (match := _DOWNLOAD_NAME.fullmatch(path.name)):
        return None
    run, _, last = match["run"].rpartition("_")  # the page writes a folder's slash as "_"
    if last.lower() in names.PHASES:
        return run, f"{last}/{match['tag']}"
    return match["run"], match["tag"]


def _read_downloads(series: dict[Path, str], notes: list[str]) -> list[Source]:
    streams = [_downloaded_scalars(path, name, notes) for path, name in series.items()]
    return [Source(_DOWNLOAD, merge_scalars(streams), "value", chronological=True)]


def _downloaded_scalars(path: Path, name: str, notes: list[str]) -> Iterator[Scalar]:
    for line, cells in read_table(path, notes).entries:
        row = {column.lower().replace("_", " "): value for column, value in cells.items()}
        match row.get("wall time"), row.get("step"), row.get("value"):
            case float(time), float(step), float(value):
                yield Scalar(time, step, name, value)
            case float(), float(), None:
                pass  # an empty cell was not logged
            case _:
                raise HistoryError(f"{path.name}, line {line}: expected a time, a step and a value")
