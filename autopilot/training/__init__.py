"""The only place that changes torch objects."""
