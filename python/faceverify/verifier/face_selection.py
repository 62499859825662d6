"""Selecting and cropping the subject of an image, or all its faces, and detecting that the subject is ambiguous."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from faceverify.detection.boxes import compute_center_distances, compute_prominences
from faceverify.errors import InputError
from faceverify.images import convert_to_bgr
from faceverify.preprocessing.face_cropper import CroppedFace, Detection, FaceCropper
from faceverify.verifier.image_quality import compute_sharpness
from faceverify.verifier.inputs import FaceRegion, ImageLike
from faceverify.verifier.results import Ambiguity, NoFaceError, Sighting

MIN_COMPETITOR_PROMINENCE = 0.7  # relative to the subject's
COMPETITOR_DISTANCE_TOLERANCE = 0.05  # a smaller face competes unless it is this much further from the centre
MIN_OTHER_FACE_FRACTION = 0.2  # of the subject's side; a smaller face causes no ambiguity
MAX_CENTRAL_DISTANCE = 0.25  # from the image's centre, in fractions of its sides, ...
MAX_CENTRAL_FACE_OFFSET = 0.75  # ... or in sides of the face
MIN_SUBJECT_FRACTION = 0.1  # of the image's shorter side
REGION_CONTEXT = 0.4  # the border around a caller's box in which the detector runs, in sides of the box


class SelectedFace(NamedTuple):
    """A face with its crop. The quality in `sighting` is not yet computed."""

    sighting: Sighting
    pixels: np.ndarray


@dataclass(frozen=True)
class SelectionOptions:
    """`on_no_face` and `channels` as in `Verifier.verify`, and whether to select `all_faces` or only the subject."""

    on_no_face: str
    channels: str
    all_faces: bool = False


def select_faces(cropper: FaceCropper, image: ImageLike, name: str, options: SelectionOptions) -> list[SelectedFace]:
    """Return the subject of `image`, or all its faces by descending prominence. Messages call the image `name`."""
    if options.on_no_face not in ("raise", "center"):
        raise InputError(f'on_no_face must be "raise" or "center", not {options.on_no_face!r}')
    if isinstance(image, FaceRegion):
        pixels = convert_to_bgr(image.image, options.channels, name)
        fixed_region = pixels[_slice_box(pixels, image.box, name)]
        detections = _detect_in_box(cropper, pixels, image.box, name)
    else:
        pixels = fixed_region = convert_to_bgr(image, options.channels, name)
        detections = cropper.detect_faces(pixels)
    if cropper.preprocessing.detector == "none":
        return [_describe_face(cropper(fixed_region), name, None)]
    if not detections:
        if options.on_no_face == "center":
            return [_describe_face(cropper.crop_center(fixed_region), name, 0)]
        location = f"the box {tuple(image.box)} of {name}" if isinstance(image, FaceRegion) else name
        cause = "too small or not upright" if cropper.detector else "too small"
        raise NoFaceError(f"no face was found in {location}; if it has one, that may be {cause}")
    if options.all_faces and not isinstance(image, FaceRegion):
        faces = (cropper.crop_detection(pixels, detection) for detection in detections)
        return [_describe_face(face, name, len(detections), is_subject=False) for face in faces]
    subject = cropper.crop_detection(pixels, detections[0])
    if isinstance(image, FaceRegion):
        return [_describe_face(subject, name, 1)]
    return [_describe_face(subject, name, len(detections), find_ambiguity(detections, pixels.shape))]


def find_ambiguity(detections: Sequence[Detection], image_shape: tuple[int, ...]) -> Ambiguity | None:
    """Return why the first of `detections` may not be the subject of an image of `image_shape`, or None."""
    boxes = np.array([detection.box[:3] for detection in detections if detection.is_confident], float)
    boxes = boxes[boxes[:, 2] >= MIN_OTHER_FACE_FRACTION * boxes[0, 2]]
    centers, sides = boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2]
    offsets = np.linalg.norm(centers - np.array(image_shape[1::-1]) / 2, axis=1)
    distances = compute_center_distances(centers, image_shape)
    prominences = compute_prominences(centers, sides, image_shape)
    is_off_center = distances[0] > MAX_CENTRAL_DISTANCE and offsets[0] > MAX_CENTRAL_FACE_OFFSET * sides[0]
    is_as_central = distances[1:] < distances[0] + COMPETITOR_DISTANCE_TOLERANCE
    is_as_prominent = prominences[1:] >= MIN_COMPETITOR_PROMINENCE * prominences[0]
    if (is_as_central | is_as_prominent | (sides[1:] > sides[0])).any():
        return "competing_face"
    if is_off_center:
        return "off_center"
    if len(boxes) > 1:
        return "other_face"
    return "small" if sides[0] < MIN_SUBJECT_FRACTION * min(image_shape[:2]) else None


def _slice_box(image: np.ndarray, box: Sequence[float], name: str, context: float = 0) -> tuple[slice, slice]:
    """Return the rows and columns of `image` within `box`, enlarged by `context` of its sides on every border."""
    corner, size = np.array(box[:2], float), np.array(box[2:], float)
    image_size = image.shape[1::-1]
    start, stop = np.rint([corner - context * size, corner + (1 + context) * size]).clip(0, image_size).astype(int)
    if (stop - start).min() <= 4:
        dimensions = "x".join(map(str, image_size))
        raise InputError(f"the box {tuple(box)} covers under 5x5 pixels of {name}, which has {dimensions}")
    return slice(start[1], stop[1]), slice(start[0], stop[0])


def _detect_in_box(cropper: FaceCropper, image: np.ndarray, box: Sequence[float], name: str) -> list[Detection]:
    """Return the faces of `image` whose centre is in `box`, by descending prominence, in the image's coordinates."""
    rows, columns = _slice_box(image, box, name, REGION_CONTEXT)
    left, top = int(columns.start), int(rows.start)
    detections = []
    for face, landmarks, is_confident in cropper.detect_faces(image[rows, columns]):
        face = face._replace(x=face.x + left, y=face.y + top)
        if 0 <= face.x + face.side / 2 - box[0] <= box[2] and 0 <= face.y + face.side / 2 - box[1] <= box[3]:
            image_landmarks = None if landmarks is None else np.add(landmarks, (left, top))
            detections.append(Detection(face, image_landmarks, is_confident))
    return detections


def _describe_face(
    face: CroppedFace, name: str, face_count: int | None, ambiguity: Ambiguity | None = None, is_subject: bool = True
) -> SelectedFace:
    box = (face.box.x, face.box.y, face.box.side, face.box.side) if face.box else None
    landmarks = None if face.landmarks is None else tuple((x, y) for x, y in face.landmarks.tolist())
    sharpness = compute_sharpness(face.pixels)
    sighting = Sighting(
        name, box, face_count, sharpness, landmarks=landmarks, ambiguity=ambiguity, is_subject=is_subject
    )
    return SelectedFace(sighting, face.pixels)
