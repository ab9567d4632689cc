"""Shows a run to people: live on stderr, afterwards in the terminal, and as an HTML report."""
