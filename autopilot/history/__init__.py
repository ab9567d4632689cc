"""Drives the core from a recorded run."""
