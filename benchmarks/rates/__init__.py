"""The sweep from a hundredth to a hundred times the tuned learning rate."""
