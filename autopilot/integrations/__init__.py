"""Adapters from training frameworks to a Pilot."""
