"""Every patch of torch and every private name of it, and plain helpers for its objects."""
