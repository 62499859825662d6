"""Cropping or alignment of the main face in an image, shared by data preparation and feature extraction."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from faceverify.config import MEAN_COLOR, MULTIPLE_FACES_NOTE, Preprocessing
from faceverify.detection.boxes import MainFace
from faceverify.images import crop_square
from faceverify.preprocessing.alignment import TEMPLATE_LANDMARKS, TEMPLATE_SIZE, align_face
from faceverify.storage.hashing import hash_constants

if TYPE_CHECKING:
    from faceverify.detection import NPDDetector
    from faceverify.detection.landmarks import LandmarkDetector, LandmarkFace

# The keys are stored in output records.
CROP_METHODS = {
    "detected": "found by the detector",
    "missed": "missed by the detector and cropped to a fixed box",
    "marked": "cropped to the annotated rectangle",
    "celeba": "cropped to CelebA's face box",
    "lfw": "cropped to LFW's face box",
    "whole": "not cropped",
    "fixed": "cropped to a fixed box",
}


@dataclass(frozen=True)
class FaceBox:
    """The square that contains the face in a data set's images of `width` by `height` pixels."""

    width: int
    height: int
    left: int
    top: int
    side: int


# In the mean image of either data set, the eyes are at EYE_LEVEL of the square and the mouth is at MOUTH_LEVEL.
# That lies between the geometries of CFP's and ORL's tight crops, which are not cropped further.
DATASET_FACE_BOXES = {
    "celeba": FaceBox(width=178, height=218, left=27, top=68, side=124),
    "lfw": FaceBox(width=250, height=250, left=61, top=67, side=130),
}
EYE_LEVEL, MOUTH_LEVEL = 0.35, 0.7  # as fractions of the square's side
NPD_BOX_RATIO = 2.5  # the side of NPD's box over the distance from eyes to mouth; the median on LFW
_UNIT_TEMPLATE = (TEMPLATE_LANDMARKS + 0.5) / TEMPLATE_SIZE
_CROP_METHODS_BY_SHAPE = {(box.height, box.width): name for name, box in DATASET_FACE_BOXES.items()}


class Detection(NamedTuple):
    """A face from either detector. `is_confident` is false if its score is far below the best in its image."""

    box: MainFace
    landmarks: np.ndarray | None  # of shape (5, 2); None with NPD
    is_confident: bool


@dataclass(frozen=True)
class CroppedFace:
    """BGR `pixels` at the stored size, the key in CROP_METHODS that produced them, and the detection, if any."""

    pixels: np.ndarray
    crop_method: str
    box: MainFace | None = None
    landmarks: np.ndarray | None = None  # of shape (5, 2), in the source image

    @property
    def has_other_faces(self) -> bool:
        return self.box is not None and self.box.faces_found > 1


