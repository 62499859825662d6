"""The experiments of both papers as cached steps, with their tables, figures and verdicts."""
