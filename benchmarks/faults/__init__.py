"""The fault matrix: small real jobs, injected faults, and how much of each run is saved."""
