"""Evaluation of features on pair sets: scorers, cross-validation, metrics and their statistics.

A per-fold metric is computed in `metrics.compute_metrics`; a scoring method is a class in `scorers`.
"""
