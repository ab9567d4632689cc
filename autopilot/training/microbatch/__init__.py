"""Splitting a batch into micro-batches when it does not fit in memory."""
