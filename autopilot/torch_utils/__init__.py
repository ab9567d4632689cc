"""Helpers for torch objects, shared by every layer that touches them."""
