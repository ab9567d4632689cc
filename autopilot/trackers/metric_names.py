"""Turns any metric name into one that every tracker accepts."""

import re
import zlib
from functools import lru_cache

from autopilot.core.redact import redact
from autopilot.trackers.tracker_summary import FINAL, TOTAL

# Taken by autopilot's own counters and summaries.
_RESERVED = re.compile(
    f"{TOTAL}|step|status|headline|verdict|weights|what_happened|advice|report|intervention_table"
    f"|decisions/.*|{FINAL}.*"
)


def metric_name(name: str) -> str:
    """The name for an observed metric. One that autopilot uses itself gets an underscore."""
    return safe_name(f"{name}_" if _RESERVED.fullmatch(name) else name)


@lru_cache(maxsize=4096)
def safe_name(name: str) -> str:
    """`name` without what a tracker would reject. If it changes, a suffix keeps it unique."""
    name = redact(name)
    parts = re.sub(r"[^\w./ -]+", "_", name).split("/")
    clean = "/".join(part for part in parts if part.strip("."))[:200]
    if clean == name and name:
        return name
    return f"{clean.rstrip('_/')}_{zlib.crc32(name.encode(errors='replace')) & 0xFFFF:04x}"
