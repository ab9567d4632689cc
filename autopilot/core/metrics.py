"""Reading metrics by name: which belong to a validation, and which follow from others."""

import math
import re
from collections.abc import Mapping

PERPLEXITY_OF = {"perplexity": "loss", "val_perplexity": "val_loss"}

_VALIDATION_PREFIX = re.compile(r"(val|valid|validation|eval|dev|test)[_/.]", re.IGNORECASE)


def is_validation_metric(name: str) -> bool:
    """Whether the name marks a validation metric, as `val_loss` and `eval/accuracy` do."""
    return _VALIDATION_PREFIX.match(name) is not None


def read_metric(metrics: Mapping[str, float], name: str) -> float | None:
    """The metric's value, or None. A perplexity that was not reported follows from its loss."""
    if name in metrics:
        return metrics[name]
    loss = metrics.get(PERPLEXITY_OF.get(name, name))
    return None if loss is None else math.exp(min(loss, 700.0))
