"""Records, config, detectors and the engine: values in, values out."""
