"""The two steps of `faceverify train_landmarks`: composing the scenes, and training on them."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from caffe.system.atomic_write import atomic_files, write_text
from caffe.system.output_guard import check_output
from faceverify.backends import Backend
from faceverify.backends.trainer import TrainingInterrupted, train_model
from faceverify.datasets.identities.labels import read_identity_labels
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.detection.landmarks import encoding, faces, network
from faceverify.detection.landmarks.detector import LandmarkDetector
from faceverify.detection.landmarks.encoding import DEPLOY_FILE_NAME, WEIGHTS_FILE_NAME
from faceverify.detector_training.landmarks import augmentation, dataset, negatives, nets, scenes
from faceverify.errors import InputError
from faceverify.images import list_images
from faceverify.models.builder import format_prototxt
from faceverify.storage.hashing import hash_constants, hash_files, hash_json
from faceverify.storage.output_directory import archive_copy

SCENE_DIRECTORY_NAME = "scenes"
MODEL_DIRECTORY_NAME = "model"
SCENE_METADATA_NAME = "scenes.json"
TRAINING_METADATA_NAME = "training.json"
MAX_BACKGROUND_COUNT = 2000  # they are held in memory
CALIBRATION_IMAGE_COUNT, CALIBRATION_QUANTILE = 300, 0.05
SCORE_TOLERANCE = 25  # the threshold is this many times as far below 1 as the quantile of the portraits' scores
MIN_SCORE_DEFICIT = 1e-5  # float32 scores reach exactly 1
SCENE_FORMAT_VERSION = 1  # increment when the same options would produce different scenes

logger = logging.getLogger(__name__)


def select_images(source: ImageDataset, exclusion_lists: list[Path], max_image_count: int | None) -> list[int]:
    """Return evenly spaced indices of the images of `source`, except those of test identities and `exclusion_lists`."""
    excluded_identities = set(source.test_identities)
    for path in exclusion_lists:
        identity_labels = read_identity_labels(path)
        if set(identity_labels).isdisjoint(source.identity_labels):
            raise InputError(f"{path} lists no identity label of {source.path}, such as {source.identity_labels[:3]}")
        excluded_identities.update(identity_labels)
    is_included = [label not in excluded_identities for label in source.identity_labels]
    indices = [index for index, identity in enumerate(source.identity_indices) if is_included[identity]]
    if not indices:
        raise InputError(f"all {len(source.identity_labels):,} identities of {source.path} are excluded")
    return _select_evenly(indices, max_image_count or len(indices))


def select_backgrounds(directory: Path) -> list[Path]:
    """Return the paths of up to MAX_BACKGROUND_COUNT evenly spaced images under `directory`."""
    return [directory / name for name in _select_evenly(list_images(directory), MAX_BACKGROUND_COUNT)]


def _select_evenly[T](items: list[T], max_count: int) -> list[T]:
    count = min(len(items), max_count)
    return [items[position * len(items) // count] for position in range(count)]


def check_output_directory(output_directory: Path) -> None:
    """Raise `OutputError` if training would replace files in `output_directory` that it did not write."""
    check_output(output_directory / SCENE_DIRECTORY_NAME, lambda path: (path / SCENE_METADATA_NAME).is_file())
    check_output(output_directory / MODEL_DIRECTORY_NAME, lambda path: (path / TRAINING_METADATA_NAME).is_file())


def prepare_scenes(config: dataset.DatasetConfig, output_directory: Path) -> dict[str, Any]:
    """Write the scenes under `output_directory`, unless they exist for the same `config`. Return their metadata."""
    metadata = {
        "version": SCENE_FORMAT_VERSION,
        "constants_sha256": hash_constants(augmentation, dataset, encoding, faces, negatives, scenes),
        "source_fingerprint": config.source.fingerprint,
        "selection_sha256": hash_json(config.image_indices),
        "teacher_sha256": LandmarkDetector(config.teacher_path).compute_model_sha256(),
        "image_count": len(config.image_indices),
        "identity_count": len(set(config.source.identity_indices[config.image_indices].tolist())),
        "scene_count": config.scene_count,
        "seed": config.seed,
        "background_count": len(config.background_paths),
        "backgrounds_sha256": hash_files(config.background_paths),
        "initial_model_sha256": config.initial_model and LandmarkDetector(config.initial_model).compute_model_sha256(),
    }
    metadata_path = output_directory / SCENE_DIRECTORY_NAME / SCENE_METADATA_NAME
    if metadata_path.is_file():
        stored_metadata = json.loads(metadata_path.read_bytes())
        if metadata.items() <= stored_metadata.items():
            return stored_metadata
    names = [dataset.IMAGE_DATABASE_NAME, dataset.TARGET_DATABASE_NAME, SCENE_METADATA_NAME]
    with atomic_files(metadata_path.parent, names) as directory:
        metadata["labelled_image_count"] = dataset.write_dataset(config, directory)
        write_text(directory / SCENE_METADATA_NAME, _format_metadata(metadata))
    return metadata


def train_landmark_model(
    config: dataset.DatasetConfig, output_directory: Path, iteration_count: int, batch_size: int, executor: str
) -> Path:
    """Train on the scenes under `output_directory`, resuming an interrupted run, and return the model directory.

    `config` is the scenes' configuration.
    """
    scene_directory = output_directory.absolute() / SCENE_DIRECTORY_NAME
    model_directory = output_directory / MODEL_DIRECTORY_NAME
    metadata = json.loads((scene_directory / SCENE_METADATA_NAME).read_bytes())
    metadata |= {"iteration_count": iteration_count, "batch_size": batch_size}
    work_directory = output_directory.absolute() / f"training-{hash_json([metadata, hash_constants(nets)])[:10]}"
    work_directory.mkdir(exist_ok=True)
    net_path = work_directory / "train.prototxt"
    solver_path = work_directory / "solver.prototxt"
    databases = (scene_directory / dataset.IMAGE_DATABASE_NAME, scene_directory / dataset.TARGET_DATABASE_NAME)
    write_text(net_path, format_prototxt(nets.build_training_net(*databases, batch_size)))
    initial_weights = config.initial_model and config.initial_model / WEIGHTS_FILE_NAME
    solver = nets.build_solver(
        net_path, work_directory / "landmarks", iteration_count, metadata["seed"], initial_weights
    )
    write_text(solver_path, format_prototxt(solver, "# precision: auto\n"))
    try:
        weights_path = train_model(solver_path, Backend(), resume=True, executor=executor).weights
    except TrainingInterrupted:
        raise InputError(f"training stopped before iteration {iteration_count}; the same command resumes it") from None
    _archive_earlier_model(model_directory, metadata)
    with atomic_files(model_directory, [DEPLOY_FILE_NAME, WEIGHTS_FILE_NAME, TRAINING_METADATA_NAME]) as directory:
        write_text(directory / DEPLOY_FILE_NAME, str(nets.build_deploy_net()))
        shutil.copyfile(weights_path, directory / WEIGHTS_FILE_NAME)
        calibrate_min_score(directory, config.source, config.image_indices)
        write_text(directory / TRAINING_METADATA_NAME, _format_metadata(metadata))
    shutil.rmtree(work_directory)
    return model_directory


def calibrate_min_score(model_directory: Path, source: ImageDataset, image_indices: list[int]) -> None:
    """Write a score threshold into the deploy prototxt of `model_directory`, from its scores on portraits of `source`.

    The longer a net trains, the closer to 1 it scores faces and false detections alike, so no constant separates them.
    """
    detector = LandmarkDetector(model_directory, min_score=network.DEFAULT_MIN_SCORE)
    scores = []
    for index in _select_evenly(image_indices, CALIBRATION_IMAGE_COUNT):
        with suppress(InputError):  # composing the scenes has reported unreadable images
            scores += [face.score for face in detector.detect(source.load_image(index).pixels)[:1]]
    low_score = float(np.quantile(scores or [0], CALIBRATION_QUANTILE))
    min_score = max(network.DEFAULT_MIN_SCORE, 1 - SCORE_TOLERANCE * max(1 - low_score, MIN_SCORE_DEFICIT))
    directive = f"# {network.MIN_SCORE_DIRECTIVE}: {min_score:.5f}\n"
    deploy_path = model_directory / DEPLOY_FILE_NAME
    write_text(deploy_path, directive + deploy_path.read_text(encoding="utf-8"))


def _archive_earlier_model(model_directory: Path, metadata: dict[str, Any]) -> None:
    """Copy `model_directory` to `earlier-N` beside it, if its model was trained with different `metadata`."""
    metadata_path = model_directory / TRAINING_METADATA_NAME
    if metadata_path.is_file() and metadata_path.read_text(encoding="utf-8") != _format_metadata(metadata):
        archive_directory = archive_copy(model_directory)
        logger.warning(f"The earlier model had different data or options, and was archived in {archive_directory}")


def _format_metadata(metadata: dict[str, Any]) -> str:
    return json.dumps(metadata, indent=2) + "\n"
