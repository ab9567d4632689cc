"""Recovery from running out of memory: recognising it, and trying a batch again in parts."""
