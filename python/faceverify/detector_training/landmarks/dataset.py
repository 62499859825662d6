"""Labelling of portraits by a teacher, and parallel scene composition into two LMDBs with the same keys."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from caffe.formats.arrays import array_to_datum
from caffe.formats.database import write_database
from caffe.system.parallel import map_in_processes, map_in_threads
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.detection.landmarks.detector import LandmarkDetector
from faceverify.detection.landmarks.faces import LandmarkFace
from faceverify.detector_training.landmarks.negatives import MINING_MIN_SCORE, generate_hard_negatives
from faceverify.detector_training.landmarks.scenes import SceneComposer
from faceverify.errors import InputError
from faceverify.images import limit_image_size, read_image

IMAGE_DATABASE_NAME = "images_lmdb"
TARGET_DATABASE_NAME = "targets_lmdb"
SCENES_PER_TASK = 25
PORTRAITS_PER_TASK = 64  # a task cycles through these if it needs more
HARD_NEGATIVES_PER_TASK = 5
MAX_BACKGROUND_SIDE = 512
TEACHER_MIN_SCORE = 0.5
MAX_PROFILE_EYE_RATIO = 0.8
# (fraction of the portraits, fraction of the samples), from full profiles to frontal faces.
POSE_GROUPS = ((0.005, 0.14), (0.025, 0.18), (0.97, 0.68))

type Label = tuple[int, LandmarkFace]  # an image's index in the source, and its face
type SceneRecords = tuple[bytes, bytes]  # the serialised image and targets


@dataclass(frozen=True)
class DatasetConfig:
    """The inputs that determine the scenes. The result is independent of the core count.

    With `background_paths` and an `initial_model`, some scenes show that model's false detections.
    """

    source: ImageDataset
    image_indices: list[int]
    teacher_path: Path
    scene_count: int
    seed: int
    background_paths: list[Path]
    initial_model: Path | None


def write_dataset(config: DatasetConfig, output_directory: Path) -> int:
    """Write the image and target LMDBs into `output_directory`, and return the number of labelled portraits.

    Raises `InputError` if no portrait has exactly one detection by the teacher, or every background has one.
    """
    teacher = LandmarkDetector(config.teacher_path, min_score=TEACHER_MIN_SCORE)
    backgrounds = _load_backgrounds(config.background_paths, teacher)
    labels = _label_portraits(config, teacher)
    target_records = []

    def generate_image_records() -> Iterator[tuple[bytes, bytes]]:
        scenes = tqdm(_compose_scenes(config, labels, backgrounds), "Composing", config.scene_count, disable=None)
        for index, (image, targets) in enumerate(scenes):
            key = b"%08d" % index
            target_records.append((key, targets))
            yield key, image

    write_database(output_directory / IMAGE_DATABASE_NAME, generate_image_records())
    write_database(output_directory / TARGET_DATABASE_NAME, target_records)
    return len(labels)


def _load_backgrounds(paths: list[Path], teacher: LandmarkDetector) -> list[np.ndarray]:
    """Return the images at `paths` in which `teacher` detects no face, reduced to MAX_BACKGROUND_SIDE."""
    images = map_in_threads(lambda path: limit_image_size(read_image(path), MAX_BACKGROUND_SIDE), paths)
    backgrounds = [image for image in images if not teacher.detect(image)]
    if paths and not backgrounds:
        raise InputError(f"all {len(paths):,} images of --backgrounds, such as {paths[0]}, show a face")
    return backgrounds


def _label_portraits(config: DatasetConfig, teacher: LandmarkDetector) -> list[Label]:
    def label_image(index: int) -> Label | None:
        try:
            face = label_portrait(teacher, config.source.load_image(index).pixels)
        except InputError:
            return None  # an unreadable image counts as unlabelled
        return (index, face) if face else None

    with closing(map_in_processes(label_image, config.image_indices)) as results:
        labels = [label for label in tqdm(results, "Labelling", len(config.image_indices), disable=None) if label]
    if not labels:
        raise InputError(f"{config.source.path}: none of {len(config.image_indices):,} images has exactly one face")
    return labels


def compute_eye_ratio(face: LandmarkFace) -> float:
    """Return the inter-eye distance of `face` divided by its eye-to-mouth distance: 1 if frontal, 0.3 in profile."""
    eyes, mouth_corners = face.landmarks[:2], face.landmarks[3:]
    return float(np.linalg.norm(eyes[1] - eyes[0]) / np.linalg.norm(mouth_corners.mean(axis=0) - eyes.mean(axis=0)))


def label_portrait(teacher: LandmarkDetector, image: np.ndarray) -> LandmarkFace | None:
    """Return the face that `teacher` detects in `image`, or None unless it detects exactly one.

    A second face would be trained as background. Profiles are oversampled, so their labels are averaged with those of
    the mirrored image.
    """
    faces = teacher.detect(image)
    if len(faces) != 1:
        return None
    face = faces[0]
    if compute_eye_ratio(face) > MAX_PROFILE_EYE_RATIO:
        return face
    mirrored_faces = teacher.detect(image[:, ::-1])
    if len(mirrored_faces) != 1:
        return None
    other = mirrored_faces[0].apply_transform(np.array([[-1, 0, image.shape[1] - 1], [0, 1, 0]]))
    box_size = np.mean([face.box[2:], other.box[2:]], axis=0)
    landmarks = (face.landmarks + other.landmarks) / 2
    return LandmarkFace.from_center((face.center + other.center) / 2, box_size, face.score, landmarks)


def compute_sampling_probabilities(faces: list[LandmarkFace]) -> np.ndarray:
    """Return a probability for each face, which oversamples profiles as POSE_GROUPS specifies."""
    portrait_fractions, sample_fractions = np.array(POSE_GROUPS).T
    ranks = np.argsort(np.argsort([compute_eye_ratio(face) for face in faces]))
    group_indices = np.searchsorted(np.cumsum(portrait_fractions), (ranks + 0.5) / len(faces))
    weights = (sample_fractions / portrait_fractions)[group_indices]
    return weights / weights.sum()


def _compose_scenes(
    config: DatasetConfig, labels: list[Label], backgrounds: list[np.ndarray]
) -> Iterator[SceneRecords]:
    task_count = -(-config.scene_count // SCENES_PER_TASK)
    probabilities = compute_sampling_probabilities([face for _, face in labels])
    shape = (task_count, PORTRAITS_PER_TASK)
    label_indices = np.random.default_rng(config.seed).choice(len(labels), shape, p=probabilities)
    is_mining = config.initial_model and backgrounds
    detector = LandmarkDetector(config.initial_model, min_score=MINING_MIN_SCORE) if is_mining else None

    def run_task(task_index: int) -> list[SceneRecords]:
        task_labels = itertools.cycle(labels[index] for index in label_indices[task_index])
        portraits = ((config.source.load_image(index).pixels, face) for index, face in task_labels)
        rng = np.random.default_rng([config.seed, 1, task_index])
        composer = SceneComposer(rng, partial(next, portraits), backgrounds)
        negatives = generate_hard_negatives(rng, detector, backgrounds) if detector else ()
        scenes = list(itertools.islice(negatives, HARD_NEGATIVES_PER_TASK))
        scenes += [composer.compose_scene() for _ in range(SCENES_PER_TASK - len(scenes))]
        return [(_serialize_array(image.transpose(2, 0, 1)), _serialize_array(targets)) for image, targets in scenes]

    with closing(map_in_processes(run_task, range(task_count), buffer_size=32)) as results:
        yield from itertools.islice(itertools.chain.from_iterable(results), config.scene_count)


def _serialize_array(array: np.ndarray) -> bytes:
    return array_to_datum(array).SerializeToString()
