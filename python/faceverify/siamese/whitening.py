"""Label-free whitening, which scales down the directions in which mined pairs differ; an extension of the paper."""

from collections.abc import Callable
from functools import partial

import numpy as np

from faceverify.errors import InputError
from faceverify.metric_learning.clustering import find_confident_pairs
from faceverify.metric_learning.projection import Projection, compute_mean_vector, compute_principal_axes

# Selected on held-out CelebA identities; see docs/methods.md.
DIMENSION_COUNT = 500
ROUND_COUNT = 2
SHRINKAGE = 0.3  # fraction of the mean within-pair variance that is added in every direction
MIN_PAIR_COUNT = 10 * DIMENSION_COUNT  # to estimate the scatter matrix, even if few pairs are confident
MAX_PCA_SAMPLES = 20_000
BLOCK_SIZE = 8192
IDENTICAL_EMBEDDINGS_MESSAGE = "all faces have the same embedding; pair mining needs at least 2 distinct embeddings"


def fit_whitening(
    vectors: np.ndarray, k: int, gpu: int | None = None, nuisance_differences: np.ndarray | None = None
) -> Projection:
    """Fit a projection that whitens the differences between confident mutual nearest neighbours.

    Parameters
    ----------
    vectors : ndarray of shape (n_samples, n_features)
        The embeddings. No labels are needed.
    k : int
        Two samples are a candidate pair if each is among the `k` nearest neighbours of the other.
    gpu : int, optional
        The GPU for the neighbour search. By default, one is used if available.
    nuisance_differences : ndarray of shape (n_differences, n_features), optional
        Differences between embeddings that are unrelated to identity. They have the same total weight as the pairs.

    Returns
    -------
    Projection
        Maps embeddings to at most 500 dimensions, in which they are compared by cosine.

    Raises
    ------
    InputError
        If all `vectors` are equal.
    """
    find_pairs = partial(find_confident_pairs, k=k, min_pair_count=MIN_PAIR_COUNT, gpu=gpu)
    return fit_pair_whitening(vectors, find_pairs, nuisance_differences)


def fit_pair_whitening(
    vectors: np.ndarray, find_pairs: Callable[[np.ndarray], np.ndarray], nuisance_differences: np.ndarray | None = None
) -> Projection:
    """Return the within-class covariance normalisation of `vectors` (Hatch, Kajarekar and Stolcke, 2006).

    The classes are the index pairs that `find_pairs` returns. It receives half-whitened principal components in the
    first round, and then the previous round's output. `nuisance_differences` is as in `fit_whitening`.
    """
    mean = compute_mean_vector(vectors)
    if (vectors == vectors[0]).all():
        raise InputError(IDENTICAL_EMBEDDINGS_MESSAGE)
    axes = compute_principal_axes(vectors[:: len(vectors) // MAX_PCA_SAMPLES + 1] - mean, DIMENSION_COUNT)
    points = np.concatenate([Projection(mean, axes)(block) for block in _split_into_blocks(vectors)])
    variances = points.var(axis=0, dtype=np.float64)
    scaling = np.diag(variances**-0.25)
    nuisance_scatter = 0
    if nuisance_differences is not None:
        differences = nuisance_differences @ axes.T
        nuisance_scatter = differences.T @ differences / len(differences)
    for _ in range(ROUND_COUNT):
        pairs = np.unique(np.sort(find_pairs(points @ scaling.T.astype(np.float32))), axis=0)
        scatter = np.zeros_like(scaling)
        for block in _split_into_blocks(pairs):
            differences = points[block[:, 0]] - points[block[:, 1]]
            scatter += differences.T @ differences / len(pairs)
        ridge = SHRINKAGE * max(scatter.diagonal().mean(), 1e-4 * variances.mean())  # all pairs may be duplicates
        eigenvalues, eigenvectors = np.linalg.eigh(scatter + nuisance_scatter)
        scaling = (eigenvectors / np.sqrt(eigenvalues + ridge)).T
    return Projection(mean, (scaling @ axes).astype(np.float32))


def _split_into_blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // BLOCK_SIZE + 1)
