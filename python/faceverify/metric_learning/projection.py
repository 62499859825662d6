"""PCA and LMNN, fitted together into one affine map."""

from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_EXACT_PCA_RANK = 2048
MAX_LMNN_DIMENSIONS = 512  # LMNN's cost is quadratic in the dimensions
MAX_LMNN_IMAGES = 6000  # and in the images. LFW, CFP and CACD-VS have fewer
IMAGES_PER_ROUND = 16  # per identity, in round-robin sampling
# Without shrinkage, LMNN overfits. These were tuned on CelebA and synthetic features; see docs/methods.md.
LMNN_SETTINGS: dict[str, Any] = {"n_neighbors": 3, "shrinkage": 10.0, "max_iter": 12}


@dataclass(frozen=True, eq=False)
class Projection:
    """The affine map from x to `matrix @ (x - mean)`."""

    mean: np.ndarray
    matrix: np.ndarray

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors - self.mean) @ self.matrix.T


def fit_projection(
    vectors: np.ndarray, labels: np.ndarray, pca: int, lmnn: bool, *, copy: bool = True
) -> tuple[Projection, dict[str, Any]]:
    """Fit centring, PCA and LMNN as one affine map.

    Parameters
    ----------
    vectors : ndarray of shape (n_images, n_features)
    labels : ndarray of shape (n_images,)
        The identity of each image. Only LMNN uses them.
    pca : int
        The maximum number of principal components; 0 disables PCA.
    lmnn : bool
        Whether to apply LMNN to the leading MAX_LMNN_DIMENSIONS components.
    copy : bool
        If false, `vectors` is overwritten.

    Returns
    -------
    projection : Projection
    metadata : dict
        The sizes of the fit, for metrics.json.
    """
    mean = compute_mean_vector(vectors)
    centered = np.subtract(vectors, mean, out=None if copy else vectors)
    centered /= max(centered.max(), -centered.min()) or 1  # prevents float32 overflow and underflow of the squares
    feature_count = centered.shape[1]
    matrix = compute_principal_axes(centered, pca) if pca else np.eye(feature_count, dtype=np.float32)
    if not lmnn:
        return Projection(mean, matrix), {"dimensions": len(matrix)}

    from faceverify.metric_learning.lmnn import LMNN  # slow to load

    axes = matrix[:MAX_LMNN_DIMENSIONS]
    if not pca and feature_count > MAX_LMNN_DIMENSIONS:
        axes = compute_principal_axes(centered, MAX_LMNN_DIMENSIONS)
    indices = sample_lmnn_indices(labels, np.random.default_rng(0))
    points = normalize_rows((centered @ axes.T)[indices])  # on unit vectors, Euclidean distance ranks like the cosine
    model = LMNN(**LMNN_SETTINGS).fit(points, labels[indices])
    # The dimensions outside `axes` are unchanged, so the transformed ones must retain their total variance.
    gain = np.linalg.norm(points) / (np.linalg.norm(model.transform(points)) or 1)
    update = (gain * model.components_ - np.eye(len(axes))).astype(np.float32) @ axes
    if pca:
        matrix[: len(axes)] += update
    else:
        matrix += axes.T @ update
    return Projection(mean, matrix), {
        "dimensions": len(matrix),
        "lmnn_dimensions": len(axes),
        "lmnn_images": len(indices),
        "lmnn_small_classes": model.n_small_classes_,
        "lmnn_singletons": model.n_singletons_,
    }


def sample_lmnn_indices(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return up to MAX_LMNN_IMAGES sorted indices into `labels`, sampled round-robin over the classes.

    `rng` shuffles the class order. Singleton classes are sampled last.
    """
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.empty_like(classes)  # within the class
    ranks[np.argsort(classes, kind="stable")] = np.arange(len(classes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    order = np.lexsort([rng.permutation(len(sizes))[classes], ranks // IMAGES_PER_ROUND, sizes[classes] == 1])
    return np.sort(order[:MAX_LMNN_IMAGES])


def compute_principal_axes(centered: np.ndarray, axis_count: int) -> np.ndarray:
    """Return the leading `axis_count` principal axes of the rows of `centered`, or fewer if its rank is lower."""
    max_rank = min(centered.shape)
    axis_count = min(axis_count, max_rank)
    if max_rank > MAX_EXACT_PCA_RANK and axis_count < max_rank // 2:
        from sklearn.utils.extmath import randomized_svd  # slow to load

        _, singular_values, axes = randomized_svd(centered, axis_count, n_oversamples=20, n_iter=4, random_state=0)
    else:
        samples = centered.astype(np.float64)
        is_wide = len(samples) == max_rank
        eigenvalues, eigenvectors = np.linalg.eigh(samples @ samples.T if is_wide else samples.T @ samples)
        singular_values = np.sqrt(np.maximum(eigenvalues[::-1][:axis_count], 0))
        axes = eigenvectors.T[::-1][:axis_count]
        if is_wide:
            axes = normalize_rows(axes @ samples)
    return axes[: max(1, np.sum(singular_values > 1e-5 * singular_values[0]))].astype(np.float32, order="C")


def compute_mean_vector(vectors: np.ndarray) -> np.ndarray:
    return vectors.mean(axis=0, dtype=np.float64).astype(np.float32)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` to unit L2 norm. Zero rows are unchanged."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    return vectors / np.where(norms > 0, norms, 1).astype(vectors.dtype)[:, None]
