"""Fixed crops and pixel normalisation, which turn a cropped face into a net's input."""

import cv2
import numpy as np

from faceverify.config import Preprocessing


def compute_crop_origins(margin: int, crop_count: int) -> tuple[tuple[int, int], ...]:
    """Return (top, left) offsets: the centre if `crop_count` is 1 or 2, else the five of Caffe's `oversample`.

    `margin` is the stored size minus the crop size.
    """
    center = margin // 2, margin // 2
    return (center,) if crop_count <= 2 else ((0, 0), (0, margin), (margin, 0), (margin, margin), center)


def extract_crops(pixels: np.ndarray, crop_size: int, crop_count: int) -> list[np.ndarray]:
    """Return the unmirrored crops of `pixels` of side `crop_size`, at the origins for `crop_count` crops."""
    origins = compute_crop_origins(len(pixels) - crop_size, crop_count)
    return [pixels[top : top + crop_size, left : left + crop_size] for top, left in origins]


def extract_test_crops(pixels: np.ndarray, crop_size: int, crop_count: int) -> np.ndarray:
    """Return `crop_count` stacked crops of `pixels`, each of side `crop_size`.

    `crop_count` is 1 for the centre crop, 2 to add its mirror image, or 10 for five crops and their mirror images.
    """
    crops = extract_crops(pixels, crop_size, crop_count)
    return np.stack(crops if crop_count == 1 else crops + [cv2.flip(crop, 1) for crop in crops])


def normalize_pixels(crops: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Apply the mean and scale of `preprocessing` to `crops` of shape (n, height, width, 3), as a Data layer does."""
    values = crops.reshape(-1, crops.shape[2] * 3).astype(np.float32)  # long rows broadcast faster than triples
    values -= np.tile(np.array(preprocessing.mean, np.float32), crops.shape[2])
    values *= np.float32(preprocessing.scale)
    return values.reshape(crops.shape)
