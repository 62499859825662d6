"""Deep quadratic trees: regression trees whose splits test whether a pixel pair's NPD feature lies in an interval."""

import cv2
import numpy as np

from caffe.system.jit import compile_kernel
from faceverify.detection.npd.cascade import NPD_TABLE, Cascade

SCREENING_SAMPLE_COUNT = 5000
SCREENING_PAIR_COUNT = 2500
REFINEMENT_ROUND_COUNT = 3
REFINED_PAIR_COUNT = 24
NEIGHBOR_COUNT = 12
CANDIDATE_PAIR_COUNT = 6
MIN_LEAF_WEIGHT = 0.002  # the total weight is 1
MIN_SPLIT_SAMPLES = 100
LEAF_PRIOR = 2e-4  # weight of a pseudo-sample with label 0, which shrinks the values of low-weight leaves


def grow_tree(patches: np.ndarray, signed_weights: np.ndarray, depth: int, rng: np.random.Generator) -> Cascade:
    """Fit a tree of at most `depth` levels to the signs of `signed_weights` by weighted least squares.

    `patches` has one row per weight. Return a one-tree cascade with threshold -inf.
    """
    side = round(patches.shape[1] ** 0.5)
    splits: list[list[int]] = []
    leaves: list[float] = []

    def grow_node(indices: np.ndarray, max_depth: int) -> int:
        weights = signed_weights[indices]
        if max_depth and len(indices) >= MIN_SPLIT_SAMPLES and weights.min() < 0 < weights.max():
            pairs = _select_candidate_pairs(patches, indices, weights, side, rng)
            gain, pair_index, low, high = find_best_split(NPD_TABLE, patches, indices, weights, pairs)
            if gain > 0:
                first, second = pairs[pair_index]
                features = NPD_TABLE[patches[indices, first], patches[indices, second]]
                is_inside = (low <= features) & (features <= high)
                children = grow_node(indices[~is_inside], max_depth - 1), grow_node(indices[is_inside], max_depth - 1)
                splits.append([first, second, low, high, *children])
                return len(splits) - 1
        leaves.append(weights.sum() / (np.abs(weights).sum() + LEAF_PRIOR))
        return -len(leaves)

    roots = np.array([grow_node(np.flatnonzero(signed_weights), depth)], np.int32)
    thresholds = np.array([-np.inf], np.float32)
    pixels, intervals, children = np.hsplit(np.array(splits, np.int32).reshape(-1, 6), 3)
    return Cascade(side, roots, thresholds, pixels, intervals, children, leaves=np.array(leaves, np.float32))


def _select_candidate_pairs(
    patches: np.ndarray, indices: np.ndarray, weights: np.ndarray, side: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the CANDIDATE_PAIR_COUNT pixel pairs with the highest estimated gain on `patches[indices]`.

    Random pairs are scored on a subsample drawn by `weights`, and then the neighbours of the best pairs. Liao, Jain and
    Li instead test all 165,600 pairs of a 24-pixel template.
    """
    if len(indices) > SCREENING_SAMPLE_COUNT:  # systematic resampling
        cumulative_weights = np.cumsum(np.abs(weights))
        spacing = cumulative_weights[-1] / SCREENING_SAMPLE_COUNT
        positions = (np.arange(SCREENING_SAMPLE_COUNT) + rng.random()) * spacing
        sampled, counts = np.unique(np.searchsorted(cumulative_weights[:-1], positions), return_counts=True)
        indices, weights = indices[sampled], np.sign(weights[sampled]) * counts
    residuals = (weights - np.abs(weights) * weights.sum() / np.abs(weights).sum()).astype(np.float32)
    columns = cv2.transpose(patches[indices])
    points = rng.integers(side, size=(SCREENING_PAIR_COUNT, 2, 2))
    for _ in range(REFINEMENT_ROUND_COUNT + 1):
        pairs = np.unique(np.sort(points @ [side, 1]) @ [side**2, 1])
        pairs = np.column_stack(np.divmod(pairs, side**2))
        gains = _estimate_gains(NPD_TABLE, columns, residuals, pairs)
        best_pairs = pairs[np.argsort(-gains, kind="stable")[:REFINED_PAIR_COUNT]]
        shifts = rng.integers(-1, 2, (NEIGHBOR_COUNT, len(best_pairs), 2, 2))
        shifts[0] = 0
        points = np.clip(np.stack(np.divmod(best_pairs, side), axis=-1) + shifts, 0, side - 1).reshape(-1, 2, 2)
    return best_pairs[:CANDIDATE_PAIR_COUNT]


@compile_kernel(error_model="numpy")
def _estimate_gains(npd_table: np.ndarray, columns: np.ndarray, residuals: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return each pair's maximum absolute sum of `residuals` over an interval: a linear-time proxy for the gain."""
    gains = np.empty(len(pairs), np.float32)
    histogram = np.empty(256, np.float32)
    for pair in range(len(pairs)):
        first, second = columns[pairs[pair, 0]], columns[pairs[pair, 1]]
        histogram[:] = 0
        for i in range(len(residuals)):
            histogram[npd_table[first[i], second[i]]] += residuals[i]
        prefix_sum = min_sum = max_sum = np.float32(0)
        for value in histogram:
            prefix_sum += value
            min_sum, max_sum = min(min_sum, prefix_sum), max(max_sum, prefix_sum)
        gains[pair] = max_sum - min_sum
    return gains


@compile_kernel(error_model="numpy")
def find_best_split(
    npd_table: np.ndarray, patches: np.ndarray, indices: np.ndarray, weights: np.ndarray, pairs: np.ndarray
) -> tuple[float, int, int, int]:
    """Search every interval of `pairs`, and return the best (reduction in squared error, pair index, low, high)."""
    signed_histograms, weight_histograms = np.zeros((len(pairs), 257)), np.zeros((len(pairs), 257))
    for i in range(len(indices)):
        for pair in range(len(pairs)):
            feature = npd_table[patches[indices[i], pairs[pair, 0]], patches[indices[i], pairs[pair, 1]]]
            signed_histograms[pair, feature + 1] += weights[i]
            weight_histograms[pair, feature + 1] += abs(weights[i])
    best_split = (0.0, 0, 0, 0)
    for pair in range(len(pairs)):
        signed_sums, weight_sums = np.cumsum(signed_histograms[pair]), np.cumsum(weight_histograms[pair])
        baseline = signed_sums[256] ** 2 / weight_sums[256]
        for low in range(256):
            for high in range(low, 256):
                inside_weight = weight_sums[high + 1] - weight_sums[low]
                outside_weight = weight_sums[256] - inside_weight
                if min(inside_weight, outside_weight) >= MIN_LEAF_WEIGHT:
                    signed_sum = signed_sums[high + 1] - signed_sums[low]
                    gain = signed_sum**2 / inside_weight + (signed_sums[256] - signed_sum) ** 2 / outside_weight
                    if gain - baseline > best_split[0]:
                        best_split = (gain - baseline, pair, low, high)
    return best_split
