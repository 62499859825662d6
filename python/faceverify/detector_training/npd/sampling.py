"""Training data: the image lists, the teacher's labels, face windows and hard negatives."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from faceverify.datasets.labelled_list import PARTITION_COLUMN
from faceverify.datasets.training_sets.celeba import read_labels_by_stem
from faceverify.detection.boxes import compute_max_iou
from faceverify.detection.npd.cascade import Cascade
from faceverify.detection.npd.grouping import group_windows
from faceverify.detection.npd.scan import compute_window_scales, scan_image, score_patches
from faceverify.detector_training.npd import augmentation
from faceverify.detector_training.npd.augmentation import build_pyramid, read_gray_image, sample_portrait_view
from faceverify.errors import InputError
from faceverify.images import list_images

MAX_PORTRAIT_SIDE = 320
MAX_BACKGROUND_SIDE = 1600
PORTRAIT_CACHE_SIZE = 40_000  # 1.6 GB of CelebA
BACKGROUND_CACHE_SIZE = 256  # 0.5 GB
MIN_LABELLED_FACE_FRACTION = 0.3  # of a portrait's longer side
WINDOW_SCALE_INDICES = range(1, 10)  # with a 24-pixel template, sides from 29 to 124
BACKGROUND_PROBABILITY = 0.3  # that a view for negative mining is from a background image
MAX_NEGATIVES_PER_VIEW = 24
MAX_NEGATIVE_IOU = 0.3

type LabelledPortrait = tuple[Path, np.ndarray]


def list_image_paths(directory: Path, partition_list: Path | None = None, partition: int = 0) -> list[Path]:
    """Return the images under `directory`; with CelebA's `partition_list`, only those in `partition`."""
    paths = [directory / name for name in list_images(directory)]
    if not paths:
        raise InputError(f"{directory} contains no images")
    if partition_list is None:
        return paths
    partition_by_stem = read_labels_by_stem(partition_list, PARTITION_COLUMN)  # CelebA's PNG version has the same list
    paths = [path for path in paths if partition_by_stem.get(path.stem) == partition]
    if not paths:
        raise InputError(f"{partition_list} assigns no image of {directory} to partition {partition}")
    return paths


def label_portrait(path: Path, teacher: Cascade) -> np.ndarray:
    """Return the faces that `teacher` detects at `path`, as rows (x, y, side, score) by descending score."""
    gray = read_gray_image(path, MAX_PORTRAIT_SIDE)
    min_side = min(MIN_LABELLED_FACE_FRACTION * max(gray.shape), 0.5 * min(gray.shape))
    faces = group_windows(scan_image(teacher, gray, min_side))
    return teacher.framed(faces[faces[:, 3] >= teacher.min_score])


class PatchSampler:
    """Sampler of patches from `portraits` and face-free `backgrounds`. A patch is a window's flattened template."""

    def __init__(self, portraits: Sequence[LabelledPortrait], backgrounds: Sequence[Path], teacher: Cascade) -> None:
        self.portraits = portraits
        self.backgrounds = backgrounds
        self.teacher = teacher
        self.sides, self.offsets = compute_window_scales(teacher.side, truncates=False)
        self.load_portrait = lru_cache(PORTRAIT_CACHE_SIZE)(partial(read_gray_image, max_side=MAX_PORTRAIT_SIDE))
        read_background = partial(read_gray_image, max_side=MAX_BACKGROUND_SIDE)
        self.load_pyramid = lru_cache(BACKGROUND_CACHE_SIZE)(lambda path: build_pyramid(read_background(path)))
        # Non-frontal and occluded faces get low teacher scores and are rare in portraits, so they are oversampled.
        scores = np.array([faces[0, 3] for _, faces in portraits])
        self.cumulative_weights = np.cumsum(np.clip(np.median(scores) / scores, 0.7, 4))

    def sample_positives(self, patch_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `patch_count` face patches, jittered by as much as the scan's stride and scale step."""
        patches = []
        for position in rng.uniform(0, self.cumulative_weights[-1], patch_count):
            path, faces = self.portraits[np.searchsorted(self.cumulative_weights, position)]
            side = self.sides[rng.choice(WINDOW_SCALE_INDICES)]
            face_side = side * np.exp(rng.uniform(-0.1, 0.1))
            view, squares = sample_portrait_view(self.load_portrait(path), faces[:1, :3], face_side, rng)
            origin = squares[0, :2] + (face_side - side) / 2 + side * rng.uniform(-0.035, 0.035, 2)
            patches.append(self._extract_patches(view, np.round([[*origin, side]])))
        return np.concatenate(patches)

    def mine_negatives(self, cascade: Cascade, view_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return patches of the false positives of `cascade` in `view_count` random views."""
        view_patches = []
        for _ in range(view_count):
            view, squares = self.sample_view(rng)
            windows = scan_image(cascade, view, max(self.sides[0], min(view.shape) / 7))
            windows = windows[compute_max_iou(windows, squares) < MAX_NEGATIVE_IOU]
            indices = rng.choice(len(windows), min(len(windows), MAX_NEGATIVES_PER_VIEW), replace=False)
            view_patches.append(self._extract_patches(view, windows[indices]))
        patches = np.concatenate(view_patches)
        # Faces too small to have been labelled would otherwise become the hardest negatives.
        return patches[score_patches(self.teacher, patches) == -np.inf]

    def sample_view(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a random view of a portrait or a background, and its face squares."""
        if rng.random() < BACKGROUND_PROBABILITY:
            path = self.backgrounds[int(rng.integers(len(self.backgrounds)))]
            return augmentation.sample_background_view(self.load_pyramid(path), rng), np.empty((0, 3))
        path, faces = self.portraits[int(rng.integers(len(self.portraits)))]
        return sample_portrait_view(self.load_portrait(path), faces[:, :3], rng.uniform(70, 160), rng)

    def _extract_patches(self, view: np.ndarray, windows: np.ndarray) -> np.ndarray:
        x, y, side = windows[:, :3].astype(np.int64).T
        offsets = self.offsets[np.searchsorted(self.sides, side)]
        patches = view[(y[:, None] + offsets)[:, :, None], (x[:, None] + offsets)[:, None, :]]
        return patches.reshape(len(windows), self.teacher.side**2)
