"""Verification benchmarks and pair lists: one module per protocol or format, each of which returns a `PairSet`."""
