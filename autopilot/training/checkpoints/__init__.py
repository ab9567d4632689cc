"""Checkpoints on disk: what goes into one, and how it is written and read safely."""
