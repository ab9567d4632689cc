"""Works on recorded runs: verifies a journal, tries other policies on it, or scans any log."""
