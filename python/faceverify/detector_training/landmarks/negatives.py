"""Hard negatives: scenes around a model's false detections in collages of face-free images.

The refinement stage sees only centred candidates. Without these scenes it accepts most round, textured objects.
"""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from faceverify.detection.landmarks.detector import COARSE_SIDE, LandmarkDetector
from faceverify.detection.landmarks.encoding import REFINEMENT_FACE_SIZE, encode_targets
from faceverify.detection.landmarks.faces import PADDING_COLOR, LandmarkFace, create_transform
from faceverify.detector_training.landmarks import augmentation
from faceverify.detector_training.landmarks.scenes import SCENE_CENTER, SCENE_SIDE
from faceverify.images import warp_image

MINING_MIN_SCORE = 0.05
MAX_COLLAGES_PER_SCENE = 8  # bounds the time for a model with few false detections
MAX_OBJECT_COUNT = 8
OBJECT_SIZE_RANGE = (14, 130)  # pixels


def generate_hard_negatives(
    rng: np.random.Generator, detector: LandmarkDetector, backgrounds: Sequence[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, without end, face-free scenes and their target records.

    A scene is the refinement stage's view of a false detection by `detector` in a collage of `backgrounds`. If
    MAX_COLLAGES_PER_SCENE collages have none, it is a part of the last one.
    """
    targets = encode_targets([], [], SCENE_SIDE)
    while True:
        for _ in range(MAX_COLLAGES_PER_SCENE):
            collage = _compose_collage(rng, backgrounds)
            if detections := detector.detect(collage):
                yield from ((_crop_detection(rng, collage, detection), targets) for detection in detections)
                break
        else:
            yield collage[:SCENE_SIDE, :SCENE_SIDE], targets


def _compose_collage(rng: np.random.Generator, backgrounds: Sequence[np.ndarray]) -> np.ndarray:
    """Return a region of one of `backgrounds`, under elliptical cut-outs of others."""
    collage = augmentation.create_background(rng, [augmentation.sample_by_area(rng, backgrounds)], COARSE_SIDE)
    for _ in range(rng.integers(MAX_OBJECT_COUNT + 1)):
        image = backgrounds[int(rng.integers(len(backgrounds)))]
        image_size = np.array(image.shape[1::-1])
        size = augmentation.sample_log_uniform(rng, *OBJECT_SIZE_RANGE)
        center, angle = rng.uniform(0, COARSE_SIDE, 2), rng.uniform(0, math.tau)
        source = image_size * rng.uniform(0.4, 0.6, 2)
        transform = create_transform(source, center, size / image_size.min() * rng.uniform(1, 1.6), angle)
        mask = np.zeros((COARSE_SIDE, COARSE_SIDE), np.float32)
        cv2.ellipse(mask, (center.tolist(), (size, size * rng.uniform(0.7, 1)), math.degrees(angle)), (1,), cv2.FILLED)
        weights = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.6, 1.5))  # a jagged outline would mark a negative
        cutout = warp_image(image, transform, (COARSE_SIDE, COARSE_SIDE), PADDING_COLOR)
        collage = cv2.blendLinear(cutout, collage, weights, 1 - weights)
    if rng.random() < 0.25:
        collage = cv2.cvtColor(cv2.cvtColor(collage, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    return augmentation.degrade_image(rng, collage, OBJECT_SIZE_RANGE[0])


def _crop_detection(rng: np.random.Generator, image: np.ndarray, detection: LandmarkFace) -> np.ndarray:
    scale = REFINEMENT_FACE_SIZE / detection.size * math.exp(rng.normal(0, 0.08))
    center = SCENE_CENTER + rng.uniform(-12, 12, 2)
    transform = create_transform(detection.center, center, scale, rng.normal(-detection.roll, 0.1))
    return warp_image(image, transform, (SCENE_SIDE, SCENE_SIDE), PADDING_COLOR)
