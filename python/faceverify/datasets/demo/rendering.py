"""Rendering of synthetic faces.

Facial features lie on an ellipsoid, so one identity can be rendered in frontal and profile views.
"""

from dataclasses import dataclass

import cv2
import numpy as np

IMAGE_SIZE = 64  # the side, in pixels
SUBPIXEL_BITS = 4
DARK, WHITE = np.array([30.0, 25, 30]), np.array([240.0, 240, 240])
# Colours are BGR. An identity's colour is interpolated between two adjacent rows of a palette.
SKIN_COLORS = np.array([[50, 75, 115], [90, 135, 190], [135, 185, 230], [195, 210, 250]])
HAIR_COLORS = np.array([[20, 20, 25], [35, 65, 115], [35, 85, 205], [95, 195, 230], [215, 215, 215]])
IRIS_COLORS = np.array([[20, 45, 80], [60, 140, 60], [200, 130, 60]])

_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_COS, _SIN = np.cos(_ANGLES), np.sin(_ANGLES)
_GRID = np.linspace(-1, 1, IMAGE_SIZE, dtype=np.float32)

type Points = tuple[np.ndarray, np.ndarray]  # x and y


@dataclass(frozen=True, eq=False)
class FaceParameters:
    """The constant appearance of one identity. Lengths are in half-heights of the head, and y points down."""

    skin: np.ndarray
    hair: np.ndarray
    iris: np.ndarray
    width: float
    chin: float
    hairline: float
    hair_length: float
    eye_gap: float
    eye_size: float
    brow_weight: float
    nose_length: float
    mouth_width: float
    has_beard: bool
    has_glasses: bool


def sample_face_parameters(rng: np.random.Generator) -> FaceParameters:
    def sample_color(palette: np.ndarray) -> np.ndarray:
        row, fraction = divmod(rng.uniform(0, len(palette) - 1), 1)
        return (1 - fraction) * palette[int(row)] + fraction * palette[int(row) + 1]

    return FaceParameters(
        skin=sample_color(SKIN_COLORS),
        hair=sample_color(HAIR_COLORS),
        iris=sample_color(IRIS_COLORS),
        width=rng.uniform(0.62, 0.95),
        chin=rng.uniform(-0.15, 0.35),
        hairline=rng.uniform(-0.9, -0.4),
        hair_length=rng.uniform(-0.3, 1.3),
        eye_gap=rng.uniform(0.32, 0.52),
        eye_size=rng.uniform(0.11, 0.2),
        brow_weight=rng.uniform(0.015, 0.07),
        nose_length=rng.uniform(0.15, 0.38),
        mouth_width=rng.uniform(0.16, 0.38),
        has_beard=rng.random() < 0.35,
        has_glasses=rng.random() < 0.35,
    )


