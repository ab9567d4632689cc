"""The checks that measure a training loop for silent mistakes. `core.detectors.mistakes` judges."""
