"""Parses numbers as programs, spreadsheets and people write them."""

import math
import re
import unicodedata

MIXED = ".,"  # as a decimal mark: the table uses both

_ABSENT = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "<na>", "null", "none", "no log"}
)
_NON_FINITE = {"#num!": math.nan, "nan(ind)": math.nan, "-nan(ind)": math.nan, "∞": math.inf}
_WRAPPED = re.compile(
    r"""(?:tensor|array|(?:np\.)?float\d+)\(\[?([^,\])]+).*\)  # a printed scalar
      | \[([^,]+)\] | ="(.*)" | '([^']*)'?                     # a list of one; kept as text
      | (\d+)\ ?/\ ?\d+                                        # 10/500""",
    re.VERBOSE,
)
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: one and a bit, or over a thousand
_SPELLINGS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?"),
}


def parse(text: str, mark: str | None = None) -> float | str | None:
    """Returns the number in a cell, None if the cell is empty, or else its text.

    `mark` is the decimal mark, and only settles forms such as 1,234 and 1.234. Without it, a
    point is a decimal point and 1,234 is text. With `MIXED`, both are text.
    """
    if mark in (".", None) or "." not in text:
        try:
            return float(text)
        except ValueError:
            pass
    bare = _normalise(text)
    if bare in _ABSENT:
        return None
    if bare in _NON_FINITE:
        return _NON_FINITE[bare]
    percent = bare.endswith("%")
    bare = bare.removesuffix("%").rstrip()
    if not is_ambiguous(bare):
        mark = decimal_mark(bare)
    elif mark == MIXED or (mark is None and "," in bare):
        return text.strip()
    if mark == ",":
        bare = bare.replace(".", "").replace(",", ".")
    elif mark == ".":
        bare = bare.replace(",", "")
    try:
        return float(f"{bare}e-2" if percent else bare)
    except ValueError:
        return text.strip()


def decimal_mark(text: str) -> str | None:
    """Returns the decimal mark of a number that can be read only one way, or else None."""
    bare = _normalise(text).removesuffix("%").rstrip()
    marks = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(bare)]
    return marks[0] if len(marks) == 1 and any(map(str.isdigit, bare)) else None


def is_ambiguous(text: str) -> bool:
    return _AMBIGUOUS.fullmatch(text) is not None


def _normalise(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("\u2212", "-")
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0]
    return _GROUPING.sub("", text)
