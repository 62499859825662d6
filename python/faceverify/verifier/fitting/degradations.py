"""Random degradations of cropped faces, on which the quality model is fitted.

An operation takes float32 BGR faces of shape (n, side, side, 3), a strength from 0 to 1 and a random generator. It
draws its parameters once, so all the faces get the same degradation, as images from one camera do.
"""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

from faceverify.config import MEAN_COLOR

type Operation = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]

MAX_EXTRA_OPERATIONS = 2
MAX_EXTRA_STRENGTH = 0.6


def _map_faces(function: Callable[[np.ndarray], np.ndarray], faces: np.ndarray) -> np.ndarray:
    return np.stack([function(face) for face in faces])


def _apply_gaussian_blur(faces: np.ndarray, strength: float, _rng: np.random.Generator) -> np.ndarray:
    sigma = faces.shape[1] * (0.005 + 0.05 * strength**1.5)
    return _map_faces(lambda face: cv2.GaussianBlur(face, (0, 0), sigma), faces)


def _apply_motion_blur(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    radius = round(faces.shape[1] * 0.12 * strength) + 1
    angle = rng.uniform(0, np.pi)
    offset = np.rint(radius * np.array([np.cos(angle), np.sin(angle)])).astype(int)
    kernel = np.zeros((2 * radius + 1, 2 * radius + 1), np.float32)
    cv2.line(kernel, (radius - offset).tolist(), (radius + offset).tolist(), 1)
    return _map_faces(lambda face: cv2.filter2D(face, -1, kernel / kernel.sum()), faces)


def _reduce_resolution(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    side = faces.shape[1]
    reduced_side = min(side, round(48 * 6**-strength))
    interpolation = int(rng.choice([cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC]))
    reduced = _map_faces(lambda face: cv2.resize(face, (reduced_side,) * 2, interpolation=cv2.INTER_AREA), faces)
    return _map_faces(lambda face: cv2.resize(face, (side, side), interpolation=interpolation), reduced)


def _add_noise(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    side = faces.shape[1]
    grain_count = round(side * rng.uniform(0.5, 1))
    noise = rng.standard_normal((len(faces), grain_count, grain_count, 3), np.float32)
    noise = _map_faces(lambda grains: cv2.resize(grains, (side, side), interpolation=cv2.INTER_CUBIC), noise)
    return faces + 40 * strength**1.5 * noise[..., : rng.choice([1, 3])]


def _compress(faces: np.ndarray, strength: float, _rng: np.random.Generator) -> np.ndarray:
    options = [cv2.IMWRITE_JPEG_QUALITY, round(40 * 20**-strength)]

    def reencode(face: np.ndarray) -> np.ndarray:
        return np.array(cv2.imdecode(cv2.imencode(".jpg", face, options)[1], cv2.IMREAD_COLOR), np.float32)

    return _map_faces(reencode, faces.astype(np.uint8))


def _underexpose(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    return _add_noise(faces * 16**-strength, rng.uniform(0, 0.4), rng)


def _overexpose(faces: np.ndarray, strength: float, _rng: np.random.Generator) -> np.ndarray:
    return faces * 4**strength


def _reduce_contrast(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    return faces + strength**0.5 * (rng.uniform(0, 255) - faces)


def _change_color(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    saturation = rng.choice([0, 1])
    gains = np.exp(0.6 * strength * rng.normal(size=3))
    return (saturation * faces + (1 - saturation) * faces.mean(axis=3, keepdims=True)) * gains


def _add_pattern(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Add one pattern to all `faces`, such as shadows, scan lines or a watermark."""
    side = faces.shape[1]
    cells = rng.standard_normal(np.rint(side ** rng.uniform(0, 1, 2)).astype(int) + 1, np.float32)
    return faces + 45 * strength * cv2.resize(cells, (side, side), interpolation=cv2.INTER_CUBIC)[..., None]


def _add_double_image(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, np.pi)
    shift = np.rint(faces.shape[1] * (0.02 + 0.1 * strength) * np.array([np.sin(angle), np.cos(angle)])).astype(int)
    return faces + min(0.5, 0.2 + strength) * (np.roll(faces, shift, axis=(1, 2)) - faces)


def _sharpen(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    return faces + 6 * strength * (faces - _apply_gaussian_blur(faces, rng.uniform(0.2, 1), rng))


def _change_tone_curve(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Map the grey levels through a random curve, which is stepped or not monotonic at a high `strength`."""
    knots = np.linspace(0, 255, 5)
    step = 1 + 100 * strength * rng.integers(2)
    curve = np.interp(np.arange(256), knots, knots + 70 * strength * rng.normal(size=len(knots)))
    return (np.rint(curve / step) * step)[faces.astype(np.uint8)]


def _draw_strokes(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Draw the same thin lines on all `faces`, like a caption, a stamp or scratches."""
    side = faces.shape[1]
    starts = side * rng.normal(0.5, 0.2, (round(2 + 30 * strength), 1, 2))
    strokes = (starts + side * rng.normal(0, 0.08, (len(starts), 2, 2))).astype(np.int32)
    mask = cv2.polylines(np.zeros((side, side, 1), np.uint8), list(strokes), False, 1, int(rng.integers(1, 3)))
    return np.where(mask, rng.choice([0, 255]), faces)


def _draw_ellipse(side: int, center: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return a mask of shape (side, side, 1) that is 1 inside the ellipse with `center` and the semi-axes `axes`."""
    mask = np.zeros((side, side, 1), np.uint8)
    cv2.ellipse(mask, center.astype(int).tolist(), axes.astype(int).tolist(), 0, 0, 360, 1, cv2.FILLED)
    return mask


def _occlude(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    side = faces.shape[1]
    center = side * np.array([rng.normal(0.5, 0.1), rng.uniform(0.3, 0.9)])
    axes = side * np.array([rng.uniform(0.2, 0.5), 0.06 + 0.25 * strength])
    return np.where(_draw_ellipse(side, center, axes), rng.uniform(0, 255) + rng.normal(0, 20, 3), faces)


def _cover_eyes(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Cover the eyes of `faces` with two dark lenses, which merge into a bar at a high `strength`."""
    side = faces.shape[1]
    y = side * rng.uniform(0.44, 0.48)
    axes = side * np.array([0.1 + 0.12 * strength, 0.05 + 0.07 * strength]) * rng.uniform(0.85, 1.15, 2)
    left, right = (_draw_ellipse(side, np.array([x * side, y]), axes) for x in (0.35, 0.65))
    return np.where(left | right, rng.uniform(0, 40), faces)


def _cover_mouth(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Cover the lower part of `faces` with a dark or light mask, which reaches the nose at a high `strength`."""
    side = faces.shape[1]
    center, axes = side * np.array([0.5, 0.83]), side * np.array([0.25 + 0.1 * strength, 0.14 + 0.17 * strength])
    return np.where(_draw_ellipse(side, center, axes), rng.choice([20, 210]) + rng.normal(0, 15, 3), faces)


def _stretch(faces: np.ndarray, strength: float, _rng: np.random.Generator, *, sign: int) -> np.ndarray:
    """Give `faces` a wrong aspect ratio: wider if `sign` is 1, and narrower if it is -1."""
    side = faces.shape[1]
    scales = np.exp(sign * (0.05 + 0.3 * strength) * np.array([1, -1]))
    transform = np.column_stack([np.diag(scales), side * np.array([0.5, 0.6]) * (1 - scales)])
    return _map_faces(lambda face: cv2.warpAffine(face, transform, (side, side), borderMode=cv2.BORDER_REFLECT), faces)


def _crop_tightly(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    side = faces.shape[1]
    top, bottom, left, right = (side * (0.1 + 0.25 * strength) * rng.uniform(0.2, 1, 4)).astype(int).tolist()
    border_type = int(rng.choice([cv2.BORDER_REPLICATE, cv2.BORDER_CONSTANT]))
    regions = faces[:, top : side - bottom, left : side - right]
    borders = top, bottom, left, right
    return _map_faces(lambda region: cv2.copyMakeBorder(region, *borders, border_type, value=MEAN_COLOR), regions)


def _misalign(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    side = faces.shape[1]
    angle = 180 * strength**3 * rng.choice([-1, 1])
    transform = cv2.getRotationMatrix2D((side / 2, side / 2), angle, np.exp(0.3 * strength * rng.normal()))
    transform[:, 2] += 0.08 * side * strength * rng.normal(size=2)
    return _map_faces(lambda face: cv2.warpAffine(face, transform, (side, side), borderValue=MEAN_COLOR), faces)


def _distort(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Apply one smooth displacement field to all `faces`, like a wide-angle lens."""
    side = faces.shape[1]
    grid = np.indices((side, side), np.float32)[::-1].transpose(1, 2, 0)
    offsets = grid / side - 0.5
    radial_factors = 2 * np.linalg.norm(offsets, axis=2, keepdims=True) - 0.5
    field = offsets * (0.15 * rng.normal(size=2) + 0.6 * rng.normal() * radial_factors)
    field += cv2.resize(rng.normal(0, 0.02, (5, 5, 2)), (side, side), interpolation=cv2.INTER_CUBIC)
    x, y = (grid + side * strength * field).astype(np.float32).transpose(2, 0, 1)
    return _map_faces(lambda face: cv2.remap(face, x, y, cv2.INTER_LINEAR, borderValue=MEAN_COLOR), faces)


def _light_unevenly(faces: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    side = faces.shape[1]
    offsets = np.indices((side, side)).T / side - rng.normal(0.5, 0.2, 2)
    gains = np.exp(-8 * strength * np.square(offsets).sum(axis=2, keepdims=True))
    return faces * gains * rng.uniform(1, 1.3)


OPERATIONS: Sequence[Operation] = (
    _cover_eyes,
    _cover_mouth,
    partial(_stretch, sign=1),
    partial(_stretch, sign=-1),
    _misalign,
    _distort,
    _light_unevenly,
    _occlude,
    _draw_strokes,
    _crop_tightly,
    _add_double_image,
    _apply_gaussian_blur,
    _apply_motion_blur,
    _reduce_resolution,
    _change_color,
    _add_pattern,
    _overexpose,
    _reduce_contrast,
    _underexpose,
    _add_noise,
    _change_tone_curve,
    _sharpen,
    _compress,
)  # in the order of application


def degrade_faces(
    faces: Sequence[np.ndarray], main_operation: Operation, strength: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the uint8 `faces` after `main_operation` at `strength`, and up to MAX_EXTRA_OPERATIONS weaker ones."""
    extra_indices = rng.permutation(len(OPERATIONS))[: rng.integers(MAX_EXTRA_OPERATIONS + 1)]
    strengths = {OPERATIONS[index]: strength * rng.uniform(0, MAX_EXTRA_STRENGTH) for index in extra_indices}
    strengths[main_operation] = strength
    pixels = np.array(faces, np.float32)
    for operation in OPERATIONS:
        if operation in strengths:
            pixels = operation(pixels, strengths[operation], rng).astype(np.float32).clip(0, 255)
    return list(np.rint(pixels).astype(np.uint8))
