"""The `prepare_data` pipeline: sample identities, write the LMDBs, and generate prototxts for them."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from faceverify.config import VALIDATION_FRACTION, NetShape, Preprocessing
from faceverify.datasets.image_dataset import CORRUPT_LABEL, ImageDataset
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.models import compact, vgg
from faceverify.models.builder import TRAIN_LMDB, VAL_LMDB, TrainingDirectories
from faceverify.models.schedule import compute_schedule
from faceverify.preparation.exclusion import Exclusion, FaceMatcher, Overlap
from faceverify.preparation.hashing import hash_preparation_constants
from faceverify.preparation.identity_sampling import IdentitySample, select_identities, shuffle_candidates
from faceverify.preparation.lmdb_writer import DatabaseSummary, DatabaseWriter, RecordFormat
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.preprocessing.metadata import add_cascade_hash, store_preprocessing
from faceverify.storage.hashing import compute_cache_key
from faceverify.storage.journal import Journal
from faceverify.storage.output_directory import (
    CASCADE_FILE_NAME,
    SNAPSHOT_DIRECTORY,
    UnrecoverableInputError,
    Workspace,
    stage_resumable_outputs,
    write_record,
)
from faceverify.storage.text_rows import format_table

logger = logging.getLogger(__name__)

LABELS_FILE_NAME = "labels.txt"


@dataclass(frozen=True)
class DatasetSelection:
    """The training images to use. `names_path` is a table of the names for numeric labels or MIDs.

    `face_matcher` finds the identities of `exclude` by face.
    """

    source: Path
    root: Path | None = None
    partitions: Sequence[str] | None = None
    identity_count: int | None = None
    exclude: Sequence[Path] = ()
    names_path: Path | None = None
    face_matcher: FaceMatcher | None = None


@dataclass(frozen=True)
class PreparationOptions:
    """The options for the LMDB records and the generated prototxts.

    `shape.classes` is derived from the data set, as are `epochs` and `batch_size` if they are None.
    """

    shape: NetShape
    preprocessing: Preprocessing
    five_crops: bool
    epochs: float | None
    batch_size: int | None
    seed: int
    encoding: str | None = None
    cascade: Path | None = None
    validation_fraction: float = VALIDATION_FRACTION
    landmark_model: Path | None = None


def prepare_dataset(
    selection: DatasetSelection, output_directory: Path, options: PreparationOptions
) -> tuple[DatabaseSummary, list[Overlap], vgg.VggConfig]:
    """Write the LMDBs, the label table, prototxts for them and preparation.json. An interrupted run resumes.

    Parameters
    ----------
    selection : DatasetSelection
    output_directory : Path
        The outputs of a previous run in it are replaced atomically.
    options : PreparationOptions

    Returns
    -------
    summary : DatabaseSummary
    overlaps : list of Overlap
        The excluded identities.
    config : VggConfig
        The configuration of the VGG and CB-VGG prototxts.

    Raises
    ------
    InputError
        If the source is invalid or has too few identities, or `output_directory` is unusable or too small.
    """
    absolute_directory = output_directory.resolve()  # Caffe resolves relative paths against the working directory
    if not str(absolute_directory).isprintable():
        raise InputError(f"{str(absolute_directory)!r} is not printable, as a prototxt path must be; change --out")
    preprocessing = add_cascade_hash(options.preprocessing, options.cascade)
    cropper = FaceCropper(preprocessing, options.cascade, landmark_model=options.landmark_model)
    landmark_model_sha256 = cropper.compute_landmark_model_sha256()
    five_crop_size = options.shape.input_size if options.five_crops else None
    record_format = RecordFormat(preprocessing.stored_size, five_crop_size, options.encoding)
    exclusion = Exclusion.read(selection.exclude, selection.face_matcher)
    prototxt_names = [*vgg.generate_prototxts(vgg.VggConfig()), *compact.generate_prototxts(compact.CompactConfig())]
    output_names = [*prototxt_names, LABELS_FILE_NAME, CASCADE_FILE_NAME, TRAIN_LMDB, VAL_LMDB]
    with stage_resumable_outputs(output_directory, output_names) as workspace:
        staging_directory = workspace.staging_directory
        source = open_dataset(selection.source, selection.root, selection.partitions, workspace.journal_directory)
        logger.info("; ".join([f"Found {source.image_count:,} images in {source.path}", *source.notes]))
        rng = np.random.default_rng(options.seed)
        sample = _sample_identities(source, selection, exclusion, record_format, workspace, rng)
        record_inputs = preprocessing.to_dict(), landmark_model_sha256, asdict(record_format)
        split_inputs = list(sample.anchor_images.items()), options.validation_fraction, rng.bit_generator.state
        cache_key = compute_cache_key(source.fingerprint, record_inputs, split_inputs, hash_preparation_constants())
        writer = DatabaseWriter(source, sample, cropper, workspace, cache_key)
        summary = writer.write_databases(record_format, options.validation_fraction, selection.names_path, rng)
        config, texts = _generate_prototxts(summary, replace(options, preprocessing=preprocessing), absolute_directory)
        texts[LABELS_FILE_NAME] = format_table(enumerate(summary.identity_labels))
        for name, text in texts.items():
            (staging_directory / name).write_text(text, encoding="utf-8", errors="surrogateescape", newline="")
        store_preprocessing(preprocessing, options.cascade, staging_directory, [TRAIN_LMDB, VAL_LMDB])
        metadata = {
            "source": {"kind": source.kind, "path": str(source.path.resolve()), "notes": source.notes},
            "people": len(summary.identity_labels),
            "sample": selection.identity_count,
            "train_images": summary.train_image_count,
            "val_images": summary.val_image_count,
            "exclude": [str(path.resolve()) for path in selection.exclude],
            "left_out": [asdict(overlap) for overlap in sample.overlaps],
            "skipped": summary.statistics.skipped_names,
            **summary.statistics.to_dict(),
            "five_crops": options.five_crops,
            "encoding": options.encoding,
            "seed": options.seed,
            "preprocessing": preprocessing.to_dict(),
            "net": asdict(config.shape),
            "schedule": asdict(config.schedule),
        }
        if landmark_model_sha256:
            metadata["landmark_model_sha256"] = landmark_model_sha256
        write_record(staging_directory, metadata)
    return summary, sample.overlaps, config


def _generate_prototxts(
    summary: DatabaseSummary, options: PreparationOptions, directory: Path
) -> tuple[vgg.VggConfig, dict[str, str]]:
    """Return the VGG configuration for the LMDBs in `directory`, and the VGG and compact prototxts by file name."""
    directories = TrainingDirectories(nets=directory, data=directory, snapshots=directory / SNAPSHOT_DIRECTORY)
    shape = replace(options.shape, classes=len(summary.identity_labels))
    counts = summary.train_image_count, summary.val_image_count, shape.classes
    schedule = compute_schedule(*counts, options.epochs, options.batch_size)
    vgg_config = vgg.VggConfig(shape, options.preprocessing, schedule, directories, options.seed)
    compact_config = compact.CompactConfig(
        schedule=compact.compute_compact_schedule(*counts, options.epochs, options.batch_size),
        class_count=shape.classes,
        input_size=shape.input_size,
        preprocessing=options.preprocessing,
        directories=directories,
        seed=options.seed,
    )
    return vgg_config, vgg.generate_prototxts(vgg_config) | compact.generate_prototxts(compact_config)


def _sample_identities(
    source: ImageDataset,
    selection: DatasetSelection,
    exclusion: Exclusion,
    record_format: RecordFormat,
    workspace: Workspace,
    rng: np.random.Generator,
) -> IdentitySample:
    """Return the training identities of `source` that `selection` requests and `exclusion` does not match.

    The identity count and the disk space for `record_format` are checked before any image is read.
    """
    requested_count, names_path = selection.identity_count, selection.names_path
    overlaps = exclusion.find_listed_identities(source, names_path) if selection.exclude else []
    if (
        selection.exclude
        and not (overlaps or exclusion.labels)
        and exclusion.find_name_matches(source, names_path) is None
    ):
        methods = "by face and by duplicate image" if exclusion.face_matcher else "by duplicate image"
        logger.info(f"The identities have no names, so test identities are found only {methods}; see --names.")

    def describe_shortage(expected_count: int, actual_count: int) -> str:
        requirement = "training needs two or more" if expected_count == 2 else f"--people requests {expected_count:,}"
        suffix = f", after --exclude removed {len(overlaps):,}" if overlaps else ""
        return f"{requirement} identities with a readable image; {source.path} has {actual_count:,}{suffix}"

    candidates = shuffle_candidates(source, overlaps, rng)
    available_count = sum(source.identity_labels[identity] != CORRUPT_LABEL for identity in candidates)
    if requested_count and requested_count > available_count:
        raise InputError(describe_shortage(requested_count, available_count))
    image_count = int(np.bincount(source.identity_indices)[candidates[:requested_count]].sum())
    record_format.check_disk_space(image_count, workspace.staging_directory)
    inputs = source.fingerprint, candidates, exclusion.fingerprint, rng.bit_generator.state
    journal = Journal(workspace.journal_directory / "people", compute_cache_key(inputs, hash_preparation_constants()))
    sample = select_identities(source, candidates, requested_count, exclusion, journal, rng)
    overlaps += sample.overlaps
    sampled_count = len(sample.anchor_images)
    if sampled_count < 2:
        raise UnrecoverableInputError(describe_shortage(2, sampled_count))
    if requested_count and sampled_count < requested_count:
        raise InputError(describe_shortage(requested_count, sampled_count))
    return replace(sample, overlaps=overlaps)
