"""The `mine_pairs` pipeline: crop faces, mine pairs, and write the lists and prototxts of the Siamese nets."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from faceverify.backends import Backend
from faceverify.config import Preprocessing
from faceverify.errors import InputError
from faceverify.images import has_only_top_level_images, list_images
from faceverify.models import hog, siamese
from faceverify.models.builder import TRAIN_LMDB
from faceverify.models.model_spec import ModelDescription
from faceverify.models.siamese import FACE_DIRECTORY, LIST_DIRECTORY, NET_DIRECTORY
from faceverify.models.siamese_config import DINOV2_MODEL_ID, EncoderShape, EpochConfig, MiningConfig
from faceverify.preparation.exclusion import Exclusion, FaceMatcher, KnownPhotos
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.preprocessing.metadata import add_cascade_hash, store_preprocessing
from faceverify.siamese import face_store, initial_embeddings
from faceverify.siamese.dinov2 import Dinov2Encoder
from faceverify.siamese.face_store import ImageEntry, create_file_entries
from faceverify.siamese.training_directory import Embeddings, TrainingDirectory
from faceverify.siamese.whitening import fit_whitening
from faceverify.storage.output_directory import UNFINISHED_DIRECTORY, stage_outputs, write_record
from faceverify.storage.text_rows import format_table

logger = logging.getLogger(__name__)

FACE_TABLE_FILE = "faces.tsv"
AUTOENCODER_CACHE = ".autoencoder"  # persists across runs, so an interruption or other mining settings do not retrain
OUTPUT_NAMES = [FACE_DIRECTORY, FACE_TABLE_FILE, LIST_DIRECTORY, NET_DIRECTORY]


@dataclass(frozen=True)
class ImageSelection:
    """The input images of `mine_pairs`.

    If `y` is set, `x` and `y` are unlabelled directories. Otherwise `x` is a labelled data set that is split by
    identity or, if `unlabelled` is true, a single unlabelled directory. `face_matcher` finds the identities of
    `exclude` by face.
    """

    x: Path
    y: Path | None
    partitions: Sequence[str] | None
    min_images: int
    exclude: Sequence[Path]
    unlabelled: bool = False
    face_matcher: FaceMatcher | None = None


@dataclass(frozen=True)
class MiningOptions:
    """Pipeline settings. Without `model` or `dinov2`, pairs are mined from a new autoencoder and from HOG features."""

    shape: EncoderShape
    preprocessing: Preprocessing
    cascade: Path | None
    mining: MiningConfig
    epochs: EpochConfig
    model: ModelDescription | None
    dinov2: bool
    true_pairs: bool
    seed: int
    gpu: int | None
    landmark_model: Path | None = None


def prepare_training_directory(
    selection: ImageSelection, output_directory: Path, options: MiningOptions
) -> dict[str, Any]:
    """Write the face crops, and the lists and prototxts of every net that the input allows.

    Parameters
    ----------
    selection : ImageSelection
    output_directory : Path
        The outputs of an earlier run are replaced only when this run is complete.
    options : MiningOptions

    Returns
    -------
    dict
        The content of preparation.json.

    Raises
    ------
    InputError
        If there are too few images or pairs, or `output_directory` contains the input or unrelated files.
    """
    _check_output_directory(output_directory.resolve(), selection)
    preprocessing = add_cascade_hash(options.preprocessing, options.cascade)
    cropper = FaceCropper(preprocessing, options.cascade, landmark_model=options.landmark_model)
    exclusion = Exclusion.read(selection.exclude, selection.face_matcher)
    directories = siamese.get_directories(output_directory)
    config = siamese.SiameseConfig(options.shape, preprocessing, directories, seed=options.seed)
    is_split = not selection.unlabelled
    with stage_outputs(output_directory, OUTPUT_NAMES, "mine_pairs") as staging_directory:
        entries = _list_entries(selection, exclusion, options.seed)
        dinov2 = Dinov2Encoder(options.gpu, download=True) if options.dinov2 else None  # fails before the slow cropping
        if options.model:
            options.model.weights.open("rb").close()  # likewise
        entries, face_matches = face_store.remove_face_matches(entries, exclusion)
        logger.info(f"Cropping the faces of {len(entries):,} images")
        test_images = KnownPhotos(exclusion.images) if exclusion.images else None
        faces = face_store.store_faces(entries, cropper, test_images, staging_directory / FACE_DIRECTORY, is_split)
        directory = TrainingDirectory(staging_directory, faces, config, options.epochs, options.gpu)
        nets: dict[str, Any] = {}
        external_embeddings = None
        if options.true_pairs and faces.is_labelled:
            nets[siamese.SIAMESE] = directory.write_true_pair_net(options.mining.k)
        else:
            if dinov2:
                vectors = dinov2(faces.entries, cropper)
                projection = fit_whitening(vectors, options.mining.mutual_k, options.gpu)
                external_embeddings = Embeddings.from_whitening(vectors, projection, DINOV2_MODEL_ID)
            elif options.model:
                external_embeddings = initial_embeddings.embed_with_model(options.model, faces.entries, options.gpu)
            if is_split:
                embeddings = external_embeddings or _embed_with_autoencoder(directory, output_directory)
                nets[siamese.SIAMESE] = directory.write_siamese_net(embeddings, options.mining)
            embeddings = external_embeddings or _fit_hog_net(directory, cropper, options.mining)
            nets[siamese.CONTRASTIVE] = directory.write_contrastive_net(embeddings, options.mining)
        if is_split:
            nets[siamese.AUTOENCODER] = directory.write_autoencoder()
        if faces.is_labelled:
            nets[siamese.BASELINE] = directory.write_baseline_net()

        rows = zip(faces.file_names, faces.entries, strict=True)
        table = format_table((file_name, "X" if entry.in_x else "Y", entry.name) for file_name, entry in rows)
        (staging_directory / FACE_TABLE_FILE).write_text(table, encoding="utf-8", errors="surrogateescape", newline="")
        store_preprocessing(preprocessing, options.cascade, staging_directory / NET_DIRECTORY, [])
        record = {
            "sources": [str(path.resolve()) for path in (selection.x, selection.y) if path],
            "exclude": [str(path.resolve()) for path in selection.exclude],
            **faces.metadata,
            "matched_by_face": face_matches,
            "seed": options.seed,
            "preprocessing": preprocessing.to_dict(),
            "shape": asdict(options.shape),
            "mining": asdict(options.mining),
            "nets": nets,
        }
        if external_embeddings and options.model:
            record["images_of_model_training_identities"] = external_embeddings.overlap_count
        write_record(staging_directory, record)
    return record


def _check_output_directory(directory: Path, selection: ImageSelection) -> None:
    if not str(directory).isprintable():
        raise InputError(f"--out {str(directory)!r} has non-printable characters; a prototxt needs a printable path")
    if (directory / TRAIN_LMDB).exists() or any(directory.glob(f"{UNFINISHED_DIRECTORY}/run/journals/*")):
        raise InputError(f"{directory} contains outputs of prepare_data; choose another --out")
    for source in filter(None, (selection.x, selection.y)):
        if directory.is_relative_to(source.resolve()) or source.resolve().is_relative_to(directory / FACE_DIRECTORY):
            raise InputError(f"{directory} and {source} overlap, so crops would be read as input; choose another --out")


def _list_entries(selection: ImageSelection, exclusion: Exclusion, seed: int) -> list[ImageEntry]:
    x, y = selection.x, selection.y
    if not (y or selection.unlabelled):
        rng = np.random.default_rng(seed)
        try:
            return face_store.split_labelled_source(x, selection.partitions, selection.min_images, exclusion, rng)
        except InputError as error:
            if has_only_top_level_images(x):
                raise InputError(f"{error}. For unlabelled images, pass a second directory or --unlabelled") from None
            raise
    if selection.exclude and not exclusion.images:
        raise InputError(f"--exclude {selection.exclude[0]} has no images; unlabelled input needs an image directory")
    if not y:
        return create_file_entries(x, list_images(x))
    if x.resolve().is_relative_to(y.resolve()) or y.resolve().is_relative_to(x.resolve()):
        raise InputError(f"X ({x}) and Y ({y}) overlap; expected separate directories with disjoint identities")
    return create_file_entries(x, list_images(x), "x/") + create_file_entries(y, list_images(y), "y/", in_x=False)


def _fit_hog_net(directory: TrainingDirectory, cropper: FaceCropper, mining: MiningConfig) -> Embeddings:
    """Fit the HOG net's whitening with `mining.mutual_k`, and write the net into `directory`.

    Return its embeddings of the directory's faces, which are cropped by `cropper`.
    """
    vectors = initial_embeddings.extract_hog_features(directory.faces.entries, cropper, directory.gpu)
    differences = initial_embeddings.compute_tight_crop_differences(directory.faces.entries, cropper, directory.gpu)
    projection = fit_whitening(vectors, mining.mutual_k, directory.gpu, differences)
    hog.write_hog_net(directory.path / NET_DIRECTORY, cropper.preprocessing, projection, directory.faces.fingerprints)
    return Embeddings.from_whitening(vectors, projection, hog.NAME)


def _embed_with_autoencoder(directory: TrainingDirectory, output_directory: Path) -> Embeddings:
    model_paths = initial_embeddings.train_autoencoder(directory, output_directory / AUTOENCODER_CACHE)
    shutil.copy(model_paths[1], directory.path / NET_DIRECTORY / "autoencoder.caffemodel")
    paths = [directory.path / FACE_DIRECTORY / name for name in directory.faces.file_names]
    return initial_embeddings.embed_stored_faces(siamese.AUTOENCODER, model_paths, paths, Backend(gpu=directory.gpu))
