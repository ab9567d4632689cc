"""The config as validated values. `autopilot.loading` reads it from files."""
