"""`autopilot run`, which protects a training script that has not been edited.

The command (`command.py`) replaces itself with a plain `python SCRIPT`, with one more folder on
PYTHONPATH. That folder's `sitecustomize.py` calls `hooks.install`, there and in every Python
process that the script starts. Nothing is hooked, and torch is not loaded, until the script
imports it. `optimizer_watch.py` then opens a run at each optimizer's first update.
"""
