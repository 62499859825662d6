"""The training sets of the CB-VGG experiments. Those of Table 7 are copied from the full set's records."""

import hashlib
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from caffe.formats.arrays import array_to_datum, datum_to_array
from caffe.formats.database import FINGERPRINTS_FILE, NOTES_FILE, open_database, write_database
from caffe.proto import caffe_pb2 as pb
from faceverify.config import SHIPPED_CASCADE, VALIDATION_FRACTION, NetShape, Preprocessing
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.errors import InputError
from faceverify.experiments import cost
from faceverify.gallery import identity_search
from faceverify.models.builder import TRAIN_LMDB, VAL_LMDB
from faceverify.preparation.exclusion import Exclusion
from faceverify.preparation.hashing import hash_exclusion, hash_preparation_constants, hash_source
from faceverify.preparation.pipeline import DatasetSelection, PreparationOptions, prepare_dataset
from faceverify.storage.hashing import compute_sha256, hash_constants
from faceverify.storage.step_cache import Step, StepMetadata, hash_step_inputs

DATABASES = (TRAIN_LMDB, VAL_LMDB)
DATA_SEED = 0  # all seeds of a net share the identities and the validation split


@dataclass(frozen=True)
class TrainingSet:
    """A step that writes DATABASES, with estimates of its identity and image counts for use before it has run."""

    step: Step
    estimated_counts: StepMetadata