class FaceCropper:
    """Crops or aligns the main face of an image. Instances are thread-safe.

    Parameters
    ----------
    preprocessing : Preprocessing
        The detector, the crop geometry and the stored size.
    cascade : Path, optional
        The cascade file whose hash is `preprocessing.cascade`.
    refine_boxes : bool
        Refine each NPD box, which leaves the mean geometry unchanged and reduces its sensitivity to noise.
    landmark_model : Path, optional
        The landmark detector's model. `preprocessing` does not record it, as any five-point detector fits any net.
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        cascade: Path | None = None,
        refine_boxes: bool = False,
        landmark_model: Path | None = None,
    ) -> None:
        self.preprocessing = preprocessing
        self.refine_boxes = refine_boxes
        self.detector: NPDDetector | None = None
        self.landmark_detector: LandmarkDetector | None = None
        if preprocessing.detector == "npd":
            from faceverify import detection  # slow to load

            self.detector = detection.NPDDetector(cascade, threads=1)
        elif preprocessing.detector == "landmarks":
            from faceverify.detection import landmarks  # slow to load

            self.landmark_detector = landmarks.LandmarkDetector(landmark_model)

    def __call__(
        self, image: np.ndarray, ignore_image_size: bool = False, annotated_face: np.ndarray | None = None
    ) -> CroppedFace:
        """Return the detected face in `image` or, without a detection, a fixed crop.

        The fixed crop is the region `annotated_face` or, unless `ignore_image_size`, the face box of the data set
        whose images have this size.
        """
        if detections := self.detect_faces(image):
            return self.crop_detection(image, detections[0])
        crop_method = self._select_crop_method(image, ignore_image_size)
        if annotated_face is not None and self.preprocessing.face_crop == "auto":
            image = annotated_face
            crop_method = "marked"
        pixels = self._crop_fixed_box(image, crop_method)
        return CroppedFace(pixels, crop_method if self.preprocessing.detector == "none" else "missed")

    def detect_faces(self, image: np.ndarray) -> list[Detection]:
        """Return all faces in `image`: the confident ones first, by descending prominence. Empty without a detector."""
        if self.detector:
            boxes, weak_boxes = self.detector.rank_faces(image)
            return [Detection(box, None, is_confident=box in boxes) for box in boxes + weak_boxes]
        if not self.landmark_detector:
            return []
        faces, weak_faces = self.landmark_detector.rank_faces(image)
        all_faces = faces + weak_faces
        return [Detection(_compute_box(face, len(all_faces)), face.landmarks, face in faces) for face in all_faces]

    def crop_detection(self, image: np.ndarray, detection: Detection) -> CroppedFace:
        """Return the face of one `detection` in `image`."""
        box, landmarks, _ = detection
        if self.detector and self.refine_boxes:
            box = self.detector.steady(image, box)
        if landmarks is not None and self.preprocessing.align:
            return CroppedFace(self._align_face(image, landmarks), "detected", box, landmarks)
        return CroppedFace(self._crop_box(image, box), "detected", box, landmarks)

    def crop_center(self, image: np.ndarray) -> CroppedFace:
        """Crop an `image` without a detection to the face box of a known data set, or else to its central square."""
        crop_method = self._select_crop_method(image)
        if crop_method not in DATASET_FACE_BOXES or not self.preprocessing.align:
            pixels = _crop_dataset_box(image, crop_method)
            height, width = pixels.shape[:2]
            side = min(height, width)
            image = crop_square(pixels, (width - side) // 2, (height - side) // 2, side)
            crop_method = "whole"
        return CroppedFace(self._crop_fixed_box(image, crop_method), "missed")

    def with_stored_size(self, stored_size: int) -> FaceCropper:
        """Return a copy that uses the same detector and produces faces of `stored_size` pixels."""
        cropper = copy.copy(self)
        cropper.preprocessing = replace(self.preprocessing, stored_size=stored_size)
        return cropper

    def compute_landmark_model_sha256(self) -> str | None:
        """Return the SHA-256 of the landmark model's files, for cache keys; None if no landmark detector runs."""
        return self.landmark_detector.compute_model_sha256() if self.landmark_detector else None

    def _crop_box(self, image: np.ndarray, box: MainFace) -> np.ndarray:
        side = max(1, round(box.side * self.preprocessing.margin))
        offset = (side - box.side) // 2
        return _resize_image(crop_square(image, box.x - offset, box.y - offset, side), self.preprocessing.stored_size)

    def _align_face(self, image: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        margin_fraction = (self.preprocessing.margin - 1) / 2
        return align_face(image, landmarks, self.preprocessing.stored_size, MEAN_COLOR, margin_fraction)

    def _select_crop_method(self, image: np.ndarray, ignore_image_size: bool = False) -> str:
        if self.preprocessing.face_crop != "auto":
            return self.preprocessing.face_crop
        return "whole" if ignore_image_size else _CROP_METHODS_BY_SHAPE.get(image.shape[:2], "whole")

    def _crop_fixed_box(self, image: np.ndarray, crop_method: str) -> np.ndarray:
        if self.preprocessing.align:
            return self._align_face(image, _compute_fixed_landmarks(image, crop_method))
        return _resize_image(_crop_dataset_box(image, crop_method), self.preprocessing.stored_size)


def _compute_box(face: LandmarkFace, face_count: int) -> MainFace:
    """Return the square that NPD would give for `face`, in an image with `face_count` faces."""
    eyes, mouth = face.landmarks[:2].mean(axis=0), face.landmarks[3:].mean(axis=0)
    side = max(1, round(NPD_BOX_RATIO * np.hypot(*(mouth - eyes))))
    left, top = np.rint((eyes + mouth - side) / 2).astype(int).tolist()
    return MainFace(left, top, side, face.score, face_count)


def _crop_dataset_box(image: np.ndarray, crop_method: str) -> np.ndarray:
    if not (box := DATASET_FACE_BOXES.get(crop_method)):
        return image
    height, width = image.shape[:2]
    rows = _scale_slice(box.top, box.side, box.height, height)
    return image[rows, _scale_slice(box.left, box.side, box.width, width)]


def _scale_slice(start: int, length: int, nominal_size: int, actual_size: int) -> slice:
    return slice(start * actual_size // nominal_size, -(-(start + length) * actual_size // nominal_size))


def _compute_fixed_landmarks(image: np.ndarray, crop_method: str) -> np.ndarray:
    """Return the landmarks of the mean face of the data set `crop_method`, or of a template that encloses `image`."""
    image_size = np.array(image.shape[1::-1])
    if not (box := DATASET_FACE_BOXES.get(crop_method)):
        return (_UNIT_TEMPLATE - 0.5) * image_size.max() + image_size / 2 - 0.5
    eyes, mouth = _UNIT_TEMPLATE[:2].mean(axis=0), _UNIT_TEMPLATE[3:].mean(axis=0)
    box_landmarks = (_UNIT_TEMPLATE - eyes) * (MOUTH_LEVEL - EYE_LEVEL) / (mouth - eyes)[1] + (0.5, EYE_LEVEL)
    nominal_landmarks = box_landmarks * box.side + (box.left, box.top)
    return nominal_landmarks * image_size / (box.width, box.height) - 0.5


def _resize_image(image: np.ndarray, size: int) -> np.ndarray:
    """Return `image` resized to a square of `size` pixels.

    It downscales and upscales in separate steps, because OpenCV uses area interpolation only if neither side grows.
    """
    height, width = image.shape[:2]
    downscaled = cv2.resize(image, (min(width, size), min(height, size)), interpolation=cv2.INTER_AREA)
    return cv2.resize(downscaled, (size, size), interpolation=cv2.INTER_LINEAR)


def hash_crop_constants() -> str:
    """Return a hash of the constants in the code that detects and crops a face with the NPD detector."""
    from faceverify.detection.npd.detector import hash_detector_constants  # slow to load

    return hash_constants(sys.modules[__name__]) + hash_detector_constants()


def describe_faces(crop_method_counts: Mapping[str, int], multiple_face_count: int, record_path: Path) -> str:
    """Return the summary of `crop_method_counts` and `multiple_face_count` that a command prints.

    `record_path` is the file that lists the images without a detection.
    """
    counts = sorted(crop_method_counts.items(), key=lambda item: -item[1])
    text = f"Faces: {', '.join(f'{count:,} {CROP_METHODS.get(method, method)}' for method, count in counts)}."
    if crop_method_counts.get("missed"):
        text += f" {record_path} lists the missed images."
    return f"{text}\n{MULTIPLE_FACES_NOTE.format(multiple_face_count)}" if multiple_face_count else text
