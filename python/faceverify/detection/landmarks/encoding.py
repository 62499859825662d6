"""The landmark net's interface: its files, its input, and the dense maps that describe faces.

Each cell of a map covers STRIDE x STRIDE pixels. Its geometry channels are the offsets from the cell's centre to the
box's centre and the five landmarks, and the logarithms of the box's width and height, all in units of LENGTH_UNIT.
"""

from collections.abc import Iterable

import numpy as np

from faceverify.detection.landmarks.faces import LandmarkFace

DEPLOY_FILE_NAME = "deploy.prototxt"
WEIGHTS_FILE_NAME = "weights.caffemodel"
PIXEL_MEAN = 128
PIXEL_SCALE = 1 / 64
REFINEMENT_FACE_SIZE = 70  # in pixels, in the second stage's upright and centred crop

STRIDE = 8
LENGTH_UNIT = 40  # pixels
GEOMETRY_CHANNEL_COUNT = 14
# A target record has the channels (label, geometry weight, geometry...) as bytes: value / TARGET_SCALE + mean.
TARGET_SCALE = 1 / 64
TARGET_MEANS = (0, 0, *[128] * GEOMETRY_CHANNEL_COUNT)
IGNORE_LABEL = 2
IGNORE_RADIUS_FACTOR = 1.8  # cells outside the positive radius, but within this multiple of it, have no label
MAX_VOTE_DISTANCE = 0.2  # of the face's size; cells whose points differ by more describe another face


def get_cell_centers(height: int, width: int) -> np.ndarray:
    """Return the (height, width, 2) pixel coordinates (x, y) of the centres of a map's cells."""
    return np.indices((height, width))[::-1].transpose(1, 2, 0) * STRIDE + (STRIDE - 1) / 2


def get_positive_radius(face_size: float) -> float:
    """Return the distance from the centre of a face of `face_size` pixels within which cells are positive.

    The radius includes at least one cell.
    """
    return min(max(0.2 * face_size, 0.75 * STRIDE), 2 * STRIDE)


def encode_targets(faces: Iterable[LandmarkFace], ignored_faces: Iterable[LandmarkFace], side: int) -> np.ndarray:
    """Return the uint8 target record of a square image of `side` pixels. `ignored_faces` contribute no loss."""
    cell_centers = get_cell_centers(side // STRIDE, side // STRIDE)
    targets = np.zeros((*cell_centers.shape[:2], len(TARGET_MEANS)))
    for face in ignored_faces:
        distances = np.linalg.norm(cell_centers - face.center, axis=2)
        targets[distances < max(face.size / 2, STRIDE), 0] = IGNORE_LABEL
    nearest_distances = np.full(cell_centers.shape[:2], IGNORE_RADIUS_FACTOR)
    for face in faces:
        distances = np.linalg.norm(cell_centers - face.center, axis=2) / get_positive_radius(face.size)
        is_assigned = distances < nearest_distances
        nearest_distances = np.minimum(distances, nearest_distances)
        distances = distances[is_assigned]
        # Errors are in pixels, so large faces get less weight in total.
        weights = np.exp(-np.square(distances))
        weights *= 3 * np.sqrt(LENGTH_UNIT / face.size) / max(weights.sum(), 1)
        points = np.vstack([face.center, face.landmarks])
        offsets = (points - cell_centers[is_assigned, None]).reshape(-1, points.size) / LENGTH_UNIT
        log_sizes = np.tile(np.log(np.array(face.box[2:]) / LENGTH_UNIT), (len(distances), 1))
        labels = np.where(distances <= 1, 1, IGNORE_LABEL)
        targets[is_assigned] = np.column_stack([labels, weights, offsets, log_sizes])
    return np.rint(targets / TARGET_SCALE + TARGET_MEANS).clip(0, 255).astype(np.uint8).transpose(2, 0, 1)


def decode_faces(scores: np.ndarray, geometry: np.ndarray, min_score: float) -> list[LandmarkFace]:
    """Return the faces in one image's maps by descending score. Cells with similar points are averaged.

    `scores` has the shape (height, width), and `geometry` (GEOMETRY_CHANNEL_COUNT, height, width).
    """
    is_candidate = scores >= min_score
    cell_scores = scores[is_candidate]
    values = geometry[:, is_candidate].T.astype(np.float64)
    offsets = values[:, :-2].reshape(-1, 6, 2) * LENGTH_UNIT
    points = offsets + get_cell_centers(*scores.shape)[is_candidate, None]
    box_sizes = np.exp(values[:, -2:]) * LENGTH_UNIT

    faces = []
    remaining = np.argsort(-cell_scores, kind="stable")
    while len(remaining):
        best = remaining[0]
        face_size = box_sizes[best].max()
        is_vote = np.linalg.norm(points[remaining] - points[best], axis=2).mean(axis=1) <= MAX_VOTE_DISTANCE * face_size
        is_vote[0] = True
        votes, remaining = remaining[is_vote], remaining[~is_vote]
        squared_distances = np.square(offsets[votes, 0] / get_positive_radius(face_size)).sum(axis=1)
        weights = cell_scores[votes] * np.exp(squared_distances.min() - squared_distances)
        weights /= weights.sum()
        mean_points = np.tensordot(weights, points[votes], 1)
        box_size = weights @ box_sizes[votes]
        faces.append(LandmarkFace.from_center(mean_points[0], box_size, float(cell_scores[best]), mean_points[1:]))
    return faces
