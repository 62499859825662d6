"""The matrices of Winograd's F(4, 3) (Lavin and Gray, 2016): 4 outputs of a 3-tap filter from 6 products.

For inputs d and a filter g, the outputs are `OUTPUT_TRANSFORM @ ((FILTER_TRANSFORM @ g) * (INPUT_TRANSFORM @ d))`.
"""

import math
from collections.abc import Sequence

import numpy as np

# With these points and infinity, the input and output transforms are exact in bfloat16, and the rounding error is a
# third lower than with 0, 1, -1, 2, -2.
POINTS = (0, 0.75, -0.75, 1.5, -1.5)
OUTPUT_TILE, INPUT_TILE, FILTER_SIZE = 4, 6, 3  # lengths along one axis


def count_tiles(batch_shape: Sequence[int]) -> int:
    image_count, _, height, width = batch_shape
    return image_count * math.ceil(height / OUTPUT_TILE) * math.ceil(width / OUTPUT_TILE)


def _build_vandermonde_matrix(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial with `coefficient_count` coefficients at POINTS and infinity."""
    return np.vstack([np.vander(POINTS, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])


def _build_interpolation_matrix() -> np.ndarray:
    """Return one row per point: the coefficients of the polynomial whose roots are the other points."""
    finite = [np.append(np.poly([other for other in POINTS if other != point])[::-1], 0) for point in POINTS]
    return np.array([*finite, np.poly(POINTS)[::-1]])


INPUT_TRANSFORM = _build_interpolation_matrix()
OUTPUT_TRANSFORM = _build_vandermonde_matrix(OUTPUT_TILE).T
_NORMALIZERS = np.diag(INPUT_TRANSFORM @ _build_vandermonde_matrix(INPUT_TILE).T)
FILTER_TRANSFORM = _build_vandermonde_matrix(FILTER_SIZE) / _NORMALIZERS[:, None]
