"""The public landmark detector: scaling, padding and selection of the main face."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from caffe.system.atomic_write import StrPath
from faceverify.config import SHIPPED_LANDMARK_MODEL
from faceverify.detection.boxes import compute_prominences
from faceverify.detection.landmarks.faces import PADDING_COLOR, LandmarkFace, apply_non_max_suppression
from faceverify.detection.landmarks.yunet import YuNetModel
from faceverify.errors import InputError
from faceverify.images import convert_to_bgr

if TYPE_CHECKING:
    from faceverify.detection.landmarks.network import CaffeModel

COARSE_SIDE = 160  # every image is scanned with its longer side resized to this
FINE_SIDE = 640  # an image over 2 * COARSE_SIDE is also scanned at up to this size, for small faces
SIDE_MULTIPLE = 32  # the models' largest stride
TIGHT_CROP_FRACTION = 0.7  # a face over this fraction of the image's longer side marks a tight crop, ...
TIGHT_CROP_SIDE = 112  # ... which is scanned again at this size, padded to COARSE_SIDE
MIN_RELATIVE_SCORE = 0.75  # of the best score; a lower one (from YuNet, or a low min_score) is never the main face


class LandmarkDetector:
    """Detector of faces and their five landmarks. An instance is thread-safe.

    Parameters
    ----------
    model_path : path, optional
        A directory that `faceverify train_landmarks` wrote, or a YuNet ONNX file. The default is the packaged model.
    min_score : float, optional
        Faces with a lower score are omitted. The default depends on the model.

    Raises
    ------
    InputError
        If the model cannot be loaded, or `min_score` is not in (0, 1].
    """

    def __init__(self, model_path: StrPath | None = None, *, min_score: float | None = None) -> None:
        if min_score is not None and not 0 < min_score <= 1:
            raise InputError(f"min_score must be above 0 and at most 1, not {min_score}")
        self.model_path = Path(model_path or SHIPPED_LANDMARK_MODEL)
        self._model = _load_model(self.model_path, min_score)

    def detect(self, bgr: np.ndarray) -> list[LandmarkFace]:
        """Detect the faces in an image.

        Parameters
        ----------
        bgr : ndarray of uint8
            A BGR, BGRA or greyscale image.

        Returns
        -------
        list of LandmarkFace
            In descending order of score.

        Raises
        ------
        InputError
            If `bgr` has another type or shape.
        """
        image = convert_to_bgr(bgr)
        longer_side = max(image.shape[:2])
        fine_faces = self._scan_image(image, min(longer_side, FINE_SIDE)) if longer_side > 2 * COARSE_SIDE else []
        faces = self._scan_image(image, COARSE_SIDE)
        if not faces or max(face.size for face in faces) > TIGHT_CROP_FRACTION * longer_side:
            faces = self._scan_image(image, TIGHT_CROP_SIDE, padding=(COARSE_SIDE - TIGHT_CROP_SIDE) // 2) or faces
        candidates = apply_non_max_suppression(faces + fine_faces)
        return apply_non_max_suppression(self._model.refine_faces(image, candidates))

    def find_main_face(self, bgr: np.ndarray) -> tuple[LandmarkFace | None, int]:
        """Find the largest central face in an image.

        Parameters
        ----------
        bgr : ndarray of uint8
            A BGR, BGRA or greyscale image.

        Returns
        -------
        face : LandmarkFace or None
            None if no face is detected.
        face_count : int
            The number of faces that `detect` returns.

        Raises
        ------
        InputError
            If `bgr` has another type or shape.
        """
        faces, weak_faces = self.rank_faces(bgr)
        return faces[0] if faces else None, len(faces) + len(weak_faces)

    def rank_faces(self, bgr: np.ndarray) -> tuple[list[LandmarkFace], list[LandmarkFace]]:
        """Return the faces in `bgr` that can be the main face, and the other faces, each by descending prominence."""
        image = convert_to_bgr(bgr)
        faces = self.detect(image)
        min_score = MIN_RELATIVE_SCORE * faces[0].score if faces else 0
        faces.sort(key=lambda face: -compute_prominences(face.center, np.array(face.size), image.shape))
        return [face for face in faces if face.score >= min_score], [face for face in faces if face.score < min_score]

    def compute_model_sha256(self) -> str:
        """Return the SHA-256 of the model's file, or of the files in its directory."""
        paths = sorted(self.model_path.iterdir()) if self.model_path.is_dir() else [self.model_path]
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()

    def _scan_image(self, image: np.ndarray, longer_side: int, padding: int = 0) -> list[LandmarkFace]:
        """Return the faces that the model predicts in `image`, resized to `longer_side` and padded by `padding`.

        The faces' coordinates refer to the original `image`.
        """
        image_size = np.array(image.shape[1::-1])
        resized_size = np.maximum(1, np.rint(image_size * longer_side / image_size.max())).astype(int)
        interpolation = cv2.INTER_AREA if longer_side < image_size.max() else cv2.INTER_LINEAR
        resized = cv2.resize(image, resized_size.tolist(), interpolation=interpolation)
        total_padding = 2 * padding + -(resized_size + 2 * padding) % SIDE_MULTIPLE
        left, top = (total_padding // 2).tolist()
        right, bottom = (total_padding - (left, top)).tolist()
        padded = cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=PADDING_COLOR)

        pixel_size = image_size / resized_size
        origin = (0.5 - np.array([left, top])) * pixel_size - 0.5
        to_image = np.column_stack([np.diag(pixel_size), origin])
        faces = [face.apply_transform(to_image) for face in self._model.predict_faces(padded)]
        return [face for face in faces if ((face.center >= 0) & (face.center < image_size)).all()]


def _load_model(model_path: Path, min_score: float | None) -> CaffeModel | YuNetModel:
    if model_path.is_dir():
        from faceverify.detection.landmarks.network import CaffeModel  # imports PyTorch, which YuNet does not need

        return CaffeModel(model_path, min_score)
    if not model_path.is_file():
        raise InputError(f"{model_path} does not exist; expected a landmark model's directory or a YuNet ONNX file")
    return YuNetModel(model_path, min_score)
