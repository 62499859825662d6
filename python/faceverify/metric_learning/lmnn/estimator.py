"""LMNN as a scikit-learn transformer."""

from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_scalar
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from faceverify.metric_learning.lmnn.lbfgs import LBFGS
from faceverify.metric_learning.lmnn.objective import ActiveSet, Objective
from faceverify.metric_learning.lmnn.shrinkage import select_shrinkage

INITIAL_ROUND_STEPS = 4  # L-BFGS steps between two impostor searches
MAX_ROUND_STEPS = 16
MAX_VALIDATION_STEPS = 50  # of each fit that compares shrinkages

type Shrinkage = float | Literal["auto"]


class LMNN(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Large margin nearest neighbour (Weinberger and Saul, 2009), as in the CB-VGG paper's Eq. 2 and 3.

    Learns a linear map that minimises each sample's distance to its `n_neighbors` nearest same-class samples (target
    neighbours), and keeps samples of other classes a unit margin farther away. A small class uses all of its samples
    as target neighbours; a singleton is only an impostor. With one class, or only singletons, the map is the identity.

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of target neighbours.
    shrinkage : float or "auto", default="auto"
        The strength of the regularisation towards the Euclidean metric. It adds `shrinkage * |L / s - I|^2` times the
        initial loss per anchor, where sI is the initial map. 0 is the paper's objective, which overfits unless samples
        far outnumber features. "auto" is `10 * max(0, 1 - n_samples / (60 * n_features))`, not counting singletons;
        or a tenth of that, or 0, if either classifies held-out samples significantly better.
    max_iter : int, default=200
        The maximum number of L-BFGS steps.
    tol : float, default=1e-4
        Optimisation stops when the relative decrease of the loss per step, between two impostor searches, is below it.

    Attributes
    ----------
    components_ : ndarray of shape (n_features, n_features)
        The linear map L.
    objective_ : float
        Eq. 2 at `components_`, over all triplets.
    shrinkage_ : float
        The shrinkage that was used.
    n_iter_ : int
        The number of L-BFGS steps.
    n_small_classes_ : int
        The number of classes with 2 to `n_neighbors` samples.
    n_singletons_ : int
        The number of classes with one sample.
    """

    def __init__(
        self, n_neighbors: int = 3, *, shrinkage: Shrinkage = "auto", max_iter: int = 200, tol: float = 1e-4
    ) -> None:
        self.n_neighbors = n_neighbors
        self.shrinkage = shrinkage
        self.max_iter = max_iter
        self.tol = tol

    def fit(self, X: ArrayLike, y: ArrayLike) -> LMNN:  # noqa: N803
        """Learn the linear map.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        LMNN
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter is out of range, `X` is not finite or has fewer than two samples, or `y` is continuous.
        """
        check_scalar(self.n_neighbors, "n_neighbors", Integral, min_val=1)
        check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        if isinstance(self.shrinkage, str) and self.shrinkage != "auto":
            raise ValueError(f'shrinkage must be "auto" or a number, not {self.shrinkage!r}')
        for name in ("tol",) if self.shrinkage == "auto" else ("shrinkage", "tol"):
            if not 0 <= check_scalar(getattr(self, name), name, Real) < np.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {getattr(self, name)}")
        x, classes = validate_data(self, X, y, dtype=[np.float64, np.float32], ensure_min_samples=2)
        if classes.dtype.kind not in "iuUS" and type_of_target(classes, "y", raise_unknown=True) == "continuous":
            raise ValueError(f"Unknown label type: y must contain class labels, not continuous {classes.dtype} values")
        _, labels, sizes = np.unique(classes, return_inverse=True, return_counts=True)
        self.n_singletons_ = int(np.sum(sizes == 1))
        self.n_small_classes_ = int(np.sum((sizes > 1) & (sizes <= self.n_neighbors)))
        is_auto = self.shrinkage == "auto"
        self.shrinkage_ = select_shrinkage(x, labels, self._fit_candidate) if is_auto else float(self.shrinkage)
        self.components_ = np.eye(x.shape[1])
        self.objective_ = 0.0
        self.n_iter_ = 0
        if sizes.max() == 1:
            return self

        order = np.argsort(labels, kind="stable")
        centered = x[order] - x.mean(axis=0, dtype=np.float64)
        rms_distance = float(np.sqrt(2 * np.vdot(centered, centered) / len(x))) or 1.0
        centered /= rms_distance
        objective = Objective(centered.astype(np.float32, order="C"), labels[order], self.n_neighbors)
        del centered
        if len(sizes) == 1:
            self.objective_ = objective.search_impostors(np.eye(x.shape[1], dtype=np.float32))[0] * rms_distance**2
            return self
        scale = objective.find_initial_scale()
        objective.x *= scale
        self.components_ = self._minimize_loss(objective).astype(np.float64) * (scale / rms_distance)
        return self

    def _fit_candidate(self, x: np.ndarray, labels: np.ndarray, shrinkage: float) -> np.ndarray:
        max_iter = min(self.max_iter, MAX_VALIDATION_STEPS)
        return LMNN(self.n_neighbors, shrinkage=shrinkage, max_iter=max_iter, tol=self.tol).fit(x, labels).components_

    def _minimize_loss(self, objective: Objective) -> np.ndarray:
        """Return the linear map that minimises `objective` plus the shrinkage penalty.

        L-BFGS steps on the active set alternate with a backtracking line search on the exact loss.
        """
        transform = identity = np.eye(objective.x.shape[1], dtype=np.float32)
        self.objective_, active_set = objective.search_impostors(transform)
        loss = self.objective_
        regularization_weight = self.shrinkage_ * loss / len(objective.anchors)

        def compute_penalty(transform: np.ndarray) -> float:
            return regularization_weight * float(np.linalg.norm(transform - identity)) ** 2

        def estimate_loss(active_set: ActiveSet, transform: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = objective.compute_loss_and_gradient(transform, active_set)
            return loss + compute_penalty(transform), gradient + 2 * regularization_weight * (transform - identity)

        ridge = self.shrinkage_ * len(identity) / len(objective.anchors)
        optimizer = LBFGS(_compute_preconditioner(objective.x, ridge))
        round_steps = INITIAL_ROUND_STEPS
        while self.n_iter_ < self.max_iter:
            max_steps = min(round_steps, self.max_iter - self.n_iter_)
            end_point, step_count = optimizer.minimize_loss(partial(estimate_loss, active_set), transform, max_steps)
            if step_count == 0:
                break
            self.n_iter_ += step_count
            for step_size in (1, 0.4, 0.1, 0.01):
                candidate = transform + step_size * (end_point - transform)
                exact_loss, active_set = objective.search_impostors(candidate)
                if (decrease := loss - exact_loss - compute_penalty(candidate)) >= 0:
                    break
            else:
                break
            transform = candidate
            loss -= decrease
            self.objective_ = exact_loss
            if decrease <= self.tol * step_count * step_size * loss:
                break
            round_steps = min(2 * round_steps, MAX_ROUND_STEPS) if step_size == 1 else max(round_steps // 2, 2)
        return transform

    def transform(self, X: ArrayLike) -> np.ndarray:  # noqa: N803
        """Apply the learned map.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            `X @ components_.T`; float32 if `X` is.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.
        ValueError
            If `X` is not finite or has a different number of features than in `fit`.
        """
        check_is_fitted(self)
        x = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        return x @ self.components_.T.astype(x.dtype, copy=False)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _compute_preconditioner(x: np.ndarray, ridge: float) -> np.ndarray:
    """Return the inverse covariance of `x`, regularised by `ridge`. It equalises convergence across feature scales."""
    variances, axes = np.linalg.eigh((x.T @ x).astype(np.float64))
    variances = np.maximum(variances, 0) / (variances.mean() or 1.0)
    return (axes / (variances + ridge + 1e-5) @ axes.T).astype(np.float32)
