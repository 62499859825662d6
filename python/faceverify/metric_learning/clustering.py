"""Label-free pairs of high purity, and their clusters; an extension of the Siamese paper."""

import math

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from faceverify.metric_learning.pair_mining import mine_pairs, select_mutual_pairs
from faceverify.metric_learning.projection import normalize_rows

# The neighbours at these ranks are mostly other identities, so their cosines describe a face's impostors.
BACKGROUND_RANKS = (20, 30, 40, 50)
# Selected on CelebA's training partition; see docs/methods.md. About 3 in 4 pairs at this confidence are genuine.
MIN_CONFIDENCE = 4.5
CONFIDENCE_STEP = 0.5
MIN_PAIRS_PER_SAMPLE = 0.1
MAX_CLUSTER_SIZE = 30  # stops one false pair from joining two large clusters
BLOCK_SIZE = 4096


def find_confident_pairs(
    vectors: np.ndarray, k: int, min_pair_count: int, gpu: int | None = None, min_confidence: float = MIN_CONFIDENCE
) -> np.ndarray:
    """Return the mutual nearest neighbours that are much closer than the other neighbours of both.

    A pair's confidence is its cosine minus the mean cosine of both rows' neighbours at BACKGROUND_RANKS, in units of
    the mean decrease in cosine over those ranks. In that unit, one threshold suits different features and set sizes.

    Parameters
    ----------
    vectors : ndarray of shape (n_samples, n_features)
        The embeddings. A zero row is in no pair.
    k : int
        Two rows are candidates if each is among the `k` nearest neighbours of the other.
    min_pair_count : int
        If fewer pairs reach `min_confidence`, this many of the most confident candidates are returned.
    gpu : int, optional
        The GPU for the neighbour search. By default, one is used if available.
    min_confidence : float

    Returns
    -------
    ndarray of shape (n_pairs, 2)
        Row indices, with the lower one first, in descending order of confidence.
    """
    indices = np.flatnonzero(vectors.any(axis=1))
    if len(indices) < 2:
        return np.empty((0, 2), np.int64)
    points = normalize_rows(vectors[indices])
    neighbors = mine_pairs(points, points[:0], max(k, *BACKGROUND_RANKS), -1, gpu=gpu)[0].reshape(len(points), -1, 2)
    ranks = np.minimum(BACKGROUND_RANKS, neighbors.shape[1])
    background = np.stack([compute_pair_cosines(points, neighbors[:, rank - 1]) for rank in ranks])
    pairs = select_mutual_pairs(neighbors[:, :k].reshape(-1, 2), len(points))
    pairs = pairs[pairs[:, 0] < pairs[:, 1]]
    margins = compute_pair_cosines(points, pairs) - background.mean(axis=0)[pairs].mean(axis=1)
    confident_count = np.count_nonzero(margins >= min_confidence * (background[0] - background[-1]).mean())
    return indices[pairs[np.argsort(-margins, kind="stable")[: max(confident_count, min_pair_count)]]]


def find_clusters(vectors: np.ndarray, k: int, round_index: int, gpu: int | None = None) -> np.ndarray:
    """Return the result of `cluster_pairs` for the confident pairs among the `k` mutual neighbours in `vectors`.

    The required confidence falls with `round_index`: a trained net gains more from coverage than it loses to errors.
    """
    min_pair_count = math.ceil(MIN_PAIRS_PER_SAMPLE * len(vectors))
    pairs = find_confident_pairs(vectors, k, min_pair_count, gpu, MIN_CONFIDENCE - CONFIDENCE_STEP * round_index)
    return cluster_pairs(pairs, len(vectors))


def cluster_pairs(pairs: np.ndarray, sample_count: int) -> np.ndarray:
    """Return a cluster index for each of `sample_count` samples, by single linkage along `pairs`, in their order.

    A pair is skipped if its cluster would exceed MAX_CLUSTER_SIZE. A sample that joins no other has the index -1.
    """
    clusters = DisjointSet(range(sample_count))
    for first, second in pairs.tolist():
        if clusters.subset_size(first) + clusters.subset_size(second) <= MAX_CLUSTER_SIZE:
            clusters.merge(first, second)
    roots = np.array([clusters[index] if clusters.subset_size(index) > 1 else -1 for index in range(sample_count)])
    return np.where(roots < 0, -1, np.searchsorted(np.unique(roots[roots >= 0]), roots))


def compute_cluster_statistics(cluster_indices: np.ndarray, identity_indices: np.ndarray | None) -> dict[str, object]:
    """Return the number of clusters in `cluster_indices`, the fraction of samples in them, and their purity.

    Purity is the mean, over clustered samples, of the fraction of the cluster's other samples with the same identity.
    It is None if `identity_indices` is None.
    """
    is_clustered = cluster_indices >= 0
    clusters = cluster_indices[is_clustered]
    sizes = np.bincount(clusters)
    purity = None
    if identity_indices is not None:
        keys = np.column_stack([clusters, identity_indices[is_clustered]])
        _, groups, group_sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        purity = float(np.mean((group_sizes[groups] - 1) / (sizes[clusters] - 1)))
    return {"clusters": len(sizes), "coverage": float(is_clustered.mean()), "purity": purity}


def compute_pair_cosines(points: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the cosine of each of `pairs`, which are indices into the unit vectors `points`."""
    blocks = np.array_split(pairs, len(pairs) // BLOCK_SIZE + 1)
    return np.concatenate([np.vecdot(points[block[:, 0]], points[block[:, 1]]) for block in blocks])
