"""Jobs that need more memory than there is, in loops that know nothing of that."""
