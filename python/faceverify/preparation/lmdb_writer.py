"""The training and validation LMDBs: their record format, the split of the images, and resumable writing."""

import itertools
import logging
import math
import mmap
import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from caffe.formats.arrays import array_to_datum
from caffe.formats.database import BYTES_PER_COMMIT, FINGERPRINTS_FILE, open_database_writer
from caffe.proto import caffe_pb2 as pb
from faceverify.datasets.identities.fingerprints import compute_image_fingerprint
from faceverify.datasets.identities.names import list_identity_names
from faceverify.datasets.identities.training_identities import FORMAT_VERSION, encode_fingerprints
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.errors import InputError
from faceverify.images import SourceImage
from faceverify.models.builder import TRAIN_LMDB, VAL_LMDB
from faceverify.preparation.identity_sampling import IdentitySample
from faceverify.preprocessing.crop_faces import CropStatistics, crop_faces
from faceverify.preprocessing.face_cropper import CroppedFace, FaceCropper
from faceverify.preprocessing.transforms import extract_crops
from faceverify.storage.journal import Journal
from faceverify.storage.output_directory import UnrecoverableInputError, Workspace

logger = logging.getLogger(__name__)

MAX_KEY_BYTES = 511  # LMDB's limit
MAX_IMAGES_PER_COMMIT = 1000
ENCODER_PARAMETERS = {"jpg": (cv2.IMWRITE_JPEG_QUALITY, 95), "png": ()}
RECORD_OVERHEAD_BYTES = 64  # approximately, for the key and a Datum's other fields


@dataclass(frozen=True)
class RecordFormat:
    """The format of a face's LMDB records.

    A face is one record of `stored_size` pixels, or five of `five_crop_size` if that is set. `encoding` is "jpg",
    "png", or None for raw pixels.
    """

    stored_size: int
    five_crop_size: int | None
    encoding: str | None

    def encode_datums(self, pixels: np.ndarray, label: int) -> list[bytes]:
        """Return the serialised Datums for the cropped face `pixels`."""
        crops = extract_crops(pixels, self.five_crop_size, 5) if self.five_crop_size else [pixels]
        return [self._create_datum(crop, label).SerializeToString() for crop in crops]

    def _create_datum(self, pixels: np.ndarray, label: int) -> pb.Datum:
        if not self.encoding:
            return array_to_datum(np.stack(cv2.split(pixels)), label)  # far faster than copying a transposed array
        content = cv2.imencode(f".{self.encoding}", pixels, ENCODER_PARAMETERS[self.encoding])[1]
        return pb.Datum(data=content.tobytes(), label=label, encoded=True)

    @property
    def raw_bytes_per_image(self) -> int:
        """The LMDB space for one image without encoding. A record occupies an integer number of pages."""
        record_count = 5 if self.five_crop_size else 1
        record_bytes = 3 * (self.five_crop_size or self.stored_size) ** 2 + RECORD_OVERHEAD_BYTES
        return record_count * (math.ceil(record_bytes / mmap.PAGESIZE) * mmap.PAGESIZE + RECORD_OVERHEAD_BYTES)

    def check_disk_space(self, image_count: int, staging_directory: Path) -> None:
        """Raise InputError if `image_count` raw images do not fit. LMDBs in `staging_directory` count as free space."""
        required_bytes = image_count * self.raw_bytes_per_image
        available_bytes = shutil.disk_usage(staging_directory).free
        available_bytes += sum(path.stat().st_size for path in staging_directory.glob("*/data.mdb"))
        if not self.encoding and required_bytes > available_bytes:
            requirement = f"{image_count:,} raw images need about {required_bytes / 1e9:,.2f} GB"
            free_space = f"the file system of --out has {available_bytes / 1e9:,.2f} GB free"
            raise InputError(f"{requirement}, but {free_space}; compress them with --encode jpg, or reduce --people")


@dataclass(frozen=True)
class DatabaseSummary:
    """The contents of the two LMDBs. An identity's class label is its index in `identity_labels`."""

    identity_labels: list[str]
    train_image_count: int
    val_image_count: int
    statistics: CropStatistics


