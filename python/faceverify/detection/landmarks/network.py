"""Two-stage inference with the Caffe landmark net that `train_landmarks` writes."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import torch

from caffe.errors import CaffeError
from caffe.fast import FastNet
from caffe.formats.prototxt import read_directive
from caffe.system.log import suppress_info_logs
from faceverify.detection.landmarks import encoding
from faceverify.detection.landmarks.faces import PADDING_COLOR, LandmarkFace, create_transform
from faceverify.errors import InputError
from faceverify.images import warp_image

MIN_SCORE_DIRECTIVE = "min_score"
DEFAULT_MIN_SCORE = 0.6  # for a deploy prototxt without the directive
CANDIDATE_MIN_SCORE = 0.5
REFINEMENT_SIDE = 96
MAX_REFINEMENT_SHIFT = 0.4  # of the face's size; a face that is further from the candidate is a different one


def read_min_score(model_directory: Path) -> float:
    """Return the score threshold in the deploy prototxt of `model_directory`. Raises InputError if it is invalid."""
    path = model_directory / encoding.DEPLOY_FILE_NAME
    text = read_directive(path, MIN_SCORE_DIRECTIVE)
    with suppress(ValueError):
        if 0 < (min_score := float(text or DEFAULT_MIN_SCORE)) <= 1:
            return min_score
    raise InputError(f'{path}: "# {MIN_SCORE_DIRECTIVE}:" must be a number above 0 and at most 1, not {text!r}')


class CaffeModel:
    """Two-stage detector: proposals from the full image, then refinement of each in an upright crop of fixed size."""

    def __init__(self, model_directory: Path, min_score: float | None) -> None:
        paths = model_directory / encoding.DEPLOY_FILE_NAME, model_directory / encoding.WEIGHTS_FILE_NAME
        try:
            with suppress_info_logs():
                self._net = FastNet(*paths, outputs=("score", "geometry"), device=torch.device("cpu"))
        except (CaffeError, OSError) as error:
            raise InputError(f"{model_directory} is not a landmark model's directory: {error}") from None
        self._min_score = min_score or read_min_score(model_directory)

    def predict_faces(self, image: np.ndarray) -> list[LandmarkFace]:
        """Return the candidate faces in a BGR `image` whose sides are multiples of 32."""
        batch = (image[None].astype(np.float32) - encoding.PIXEL_MEAN) * encoding.PIXEL_SCALE
        outputs = self._net(data=batch.transpose(0, 3, 1, 2))
        min_score = min(CANDIDATE_MIN_SCORE, self._min_score)
        return encoding.decode_faces(outputs["score"].numpy()[0, 0], outputs["geometry"].numpy()[0], min_score)

    def refine_faces(self, image: np.ndarray, faces: list[LandmarkFace]) -> list[LandmarkFace]:
        """Return the second stage's result for each of the candidate `faces` that reaches the minimum score."""
        refined_faces = (self._refine_face(image, face) for face in faces)
        return [face for face in refined_faces if face and face.score >= self._min_score]

    def _refine_face(self, image: np.ndarray, face: LandmarkFace) -> LandmarkFace | None:
        crop_center = np.full(2, (REFINEMENT_SIDE - 1) / 2)
        transform = create_transform(face.center, crop_center, encoding.REFINEMENT_FACE_SIZE / face.size, -face.roll)
        crop = warp_image(image, transform, (REFINEMENT_SIDE, REFINEMENT_SIDE), PADDING_COLOR)
        for crop_face in self.predict_faces(crop):
            if np.linalg.norm(crop_face.center - crop_center) <= MAX_REFINEMENT_SHIFT * crop_face.size:
                return crop_face.apply_transform(cv2.invertAffineTransform(transform))
        return None
