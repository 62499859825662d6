"""Composition of training scenes from labelled portraits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from faceverify.detection.landmarks.encoding import REFINEMENT_FACE_SIZE, encode_targets
from faceverify.detection.landmarks.faces import PADDING_COLOR, LandmarkFace, create_transform
from faceverify.detector_training.landmarks import augmentation
from faceverify.detector_training.landmarks.augmentation import extract_patches, sample_color, sample_log_uniform
from faceverify.images import transform_points, warp_image

SCENE_SIDE = 128
SCENE_CENTER = np.full(2, (SCENE_SIDE - 1) / 2)
MAX_PATCH_COUNT = 300
BACKGROUND_IMAGE_FRACTION = 0.3  # of the backgrounds, if there are face-free images
# Mean visibility of a face's five landmarks. A face between the two limits is neither a positive nor a negative.
MIN_POSITIVE_VISIBILITY = 0.39
MIN_IGNORED_VISIBILITY = 0.1
SQUARE_OUTLINE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
CIRCLE_OUTLINE = np.array([(math.cos(angle), math.sin(angle)) for angle in np.arange(20) * math.tau / 20])

type Portrait = tuple[np.ndarray, LandmarkFace]


@dataclass
class _PastedFace:
    face: LandmarkFace
    landmark_visibility: np.ndarray


class SceneComposer:
    """Composes scenes from the portraits that `sample_portrait` returns, and from the face-free images `backgrounds`.

    Face-free patches are pasted with the same outlines as faces, so that an outline does not predict a face.
    """

    def __init__(
        self, rng: np.random.Generator, sample_portrait: Callable[[], Portrait], backgrounds: Sequence[np.ndarray] = ()
    ) -> None:
        self._rng = rng
        self._backgrounds = backgrounds
        self._sample_portrait = sample_portrait
        self._patches = [patch for _ in range(8) for patch in extract_patches(*sample_portrait())]
        self._image: np.ndarray = np.empty((SCENE_SIDE, SCENE_SIDE, 3), np.uint8)
        self._pasted_faces: list[_PastedFace] = []

    def compose_scene(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a new BGR scene and its target record."""
        self._image = self._create_background()
        self._pasted_faces = []
        for _ in range(self._rng.integers(3)):
            self._paste_distractor(self._rng.uniform(0, SCENE_SIDE, 2), sample_log_uniform(self._rng, 15, 100))
        layouts = (self._add_refinement_face, self._add_large_face, self._add_face_group, self._create_negative_scene)
        layouts[self._rng.choice(len(layouts), p=(0.3, 0.33, 0.25, 0.12))]()
        for pasted in self._pasted_faces:
            if pasted.face.size > 24 and self._rng.random() < 0.2:
                self._occlude_face(pasted.face)
        if self._rng.random() < 0.3:
            self._pad_borders()

        faces, ignored_faces = [], []
        for pasted in self._pasted_faces:
            visibility = pasted.landmark_visibility.mean()
            if visibility >= MIN_POSITIVE_VISIBILITY and _is_inside_scene(pasted.face.center):
                faces.append(pasted.face)
            elif visibility >= MIN_IGNORED_VISIBILITY:
                ignored_faces.append(pasted.face)
        min_face_size = min((face.size for face in faces), default=REFINEMENT_FACE_SIZE)
        image = augmentation.degrade_image(self._rng, self._image, min_face_size)
        return image, encode_targets(faces, ignored_faces, SCENE_SIDE)

    def _add_refinement_face(self) -> None:
        """Add a face that resembles the refinement stage's input: nearly upright, of about REFINEMENT_FACE_SIZE."""
        size = REFINEMENT_FACE_SIZE * math.exp(self._rng.normal(0, 0.12))
        center = SCENE_CENTER + self._rng.uniform(-20, 20, 2)
        self._paste_face(center, size, self._rng.normal(0, 0.15), is_tight_crop=self._rng.random() < 0.3)

    def _add_large_face(self) -> None:
        size = self._rng.uniform(40, 130)
        center = SCENE_CENTER + self._rng.uniform(-1, 1, 2) * (SCENE_SIDE / 2 - 0.33 * size)
        self._paste_face(center, size, self._sample_roll(), is_tight_crop=self._rng.random() < 0.3)

    def _add_face_group(self) -> None:
        for size in sorted(sample_log_uniform(self._rng, 12, 60) for _ in range(self._rng.integers(2, 8)))[::-1]:
            for center in self._rng.uniform(2, SCENE_SIDE - 2, (4, 2)):
                faces = (pasted.face for pasted in self._pasted_faces)
                if all(math.dist(center, face.center) > 0.45 * face.size + 0.7 * size for face in faces):
                    self._paste_face(center, size, self._sample_roll(), is_tight_crop=False)
                    break

    def _create_negative_scene(self) -> None:
        """Create a scene without a detectable face.

        It is at random the unchanged background, a face-free patch on padding, or part of a face that is too large to
        detect.
        """
        match self._rng.integers(3):
            case 0:
                image, face = self._sample_portrait()
                source = face.center + self._rng.uniform(-0.5, 0.5, 2) * face.box[2:]
                scale = self._rng.uniform(280, 600) / face.size
                transform = create_transform(source, SCENE_CENTER, scale, self._sample_roll())
                self._image = warp_image(image, transform, (SCENE_SIDE, SCENE_SIDE), PADDING_COLOR)
            case 1:
                self._image[:] = PADDING_COLOR
                self._paste_distractor(SCENE_CENTER + self._rng.uniform(-20, 20, 2), self._rng.uniform(50, 130))

    def _sample_roll(self) -> float:
        return self._rng.normal(0, 0.25) if self._rng.random() < 0.5 else self._rng.uniform(0, math.tau)

    def _create_background(self) -> np.ndarray:
        patches = self._patches
        if self._backgrounds and self._rng.random() < BACKGROUND_IMAGE_FRACTION:
            patches = [augmentation.sample_by_area(self._rng, self._backgrounds)]
        return augmentation.create_background(self._rng, patches, SCENE_SIDE)

    def _paste_face(self, center: np.ndarray, size: float, roll: float, is_tight_crop: bool) -> None:
        image, face = self._sample_portrait()
        self._patches = (self._patches + extract_patches(image, face))[-MAX_PATCH_COUNT:]
        transform = create_transform(face.center, center, size / face.size, roll)
        transform[:, 0] *= self._rng.choice([-1, 1]) * math.exp(self._rng.normal(0, 0.05))  # mirror and stretch
        transform[:, 2] = center - transform[:, :2] @ face.center

        if is_tight_crop:
            self._image[:] = PADDING_COLOR
        outline = self._sample_outline((image, face), (0.8, 1.5) if is_tight_crop else (1.2, 3.5 if size > 40 else 2.2))
        warped = warp_image(image, transform, (SCENE_SIDE, SCENE_SIDE), PADDING_COLOR)
        feather_width = 0 if is_tight_crop else self._sample_feather_width(size)
        self._blend_region(warped, transform_points(outline, transform), feather_width)
        scene_face = face.apply_transform(transform)
        self._pasted_faces.append(_PastedFace(scene_face, _is_inside_scene(scene_face.landmarks).astype(float)))

    def _sample_outline(self, portrait: Portrait, extent_range: tuple[float, float]) -> np.ndarray:
        """Return a random convex polygon around the face of `portrait`, clipped to its image.

        `extent_range` bounds the polygon's extent from the face's centre, in units of half the box size.
        """
        image, face = portrait
        start, stop = self._rng.uniform(*extent_range, (2, 2)) * [[-0.5], [0.5]] * face.box[2:]
        is_ellipse = extent_range[0] > 1 and self._rng.random() < 0.4
        outline = (start + stop) / 2 + (CIRCLE_OUTLINE if is_ellipse else SQUARE_OUTLINE) * (stop - start) / 2
        # The outline has its own rotation, so that its edges do not reveal the face's.
        angle = self._rng.normal(0, 0.2) if self._rng.random() < 0.7 else self._rng.uniform(0, math.tau)
        outline = transform_points(outline, create_transform(np.zeros(2), face.center, 1, angle))
        image_outline = (SQUARE_OUTLINE + 1) / 2 * (np.array(image.shape[1::-1]) - 1)
        _, intersection = cv2.intersectConvexConvex(outline.astype(np.float32), image_outline.astype(np.float32))
        return image_outline if intersection is None else intersection.reshape(-1, 2)

    def _paste_distractor(self, center: np.ndarray, size: float) -> None:
        outline = CIRCLE_OUTLINE if self._rng.random() < 0.4 else SQUARE_OUTLINE
        transform = create_transform(np.zeros(2), center, size / 2, self._sample_roll())
        outline = transform_points(outline * self._rng.uniform(0.7, 1.2, 2), transform)
        self._blend_region(self._create_background(), outline, self._sample_feather_width(size))

    def _occlude_face(self, face: LandmarkFace) -> None:
        """Cover the eyes, the mouth or a random part of `face`."""
        center, half_size = (
            (face.landmarks[:2].mean(axis=0), np.array([0.36, 0.1])),
            (face.landmarks[3:].mean(axis=0), np.array([0.36, 0.22])),
            (face.center + self._rng.uniform(-0.45, 0.45, 2) * face.size, self._rng.uniform(0.06, 0.3, 2)),
        )[self._rng.choice(3, p=(0.15, 0.25, 0.6))]
        outline = (CIRCLE_OUTLINE if self._rng.random() < 0.5 else SQUARE_OUTLINE) * half_size
        transform = create_transform(np.zeros(2), center, face.size * self._rng.uniform(0.8, 1.2), face.roll)
        is_plain = self._rng.random() < 0.4
        cover = np.full_like(self._image, sample_color(self._rng)) if is_plain else self._create_background()
        self._blend_region(cover, transform_points(outline, transform), feather_width=0)

    def _pad_borders(self) -> None:
        """Fill random borders of the scene with PADDING_COLOR (detector padding) or black (rotation padding)."""
        widths = self._rng.integers(0, 26, 4) * (self._rng.random(4) < 0.6)
        mask = np.ones((SCENE_SIDE, SCENE_SIDE), np.float32)
        mask[widths[0] : SCENE_SIDE - widths[1], widths[2] : SCENE_SIDE - widths[3]] = 0
        self._blend_image(np.full_like(self._image, PADDING_COLOR if self._rng.random() < 0.8 else 0), mask)

    def _sample_feather_width(self, size: float) -> int:
        return 0 if self._rng.random() < 0.4 else int(self._rng.uniform(0, 0.12) * size)

    def _blend_region(self, image: np.ndarray, outline: np.ndarray, feather_width: int) -> None:
        mask = np.zeros((SCENE_SIDE, SCENE_SIDE), np.float32)
        cv2.fillConvexPoly(mask, np.rint(outline).astype(np.int32), (1,))
        kernel_side = 2 * feather_width + 1
        # The transition lies inside the outline, because `image` may end there.
        self._blend_image(image, (2 * cv2.blur(mask, (kernel_side, kernel_side)) - 1).clip(0, 1))

    def _blend_image(self, image: np.ndarray, mask: np.ndarray) -> None:
        self._image = cv2.blendLinear(image, self._image, mask, 1 - mask)
        for pasted in self._pasted_faces:
            columns, rows = np.rint(pasted.face.landmarks).astype(int).clip(0, SCENE_SIDE - 1).T
            pasted.landmark_visibility *= 1 - mask[rows, columns]


def _is_inside_scene(points: np.ndarray) -> np.ndarray:
    return ((points >= 0) & (points <= SCENE_SIDE - 1)).all(axis=-1)
