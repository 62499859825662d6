"""Reference computations that check the benchmarked outputs. They use float64 and share no code with the library."""

import numpy as np


def compute_lmnn_objective(points: np.ndarray, labels: np.ndarray, transform: np.ndarray, target_count: int) -> float:
    """Return the LMNN objective (Eq. 2 of the CB-VGG paper) of the matrix `transform` on `points` and `labels`.

    The sum is over all triplets. Each point's `target_count` target neighbors are selected in the input space.
    """
    points = points.astype(np.float64)
    projected = points @ transform.T
    squared_norms = (projected**2).sum(axis=1)
    total = 0.0
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        input_distances = ((points[members, None] - points[members]) ** 2).sum(axis=2)
        np.fill_diagonal(input_distances, np.inf)
        distances = squared_norms[members, None] + squared_norms - 2 * projected[members] @ projected.T
        targets = members[input_distances.argsort(axis=1)[:, : min(target_count, len(members) - 1)]]
        target_distances = np.take_along_axis(distances, targets, axis=1)
        hinge_losses = np.maximum(1 + target_distances[:, :, None] - distances[:, None, labels != label], 0)
        total += target_distances.sum() + hinge_losses.sum()
    return float(total)


def compute_exact_fraction(
    pairs: np.ndarray, anchors: np.ndarray, points: np.ndarray, anchor_indices: np.ndarray, neighbor_count: int
) -> float:
    """Return the fraction of `anchor_indices` for which the mined `pairs` equal an exact cosine search.

    For each of these rows of `anchors`, the search finds the `neighbor_count` nearest other rows of `points`, in order.
    """
    cosines = _normalize_rows(anchors[anchor_indices]) @ _normalize_rows(points).T
    if anchors is points:
        cosines[np.arange(len(anchor_indices)), anchor_indices] = -np.inf
    exact_count = 0
    for anchor_index, scores in zip(anchor_indices, cosines, strict=True):
        nearest = np.argpartition(-scores, neighbor_count)[:neighbor_count]
        exact_count += np.array_equal(pairs[pairs[:, 0] == anchor_index, 1], nearest[np.argsort(-scores[nearest])])
    return exact_count / len(anchor_indices)


def compute_min_cosine(vectors: np.ndarray, reference_vectors: np.ndarray) -> float:
    return float((_normalize_rows(vectors) * _normalize_rows(reference_vectors)).sum(axis=1).min())


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.reshape(len(vectors), -1).astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
