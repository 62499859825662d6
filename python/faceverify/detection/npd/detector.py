"""The public NPD detector: scaling, padding, selection of the main face and box refinement."""

import importlib
from typing import NamedTuple

import cv2
import numpy as np

from caffe.system.atomic_write import StrPath
from caffe.system.parallel import count_available_cores
from faceverify.detection.boxes import MainFace, compute_max_iou, compute_prominences
from faceverify.detection.npd.cascade import Cascade
from faceverify.detection.npd.formats import SHIPPED_CASCADE, load_cascade
from faceverify.detection.npd.grouping import group_windows
from faceverify.detection.npd.scan import SCALE_STEP, scan_image
from faceverify.errors import InputError
from faceverify.images import crop_square
from faceverify.storage.hashing import hash_constants

MIN_FACE_FRACTION = 1 / 8  # of the image's shorter side
MAX_SCAN_SIDE = 512  # an image is downscaled until its shorter side is at most this, ...
MIN_SCAN_FACE_SIDE = 48  # ... or until the minimum face side reaches this
PADDING_FRACTION = 1 / 4  # of the shorter side, on every border
MIN_RELATIVE_SCORE = 1 / 8  # of the best score; a face with a lower score is never the main face
FALLBACK_FACE_FRACTION = 1 / 32  # of the shorter side, for a second scan of a large image without detections
FALLBACK_SCORE_FACTOR = 3  # times min_score; that scan's false positives reached 2 on upscaled CelebA crops

# Box refinement.
VIEW_COUNT = 6
CONTEXT_FACTOR = 1.8  # a view's side over the face's side
FACE_SIZE_FACTOR = 3.5  # the face's side in a view over the template's side
MIN_RELATIVE_SIDE = 0.65  # of a contributing window, relative to the initial box
MIN_IOU = 0.4  # of a contributing window with the initial box


class Face(NamedTuple):
    """A detection of `NPDDetector.detect`.

    Attributes
    ----------
    x, y : int
        The top left corner in pixels.
    w, h : int
        The width and height in pixels. The box lies inside the image.
    score : float
        The confidence. Scores of different cascades are not comparable.
    """

    x: int
    y: int
    w: int
    h: int
    score: float


class NPDDetector:
    """Detector of upright faces by normalised pixel differences. An instance is thread-safe.

    Parameters
    ----------
    cascade : path or Cascade, optional
        A cascade, or a file that `load_cascade` reads. The default is the packaged cascade.
    min_face : float, optional
        The minimum window side in pixels. The default is 1/8 of the image's shorter side.
    min_score : float, optional
        Faces with a lower score are omitted. The default is `cascade.min_score`.
    threads : int, optional
        The number of threads per scan. The default is all cores; pass 1 when running one image per thread. The scan
        releases the GIL.

    Raises
    ------
    InputError
        If the cascade cannot be loaded, `min_face` or `threads` is below 1, or `min_score` is NaN.
    """

    def __init__(
        self,
        cascade: StrPath | Cascade | None = None,
        *,
        min_face: float | None = None,
        min_score: float | None = None,
        threads: int | None = None,
    ) -> None:
        if min_face is not None and not min_face >= 1:
            raise InputError(f"min_face must be at least 1 pixel, not {min_face}")
        if min_score is not None and np.isnan(min_score):
            raise InputError("min_score must be a number, not NaN")
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}")
        self.cascade = cascade if isinstance(cascade, Cascade) else load_cascade(cascade or SHIPPED_CASCADE)
        self.min_face = min_face
        self.min_score = self.cascade.min_score if min_score is None else min_score
        self.threads = threads or count_available_cores()

    def detect(self, bgr: np.ndarray) -> list[Face]:
        """Detect the faces in an image.

        Parameters
        ----------
        bgr : ndarray of uint8
            A BGR, BGRA or greyscale image.

        Returns
        -------
        list of Face
            In descending order of score.

        Raises
        ------
        InputError
            If `bgr` has another type or shape.
        """
        gray = convert_to_gray(bgr)
        height, width = gray.shape
        faces = []
        for x, y, side, score in self._find_faces(gray, 0, self.min_face).tolist():
            x, y = max(0, round(x)), max(0, round(y))
            faces.append(Face(x, y, min(round(side), width - x), min(round(side), height - y), score))
        return faces

    def main_face(self, bgr: np.ndarray) -> MainFace | None:
        """Find the largest central face. The image is padded first, so tight crops are supported.

        Parameters
        ----------
        bgr : ndarray of uint8
            A BGR, BGRA or greyscale image.

        Returns
        -------
        MainFace or None
            None if no detected face has its centre inside the image.

        Raises
        ------
        InputError
            If `bgr` has another type or shape.
        """
        return next(iter(self.rank_faces(bgr)[0]), None)

    def rank_faces(self, bgr: np.ndarray) -> tuple[list[MainFace], list[MainFace]]:
        """Return the candidates for `main_face(bgr)` by descending prominence, and the faces with too low a score."""
        gray = convert_to_gray(bgr)
        faces = self._find_framed_faces(gray, PADDING_FRACTION, self.min_face)
        fallback_min_face = FALLBACK_FACE_FRACTION * min(gray.shape)
        if not len(faces) and not self.min_face and fallback_min_face >= self.cascade.side:
            faces = self._find_framed_faces(gray, 0, fallback_min_face)
            faces = faces[faces[:, 3] >= FALLBACK_SCORE_FACTOR * self.min_score]
        candidates: list[MainFace] = []
        weak_faces: list[MainFace] = []
        prominences = compute_prominences(faces[:, :2] + faces[:, 2:3] / 2, faces[:, 2], gray.shape)
        for x, y, side, score in faces[np.argsort(-prominences, kind="stable")].tolist():
            group = candidates if score >= MIN_RELATIVE_SCORE * faces[0, 3] else weak_faces
            group.append(MainFace(round(x), round(y), round(side), score, len(faces)))
        return (candidates, weak_faces) if candidates else (weak_faces, [])

    def steady(self, bgr: np.ndarray, face: MainFace) -> MainFace:
        """Refine a box so that it varies less when the image is re-encoded or resized.

        Parameters
        ----------
        bgr : ndarray of uint8
            A BGR, BGRA or greyscale image.
        face : MainFace
            The result of `main_face(bgr)`.

        Returns
        -------
        MainFace
            `face` with the mean box of six scaled and mirrored views.

        Raises
        ------
        InputError
            If `bgr` has another type or shape.
        """
        x, y, side = map(round, _refine_box(self.cascade, convert_to_gray(bgr), np.array(face[:4], float)).tolist())
        return face._replace(x=x, y=y, side=side)

    def _find_framed_faces(self, gray: np.ndarray, padding_fraction: float, min_face: float | None) -> np.ndarray:
        """Return the faces whose centre lies inside `gray`, in the standard framing."""
        faces = self.cascade.framed(self._find_faces(gray, padding_fraction, min_face))
        centers = faces[:, :2] + faces[:, 2:3] / 2
        return faces[((centers >= 0) & (centers < gray.shape[::-1])).all(axis=1)]

    def _find_faces(self, gray: np.ndarray, padding_fraction: float, min_face: float | None) -> np.ndarray:
        """Return rows (x, y, side, score) in the coordinates of `gray`, by descending score."""
        shorter_side = min(gray.shape)
        min_face = min_face or MIN_FACE_FRACTION * shorter_side
        scale = min(1, max(MAX_SCAN_SIDE / shorter_side, MIN_SCAN_FACE_SIDE / min_face))
        if scale < 1:
            gray = cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        if padding := round(padding_fraction * shorter_side * scale):
            gray = cv2.copyMakeBorder(gray, padding, padding, padding, padding, cv2.BORDER_REPLICATE)
        faces = group_windows(scan_image(self.cascade, gray, min_face * scale, self.threads))
        return (faces[faces[:, 3] >= self.min_score] - [padding, padding, 0, 0]) / [scale, scale, scale, 1]


