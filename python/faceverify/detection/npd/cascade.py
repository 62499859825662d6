"""A soft cascade of trees over normalised pixel differences (Liao, Jain and Li, TPAMI 2016)."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from faceverify.errors import InputError

MIN_TEMPLATE_SIDE = 10  # a smaller template has a stride of zero
MAX_TEMPLATE_SIDE = 256  # pixel indices are 16-bit
MAX_DEPTH = 32


def _build_npd_table() -> np.ndarray:
    first, second = np.indices((256, 256))
    table = np.minimum(255, 256 * first // np.maximum(1, first + second))
    table[0, 0] = 128
    return table.astype(np.uint8)


NPD_TABLE = _build_npd_table()  # the paper's (a - b) / (a + b), quantised from [-1, 1] to uint8

# The feature increases with a / b, so the scan compares differences of fixed-point logarithms instead of looking it up.
# The 24 fractional bits separate all ratios of two bytes. A zero counts as 1e-4, which gives NPD_TABLE's values too.
LOG_TABLE = np.rint(np.log(np.maximum(np.arange(256), 1e-4)) * 2**24).astype(np.int32)


def _build_feature_bounds() -> np.ndarray:
    """Return the smallest `LOG_TABLE[a] - LOG_TABLE[b]` for each value of `NPD_TABLE[a, b]`, then an upper bound."""
    bounds = np.full(257, np.iinfo(np.int32).max, np.int32)
    np.minimum.at(bounds, NPD_TABLE.ravel(), np.subtract.outer(LOG_TABLE, LOG_TABLE).ravel())
    return bounds.astype(np.int64)


FEATURE_BOUNDS = _build_feature_bounds()

# A node's fields, as distances from its index in `CompiledCascade.records`. Those of its sibling lie between them.
FIRST_PIXEL, SECOND_PIXEL, LOW, WIDTH, CHILD, LEAF_VALUE = range(0, 12, 2)
RECORD_LENGTH = 12


class CompiledCascade(NamedTuple):
    """The arrays of a cascade in the layout of the scan kernel.

    A uint32 record holds two sibling nodes; a tree's first record holds only its root. A window moves to the node
    CHILD, an index into the tree's records, if its log difference minus LOW is at most WIDTH, and otherwise to
    CHILD + 1. A leaf is its own CHILD, so traversal is branch-free. LEAF_VALUE has the bits of a float32.
    """

    starts: np.ndarray  # of each tree in `records`, and then their length
    depths: np.ndarray
    thresholds: np.ndarray
    records: np.ndarray


@dataclass(frozen=True, eq=False)
class Cascade:
    """An NPD model: T trees with B splits and B + T leaves, indexed across the cascade. `len(cascade)` is T.

    Parameters
    ----------
    side : int
        The side of the square template in pixels, from 10 to 256.
    roots : ndarray of int, shape (T,)
        The root node of each tree, encoded as in `children`.
    thresholds : ndarray of float, shape (T,)
        A window is rejected when its cumulative score after a tree is below that tree's threshold.
    pixels : ndarray of int, shape (B, 2)
        The two template pixels of each split, as `row * side + column`.
    intervals : ndarray of int, shape (B, 2)
        The inclusive bounds of each split's feature interval, from 0 to 255.
    children : ndarray of int, shape (B, 2)
        The next node for a feature outside and inside the interval. A negative value c denotes leaf -c - 1.
    leaves : ndarray of float, shape (B + T,)
        The leaf values, from -1 to 1.
    min_score : float
        The default score threshold of a detector that uses this cascade.
    truncates : bool
        Whether scaled pixel offsets are rounded down, as in wincle/NPD, instead of to the nearest integer.
    framing : (float, float)
        The scale factor and the downward shift, in box sides, that map this cascade's boxes to the standard framing.

    Raises
    ------
    InputError
        If a shape, type or value is invalid. The scan kernel has no bounds checks and relies on this validation.
    """

    side: int
    roots: np.ndarray
    thresholds: np.ndarray
    pixels: np.ndarray
    intervals: np.ndarray
    children: np.ndarray
    leaves: np.ndarray
    min_score: float = 0.0
    truncates: bool = False
    framing: tuple[float, float] = (1.0, 0.0)
    program: CompiledCascade = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_fields()
        object.__setattr__(self, "program", self._compile_trees())

    def __len__(self) -> int:
        return self.roots.size

    def framed(self, faces: np.ndarray) -> np.ndarray:
        """Convert `faces`, rows of (x, y, side, score), to the standard framing: that of the 620-tree model."""
        scale, shift = self.framing
        return faces + faces[:, 2:3] * [(1 - scale) / 2, (1 - scale) / 2 + shift, scale - 1, 0]

    def _check_fields(self) -> None:
        check_template_side(self.side)
        tree_count = len(self)
        split_count = self.pixels.size // 2
        leaf_count = split_count + tree_count
        for name, shape, number_type, low, high in [
            ("roots", (tree_count,), "integer", -leaf_count, split_count - 1),
            ("thresholds", (tree_count,), "float", -np.inf, np.inf),
            ("pixels", (split_count, 2), "integer", 0, self.side**2 - 1),
            ("intervals", (split_count, 2), "integer", 0, 255),
            ("children", (split_count, 2), "integer", -leaf_count, split_count - 1),
            ("leaves", (leaf_count,), "float", -1.001, 1.001),
        ]:
            array = getattr(self, name)
            if array.shape != shape or array.dtype.kind not in ("f" if number_type == "float" else "iu"):
                raise InputError(f"{name} is {array.dtype} of shape {array.shape}; expected {number_type} of {shape}")
            check_value_range(name, array, low, high)
        if len(reversed_intervals := self.intervals[self.intervals[:, 0] > self.intervals[:, 1]]):
            raise InputError(f"intervals contains {reversed_intervals[0].tolist()}; expected low <= high")
        if (count := np.unique(np.append(self.roots, self.children)).size) != split_count + leaf_count:
            raise InputError(f"roots and children do not form trees: {count} nodes, not {split_count + leaf_count}")
        if not np.isfinite(self.min_score):
            raise InputError(f"min_score is {self.min_score}; expected a finite number")
        if not (0.25 <= self.framing[0] <= 4 and abs(self.framing[1]) <= 1):
            raise InputError(f"framing is {self.framing}; expected a scale in [0.25, 4] and a shift in [-1, 1]")

    def _compile_trees(self) -> CompiledCascade:
        depths, split_trees = self._compute_depths()
        # There is one record for each root, and one for the children of each split.
        record_trees = np.append(np.arange(len(self)), split_trees)
        order = np.argsort(record_trees, kind="stable")
        starts = np.searchsorted(record_trees[order], np.arange(len(self) + 1))
        record_indices = RECORD_LENGTH * (np.argsort(order) - starts[record_trees])  # within the tree
        nodes = np.concatenate([np.column_stack([self.roots, self.roots]), self.children[:, ::-1]]).astype(np.int64)
        is_leaf = nodes < 0
        splits = nodes[~is_leaf]
        lows, ends = FEATURE_BOUNDS[self.intervals[splits].astype(np.int64) + np.array([0, 1])].T
        records = np.zeros((len(nodes), RECORD_LENGTH), np.uint32)

        def set_field(field_index: int, split_values: ArrayLike, leaf_values: ArrayLike = 0) -> None:
            values = records[:, field_index : field_index + 2]
            values[~is_leaf] = split_values
            values[is_leaf] = leaf_values

        set_field(FIRST_PIXEL, self.pixels[splits, 0])
        set_field(SECOND_PIXEL, self.pixels[splits, 1])
        set_field(LOW, lows)
        set_field(WIDTH, ends - 1 - lows)  # a leaf's two pixels are the same, so its difference is 0
        set_field(CHILD, record_indices[len(self) + splits], (record_indices[:, None] + np.arange(2))[is_leaf])
        set_field(LEAF_VALUE, 0, self.leaves[-1 - nodes[is_leaf]].astype(np.float32).view(np.uint32))
        thresholds = self.thresholds.astype(np.float32)
        return CompiledCascade((RECORD_LENGTH * starts).astype(np.uint64), depths, thresholds, records[order].ravel())

    def _compute_depths(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the depth of each tree, and the tree of each split. A split that no root reaches is in tree 0."""
        depths = np.zeros(len(self), np.uint32)
        split_trees = np.zeros(len(self.pixels), np.int64)
        level_nodes = self.roots
        tree_indices = np.arange(len(self))
        for depth in range(MAX_DEPTH + 1):
            depths[tree_indices] = depth
            is_split = level_nodes >= 0
            split_trees[level_nodes[is_split]] = tree_indices[is_split]
            level_nodes = self.children[level_nodes[is_split]].ravel()
            tree_indices = tree_indices[is_split].repeat(2)
        if level_nodes.size:
            raise InputError(f"tree {tree_indices[0]} is deeper than {MAX_DEPTH}, the maximum depth")
        return depths, split_trees


def check_template_side(side: int) -> None:
    if side not in range(MIN_TEMPLATE_SIDE, MAX_TEMPLATE_SIDE + 1):
        raise InputError(f"the template side is {side}; expected {MIN_TEMPLATE_SIDE} to {MAX_TEMPLATE_SIDE}")


def check_value_range(name: str, array: np.ndarray, min_value: float, max_value: float) -> None:
    """Raise InputError, which cites `name`, if `array` contains NaN or a value outside [`min_value`, `max_value`]."""
    if len(invalid_values := array[~((min_value <= array) & (array <= max_value))]):
        raise InputError(f"{name} contains {invalid_values[0]}; expected values from {min_value} to {max_value}")
