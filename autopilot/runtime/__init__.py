"""Drives the core from a live run. These modules only connect the layers below."""
