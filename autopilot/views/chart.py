"""Draws the training and validation loss as a chart in the terminal."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from plotille import Canvas
from rich.console import Console
from rich.text import Text

from autopilot.views import wording
from autopilot.views.curves import BAD, FIRST, HIGH, LAST, LOW, Floats, means, merge, middles
from autopilot.views.report import RunReport

_HEIGHT = 13
_MAX_WIDTH = 120
_GUTTER = 9  # for the value labels
_LOG_RATIO = 30  # positive values that span more than this get a log scale
_HEADROOM = 3  # spikes may stretch the scale by this factor; beyond it they are cut off
_NOISE = 3  # a spike stands this many times higher above the line than is usual
_HUGE = 1e300
_BLANK = "\u2800"  # braille without dots
_TO_ASCII = str.maketrans("┤│└─┬▲░⠒", "+|+-+^=-")

Cells = dict[tuple[int, int], tuple[str, str]]  # (row, column) to (character, style)


@dataclass(frozen=True)
class _Axes:
    """The chart's ranges of steps and values, and their mapping to character cells."""

    first: float
    last: float
    low: float  # both as logarithms where `log` is set
    high: float
    log: bool
    width: int

    def x(self, steps: Floats) -> Floats:
        """The horizontal positions of steps, in braille dots, of which a column has two."""
        share = np.clip((steps - self.first) / (self.last - self.first), 0, 1)
        return np.asarray(np.rint(share * (2 * self.width - 1)))

    def y(self, values: Floats) -> Floats:
        """The vertical positions of values, in braille dots, of which a row has four."""
        scaled = np.log10(values.clip(10**self.low)) if self.log else values.clip(-_HUGE, _HUGE)
        share = (scaled.clip(self.low, self.high) - self.low) / (self.high - self.low)
        return np.asarray(np.rint(share * (4 * _HEIGHT - 1)))

    def column(self, step: float) -> int:
        return int(self.x(np.array([step]))[0]) // 2

    def value(self, row: int) -> float:
        scaled = self.high - (self.high - self.low) * row / (_HEIGHT - 1)
        return 10**scaled if self.log else scaled


