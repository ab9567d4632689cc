"""Connects a live training run to the pure core. Start with `session.py`."""
