"""Training of the landmark net on scenes that are composed from portraits."""
