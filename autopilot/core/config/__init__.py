"""The config as validated values. `autopilot.config_loading` reads it from files."""
