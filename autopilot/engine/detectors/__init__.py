"""The detectors: rules that read observations and report what is wrong."""
