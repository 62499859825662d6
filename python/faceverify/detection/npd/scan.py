"""The multi-scale sliding-window scan. The template's pixel offsets are scaled; the image is never resized."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cv2
import numpy as np

from caffe.system.jit import compile_kernel
from faceverify.detection.npd.cascade import (
    CHILD,
    FIRST_PIXEL,
    LEAF_VALUE,
    LOG_TABLE,
    LOW,
    RECORD_LENGTH,
    SECOND_PIXEL,
    WIDTH,
    Cascade,
    CompiledCascade,
)

SCALE_STEP = 1.2
MAX_WINDOW_SIDE = 4000
BATCH_SIZE = 8192  # windows that traverse the trees together; their state and pixels fit in the L2 cache
GROUP_SIZE = 8  # windows whose current nodes stay in registers
PATCH_CHUNK_SIZE = 512  # patches whose logarithms are in memory at a time
MIN_WINDOWS_PER_THREAD = 10_000  # scanning fewer takes less time than starting a thread


@cache
def compute_window_scales(template_side: int, truncates: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return every window side for `template_side` and, per side, the offsets of the template's rows and columns.

    The offsets are rounded down if `truncates` is true, and otherwise to the nearest integer.
    """
    factors = SCALE_STEP ** np.arange(64)
    factors = factors[template_side * factors <= MAX_WINDOW_SIDE]
    sides = np.floor(template_side * factors + 0.5).astype(np.int64)
    if truncates:
        offsets = np.outer(sides.astype(np.float32) / np.float32(template_side), np.arange(template_side, dtype="f4"))
    else:
        offsets = np.outer(factors, np.arange(template_side)) + 0.5
    return sides, offsets.astype(np.int64)