class DatabaseWriter:
    """Writes the images of the identities in `sample` to the staging directory of `workspace`.

    An interrupted run resumes if `cache_key`, a hash of all inputs of the records, is unchanged.
    """

    def __init__(
        self, source: ImageDataset, sample: IdentitySample, cropper: FaceCropper, workspace: Workspace, cache_key: str
    ) -> None:
        self._source = source
        self._sample = sample
        self._cropper = cropper
        self._workspace = workspace
        self._cache_key = f"{cache_key} fingerprints {FORMAT_VERSION}"
        self._identities = sorted(sample.anchor_images, key=source.identity_labels.__getitem__)
        self._class_labels = np.full(len(source.identity_labels), -1, np.int32)
        self._class_labels[self._identities] = range(len(self._identities))
        self._fingerprints = np.zeros(source.image_count, np.uint64)  # set as the images are stored

    def write_databases(
        self, record_format: RecordFormat, validation_fraction: float, names_path: Path | None, rng: np.random.Generator
    ) -> DatabaseSummary:
        """Write both LMDBs in `record_format` and in shuffled order, with their fingerprints, and return their summary.

        `validation_fraction` of the images go to the validation LMDB. `names_path` is the name table of `--names`.
        """
        source = self._source
        # Anchor images are reserved for training, so that every identity in validation is also in training.
        anchors = np.array(list(self._sample.anchor_images.values()), np.int32)
        is_candidate = (self._class_labels >= 0)[source.identity_indices]
        is_candidate[anchors] = False
        candidates = rng.permutation(np.flatnonzero(is_candidate).astype(np.int32))
        requested_count = max(1, round(validation_fraction * (len(candidates) + len(anchors))))
        val_format = replace(record_format, five_crop_size=None)
        val_statistics = self._write_database(VAL_LMDB, candidates, requested_count, val_format)
        if not val_statistics.face_count:
            raise UnrecoverableInputError(f"no identity in {source.path} has two readable images, as validation needs")
        train_images = rng.permutation(np.concatenate([anchors, candidates[val_statistics.image_count :]]))
        statistics = self._write_database(TRAIN_LMDB, train_images, len(train_images), record_format)
        labels = [source.identity_labels[identity] for identity in self._identities]
        content = encode_fingerprints(self._fingerprints, source.identity_indices, self._list_names(labels, names_path))
        for name in (TRAIN_LMDB, VAL_LMDB):  # both have the same identities
            (self._workspace.staging_directory / name / FINGERPRINTS_FILE).write_bytes(content)
        summary = DatabaseSummary(labels, statistics.face_count, val_statistics.face_count, statistics)
        statistics.add_statistics(val_statistics)
        statistics.skipped_names += map(source.get_image_name, self._sample.unreadable_images)
        statistics.skipped_names.sort()
        statistics.missed_names.sort()
        return summary

    def _list_names(self, labels: list[str], names_path: Path | None) -> set[str]:
        """Return `labels`, their aliases, and their names in the table at `names_path`."""
        aliases = set(self._source.aliases.items())
        if names_path:
            aliases |= set(list_identity_names(self._source, names_path)) - set(list_identity_names(self._source))
        label_set = set(labels)
        return label_set | {alias for label, alias in aliases if label in label_set}

    def _write_database(
        self, name: str, images: np.ndarray, max_count: int, record_format: RecordFormat
    ) -> CropStatistics:
        """Write the first `max_count` readable `images` to the LMDB `name`, and return their crop statistics.

        Each commit is idempotent and is recorded in the journal after it completes, so an interrupted run can resume.
        """
        source = self._source

        def encode_image(index: int, image: SourceImage, face: CroppedFace) -> tuple[list[bytes], int]:
            label = int(self._class_labels[source.identity_indices[index]])
            return record_format.encode_datums(face.pixels, label), compute_image_fingerprint(image.pixels)

        journal, statistics = self._resume_database(name)
        batch_size = min(max(BYTES_PER_COMMIT // record_format.raw_bytes_per_image, 1), MAX_IMAGES_PER_COMMIT)
        indices = memoryview(images[statistics.image_count :])  # yields Python integers
        prefetch_count = min(max(batch_size, 32), 256)
        crop_images = partial(crop_faces, return_pixels=False, use_processes=True, show_progress=False)
        results = crop_images(indices, source.load_image, self._cropper, encode_image, prefetch_count=prefetch_count)
        progress = tqdm(None, f"Writing {name}", max_count, initial=statistics.face_count, unit="image", disable=None)
        with progress, open_database_writer(self._workspace.staging_directory / name) as commit, closing(results):
            while batch := list(itertools.islice(results, min(batch_size, max_count - statistics.face_count))):
                batch_statistics = CropStatistics()
                records, stored_images = [], []
                for position, (index, face, result) in enumerate(batch, statistics.image_count):
                    image_name = source.get_image_name(index)
                    batch_statistics.add_face(image_name, face)
                    if face:
                        datums, self._fingerprints[index] = result
                        stored_images.append(index)
                        records += _create_records(datums, image_name, position, len(images))
                commit(records)
                fingerprints = self._fingerprints[stored_images].tolist()
                journal.append_entry([vars(batch_statistics), stored_images, fingerprints])
                statistics.add_statistics(batch_statistics)
                progress.update(len(stored_images))
        return statistics

    def _resume_database(self, name: str) -> tuple[Journal, CropStatistics]:
        """Return the journal of the LMDB `name` and the statistics of its commits. A stale LMDB is deleted."""
        database_path = self._workspace.staging_directory / name
        journal_path = self._workspace.journal_directory / name
        if not (database_path / "data.mdb").exists():
            journal_path.unlink(missing_ok=True)
        journal = Journal(journal_path, self._cache_key)
        statistics = CropStatistics()
        for fields, stored_images, fingerprints in journal.read_entries():
            self._fingerprints[stored_images] = np.array(fingerprints, np.uint64)
            statistics.add_statistics(CropStatistics(**fields))
        if statistics.image_count:
            logger.info(f"Resuming {name} after {statistics.face_count:,} images.")
        elif database_path.exists():
            shutil.rmtree(database_path)
        return journal, statistics


def _create_records(datums: list[bytes], image_name: str, position: int, image_count: int) -> list[tuple[bytes, bytes]]:
    """Return (key, datum) pairs for the image at `position` of `image_count`.

    Caffe reads in key order. Five crops are stored as five passes over the images, each with mixed crop positions.
    """
    records = []
    for crop_index, datum in enumerate(datums):
        record_index = (crop_index + position) % len(datums) * image_count + position
        records.append((f"{record_index:010d}_{image_name}".encode(errors="surrogateescape")[:MAX_KEY_BYTES], datum))
    return records
