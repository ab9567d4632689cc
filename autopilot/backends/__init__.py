"""Reading gradients, skipping an update and handling optimizer state, for each kind of stack."""