def _refine_box(cascade: Cascade, gray: np.ndarray, face: np.ndarray) -> np.ndarray:
    """Return the weighted mean (x, y, side) of the windows near `face` (x, y, side, score) in scaled, mirrored views.

    A single scan may accept only a few windows; re-encoding the image can then move the box by 10% of its side.
    """
    side = round(CONTEXT_FACTOR * face[2])
    left, top = (face[:2] - (side - face[2]) // 2).astype(int).tolist()
    region = crop_square(gray, left, top, side)
    view_windows = [face[None]]
    for index in range(VIEW_COUNT):
        size = round(CONTEXT_FACTOR * FACE_SIZE_FACTOR * cascade.side * SCALE_STEP ** (index / VIEW_COUNT))
        view = cv2.resize(region, (size, size), interpolation=cv2.INTER_AREA if size < side else cv2.INTER_LINEAR)
        min_side = MIN_RELATIVE_SIDE * size / CONTEXT_FACTOR
        windows = cascade.framed(scan_image(cascade, view[:, ::-1] if index % 2 else view, min_side))
        if index % 2:
            windows[:, 0] = size - windows[:, 0] - windows[:, 2]
        windows[:, 3] = np.logaddexp(0, windows[:, 3])  # the same weight as in `group_windows`
        view_windows.append(windows * [side / size, side / size, side / size, 1] + [left, top, 0, 0])
    windows = np.concatenate(view_windows)
    windows = windows[compute_max_iou(windows, face[None]) >= MIN_IOU]
    return np.average(windows[:, :3], axis=0, weights=windows[:, 3])


def convert_to_gray(image: np.ndarray) -> np.ndarray:
    """Return a 2-D version of a uint8 BGR, BGRA or greyscale `image`. Raises InputError for any other input."""
    if not isinstance(image, np.ndarray):
        raise InputError(f"expected an image as a uint8 array, not {type(image).__name__}")
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in [(), (1,), (3,), (4,)] or not image.size:
        raise InputError(f"expected a non-empty uint8 image with 1, 3 or 4 channels, not {image.dtype} {image.shape}")
    if image.shape[2:] in [(), (1,)]:
        return image.reshape(image.shape[:2])
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def hash_detector_constants() -> str:
    """Return `hash_constants` of the modules that determine the NPD detector's boxes."""
    names = ("cascade", "detector", "grouping", "scan")
    return hash_constants(*(importlib.import_module(f"{__package__}.{name}") for name in names))
