"""Downloading, unpacking and checking published data sets."""
