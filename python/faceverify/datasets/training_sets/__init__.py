"""Training sets: one module per format, each of which returns an `ImageDataset`. `formats` selects the module."""
