"""Random geometric and photometric augmentation. A view is one augmented crop of an image."""

from pathlib import Path

import cv2
import numpy as np

from faceverify.detection.npd.detector import convert_to_gray
from faceverify.images import read_image

BACKGROUND_VIEW_SIDE = 224
TIGHT_CROP_PROBABILITY = 0.3


def read_gray_image(path: Path, max_side: int) -> np.ndarray:
    gray = convert_to_gray(read_image(path))
    return _scale_image(gray, min(1, max_side / max(gray.shape)))


def sample_portrait_view(
    gray: np.ndarray, squares: np.ndarray, face_side: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a view in which the first of the face `squares` has `face_side` pixels, and the squares in that view."""
    scale = face_side / squares[0, 2]
    squares = squares * scale
    centers = squares[:, :2] + squares[:, 2:] / 2
    matrix = _sample_linear_map(np.clip(rng.normal(0, 9), -24, 24), rng)
    if rng.random() < TIGHT_CROP_PROBABILITY:
        top_left, bottom_right = face_side * rng.uniform(0.36, 0.8, (2, 2))  # may exclude part of the square
        padding = round(0.3 * face_side)
    else:
        top_left, bottom_right = face_side * np.array([[0.85, 1.2], [0.85, 0.9]])
        padding = 0
    gray = _scale_image(gray, scale)
    view = _warp_image(gray, matrix, centers[0], top_left, size=top_left + bottom_right, border=cv2.BORDER_REPLICATE)
    border = cv2.BORDER_REPLICATE if rng.random() < 0.8 else cv2.BORDER_CONSTANT
    view = cv2.copyMakeBorder(_degrade_image(view, face_side, rng), padding, padding, padding, padding, border)
    centers = (centers - centers[0]) @ matrix.T + top_left + padding
    return view, np.column_stack([centers - squares[:, 2:] / 2, squares[:, 2]])


def sample_background_view(pyramid: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return a view of the face-free image `pyramid` at a random level, position and angle."""
    gray = pyramid[rng.integers(len(pyramid))]
    degrees = rng.uniform(0, 360) if rng.random() < 0.5 else 90 * int(rng.integers(4))
    matrix = _sample_linear_map(degrees, rng) * rng.uniform(0.8, 1.6)
    size = np.full(2, BACKGROUND_VIEW_SIDE)
    view = _warp_image(gray, matrix, rng.random(2) * gray.shape[::-1], size / 2, size=size, border=cv2.BORDER_REFLECT)
    return _degrade_image(255 - view if rng.random() < 0.3 else view, 100, rng)


def build_pyramid(gray: np.ndarray) -> list[np.ndarray]:
    levels = [gray]
    while min(levels[-1].shape) > BACKGROUND_VIEW_SIDE:
        levels.append(_scale_image(levels[-1], 0.5))
    return levels


def _scale_image(gray: np.ndarray, scale: float) -> np.ndarray:
    size = [max(1, round(scale * length)) for length in gray.shape[::-1]]
    return cv2.resize(gray, size, interpolation=cv2.INTER_AREA if scale < 0.6 else cv2.INTER_LINEAR)


def _sample_linear_map(degrees: float, rng: np.random.Generator) -> np.ndarray:
    """Return the 2x2 matrix of a random horizontal flip and aspect change, followed by a rotation by `degrees`."""
    stretch = np.exp(rng.uniform(-0.05, 0.05))
    sign = 1 if rng.random() < 0.5 else -1
    return cv2.getRotationMatrix2D((0, 0), float(degrees), 1)[:, :2] * [sign * stretch, 1 / stretch]


def _warp_image(
    gray: np.ndarray, matrix: np.ndarray, source: np.ndarray, target: np.ndarray, size: np.ndarray, border: int
) -> np.ndarray:
    """Return `gray` transformed by the 2x2 `matrix` about the point `source`, which is translated to `target`.

    `size` is the output's (width, height), and `border` is an OpenCV border mode.
    """
    transform = np.column_stack([matrix, target - 0.5 - matrix @ (source - 0.5)])  # OpenCV's origin is a pixel centre
    return cv2.warpAffine(gray, transform, (round(size[0]), round(size[1])), borderMode=border)


def _degrade_image(view: np.ndarray, face_side: float, rng: np.random.Generator) -> np.ndarray:
    """Return `view` with random blur (proportional to `face_side`), gamma, black level and noise.

    Gain is not varied, because NPD features are invariant to it.
    """
    if rng.random() < 0.3:
        view = cv2.GaussianBlur(view, (0, 0), face_side * rng.uniform(0.005, 0.03))
    gamma = np.exp(rng.normal(0, 0.25))
    black_level = min(80, rng.exponential(10))
    view = cv2.LUT(view, (black_level + (255.5 - black_level) * np.linspace(0, 1, 256) ** gamma).astype(np.uint8))
    if rng.random() < 0.15:
        noise = rng.integers(-128, 128, view.shape, np.int8)
        view = cv2.addWeighted(view, 1, noise, rng.uniform(0.02, 0.1), 0, dtype=cv2.CV_8U)
    return view