def print_chart(run: RunReport, console: Console) -> None:
    """Prints the chart. Steps that share a column are averaged, and a dim bar shows any spike."""
    series = run.series()
    curves = {name: series[name].buckets() for name in ("loss", "val_loss") if name in series}
    if not any(np.isfinite(buckets[LOW]).any() for buckets in curves.values()):
        console.print(Text("There is no finite loss to draw.", "dim"))
        return
    width = max(10, min(console.width, _MAX_WIDTH) - _GUTTER - 2)
    axes, peak = _fit(list(curves.values()), run.steps, width)
    plain = console.options.ascii_only
    cells: Cells = {}
    legend = []
    if "loss" in curves:
        loss = merge(curves["loss"], axes.x(middles(curves["loss"])))
        cells |= _cells(_spikes(loss, axes), "dim cyan", plain)
        cells |= _cells(_line(loss, axes), "cyan", plain)
        legend.append(Text("⠒⠒ loss", "cyan"))
    if "val_loss" in curves:
        val = curves["val_loss"]
        if val.shape[1] > width // 2:  # a solid row of points would hide the training loss
            val = merge(val, axes.x(middles(val)) // 4)
        for x, y in zip(axes.x(middles(val)), axes.y(means(val)), strict=True):
            if np.isfinite(y):
                cells[_HEIGHT - 1 - int(y) // 4, int(x) // 2] = "o", "bold yellow"
        legend.append(Text("o val loss", "bold yellow"))
    marks, keys = _marks(run, list(curves.values()), axes)
    notes = ["log scale"] if axes.log else []
    if peak is not None:
        notes.append(f"the peak of {wording.number(peak)} is cut off")
    lines = [Text("  ").join([*legend, Text(", ".join(notes), "dim")])]
    lines += [_row(row, cells, axes) for row in range(_HEIGHT)]
    lines += _step_axis(axes)
    if keys:
        lines.insert(-1, Text(" " * (_GUTTER + 1)) + marks)
        lines.append(Text(" " * (_GUTTER + 1)) + Text("  ").join(keys))
    lines[0] = Text(" " * (_GUTTER + 1)) + lines[0]
    for line in lines:
        if plain:
            line.plain = line.plain.translate(_TO_ASCII)
        line.rstrip()
        console.print(line)


def _fit(curves: list[Floats], steps: int, width: int) -> tuple[_Axes, float | None]:
    """The axes, and the highest value where that lies above them."""
    curves = [curve[:, np.isfinite(curve[LOW])] for curve in curves]
    every = np.concatenate(curves, axis=1)
    peak = float(every[HIGH].max())
    drawn = [merge(one, middles(one) * 2 * width // max(steps, 1)) for one in curves if one.size]
    floor = min(means(one).min() for one in drawn)
    low, top = (float(np.clip(value, -_HUGE, _HUGE)) for value in (floor, peak))
    highs = [curve[HIGH].clip(-_HUGE, _HUGE) for curve in curves if curve.size]
    usual = float(max(max(one[0], np.quantile(one, 0.95)) for one in highs))
    high = min(top, low + _HEADROOM * (usual - low)) if usual > low else top
    cut = peak if high < peak else None
    if log := low > 0 and high > _LOG_RATIO * low:
        low, high = float(np.log10(low)), float(np.log10(high))
    if low == high:
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    first = float(every[FIRST].min())
    first = 0.0 if 0 < first <= steps / 4 else first
    return _Axes(first, max(float(every[LAST].max()), steps, first + 1), low, high, log, width), cut


def _canvas(axes: _Axes) -> Canvas:
    return Canvas(axes.width, _HEIGHT, xmax=2 * axes.width, ymax=4 * _HEIGHT)


def _line(buckets: Floats, axes: _Axes) -> Canvas:
    canvas = _canvas(axes)
    points = list(zip(axes.x(middles(buckets)), axes.y(means(buckets)), strict=True))
    for (x, y), (next_x, next_y) in pairwise([*points, points[-1]]):
        if np.isfinite(y):
            canvas.line(x, y, *((next_x, next_y) if np.isfinite(next_y) else (x, y)))
    return canvas


def _spikes(buckets: Floats, axes: _Axes) -> Canvas:
    canvas = _canvas(axes)
    line, peaks = axes.y(means(buckets)), axes.y(buckets[HIGH])
    heights = np.nan_to_num(peaks - line)
    noise = max(4.0, _NOISE * float(np.median(heights)))  # a row at least
    for x, low, high, height in zip(axes.x(middles(buckets)), line, peaks, heights, strict=True):
        if height >= noise:
            canvas.line(x, low, x, high)
    return canvas


def _cells(canvas: Canvas, style: str, plain: bool) -> Cells:
    substitute = ":" if style.startswith("dim") else "*"
    return {
        (row, column): (substitute if plain else character, style)
        for row, line in enumerate(canvas.plot("\n").split("\n"))
        for column, character in enumerate(line)
        if character != _BLANK
    }


def _row(row: int, cells: Cells, axes: _Axes) -> Text:
    label = "│" if row % 3 else f"{wording.number(axes.value(row))} ┤"
    body = (cells.get((row, column), " ") for column in range(axes.width))
    return Text.assemble((label.rjust(_GUTTER + 1), "dim"), *body)


def _step_axis(axes: _Axes) -> list[Text]:
    room = len(f"{axes.last:,.0f}") + 4
    least = max(1.0, (axes.last - axes.first) * room / axes.width)
    power = 10 ** int(np.log10(least))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    rule, labels = ["─"] * axes.width, "step".rjust(_GUTTER - 2)
    for step in range(-(-int(axes.first) // gap) * gap, int(axes.last) + 1, gap):
        column, label = axes.column(step), f"{step:,}"
        rule[column] = "┬"
        start = _GUTTER + 1 + min(column - len(label) // 2, axes.width + 1 - len(label))
        if start > len(labels):
            labels = labels.ljust(start) + label
    return [Text(" " * _GUTTER + "└" + "".join(rule), "dim"), Text(labels, "dim")]


def _marks(run: RunReport, curves: list[Floats], axes: _Axes) -> tuple[Text, list[Text]]:
    """The row under the axis and its legend. Later kinds of mark cover earlier ones."""
    decisions = [event.decision for event in run.timeline.decisions() if not event.superseded]
    acted = [(d.step, d.step) for d in decisions if d.intervention]
    told = [(d.step, d.step) for d in decisions if not d.intervention]
    bad = [(step, step) for curve in curves for step in middles(curve)[curve[BAD] > 0]]
    real = run.start is not None and not any(d.dry_run for d in decisions)
    row: list[str | tuple[str, str]] = [" "] * axes.width
    kinds = (
        ("░", "discarded", "magenta", run.discarded),
        ("x", "not finite", "red", bad),
        ("!", "alert", "bold yellow", told),
        ("▲", "intervention" if real else "would intervene", "bold magenta", acted),
    )
    for mark, _, style, stretches in kinds:
        for first, last in stretches:
            for column in range(axes.column(first), axes.column(last) + 1):
                row[column] = mark, style
    keys = [Text(f"{mark} {name}", style) for mark, name, style, _ in kinds if (mark, style) in row]
    return Text.assemble(*row), keys[::-1]
