"""Error rates over all pairs of some images, with intervals that treat identities, not pairs, as independent."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from faceverify.evaluation.statistics import INTERVAL_QUANTILES
from faceverify.verifier.results import Rate


@dataclass(frozen=True, eq=False)
class PairScores:
    """Scores of all image pairs: `matrix[i, j]` is the score of images i and j.

    `labels` holds the identity of each image, as consecutive integers from 0.
    """

    matrix: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray, labels: np.ndarray) -> PairScores:
        return cls(embeddings @ embeddings.T, labels)

    def get_pair_mask(self, genuine: bool) -> np.ndarray:
        """Return an upper-triangular mask of the genuine pairs if `genuine` is true, else of the impostor pairs."""
        return np.triu((self.labels[:, None] == self.labels) == genuine, 1)

    def get_impostor_scores(self) -> np.ndarray:
        """Return the scores of the impostor pairs, in ascending order."""
        return np.sort(self.matrix[self.get_pair_mask(genuine=False)])

    def compute_false_accept_rates(self, thresholds: np.ndarray) -> list[Rate]:
        accept_counts, pair_counts = self._count_accepted_pairs(thresholds, genuine=False)
        total_count = pair_counts.sum() / 2  # an impostor pair is counted for both of its identities
        squared_sizes = np.bincount(self.labels).astype(float) ** 2
        cluster_weight = (squared_sizes.sum() ** 2 - squared_sizes @ squared_sizes) / 2 / total_count**2
        return _compute_rates(accept_counts, pair_counts, total_count, cluster_weight)

    def compute_true_accept_rates(self, thresholds: np.ndarray) -> list[Rate] | None:
        """Return the true-accept rate at each of `thresholds`, or None if there is no genuine pair."""
        accept_counts, pair_counts = self._count_accepted_pairs(thresholds, genuine=True)
        has_pairs = pair_counts > 0
        if not has_pairs.any():
            return None
        cluster_weight = pair_counts @ pair_counts / pair_counts.sum() ** 2
        return _compute_rates(accept_counts[has_pairs], pair_counts[has_pairs], pair_counts.sum(), cluster_weight)

    def compute_identity_scores(self) -> np.ndarray:
        """Return the matrix of the mean scores between the images of every two identities."""
        weights = 1 / np.bincount(self.labels)[self.labels].astype(np.float32)
        averaging = sparse.csr_array((weights, (self.labels, np.arange(len(self.labels)))))
        return averaging @ (averaging @ self.matrix).T

    def find_duplicate_identities(self) -> list[tuple[int, int]]:
        """Return pairs of multi-image labels whose mean score exceeds the median genuine score, highest first."""
        candidates = np.flatnonzero(np.bincount(self.labels) > 1)
        if not len(candidates):
            return []
        mean_scores = np.triu(self.compute_identity_scores()[np.ix_(candidates, candidates)], 1)
        rows, columns = np.nonzero(mean_scores > max(np.median(self.matrix[self.get_pair_mask(genuine=True)]), 0))
        order = np.argsort(-mean_scores[rows, columns])
        return list(zip(candidates[rows[order]].tolist(), candidates[columns[order]].tolist(), strict=True))

    def _count_accepted_pairs(self, thresholds: np.ndarray, genuine: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the accepted pair counts by identity and by each of `thresholds`, and the pair counts by identity.

        The genuine pairs are counted if `genuine` is true, else the impostor pairs.
        """
        identity_count = self.labels.max() + 1
        accept_counts = np.empty((identity_count, len(thresholds)))
        pair_counts = np.empty(identity_count)
        for label in range(identity_count):
            mask = self.labels == label
            rows = self.matrix[mask]
            scores = np.sort(rows[:, mask][np.triu_indices(len(rows), 1)] if genuine else rows[:, ~mask], axis=None)
            accept_counts[label] = len(scores) - np.searchsorted(scores, thresholds)
            pair_counts[label] = len(scores)
        return accept_counts, pair_counts


def _compute_rates(
    accept_counts: np.ndarray, pair_counts: np.ndarray, total_count: float, cluster_weight: float
) -> list[Rate]:
    """Return a rate for every column of `accept_counts`, with a leave-one-identity-out jackknife variance.

    Rare errors are clustered, as with two similar identities, and a sample may contain no such cluster. So each bound
    assumes one more cluster whose pairs all have the extreme outcome (Fay and Feuer, 1997). `cluster_weight` is a
    cluster's fraction of the `total_count` pairs.
    """
    identity_count = len(pair_counts)
    rates = accept_counts.sum(axis=0) / pair_counts.sum()
    deviations = (accept_counts - pair_counts[:, None] * rates) / np.maximum(total_count - pair_counts, 1)[:, None]
    upper_quantile = INTERVAL_QUANTILES[1]
    t_correction = (special.stdtrit(max(identity_count - 1, 1), upper_quantile) / special.ndtri(upper_quantile)) ** 2
    # The factor 2 gives a prediction interval: a new sample of identities has the same variance again.
    variance = 2 * t_correction * (identity_count - 1) / identity_count * np.square(deviations).sum(axis=0)
    bounds = []
    for outcome, quantile in enumerate(INTERVAL_QUANTILES):
        mean = np.clip((rates + cluster_weight * outcome) / (1 + cluster_weight), 1e-15, 1 - 1e-15)
        total_variance = variance + (cluster_weight * (outcome - mean) / (1 + cluster_weight)) ** 2
        effective_size = np.maximum(mean * (1 - mean) / total_variance - 1, 1)
        bound = special.betaincinv(mean * effective_size, (1 - mean) * effective_size, quantile)
        bounds.append(np.where(rates == outcome, outcome, bound))
    lower = np.minimum(np.floor(bounds[0] * total_count) / total_count, rates)  # an integer pair count, possibly 0
    upper = np.maximum(np.ceil(bounds[1] * total_count) / total_count, rates)
    return [Rate(*row) for row in np.column_stack([rates, lower, upper]).tolist()]