def render_face(face: FaceParameters, is_profile: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a BGR image of `face` with a random pose, expression, clothing, background, lighting and noise."""
    yaw = rng.choice([-1, 1]) * rng.uniform(45, 70) if is_profile else rng.uniform(-18, 18)
    canvas = _Canvas(face.width, np.radians(yaw), rng)
    _draw_head(canvas, face, shirt_color=rng.uniform(20, 235, 3))
    _draw_mouth(canvas, face, curvature=rng.uniform(-0.06, 0.13), half_height=rng.uniform(0.03, 0.1))
    _draw_eyes(canvas, face, aspect_ratio=rng.uniform(0.45, 0.85), brow_offset=rng.uniform(0, 0.07))
    _draw_nose(canvas, face)
    return _add_lighting_and_noise(canvas.pixels, rng)


class _Canvas:
    """An image with a random background, and a random similarity transform from head coordinates to pixels."""

    def __init__(self, width: float, yaw: float, rng: np.random.Generator) -> None:
        self.width = width
        self.yaw = yaw
        self.pixels = cv2.resize(rng.integers(60, 190, (2, 2, 3), np.uint8), (IMAGE_SIZE, IMAGE_SIZE))
        self._transform = cv2.getRotationMatrix2D((0, 0), rng.uniform(-12, 12), IMAGE_SIZE * rng.uniform(0.42, 0.48))
        self._transform[:, 2] = IMAGE_SIZE * rng.uniform(0.46, 0.54, 2)

    def project_points(self, x: np.ndarray, y: np.ndarray, depth: np.ndarray | float = 0) -> Points:
        """Return the frontal points (`x`, `y`) rotated by the yaw and clipped to the head's silhouette.

        `depth` is their distance above the head's surface.
        """
        radius = self.width * np.sqrt(np.maximum(1 - y**2, 1e-4))
        longitude = np.arcsin(np.clip(x / radius, -1, 1)) + self.yaw
        return (radius + depth) * np.sin(np.clip(longitude, -np.pi / 2, np.pi / 2)), y

    def fill_polygon(self, x: np.ndarray, y: np.ndarray, color: np.ndarray) -> None:
        cv2.fillPoly(self.pixels, [self._map_to_pixels(x, y)], color.tolist(), cv2.LINE_AA, SUBPIXEL_BITS)

    def draw_outline(self, x: np.ndarray, y: np.ndarray, color: np.ndarray) -> None:
        cv2.polylines(self.pixels, [self._map_to_pixels(x, y)], True, color.tolist(), 1, cv2.LINE_AA, SUBPIXEL_BITS)

    def _map_to_pixels(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        points = np.column_stack([x, y]) @ self._transform[:, :2].T + self._transform[:, 2]
        return (points * (1 << SUBPIXEL_BITS)).astype(np.int32)


def _draw_head(canvas: _Canvas, face: FaceParameters, shirt_color: np.ndarray) -> None:
    yaw_sine = np.sin(canvas.yaw)
    back_x = -0.2 * yaw_sine
    canvas.fill_polygon(back_x + 1.2 * _COS, 1.55 + 0.5 * _SIN, shirt_color)
    hair_y = np.where(_SIN < 0, 1.12 * _SIN, np.minimum(1.7 * _SIN, face.hair_length))
    canvas.fill_polygon(back_x + (face.width + 0.17) * _COS, np.minimum(hair_y, face.hair_length), face.hair)
    canvas.fill_polygon(back_x + 0.32 * _COS, 0.85 + 0.4 * _SIN, 0.8 * face.skin)
    x = face.width * _COS * (1 - face.chin * np.maximum(_SIN, 0)) + 0.15 * yaw_sine * np.maximum(_SIN, 0)
    canvas.fill_polygon(x, _SIN, face.skin)
    canvas.fill_polygon(1.03 * x[_SIN < -0.3], np.minimum(1.03 * _SIN[_SIN < -0.3], face.hairline), face.hair)
    if face.has_beard:
        canvas.fill_polygon(x[_SIN > 0.2], np.maximum(1.08 * _SIN[_SIN > 0.2], 0.38), face.hair)
    for side in (-1, 1):
        if side * yaw_sine < 0.2:  # the far ear is hidden
            ear_x = side * face.width * np.cos(canvas.yaw)
            canvas.fill_polygon(ear_x + 0.08 * _COS, 0.05 + 0.16 * _SIN, 0.85 * face.skin)


def _draw_mouth(canvas: _Canvas, face: FaceParameters, curvature: float, half_height: float) -> None:
    y = 0.6 + half_height * _SIN - curvature * _COS**2
    canvas.fill_polygon(*canvas.project_points(face.mouth_width * _COS, y), face.skin * [0.4, 0.35, 0.8])


def _draw_eyes(canvas: _Canvas, face: FaceParameters, aspect_ratio: float, brow_offset: float) -> None:
    size = face.eye_size
    eye_y = -0.1
    for side in (-1, 1):
        eye_x = side * face.eye_gap * face.width
        for scale_x, scale_y, color in ((1, aspect_ratio, WHITE), (0.5, 0.5, face.iris), (0.15, 0.15, DARK)):
            x, y = eye_x + scale_x * size * _COS, eye_y + scale_y * size * _SIN
            canvas.fill_polygon(*canvas.project_points(x, y), color)
        brow = eye_y - size - 0.08 - brow_offset + face.brow_weight * _SIN + 0.04 * _COS**2
        canvas.fill_polygon(*canvas.project_points(eye_x + 0.18 * _COS, brow), 0.6 * face.hair)
        if face.has_glasses:
            x, y = eye_x + (size + 0.09) * _COS, eye_y + (size + 0.07) * _SIN
            canvas.draw_outline(*canvas.project_points(x, y, depth=0.06), DARK)


def _draw_nose(canvas: _Canvas, face: FaceParameters) -> None:
    """Draw the nose of `face` on `canvas` as two shaded triangles."""
    y = np.array([-0.08, face.nose_length, face.nose_length])
    depth = np.array([0, 0.7 * face.nose_length, 0])
    for side, shade in ((-1, 0.72), (1, 0.85)):
        x = np.array([0, 0, 0.12 * side])
        canvas.fill_polygon(*canvas.project_points(x, y, depth), shade * face.skin)


def _add_lighting_and_noise(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    slope_x, slope_y = rng.uniform(-0.25, 0.25, 2).tolist()
    light = (1 + slope_x * _GRID + slope_y * _GRID[:, None]) * rng.uniform(0.7, 1.15)
    tint = rng.uniform(0.94, 1.06, 3).astype(np.float32)
    noise = rng.uniform(2, 8) * rng.standard_normal(pixels.shape, np.float32)
    return np.clip(pixels * light[..., None] * tint + noise, 0, 255).astype(np.uint8)
