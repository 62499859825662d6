"""Grouping of overlapping windows into detections."""

import numpy as np

from caffe.system.jit import compile_kernel
from faceverify.detection.boxes import compute_overlaps, convert_to_boxes

SUPPRESSION_OVERLAP = 0.5  # intersection over the smaller area
SUPPRESSION_BLOCK_SIZE = 256


def group_windows(windows: np.ndarray) -> np.ndarray:
    """Merge overlapping `windows`, and return the faces by descending score. Both are rows of (x, y, side, score)."""
    windows = windows[np.lexsort(windows.T[[0, 2, 1]])]
    differences = np.diff(windows[:, 1:3], axis=0, prepend=np.nan, append=np.nan)
    roots = np.arange(len(windows))
    _link_windows(windows, np.flatnonzero(differences.any(axis=1)), roots)
    labels = np.cumsum(roots == np.arange(len(windows)))[roots] - 1
    x, y, side, window_scores = windows.T
    weights = np.maximum(np.logaddexp(0, window_scores), 1e-200)  # an underflow would give 0 / 0
    scores = np.bincount(labels, weights)
    center_x, center_y, sides = (np.bincount(labels, weights * v) / scores for v in (x + side / 2, y + side / 2, side))
    sides = _round_down(sides)
    faces = np.column_stack([_round_down(center_x - sides / 2), _round_down(center_y - sides / 2), sides, scores])
    faces = _suppress_non_maxima(faces[np.argsort(faces[:, 0], kind="stable")])
    return faces[np.argsort(-faces[:, 3], kind="stable")]


def _round_down(values: np.ndarray) -> np.ndarray:
    return np.floor(values + 1e-9)  # rounding error must not make the mean of equal sides one pixel smaller


def _suppress_non_maxima(faces: np.ndarray) -> np.ndarray:
    """Drop each of `faces`, which are sorted by x, that overlaps one with a higher score.

    Unlike in the landmark detector's greedy variant, a dropped face suppresses others too.
    """
    if len(faces) < 2:
        return faces
    boxes = convert_to_boxes(faces)
    is_suppressed = np.zeros(len(faces), bool)
    for start in range(0, len(faces), SUPPRESSION_BLOCK_SIZE):
        block = slice(start, start + SUPPRESSION_BLOCK_SIZE)
        neighbors = slice(start, np.searchsorted(faces[:, 0], np.max(faces[block, 0] + faces[block, 2])))
        is_overlapping = compute_overlaps(boxes[block], boxes[neighbors]) >= SUPPRESSION_OVERLAP
        is_suppressed[block] |= (is_overlapping & (faces[block, 3:] < faces[neighbors, 3])).any(axis=1)
        is_suppressed[neighbors] |= (is_overlapping & (faces[block, 3:] > faces[neighbors, 3])).any(axis=0)
    return faces[~is_suppressed]


@compile_kernel(error_model="numpy")
def _link_windows(windows: np.ndarray, run_starts: np.ndarray, parents: np.ndarray) -> None:
    """Set `parents` to the first index of each window's connected component at IoU >= 0.5, in linear time.

    `windows` is sorted by y, side and x. `run_starts` has the start of each run of equal y and side, then the length.
    """
    for run in range(len(run_starts) - 1):
        y, side = windows[run_starts[run], 1], windows[run_starts[run], 2]
        for other_run in range(run, len(run_starts) - 1):
            start = run_starts[other_run]
            other_y, other_side = windows[start, 1], windows[start, 2]
            if other_y > y + side / 2:
                break
            height = min(y + side - other_y, other_side)
            max_width = min(side, other_side)
            area_sum = side * side + other_side * other_side  # IoU >= 0.5 where 3 * intersection >= area_sum
            if 3 * height * max_width < area_sum:
                continue
            for i in range(run_starts[run], run_starts[run + 1]):
                x = windows[i, 0]
                while start < run_starts[other_run + 1] and windows[start, 0] < x - other_side / 2:
                    start += 1
                for j in range(start, run_starts[other_run + 1]):
                    shift = windows[j, 0] - x
                    if shift > side / 2:
                        break
                    if 3 * height * min(min(side - shift, other_side + shift), max_width) >= area_sum:
                        high, low = i, j
                        while parents[high] != parents[low]:  # Rem's union-find algorithm, with splicing
                            if parents[high] < parents[low]:
                                high, low = low, high
                            parents[high], high = parents[low], parents[high]
    for i in range(len(parents)):
        parents[i] = parents[parents[i]]
