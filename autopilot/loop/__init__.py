"""The training loop under guard: its hooks, each update, and how a run ends."""
