"""The config as validated values. `autopilot.config.loading` reads it from files."""
