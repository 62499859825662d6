"""Executors, which run the forward and backward passes of a layer graph."""
