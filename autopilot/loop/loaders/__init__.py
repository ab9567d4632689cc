"""The seam at a DataLoader's fetch: unreadable samples, lost workers and samples behind NaNs."""
