"""Verification metrics. A pair is accepted when its score is at least the threshold."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Roc:
    """A ROC curve from (0, 0) to (1, 1). Point i + 1 has the false- and true-accept rates at `thresholds[i]`."""

    far: np.ndarray
    tar: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, same: np.ndarray) -> Roc:
        """Compute the curve of `scores`, where the mask `same` marks genuine pairs. Tied scores give one point."""
        negated_scores, ranks = np.unique(-scores, return_inverse=True)
        false_accepts, true_accepts = (
            np.cumsum(np.bincount(ranks[mask] + 1, minlength=len(negated_scores) + 1)) for mask in (~same, same)
        )
        return cls(false_accepts / false_accepts[-1], true_accepts / true_accepts[-1], -negated_scores)

    @property
    def auc(self) -> float:
        return float(np.diff(self.far) @ (self.tar[1:] + self.tar[:-1]) / 2)

    @property
    def eer(self) -> float:
        """The equal error rate of the linearly interpolated curve."""
        return float(np.interp(1, self.far + self.tar, self.far))

    def get_tar_at_far(self, far: float) -> float:
        """Return the highest true-accept rate among the thresholds whose false-accept rate is at most `far`."""
        return float(self.tar[np.searchsorted(self.far, far, side="right") - 1])


def compute_metrics(scores: np.ndarray, same: np.ndarray, thresholds: np.ndarray) -> dict[str, float]:
    """Return the accuracy, EER and AUC of one fold, by their keys in metrics.json.

    `scores`, the genuine-pair mask `same`, and `thresholds` each have one entry per pair.
    """
    roc = Roc.from_scores(scores, same)
    return {"accuracy": np.mean((scores >= thresholds) == same), "eer": roc.eer, "auc": roc.auc}


def find_best_threshold(scores: np.ndarray, same: np.ndarray, genuine_fraction: float) -> float:
    """Return the threshold on `scores` with the maximum accuracy, or the median of tied thresholds.

    The mask `same` marks genuine pairs, and `genuine_fraction` is their prior probability.
    """
    roc = Roc.from_scores(scores, same)
    accuracies = genuine_fraction * roc.tar + (1 - genuine_fraction) * (1 - roc.far)
    best_indices = np.flatnonzero(accuracies >= accuracies.max() - 1e-12)
    midpoints = (roc.thresholds[:-1] + roc.thresholds[1:]) / 2
    candidates = [np.nextafter(roc.thresholds[0], np.inf), *midpoints, roc.thresholds[-1]]
    return float(candidates[best_indices[len(best_indices) // 2]])
