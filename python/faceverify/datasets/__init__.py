"""Data sets: readers for training and for verification, identity matching, downloads, and the demo data."""
