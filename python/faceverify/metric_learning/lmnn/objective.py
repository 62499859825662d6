"""The CB-VGG paper's Eq. 2 and 3 as a function of L, where M = L'L."""

import numpy as np

from faceverify.metric_learning.lmnn import kernels
from faceverify.metric_learning.lmnn.kernels import ActiveSet

BLOCK_SIZE = 256
MAX_ACTIVE_PAIRS = 500_000
MIN_CAPACITY_PER_ANCHOR = 64  # overrides MAX_ACTIVE_PAIRS


class Objective:
    """The loss on float32 points `x` that are sorted by `labels`. An anchor is a point of a non-singleton class."""

    def __init__(self, x: np.ndarray, labels: np.ndarray, n_neighbors: int) -> None:
        self.x = x
        starts, ends = np.searchsorted(labels, labels, "left"), np.searchsorted(labels, labels, "right")
        self.anchors = np.flatnonzero(ends - starts > 1)
        self.class_starts, self.class_ends = starts[self.anchors], ends[self.anchors]
        self.blocks = [slice(start, start + BLOCK_SIZE) for start in range(0, len(self.anchors), BLOCK_SIZE)]
        target_count = min(n_neighbors, (ends - starts).max() - 1)
        self.targets = np.concatenate([self._find_targets(block, labels, target_count) for block in self.blocks])

    def _find_targets(self, block: slice, labels: np.ndarray, target_count: int) -> np.ndarray:
        """Return the indices of the `target_count` nearest points with the same `labels` value, padded with -1.

        The result has one row per anchor in `block`.
        """
        anchors = self.anchors[block]
        is_candidate = (self.anchors >= self.class_starts[block][0]) & (self.anchors < self.class_ends[block][-1])
        candidates = self.anchors[is_candidate]
        candidate_points = self.x[candidates].astype(np.float64)
        distances = -2 * self.x[anchors] @ candidate_points.T
        distances += np.einsum("ij,ij->i", candidate_points, candidate_points)
        distances[(labels[anchors, None] != labels[candidates]) | (anchors[:, None] == candidates)] = np.inf
        targets = np.empty((len(anchors), target_count), dtype=np.intp)
        rows = np.arange(len(anchors))
        for column in range(target_count):
            nearest = distances.argmin(axis=1)
            targets[:, column] = np.where(np.isfinite(distances[rows, nearest]), candidates[nearest], -1)
            distances[rows, nearest] = np.inf
        return targets

    def _compute_impostor_distances(self, augmented_points: np.ndarray, rows: slice) -> np.ndarray:
        """Return the squared distances from the anchors at `rows` to all `augmented_points`; inf within a class."""
        queries = augmented_points[self.anchors[rows]]
        distances = np.column_stack([-2 * queries[:, :-2], queries[:, -1], queries[:, -2]]) @ augmented_points.T
        for row, start, end in zip(distances, self.class_starts[rows], self.class_ends[rows], strict=True):
            row[start:end] = np.inf
        return distances

    def find_initial_scale(self) -> float:
        """Return the scale s >= 1 for which the map L = sI minimises the loss on a subsample of the anchors."""
        rows = slice(None, None, len(self.blocks))
        target_distances = kernels.compute_target_distances(self.x, self.anchors, self.targets)[rows]
        impostor_distances = self._compute_impostor_distances(_augment_points(self.x), rows)
        pull_loss = target_distances[np.isfinite(target_distances)].sum(dtype=np.float64)
        best_squared_scale = 1.0
        min_loss = np.inf
        for squared_scale in (2.0**power for power in range(20)):
            push_loss = sum(map(kernels.compute_hinge_loss, impostor_distances, target_distances + 1 / squared_scale))
            if (loss := squared_scale * (pull_loss + push_loss)) >= min_loss:  # the loss is convex in s squared
                break
            best_squared_scale, min_loss = squared_scale, loss
        return best_squared_scale**0.5

    def search_impostors(self, transform: np.ndarray) -> tuple[float, ActiveSet]:
        """Return the exact loss at `transform`, over all triplets, and the active set for its neighbourhood."""
        points = self.x @ transform.T
        target_distances = kernels.compute_target_distances(points, self.anchors, self.targets)
        count = len(self.anchors)
        capacity = min(len(points), max(MIN_CAPACITY_PER_ANCHOR, MAX_ACTIVE_PAIRS // count))
        impostors, counts, weights = np.empty((count, capacity), np.int32), np.empty(count, np.int32), np.empty(count)
        loss = target_distances[np.isfinite(target_distances)].sum(dtype=np.float64)
        augmented_points = _augment_points(points)
        for block in self.blocks:
            distances = self._compute_impostor_distances(augmented_points, block)
            radii = target_distances[block] + 1
            loss += kernels.select_impostors(distances, radii, impostors[block], counts[block], weights[block])
        return float(loss), ActiveSet(impostors, counts, weights)

    def compute_loss_and_gradient(self, transform: np.ndarray, active_set: ActiveSet) -> tuple[float, np.ndarray]:
        points = self.x @ transform.T
        loss, gradients = kernels.compute_loss_and_gradients(points, self.anchors, self.targets, active_set)
        return loss, 2 * (gradients.T @ self.x)


def _augment_points(points: np.ndarray) -> np.ndarray:
    """Return `points` with two more columns, the squared norm and 1, for computing distances by a matrix product."""
    return np.column_stack([points, np.einsum("ij,ij->i", points, points), np.ones(len(points), points.dtype)])