def create_training_sets(
    selection: DatasetSelection,
    max_identities: int,
    input_size: int,
    parent_directory: Path,
    open_source: Callable[[Path], ImageDataset],
) -> tuple[dict[str, TrainingSet], StepMetadata]:
    """Return the training sets "all", "half" and "centre", and counts of the identities that `selection` excludes.

    The full set has up to `max_identities` identities, cropped for a net with `input_size`. The steps write to
    subdirectories of `parent_directory`. `open_source` indexes the source.
    """
    dataset = open_source(selection.source)
    exclusion = Exclusion.read([path.resolve() for path in selection.exclude], selection.face_matcher)
    overlaps = exclusion.find_listed_identities(dataset, selection.names_path)
    excluded_labels = sorted(overlap.person for overlap in overlaps)
    exclusion_summary = {
        "by_label": sum(overlap.reason == "label" for overlap in overlaps),
        "by_name": sum(overlap.reason == "name" for overlap in overlaps),
        "known_test_identities": len(dataset.test_identities.intersection(excluded_labels)),
        "has_names": exclusion.find_name_matches(dataset, selection.names_path) is not None,
        "has_face_search": exclusion.face_matcher is not None,
    }
    available_count = len(dataset.identity_labels) - len(excluded_labels)
    selection = replace(selection, identity_count=max_identities if max_identities < available_count else None)
    identity_count = selection.identity_count or available_count
    image_count = len(dataset.identity_indices) * identity_count // len(dataset.identity_labels)
    preprocessing = Preprocessing.for_input(input_size)
    crop_cost = cost.estimate_cropping(image_count, preprocessing.stored_size, image_count + len(exclusion.images))
    if exclusion.face_matcher:
        embedded_count = min(image_count, identity_search.IMAGES_PER_IDENTITY * identity_count) + len(exclusion.images)
        crop_cost = replace(crop_cost, seconds=crop_cost.seconds + embedded_count * cost.FACE_SEARCH_SECONDS)
    full_step = Step(
        parent_directory / "train",
        inputs={
            "source": hash_source(dataset),
            "people": selection.identity_count,
            "excluded": hash_step_inputs([hash_exclusion(exclusion), excluded_labels]),
            "names": selection.names_path and compute_sha256(selection.names_path),
            "cutting": get_crop_settings(preprocessing),
            "input_size": input_size,
        },
        outputs=DATABASES,
        write_outputs=partial(_crop_training_set, selection, input_size),
        cost=crop_cost,
        get_dependencies=_hash_data_constants,
    )
    training_sets = {"all": TrainingSet(full_step, _estimate_counts(identity_count, image_count))}
    for name, divisor, write_outputs in (
        ("half", 2, partial(_copy_half_of_identities, full_step)),
        ("centre", 1, partial(_copy_center_crops, full_step, input_size)),
    ):
        step = Step(
            parent_directory / f"train-{name}",
            inputs={"from": full_step.key, "keep": name},
            outputs=DATABASES,
            write_outputs=write_outputs,
            cost=cost.estimate_record_copying(image_count // divisor, preprocessing.stored_size),
            get_dependencies=lambda: [full_step.metadata["records_sha256"], _hash_data_constants()],
            preceding_steps=(full_step,),
        )
        training_sets[name] = TrainingSet(step, _estimate_counts(identity_count // divisor, image_count // divisor))
    return training_sets, exclusion_summary


def get_crop_settings(preprocessing: Preprocessing) -> dict[str, object]:
    cascade_hash = compute_sha256(SHIPPED_CASCADE)
    return {"size": preprocessing.stored_size, "margin": preprocessing.margin, "cascade": cascade_hash}


def _hash_data_constants() -> list[str]:
    return [hash_preparation_constants(), hash_constants(sys.modules[__name__])]


def _estimate_counts(identity_count: int, image_count: int) -> StepMetadata:
    val_count = max(1, round(VALIDATION_FRACTION * image_count))
    return {"people": identity_count, "train_images": max(1, image_count - val_count), "val_images": val_count}


def _crop_training_set(selection: DatasetSelection, input_size: int, directory: Path) -> StepMetadata:
    shape, preprocessing = NetShape(input_size=input_size), Preprocessing.for_input(input_size)
    options = PreparationOptions(shape, preprocessing, five_crops=False, epochs=None, batch_size=None, seed=DATA_SEED)
    summary, overlaps, _ = prepare_dataset(selection, directory, options)
    return {
        "people": len(summary.identity_labels),
        "train_images": summary.train_image_count,
        "val_images": summary.val_image_count,
        "face_crops": dict(summary.statistics.crop_method_counts),
        "unreadable": len(summary.statistics.skipped_names),
        "test_people_left_out": len(overlaps),
        "matched_by_face": sum(overlap.reason == "face" for overlap in overlaps),
        "records_sha256": _hash_records(directory),
    }


def _copy_half_of_identities(full_step: Step, directory: Path) -> StepMetadata:
    identity_count = full_step.metadata["people"]
    selected_labels = np.random.default_rng(DATA_SEED).permutation(identity_count)[: max(2, identity_count // 2)]
    new_labels = {label: index for index, label in enumerate(sorted(selected_labels.tolist()))}

    def relabel_datum(datum: pb.Datum) -> pb.Datum | None:
        if datum.label not in new_labels:
            return None
        datum.label = new_labels[datum.label]
        return datum

    return {"people": len(new_labels), **_copy_databases(full_step.directory, directory, relabel_datum)}


def _copy_center_crops(full_step: Step, input_size: int, directory: Path) -> StepMetadata:
    """Copy the records of `full_step` to `directory`, centre-cropped to `input_size`, and return their metadata.

    Records of that size disable Caffe's random cropping.
    """

    def crop_center(datum: pb.Datum) -> pb.Datum:
        start = (datum.height - input_size) // 2
        window = slice(start, start + input_size)
        return array_to_datum(datum_to_array(datum)[:, window, window], datum.label)

    return {"people": full_step.metadata["people"], **_copy_databases(full_step.directory, directory, crop_center)}


def _copy_databases(source: Path, destination: Path, transform: Callable[[pb.Datum], pb.Datum | None]) -> StepMetadata:
    """Copy the DATABASES from `source` to `destination`, and return their record counts and hash.

    `transform` maps each datum to its replacement, or to None to omit it.
    """

    def transform_records(name: str) -> Iterator[tuple[bytes, bytes]]:
        for key, value in open_database(source / name).iterate_records():
            if (datum := transform(pb.Datum.FromString(value))) is not None:
                yield key, datum.SerializeToString()

    train_count, val_count = (write_database(destination / name, transform_records(name)) for name in DATABASES)
    if not (train_count and val_count):
        raise InputError(
            f"half of the identities have {train_count} training and {val_count} validation images; "
            "expected at least 1 of each. Use a larger training set, or --skip half"
        )
    for name in DATABASES:
        for file_name in (NOTES_FILE, FINGERPRINTS_FILE):
            if (source / name / file_name).exists():
                shutil.copyfile(source / name / file_name, destination / name / file_name)
    return {"train_images": train_count, "val_images": val_count, "records_sha256": _hash_records(destination)}


def _hash_records(directory: Path) -> str:
    """Return the SHA-256 digest of the record values of the DATABASES in `directory`.

    Training depends on this digest, so that cropping the same pixels again does not retrain a net.
    """
    digest = hashlib.sha256()
    for name in DATABASES:
        for _, value in open_database(directory / name).iterate_records():
            digest.update(value)
    return digest.hexdigest()
