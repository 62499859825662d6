"""Large margin nearest neighbour metric learning."""

from faceverify.metric_learning.lmnn.estimator import LMNN

__all__ = ["LMNN"]
