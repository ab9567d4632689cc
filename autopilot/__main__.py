"""Runs the `autopilot` command as `python -m autopilot`."""

from autopilot.cli import main

main()
