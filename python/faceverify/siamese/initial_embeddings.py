"""The initial embeddings for pair mining: those of an autoencoder, of the HOG net or of an external model."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from caffe.system.runtime import resolve_device
from caffe.system.temporary_files import create_temporary_directory
from faceverify.backends import Backend
from faceverify.backends.feature_extractor import NetExtractor
from faceverify.backends.trainer import TrainingInterrupted, delete_snapshots, find_resumable_snapshot, train_model
from faceverify.datasets.identities.training_identities import TrainingIdentities
from faceverify.models import siamese, siamese_config
from faceverify.models.builder import TrainingDirectories, get_prototxt_name
from faceverify.models.hog import write_hog_net
from faceverify.models.model_spec import ModelDescription, describe_model
from faceverify.models.siamese import AUTOENCODER, FACE_DIRECTORY, LIST_DIRECTORY
from faceverify.models.siamese_config import LARGE_CROP_SIZE
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.siamese.face_store import ImageEntry
from faceverify.siamese.training_directory import Embeddings, TrainingDirectory
from faceverify.storage.hashing import compute_cache_key, hash_constants, hash_output

logger = logging.getLogger(__name__)

MAX_TIGHT_CROP_SAMPLES = 1000
# Pixels that a simulated tight crop removes at ((top, bottom), (left, right)). The maximum is exclusive.
MIN_REMOVED_PIXELS = ((0, 0), (5, 5))
MAX_REMOVED_PIXELS = ((28, 8), (22, 22))


def train_autoencoder(directory: TrainingDirectory, cache_directory: Path) -> tuple[Path, Path]:
    """Train the autoencoder on the faces of `directory`, and return its deploy prototxt and weights.

    A run in `cache_directory` with the same faces and settings is reused or resumed; any other is deleted.
    """
    directories = replace(siamese.get_directories(directory.path), snapshots=cache_directory.resolve())
    replace(directory, config=replace(directory.config, directories=directories)).write_autoencoder()
    relocatable_config = replace(directory.config, directories=TrainingDirectories())
    key_path = cache_directory / compute_cache_key(
        [hash_output(directory.path / name) for name in (FACE_DIRECTORY, LIST_DIRECTORY)],
        siamese.generate_prototxts(AUTOENCODER, relocatable_config, siamese.PAPER_SCHEDULES[AUTOENCODER]),
        (directory.epochs.autoencoder_epochs, directory.epochs.max_iterations),
        hash_constants(siamese_config),
    )
    if not key_path.exists():
        shutil.rmtree(cache_directory, ignore_errors=True)
        cache_directory.mkdir()
        key_path.touch()
    deploy_path, weights_path = siamese.get_model_paths(directories, AUTOENCODER)
    snapshot_prefix = directories.snapshots / AUTOENCODER
    if weights_path.exists() and not find_resumable_snapshot(snapshot_prefix):
        logger.info("Reusing the autoencoder that was trained on these faces")
    else:
        solver_path = directories.nets / get_prototxt_name(AUTOENCODER, "solver")
        try:
            train_model(solver_path, Backend(gpu=directory.gpu), resume=True, device=resolve_device(directory.gpu))
        except TrainingInterrupted:
            logger.warning("Run the same command to resume training.")
            raise
    delete_snapshots(snapshot_prefix)
    return deploy_path, weights_path


def embed_stored_faces(net: str, model_paths: tuple[Path, Path], paths: list[Path], backend: Backend) -> Embeddings:
    """Return the fc7 embeddings of the crops at `paths`, which are in one directory, computed on `backend`.

    `net` is the net's name, and `model_paths` are its deploy prototxt and weights.
    """
    model = describe_model(*model_paths, already_cropped=True)
    extractor = NetExtractor(model, model.readout.crops or 1, "auto", backend)
    features = extractor(paths[0].parent, [path.name for path in paths])
    return Embeddings(features.embeddings, f"the {net} net", features.provenance["supervision"])


def embed_with_model(model: ModelDescription, entries: Sequence[ImageEntry], gpu: int | None) -> Embeddings:
    """Return the last readout blob of `model` for `entries`, which are cropped with the model's preprocessing."""
    entries_by_name = {entry.name: entry for entry in entries}
    extractor = NetExtractor(model, 1, "auto", Backend(gpu=gpu))
    features = extractor(Path(), list(entries_by_name), lambda name: entries_by_name[name].load().pixels)
    overlap_count = None
    if features.in_training_set is not None:
        labels = [entry.identity or entry.name for entry in entries]
        overlap_count = int(TrainingIdentities.read(model.weights).find_overlap(labels, features.in_training_set).sum())
    return Embeddings(features.embeddings, model.weights.name, features.provenance["supervision"], overlap_count)


def extract_hog_features(entries: Sequence[ImageEntry], cropper: FaceCropper, gpu: int | None) -> np.ndarray:
    """Return fc6 of the HOG net for the faces of `entries`, cropped by `cropper` and computed on `gpu`.

    Each vector is averaged with that of the mirror image, so that a fitted projection is flip-invariant.
    """
    large_cropper = cropper.with_stored_size(LARGE_CROP_SIZE)
    return _run_hog_net(len(entries), lambda index: entries[index].crop_face(large_cropper), cropper, gpu)


def compute_tight_crop_differences(entries: Sequence[ImageEntry], cropper: FaceCropper, gpu: int | None) -> np.ndarray:
    """Return the changes in HOG features that tight cropping causes in a sample of `entries`, computed on `gpu`.

    `cropper` pads a tightly cropped image by edge replication. Unless whitening suppresses the resulting artefacts, any
    two padded faces have a high cosine.
    """
    large_cropper = cropper.with_stored_size(LARGE_CROP_SIZE)
    rng = np.random.default_rng(0)
    faces = [entry.crop_face(large_cropper) for entry in entries[:: len(entries) // MAX_TIGHT_CROP_SAMPLES + 1]]
    faces += [simulate_tight_crop(face, rng) for face in faces]
    features, tight_features = np.split(_run_hog_net(len(faces), faces.__getitem__, cropper, gpu), 2)
    return tight_features - features


def simulate_tight_crop(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `face` whose margins, of sizes drawn from `rng`, are replaced by edge replication."""
    margins = rng.integers(MIN_REMOVED_PIXELS, MAX_REMOVED_PIXELS)
    (top, bottom), (left, right) = margins
    return np.pad(face[top : LARGE_CROP_SIZE - bottom, left : LARGE_CROP_SIZE - right], [*margins, (0, 0)], "edge")


def _run_hog_net(
    face_count: int, load_face: Callable[[int], np.ndarray], cropper: FaceCropper, gpu: int | None
) -> np.ndarray:
    with create_temporary_directory() as directory:
        model = describe_model(*write_hog_net(directory, cropper.preprocessing, None), already_cropped=True)
        extractor = NetExtractor(model, 2, "auto", Backend(gpu=gpu))
        return extractor(Path(), list(map(str, range(face_count))), lambda name: load_face(int(name))).blobs["fc6"]
