"""Functions that inspect a model, its gradients or a batch without changing them."""

from autopilot.diagnostics.inspection import (
    activation_stats,
    batch_summary,
    dead_neurons,
    gradient_stats,
    memory_report,
)

__all__ = ["activation_stats", "batch_summary", "dead_neurons", "gradient_stats", "memory_report"]