def scan_image(cascade: Cascade, gray: np.ndarray, min_side: float = 0, thread_count: int = 1) -> np.ndarray:
    """Return the windows of `gray` that `cascade` accepts, as rows (x, y, side, score) sorted by side, y and x."""
    sides, offsets = compute_window_scales(cascade.side, cascade.truncates)
    height, width = gray.shape
    log_image = _convert_to_logarithms(gray)
    is_used = (min_side <= sides) & (sides <= min(height, width))
    sides, offsets = sides[is_used], offsets[is_used]
    strides = np.where(sides <= 40, sides // 10, sides // 20)
    row_counts, column_counts = (height - sides) // strides + 1, (width - sides) // strides + 1
    flat_offsets = (offsets[:, :, None] * width + offsets[:, None]).reshape(len(sides), cascade.side**2)
    thread_count = max(1, min(thread_count, int(row_counts @ column_counts) // MIN_WINDOWS_PER_THREAD))

    def scan_rows(first_row: int) -> np.ndarray:
        """Return the accepted windows in the window rows `first_row::thread_count` of every scale."""
        row_steps = strides * width
        counts = (row_counts - first_row + thread_count - 1) // thread_count
        grids = np.array([first_row * row_steps, counts, thread_count * row_steps, column_counts, strides])
        origins, scores, scales = _scan_grids(cascade, log_image, flat_offsets, grids)
        return np.column_stack([origins % width, origins // width, sides[scales], scores]).astype(float, copy=False)

    if thread_count == 1:
        return scan_rows(0)
    # The threads are created per call: numba's own thread pools abort with concurrent callers or after a fork.
    with ThreadPoolExecutor(thread_count - 1) as executor:
        worker_results = executor.map(scan_rows, range(1, thread_count))
        windows = np.concatenate([scan_rows(0), *worker_results])
    return windows[np.lexsort(windows.T[:3])]


def score_patches(cascade: Cascade, patches: np.ndarray) -> np.ndarray:
    """Return the score of each flattened template in `patches`, or -inf where `cascade` rejects it."""
    patch_size = cascade.side**2
    offsets = np.arange(patch_size)[None]
    scores = np.full(len(patches), -np.inf, np.float32)
    for start in range(0, len(patches), PATCH_CHUNK_SIZE):
        chunk = patches[start : start + PATCH_CHUNK_SIZE]
        grids = np.array([[0], [len(chunk)], [patch_size], [1], [0]])
        origins, accepted_scores, _ = _scan_grids(cascade, _convert_to_logarithms(chunk), offsets, grids)
        scores[start + origins // patch_size] = accepted_scores
    return scores


def _convert_to_logarithms(pixels: np.ndarray) -> np.ndarray:
    return cv2.LUT(np.ascontiguousarray(pixels, np.uint8), LOG_TABLE).ravel()


def _scan_grids(
    cascade: Cascade, log_image: np.ndarray, offsets: np.ndarray, grids: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the origin (an index into `log_image`), score and grid index of each accepted window.

    `log_image` is the flattened image after LOG_TABLE. A column of `grids` is (first origin, row count, row step,
    column count, column step). The corresponding row of `offsets` has the offsets of the template's pixels from a
    window's origin.
    """
    capacity = int(grids[1] @ grids[3]) + GROUP_SIZE
    counts = np.zeros(len(offsets), np.int64)
    origins, scores = np.empty(capacity, np.uint64), np.empty(capacity, np.float32)  # only a prefix is written
    program = cascade.program
    tree = np.empty(np.diff(program.starts).max(initial=0), np.uint32)
    count = _evaluate_cascade(program, log_image, offsets, grids, tree, origins, scores, counts)
    return origins[:count].astype(np.int64), scores[:count], np.repeat(np.arange(len(counts)), counts)


# The kernels allocate no array, which would add to the compilation time of the first run, and so need no reference
# counts. Unsigned indices avoid numba's check for negative indices.
_compile_scan_kernel = compile_kernel(error_model="numpy", _nrt=False)


@_compile_scan_kernel
def _evaluate_cascade(
    cascade: CompiledCascade,
    log_image: np.ndarray,
    offsets: np.ndarray,
    grids: np.ndarray,
    tree: np.ndarray,
    origins: np.ndarray,
    scores: np.ndarray,
    counts: np.ndarray,
) -> np.uint64:
    """Write the accepted windows to the start of `origins` and `scores`, and return their count.

    `counts` receives the count per grid. `tree` is working memory for the records of one tree.
    """
    accepted_count = end = np.uint64(0)
    for grid in range(len(counts)):
        for row in range(grids[1, grid]):
            row_origin = grids[0, grid] + row * grids[2, grid]
            column_count, column_step = grids[3, grid], grids[4, grid]
            for column in range(column_count):
                origins[end] = row_origin + column * column_step
                scores[end] = 0
                end += np.uint64(1)
            if end - accepted_count < BATCH_SIZE and row + 1 < grids[1, grid]:
                continue
            for tree_index in range(len(cascade.depths)):
                if end == accepted_count:
                    break
                start = cascade.starts[tree_index]
                for record in range(np.uint64(0), cascade.starts[tree_index + 1] - start, np.uint64(RECORD_LENGTH)):
                    for field in range(np.uint64(LOW)):
                        tree[record + field] = offsets[grid, cascade.records[start + record + field]]
                    for field in range(np.uint64(LOW), np.uint64(RECORD_LENGTH)):
                        tree[record + field] = cascade.records[start + record + field]
                depth, threshold = cascade.depths[tree_index], cascade.thresholds[tree_index]
                end = _evaluate_tree(tree, depth, threshold, log_image, origins, scores, accepted_count, end)
            counts[grid] += np.int64(end - accepted_count)
            accepted_count = end
    return accepted_count


@_compile_scan_kernel
def _evaluate_tree(
    tree: np.ndarray,
    depth: int,
    threshold: float,
    log_image: np.ndarray,
    origins: np.ndarray,
    scores: np.ndarray,
    start: np.uint64,
    end: np.uint64,
) -> np.uint64:
    """Add the leaf values of `tree` to `scores[start:end]`, remove the windows below `threshold`, and return the end.

    GROUP_SIZE windows descend in lockstep. Their memory loads then overlap and no branch depends on a pixel, which is
    several times faster than one window at a time.
    """
    for index in range(end, end + np.uint64(GROUP_SIZE)):  # pad the last group with windows that are always rejected
        origins[index] = origins[start]
        scores[index] = np.nan
    for group in range(start, end, np.uint64(GROUP_SIZE)):
        group_origins = origins[group:]
        n0 = n1 = n2 = n3 = n4 = n5 = n6 = n7 = np.uint64(0)
        for _ in range(depth):
            n0 = _find_child(tree, n0, log_image, group_origins[0])
            n1 = _find_child(tree, n1, log_image, group_origins[1])
            n2 = _find_child(tree, n2, log_image, group_origins[2])
            n3 = _find_child(tree, n3, log_image, group_origins[3])
            n4 = _find_child(tree, n4, log_image, group_origins[4])
            n5 = _find_child(tree, n5, log_image, group_origins[5])
            n6 = _find_child(tree, n6, log_image, group_origins[6])
            n7 = _find_child(tree, n7, log_image, group_origins[7])
        leaves = n0, n1, n2, n3, n4, n5, n6, n7
        for lane in range(np.uint64(GROUP_SIZE)):
            leaf_value = np.uint32(tree[leaves[lane] + np.uint64(LEAF_VALUE)]).view(np.float32)
            score = scores[group + lane] + leaf_value  # float32, in tree order: it can equal a threshold
            scores[start], origins[start] = score, origins[group + lane]
            start += np.uint64(score >= threshold)
    return start


@_compile_scan_kernel
def _find_child(tree: np.ndarray, node: np.uint64, log_image: np.ndarray, origin: np.uint64) -> np.uint64:
    first = log_image[origin + tree[node + np.uint64(FIRST_PIXEL)]]
    second = log_image[origin + tree[node + np.uint64(SECOND_PIXEL)]]
    above_low = np.uint32(first - second - tree[node + np.uint64(LOW)])
    return tree[node + np.uint64(CHILD)] + np.uint64(above_low > tree[node + np.uint64(WIDTH)])
