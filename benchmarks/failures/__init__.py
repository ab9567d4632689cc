"""What ends real runs, done to real processes that `autopilot run --restarts` looks after."""
