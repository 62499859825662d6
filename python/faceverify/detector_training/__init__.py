"""Training of the face detectors, one package per detector."""
