"""The Siamese paper's Algorithm 1: exact nearest-neighbour search by cosine, in blocks of bounded size."""

import numbers

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from caffe.system.float32 import use_ieee_float32
from caffe.system.runtime import resolve_device, resolve_precision
from faceverify.errors import InputError

MAX_BLOCK_BYTES = 1 << 28
MAX_BLOCK_ANCHORS = 320  # larger blocks do not speed up the matrix product, and slow down the top-k search
GROUP_SIZE = 32  # a group of scores is searched only if its maximum is among the highest
EXTRA_CANDIDATE_COUNT = 6  # beyond 2k; the surplus proves that the low-precision search has missed no neighbour
MASKED_SCORE = -2  # below every cosine
SCORE_SCALE = 10**10  # cosines are rounded to ten decimal places, so that rounding error cannot break a tie


def mine_pairs(
    x: ArrayLike,
    y: ArrayLike,
    k: int = 10,
    positive_threshold: float = 0.3,
    negative_threshold: float = 0.1,
    gpu: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each row of `x` with its nearest other rows of `x`, and with its nearest rows of `y`, by cosine.

    The embeddings are not centred. A zero row is in no pair.

    Parameters
    ----------
    x : array-like of shape (n_x, n_features)
        The anchors, which are also the candidates for positive pairs.
    y : array-like of shape (n_y, n_features)
        The candidates for negative pairs.
    k : int, default=10
        The maximum number of positive pairs, and of negative pairs, per anchor.
    positive_threshold, negative_threshold : float, default=0.3, 0.1
        The minimum cosine of a positive and of a negative pair.
    gpu : int, optional
        A GPU index. By default a GPU is used if one is available.

    Returns
    -------
    positives, negatives : ndarray of int64, shape (n_pairs, 2)
        Indices (into `x`, into `x`) and (into `x`, into `y`), sorted by anchor and then by descending cosine. Ties are
        resolved in favour of the lower index.

    Raises
    ------
    InputError
        If `x` or `y` is not a finite 2-D array, their widths differ, `k` is below 1, or a threshold is NaN.
    """
    device = resolve_device(gpu)
    x_points, y_points = _normalize_input(x, "x", device), _normalize_input(y, "y", device)
    if x_points.shape[1] != y_points.shape[1]:
        raise InputError(f"x has {x_points.shape[1]} dimensions and y has {y_points.shape[1]}; they must be equal")
    with use_ieee_float32(device):
        positives = _find_neighbors(x_points, x_points, k, positive_threshold)
        return positives, _find_neighbors(x_points, y_points, k, negative_threshold)


def find_mutual_neighbors(x: ArrayLike, k: int, gpu: int | None = None) -> np.ndarray:
    """Return the index pairs, in both orders, of the rows of `x` that are among each other's `k` nearest neighbours.

    `gpu` is a GPU index; by default a GPU is used if one is available.
    """
    points = _normalize_input(x, "x", resolve_device(gpu))
    with use_ieee_float32(points.device):
        pairs = _find_neighbors(points, points, k, threshold=-1)
    return select_mutual_pairs(pairs, len(points))


def select_mutual_pairs(pairs: np.ndarray, row_count: int) -> np.ndarray:
    """Return those of `pairs`, which are indices below `row_count`, that also occur in the reverse order."""
    return pairs[np.isin(pairs @ [row_count, 1], pairs @ [1, row_count])]


def _normalize_input(values: ArrayLike, name: str, device: torch.device) -> Tensor:
    """Validate the argument `name`, and return its `values` on `device` as float64 rows of unit norm."""
    array = np.asarray(values)
    if array.ndim != 2 or not array.shape[1] or array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a numeric array of shape (n, n_features), not {array.dtype} {array.shape}")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(array).all(axis=1))):
        raise InputError(f"row {invalid_rows[0]} of {name} contains NaN or infinity; expected finite values")
    rows = torch.from_numpy(array.astype(np.float64, order="C")).to(device)
    for order in (torch.inf, 2):  # the maximum norm first, so that no square overflows
        norms = torch.linalg.vector_norm(rows, order, dim=1, keepdim=True)
        rows /= norms.where(norms > 0, 1)
    return rows


def _find_neighbors(anchors: Tensor, points: Tensor, k: int, threshold: float) -> np.ndarray:
    """Return the index pairs of `anchors` and their `k` nearest `points` with a cosine of at least `threshold`.

    Candidates are selected in low precision and ranked in float64. Unresolved anchors are retried in a wider dtype.
    """
    if not isinstance(k, numbers.Integral) or k < 1:
        raise InputError(f"k must be a positive integer, not {k!r}")
    if np.isnan(threshold):
        raise InputError(f"{'positive' if anchors is points else 'negative'}_threshold must be a number, not NaN")
    search = _NeighborSearch(anchors, points, min(k, len(points)), threshold)
    if len(points):
        indices = anchors.any(dim=1).nonzero()[:, 0]
        # A GPU may also accumulate in bfloat16, which the error bound does not cover.
        if points.is_cpu and resolve_precision("auto", points.device) == "bfloat16":
            indices = search.search_candidates(indices, torch.bfloat16)
        indices = search.search_candidates(indices, torch.float32)
        search.search_all_points(indices)
    pairs = np.concatenate(search.pair_blocks)
    return pairs[pairs[:, 0].argsort(kind="stable")]


class _NeighborSearch:
    """State of one search. `pair_blocks` accumulates the pairs of the resolved anchors."""

    def __init__(self, anchors: Tensor, points: Tensor, k: int, threshold: float) -> None:
        self.anchors = anchors
        self.points = points
        self.k = k
        self.scaled_threshold = round(float(np.clip(threshold, -1, 2)) * SCORE_SCALE)
        self.zero_indices = (~points.any(dim=1)).nonzero()[:, 0]
        self.pair_blocks = [np.empty((0, 2), np.int64)]

    def search_candidates(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Resolve the anchors at `indices` whose candidates in `dtype` provably include the top k.

        Return the indices of the unresolved anchors.
        """
        if not len(indices):
            return indices
        point_count, dimension_count = self.points.shape
        padded_count = -(-point_count // GROUP_SIZE) * GROUP_SIZE
        rounded_points = self.points.new_zeros(padded_count, dimension_count, dtype=dtype)
        rounded_points[:point_count] = self.points
        candidate_count = min(2 * self.k + EXTRA_CANDIDATE_COUNT, point_count)
        bytes_per_anchor = max(padded_count * dtype.itemsize, 32 * candidate_count * max(dimension_count, GROUP_SIZE))
        block_size = min(max(1, MAX_BLOCK_BYTES // bytes_per_anchor), MAX_BLOCK_ANCHORS, len(indices))
        # Both buffers are reused, which avoids page faults.
        score_buffer = rounded_points.new_empty(block_size * padded_count)
        candidate_buffer = self.points.new_empty(block_size * candidate_count, dimension_count)
        # Bound the error of a product of two rounded unit vectors that is accumulated in float32.
        anchor_error, point_error = (_compute_max_rounding_error(rows, dtype) for rows in (self.anchors, self.points))
        max_error = anchor_error + point_error + anchor_error * point_error
        max_error += (dimension_count + 2) * torch.finfo(torch.float32).eps
        unresolved_blocks = []
        processed_count = resolved_count = 0
        for block in indices.split(block_size):
            anchors = self.anchors[block]
            scores = score_buffer[: padded_count * len(block)].view(-1, len(block))
            torch.mm(rounded_points, anchors.to(dtype).T, out=scores)  # faster than with one anchor per row
            self._mask_scores(scores.T, block)
            estimates, columns = _find_top_scores(scores, candidate_count)
            columns.clamp_(max=point_count - 1)
            candidates = torch.index_select(self.points, 0, columns.flatten(), out=candidate_buffer[: columns.numel()])
            exact_scores = torch.bmm(candidates.view(*columns.shape, -1), anchors[..., None])[..., 0]
            keys = self._select_top_keys(exact_scores.where(estimates > MASKED_SCORE, MASKED_SCORE), columns)
            min_scores = (keys[:, -1] // point_count).clamp(min=self.scaled_threshold).double() / SCORE_SCALE
            # No point outside the candidates can score above this bound.
            upper_bounds = estimates[:, -1].double().clamp(min=0) * (1 + torch.finfo(dtype).eps) + max_error
            is_resolved = upper_bounds < min_scores
            self._append_pairs(block[is_resolved], keys[is_resolved])
            unresolved_blocks.append(block[~is_resolved])
            processed_count += len(block)
            resolved_count += int(is_resolved.sum())
            if processed_count > len(indices) / 20 and resolved_count < processed_count / 2:
                break  # the points are too close together for this dtype
        return torch.cat([*unresolved_blocks, indices[processed_count:]])

    def search_all_points(self, indices: Tensor) -> None:
        """Resolve the anchors at `indices` by exhaustive search in float64."""
        columns = torch.arange(len(self.points), device=indices.device)
        for block in indices.split(max(1, MAX_BLOCK_BYTES // (32 * len(columns)))):
            scores = self._mask_scores(self.anchors[block] @ self.points.T, block)
            self._append_pairs(block, self._select_top_keys(scores, columns))

    def _mask_scores(self, scores: Tensor, indices: Tensor) -> Tensor:
        """Set `scores` to MASKED_SCORE in place for padding, zero rows and self pairs, and return it.

        `indices` has the anchor index of each row.
        """
        scores[:, len(self.points) :] = scores[:, self.zero_indices] = MASKED_SCORE
        if self.anchors is self.points:
            scores[torch.arange(len(indices), device=indices.device), indices] = MASKED_SCORE
        return scores

    def _select_top_keys(self, scores: Tensor, columns: Tensor) -> Tensor:
        """Return the k highest integer sort keys of each row of `scores`, whose point indices are `columns`.

        Keys order by rounded score, and a lower point index has a higher key.
        """
        point_count = len(self.points)
        return ((scores * SCORE_SCALE).round_().long() * point_count + (point_count - 1 - columns)).topk(self.k).values

    def _append_pairs(self, indices: Tensor, keys: Tensor) -> None:
        point_count = len(self.points)
        pairs = torch.stack([indices[:, None].expand_as(keys), point_count - 1 - keys % point_count], dim=2)
        self.pair_blocks.append(pairs[keys // point_count >= self.scaled_threshold].cpu().numpy())


def _compute_max_rounding_error(vectors: Tensor, dtype: torch.dtype) -> float:
    return max(float((block - block.to(dtype)).norm(dim=1).max()) for block in vectors.split(1024))


def _find_top_scores(scores: Tensor, top_count: int) -> tuple[Tensor, Tensor]:
    """Return the values and indices of `scores.T.topk(top_count)`, with the negative scores in arbitrary order.

    It is faster than `topk`: the highest scores lie in the groups with the highest maxima, and positive floats sort
    like their bit patterns.
    """
    groups = scores.view(torch.int16 if scores.itemsize == 2 else torch.int32).unflatten(0, (-1, GROUP_SIZE))
    top_groups = groups.amax(dim=1).T.contiguous().topk(min(top_count, len(groups)), sorted=False).indices
    candidates = groups[top_groups, :, torch.arange(len(top_groups), device=top_groups.device)[:, None]]
    values, indices = candidates.flatten(1).topk(top_count)
    return values.view(scores.dtype), top_groups.gather(1, indices // GROUP_SIZE) * GROUP_SIZE + indices % GROUP_SIZE
