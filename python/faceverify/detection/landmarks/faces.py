"""Detected faces, and the geometry of their boxes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from faceverify.detection.boxes import compute_overlaps
from faceverify.images import transform_points

PADDING_COLOR = (128, 128, 128)  # for the area outside an image, in training and inference
MIRRORED_ORDER = [1, 0, 2, 4, 3]
MAX_OVERLAP = 0.5  # intersection over the smaller area, so that a box inside another is suppressed too


@dataclass(frozen=True, eq=False)
class LandmarkFace:
    """A face, in the pixel coordinates of its image.

    Attributes
    ----------
    box : tuple of float
        (x, y, width, height). It may extend outside the image.
    score : float
        The detector's confidence, from 0 to 1.
    landmarks : ndarray of shape (5, 2)
        The (x, y) of the eyes, the nose tip and the mouth corners. Of each pair, the first is on the left
        when the face is viewed upright.
    """

    box: tuple[float, float, float, float]
    score: float
    landmarks: np.ndarray

    @property
    def center(self) -> np.ndarray:
        """The (x, y) of the box's centre."""
        x, y, width, height = self.box
        return np.array([x + width / 2, y + height / 2])

    @property
    def size(self) -> float:
        """The longer side of the box."""
        return max(self.box[2:])

    @property
    def roll(self) -> float:
        """The clockwise rotation from upright in radians, measured on the line from the eyes to the mouth."""
        x, y = self.landmarks[3:].mean(axis=0) - self.landmarks[:2].mean(axis=0)
        return math.atan2(-x, y)

    @classmethod
    def from_center(cls, center: np.ndarray, box_size: np.ndarray, score: float, landmarks: np.ndarray) -> LandmarkFace:
        """Create a face from its box's `center` and `box_size` (width, height), its `score` and its `landmarks`."""
        x, y = (center - box_size / 2).tolist()
        width, height = box_size.tolist()
        return cls((x, y, width, height), score, landmarks)

    def apply_transform(self, transform: np.ndarray) -> LandmarkFace:
        """Return this face after a (2, 3) affine `transform`. The new box bounds the old one's inscribed ellipse."""
        box_size = np.linalg.norm(transform[:, :2] * self.box[2:], axis=1)
        landmarks = transform_points(self.landmarks, transform)
        if np.linalg.det(transform[:, :2]) < 0:
            landmarks = landmarks[MIRRORED_ORDER]
        return self.from_center(transform_points(self.center, transform), box_size, self.score, landmarks)


def create_transform(source: np.ndarray, target: np.ndarray, scale: float, angle: float) -> np.ndarray:
    """Return the (2, 3) similarity transform that maps the point `source` to `target`.

    It scales by `scale` and rotates clockwise by `angle` radians.
    """
    cosine, sine = scale * math.cos(angle), scale * math.sin(angle)
    matrix = np.array([[cosine, -sine], [sine, cosine]])
    return np.column_stack([matrix, target - matrix @ source])


def apply_non_max_suppression(faces: Iterable[LandmarkFace]) -> list[LandmarkFace]:
    """Return `faces` by descending score, without those that overlap a selected face by more than MAX_OVERLAP."""
    faces = sorted(faces, key=lambda face: -face.score)
    if len(faces) < 2:
        return faces
    boxes = np.array([face.box for face in faces])
    selected_indices: list[int] = []
    for index, overlaps in enumerate(compute_overlaps(boxes, boxes)):
        if (overlaps[selected_indices] <= MAX_OVERLAP).all():
            selected_indices.append(index)
    return [faces[index] for index in selected_indices]
