"""Looks inside a model without changing it."""
