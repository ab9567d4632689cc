"""The checks that preflight runs."""
