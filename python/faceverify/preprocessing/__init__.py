"""Conversion of an image to a net's input: cropping, alignment and normalisation."""
