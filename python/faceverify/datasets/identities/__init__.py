"""Matching of identities between data sets: by label, by name, by duplicate image and by fingerprint."""
