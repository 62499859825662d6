"""Alignment of a face to the standard five-point template."""

import math
from collections.abc import Sequence

import numpy as np

from faceverify.errors import InputError
from faceverify.images import warp_image

TEMPLATE_SIZE = 112
# The eyes, the nose tip and the mouth corners of an upright face, image left first.
TEMPLATE_LANDMARKS = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)


def align_face(
    image: np.ndarray, landmarks: np.ndarray, size: int, fill_color: Sequence[float], margin_fraction: float = 0
) -> np.ndarray:
    """Warp a face so that its landmarks match the template in the least-squares sense.

    Parameters
    ----------
    image : ndarray of shape (height, width, 3)
    landmarks : ndarray of shape (5, 2)
        The (x, y) coordinates in `image`, in the order of `TEMPLATE_LANDMARKS`.
    size : int
        The side of the result in pixels, including the margin.
    fill_color : sequence of float
        One value per channel, for the areas that lie outside `image`.
    margin_fraction : float
        The border on each side of the template, as a fraction of the template's side. With 1 / 14 and
        a `size` of 128, the central 112 pixels are the standard crop.

    Returns
    -------
    ndarray of shape (size, size, 3)

    Raises
    ------
    InputError
        If `landmarks` are not five finite points that define a transform, or `size` or `margin_fraction` is invalid.
    """
    transform = estimate_similarity_transform(landmarks, scale_template(size, margin_fraction))
    return warp_image(image, transform, (size, size), fill_color)


def scale_template(size: int, margin_fraction: float = 0) -> np.ndarray:
    """Return the template's landmarks in an image of `size` pixels; the arguments are those of `align_face`."""
    if size < 1:
        raise InputError(f"size must be at least 1, not {size}")
    if not 0 <= margin_fraction < math.inf:
        raise InputError(f"margin_fraction must be finite and at least 0, not {margin_fraction}")
    template_side = size / (1 + 2 * margin_fraction)
    # Pixel centres have integer coordinates, so the image's corner is at -0.5.
    return ((TEMPLATE_LANDMARKS + 0.5) / TEMPLATE_SIZE + margin_fraction) * template_side - 0.5


def estimate_similarity_transform(landmarks: np.ndarray, target_landmarks: np.ndarray) -> np.ndarray:
    """Return the (2, 3) rotation, scaling and translation that best maps `landmarks` to `target_landmarks`."""
    landmarks = np.asarray(landmarks, np.float64)
    if landmarks.shape != target_landmarks.shape:
        raise InputError(f"landmarks has shape {landmarks.shape}; expected {target_landmarks.shape}")
    if not np.isfinite(landmarks).all():
        raise InputError(f"landmarks must be finite, not {landmarks.tolist()}")
    # In the complex plane the transform is target = factor * source + offset.
    source = landmarks @ [1, 1j]
    target = target_landmarks @ [1, 1j]
    centered_source = source - source.mean()
    covariance = np.vdot(centered_source, target)
    if abs(covariance) < 1e-6:
        raise InputError(f"landmarks {landmarks.tolist()} do not define a rotation and scale")
    factor = covariance / np.vdot(centered_source, centered_source).real
    offset = target.mean() - factor * source.mean()
    return np.array([[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]])
