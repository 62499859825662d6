"""Geometry of axis-aligned boxes. A box is a row (x, y, width, height); a square is a row that starts (x, y, side)."""

from typing import NamedTuple

import numpy as np


class MainFace(NamedTuple):
    """The result of `NPDDetector.main_face`: a square in the standard framing, which is the same for every cascade.

    Attributes
    ----------
    x, y : int
        The top left corner in pixels. The square may extend outside the image.
    side : int
        The side in pixels.
    score : float
        The confidence.
    faces_found : int
        The number of faces detected in the image.
    """

    x: int
    y: int
    side: int
    score: float
    faces_found: int


def convert_to_boxes(squares: np.ndarray) -> np.ndarray:
    return squares[:, [0, 1, 2, 2]]


def compute_overlaps(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return the matrix of intersection over the smaller area, of `boxes` (rows) with `other_boxes` (columns)."""
    smaller_areas = np.minimum.outer(boxes[:, 2] * boxes[:, 3], other_boxes[:, 2] * other_boxes[:, 3])
    return _compute_intersections(boxes[:, None], other_boxes) / smaller_areas


def compute_max_iou(squares: np.ndarray, other_squares: np.ndarray) -> np.ndarray:
    """Return each square's maximum intersection over union with `other_squares`, or 0 if there are none."""
    intersections = _compute_intersections(convert_to_boxes(squares)[:, None], convert_to_boxes(other_squares))
    return (intersections / (squares[:, 2:3] ** 2 + other_squares[:, 2] ** 2 - intersections)).max(axis=1, initial=0)


def compute_center_distances(centers: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    """Return the distances of the (x, y) `centers` from an image's centre, in fractions of its sides; at most 0.71."""
    return np.linalg.norm(centers / image_shape[1::-1] - 0.5, axis=-1)


def compute_prominences(centers: np.ndarray, sizes: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    """Return the `sizes` of faces, discounted by the distances of their `centers` from the image's centre."""
    return sizes * (1 - compute_center_distances(centers, image_shape)) ** 2


def _compute_intersections(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    ends = np.minimum(boxes[..., :2] + boxes[..., 2:], other_boxes[..., :2] + other_boxes[..., 2:])
    return np.maximum(ends - np.maximum(boxes[..., :2], other_boxes[..., :2]), 0).prod(axis=-1)
