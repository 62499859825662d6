"""Prototxt generators, one module per architecture, and the metadata of a trained model."""
