"""The table that the inspection functions return. It prints in at most 80 columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

WIDTH = 80


@dataclass(frozen=True, repr=False)
class Table:
    """Rows that print as a table.

    Iterate for the rows as dicts, or look one up by its first column: `table["0.weight"]`.
    """

    rows: Sequence[dict[str, Any]]
    empty: str = "Nothing to show."

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: str | int) -> dict[str, Any]:
        if isinstance(key, int):
            return self.rows[key]
        return {next(iter(row.values())): row for row in self.rows}[key]

    def __repr__(self) -> str:
        if not self.rows:
            return self.empty
        columns = [self._column(key) for key in self.rows[0]]
        room = max(WIDTH - sum(len(column[0]) + 2 for column in columns[1:]), 9)
        width = min(len(columns[0][0]), room)
        lines = []
        for name, *cells in zip(*columns, strict=True):
            name = name.rstrip()
            if len(name) > width:  # on a line of its own, since a cut name cannot be searched for
                lines += [name[start : start + WIDTH] for start in range(0, len(name), WIDTH)]
                name = ""
            lines.append("  ".join([name.ljust(width), *cells]).rstrip())
        lines.insert(1, "-" * max(map(len, lines)))
        return "\n".join(lines)

    def _column(self, key: str) -> list[str]:
        cells = [key, *(_cell(row[key]) for row in self.rows)]
        align = str.ljust if isinstance(self.rows[0][key], str | tuple) else str.rjust
        width = max(map(len, cells))
        return [align(cell, width) for cell in cells]


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        text = f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
        return f"{value:.1e}" if 0 < abs(value) < 0.01 else text
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "scalar"
    return blank_control_characters(str(value))


def blank_control_characters(text: str) -> str:
    """Replaces control characters, which a terminal would interpret, with spaces."""
    return "".join(char if char.isprintable() else " " for char in text)
