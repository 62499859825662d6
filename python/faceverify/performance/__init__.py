"""The cases of `faceverify benchmark`, and the result format and tables that it shares with benchmarks/*.py."""
