"""Puts autopilot's text into an MLflow run's description, and keeps the user's own text."""

from collections.abc import Callable

_MAX_TAG_LENGTH = 8000
_MAX_OWN_LENGTH = 3500  # leaves room for a second pilot's


def merge_description(present: str, slot: int, text_within: Callable[[int], str]) -> str:
    """Replaces this pilot's part of `present`. `text_within` gives it, for a limit on its length.

    The part opens with visible words rather than a comment, which the list of runs would show.
    """
    name = "autopilot" if slot == 1 else f"autopilot.{slot}"
    opening, closing = f"{name}: ", f"<!-- {name}.end -->"
    before, found, after = present.partition(closing)
    if not found:
        before += "\n\n" * bool(before)
    elif (old_opening := f"<!-- {name}.begin -->") in before:  # as release 0.1 wrote it
        before = before.partition(old_opening)[0]
    elif (start := f"\n{before}".rfind(f"\n{opening}")) >= 0:
        before = before[:start]
    room = min(_MAX_TAG_LENGTH - len(before) - len(after) - 100, _MAX_OWN_LENGTH)
    text = f"{before}{opening}{text_within(room)}\n\n{closing}{after}"
    return text if len(text) <= _MAX_TAG_LENGTH else present
