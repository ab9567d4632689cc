"""Formats a run's config for the HTML report, as compact lines in the style of YAML."""

from collections.abc import Iterator, Mapping
from typing import Any

from autopilot.reports.wording import clean


def config_lines(config: Mapping[str, Any]) -> Iterator[str]:
    """A line for each policy, each detector and each other setting."""
    for key, value in config.items():
        if key == "policies":
            yield "policies:"
            yield from (clean(f"  - {_inline(policy, keep_empty=False)}") for policy in value)
        elif isinstance(value, Mapping) and value:
            yield clean(f"{key}:")
            yield from (clean(f"  {name}: {_inline(item)}") for name, item in value.items())
        else:
            yield clean(f"{key}: {_inline(value)}")


def _inline(value: Any, keep_empty: bool = True) -> str:
    """Formats a value on one line. Without `keep_empty`, keys with empty values are left out."""
    if isinstance(value, Mapping):
        items = [(k, v) for k, v in value.items() if keep_empty or v not in (None, {}, [])]
        return "{" + ", ".join(f"{key}: {_inline(item, keep_empty)}" for key, item in items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_inline(item, keep_empty) for item in value) + "]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)
