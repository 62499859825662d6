"""Random backgrounds, from the surroundings of portraits or synthetic textures, and photometric degradation."""

import math
import string
from collections.abc import Sequence

import cv2
import numpy as np

from faceverify.detection.landmarks.faces import LandmarkFace, create_transform

MIN_PATCH_SIDE = 16
MIN_RESOLVED_FACE_SIZE = 11  # pixels; no blur or loss of resolution leaves a face with less detail


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a number from `low` to `high` whose logarithm is uniformly distributed."""
    return low * (high / low) ** rng.random()


def sample_by_area(rng: np.random.Generator, images: Sequence[np.ndarray]) -> np.ndarray:
    """Return one of `images`, with a probability in proportion to its pixel count."""
    sizes = np.array([image.size for image in images])
    return images[rng.choice(len(images), p=sizes / sizes.sum())]


def extract_patches(image: np.ndarray, face: LandmarkFace) -> list[np.ndarray]:
    """Return the four face-free regions of the portrait `image`: above, below, left and right of `face`.

    Regions with a side below MIN_PATCH_SIDE are omitted.
    """
    x, y, width, height = face.box
    left, top, right, bottom = (max(0, round(edge)) for edge in (x, y + 0.1 * height, x + width, y + 0.95 * height))
    strips = (image[:top], image[bottom:], image[:, :left], image[:, right:])
    return [np.ascontiguousarray(strip) for strip in strips if min(strip.shape[:2]) >= MIN_PATCH_SIDE]


def create_background(rng: np.random.Generator, patches: list[np.ndarray], side: int) -> np.ndarray:
    """Return a square image of `side` pixels: one of `patches` tiled by reflection, or a synthetic texture."""
    if not patches or rng.random() < 0.2:
        return _create_texture(rng, side)
    patch = patches[rng.integers(len(patches))]
    source = rng.random(2) * patch.shape[1::-1]
    angle = rng.uniform(0, math.tau) if rng.random() < 0.6 else 0
    transform = create_transform(source, np.full(2, side / 2), sample_log_uniform(rng, 0.35, 2.8), angle)
    return cv2.warpAffine(patch, transform, (side, side), borderMode=cv2.BORDER_REFLECT)


def sample_color(rng: np.random.Generator) -> list[float]:
    """Return a BGR colour. Greys and muted colours are the most frequent, as in natural images."""
    return (rng.uniform(0, 255) + rng.normal(0, 70 * rng.random(), 3)).clip(0, 255).tolist()


def _create_texture(rng: np.random.Generator, side: int) -> np.ndarray:
    """Return a square image of `side` pixels with random shapes and text over multi-scale noise."""
    texture = np.full((side, side, 3), sample_color(rng), np.float32)
    for cell_count in rng.integers(2, side // 2, rng.integers(4)):
        noise = rng.normal(0, rng.uniform(5, 45), (cell_count, cell_count, 1))
        noise = noise + rng.normal(0, 8, (cell_count, cell_count, 3))
        texture += cv2.resize(noise.astype(np.float32), (side, side), interpolation=cv2.INTER_CUBIC)
    image = texture.clip(0, 255).astype(np.uint8)
    for _ in range(int(sample_log_uniform(rng, 0.5, 50))):
        start = rng.integers(0, side, 2).tolist()
        extent = (sample_log_uniform(rng, 3, side / 2) * rng.uniform(0.4, 1, 2)).astype(int).tolist()
        color, thickness = sample_color(rng), int(rng.integers(1, 4))
        match rng.integers(5):
            case 0 | 1:
                outline = thickness if rng.random() < 0.25 else cv2.FILLED
                cv2.ellipse(image, start, extent, rng.uniform(0, 180), 0, 360, color, outline, cv2.LINE_AA)
            case 2:
                cv2.rectangle(image, (*start, *extent), color, cv2.FILLED)
            case 3:
                cv2.line(image, start, rng.integers(0, side, 2).tolist(), color, thickness, cv2.LINE_AA)
            case _:
                text = "".join(rng.choice(list(string.ascii_letters + string.digits), 5))
                cv2.putText(image, text, start, cv2.FONT_HERSHEY_SIMPLEX, 0.3 + extent[0] / 25, color, thickness)
    return image


def degrade_image(rng: np.random.Generator, image: np.ndarray, min_face_size: float) -> np.ndarray:
    """Return `image` with random gamma, blur, low resolution, noise and JPEG compression, each optional."""
    side = len(image)
    max_factor = max(1, min_face_size / MIN_RESOLVED_FACE_SIZE)
    if rng.random() < 0.4:
        gamma = sample_log_uniform(rng, 0.55, 1.8)
        gain = rng.uniform(0.3, 1.4) if rng.random() < 0.3 else 1
        image = cv2.LUT(image, (255 * gain * np.linspace(0, 1, 256) ** gamma).clip(0, 255).astype(np.uint8))
    if rng.random() < 0.15:
        sigma_x, sigma_y = 0.3 + rng.random(2) ** 2 * max_factor / 2
        image = cv2.GaussianBlur(image, (0, 0), sigmaX=sigma_x, sigmaY=sigma_y)
    elif rng.random() < 0.25:
        reduced_side = round(side / sample_log_uniform(rng, 1, max_factor))
        image = cv2.resize(image, (reduced_side, reduced_side), interpolation=cv2.INTER_AREA)
    if rng.random() < 0.2:
        noise_shape = (*image.shape[:2], rng.choice([1, 3]))
        noise = rng.standard_normal(noise_shape, np.float32) * sample_log_uniform(rng, 2, 22)
        image = (image + noise).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.2:
        _, content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(15, 80))])
        image = np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR))
    return cv2.resize(image, (side, side))
