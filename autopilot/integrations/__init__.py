"""Callbacks that put Lightning and the Hugging Face Trainer under autopilot."""
