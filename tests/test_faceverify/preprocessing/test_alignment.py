"""Alignment to the five-point template."""

import cv2
import numpy as np
import pytest
from skimage.transform import SimilarityTransform

from faceverify.errors import InputError
from faceverify.preprocessing.alignment import TEMPLATE_LANDMARKS, align_face, estimate_similarity_transform

FILL_COLOR = (10, 120, 230)


def create_landmarks(scale, degrees, center):
    transform = SimilarityTransform(scale=scale, rotation=np.radians(degrees), translation=center)
    return transform(TEMPLATE_LANDMARKS - 56)


def test_transform_matches_scikit_image():
    generator = np.random.default_rng(0)
    for _ in range(20):
        landmarks = create_landmarks(generator.uniform(0.5, 5), generator.uniform(0, 360), (300, 200))
        landmarks += generator.normal(0, 5, (5, 2))
        expected = SimilarityTransform.from_estimate(landmarks, TEMPLATE_LANDMARKS).params[:2]
        np.testing.assert_allclose(estimate_similarity_transform(landmarks, TEMPLATE_LANDMARKS), expected, atol=1e-8)


@pytest.mark.parametrize("scale", [0.8, 1.5, 3, 7.3])
@pytest.mark.parametrize("degrees", [0, 33, 180])
def test_align_face_maps_landmarks_to_template(scale, degrees):
    landmarks = create_landmarks(scale, degrees, (500, 450))
    rows, columns = np.mgrid[:900, :1000]
    x, y = landmarks[0]
    spot = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * (3 * scale) ** 2))
    aligned = align_face((255 * spot).astype(np.uint8), landmarks, 112, (0,))
    moments = cv2.moments(aligned)
    centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    np.testing.assert_allclose(centroid, TEMPLATE_LANDMARKS[0], atol=0.05)


def test_margin_preserves_central_standard_crop():
    image = np.random.default_rng(0).integers(0, 256, (112, 112, 3), np.uint8)
    expected = cv2.copyMakeBorder(image, 8, 8, 8, 8, cv2.BORDER_CONSTANT, value=FILL_COLOR)
    np.testing.assert_array_equal(align_face(image, TEMPLATE_LANDMARKS, 128, FILL_COLOR, 1 / 14), expected)


@pytest.mark.parametrize("scale", [2, 3, 5.5])
def test_downscaling_does_not_alias(scale):
    checkerboard = (np.indices((900, 900)).sum(axis=0) % 2 * 255).astype(np.uint8)
    assert align_face(checkerboard, create_landmarks(scale, 10, (450, 450)), 112, (0,)).std() < 12


@pytest.mark.parametrize("center", [(-900, 50), (900, 900)])
def test_align_face_fills_region_outside_image(center):
    aligned = align_face(np.zeros((100, 100, 3), np.uint8), create_landmarks(4, 0, center), 48, FILL_COLOR)
    assert (aligned == FILL_COLOR).all()


@pytest.mark.parametrize("landmarks", [np.ones((5, 2)), np.full((5, 2), np.nan), np.ones((4, 2))])
def test_align_face_rejects_invalid_landmarks(landmarks):
    with pytest.raises(InputError, match="landmarks"):
        align_face(np.zeros((100, 100, 3), np.uint8), landmarks, 112, FILL_COLOR)
