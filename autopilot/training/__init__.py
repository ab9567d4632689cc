"""Works on the torch objects of a live run: hooks, measurements, snapshots and checkpoints."""
