"""Root-cause diagnosis: which layer, tensor or operation is behind a decision."""

from dataclasses import dataclass, field
from typing import Any

LOWER_RATE = "Lower the learning rate, lengthen the warm-up, or use a tighter clip_norm."


@dataclass(slots=True)
class Cause:
    """The explanation of a fault. `source` is its kind, and `where` the tensor or module."""

    summary: str
    advice: list[str]
    source: str | None = None
    where: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    conclusive: bool = True  # false where tracing the next occurrence would tell more
