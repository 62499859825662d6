"""The cropped faces that a fit uses, and their loading from an image directory."""

import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from caffe.system import runtime
from faceverify.backends.base import Blobs
from faceverify.datasets.identities import training_identities as overlap
from faceverify.datasets.identities.duplicates import compute_thumbnails, is_duplicate
from faceverify.datasets.identities.fingerprints import compute_image_fingerprint
from faceverify.datasets.identities.labels import parse_label, read_identity_labels
from faceverify.datasets.identities.names import normalize_name, read_name_list
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.datasets.training_sets.image_directory import index_files
from faceverify.errors import InputError
from faceverify.images import SourceImage, has_only_top_level_images, walk_images
from faceverify.metric_learning.projection import normalize_rows
from faceverify.models.model_spec import ModelDescription
from faceverify.preprocessing.crop_faces import crop_faces
from faceverify.preprocessing.face_cropper import CroppedFace, FaceCropper
from faceverify.storage.image_names import has_image_suffix
from faceverify.verifier.encoder import Encoder

UNLABELLED_KIND = "unlabelled images"
MAX_SCORED_IMAGES = 5000  # all of their pairs are scored
MAX_SCORED_IMAGES_PER_IDENTITY = 12  # so that no identity dominates the rates
IMAGES_PER_ROUND = 6  # of one identity, in round-robin sampling
MAX_LISTED_IMAGES = 100
DESCRIPTOR_SIZE, MIN_DESCRIPTOR_COSINE = 12, 0.95  # the prefilter for duplicates
DESCRIPTOR_BLOCK_SIZE = 256


@dataclass(frozen=True, eq=False)
class FaceDataset:
    """Cropped faces, ordered so that every prefix is a balanced sample. The arrays have one item per face.

    `image_fingerprints` are of the uncropped images. `aliases` maps identity codes to names, and is None if the images
    have no labels.
    """

    image_names: np.ndarray
    identity_names: np.ndarray
    faces: list[np.ndarray]
    image_fingerprints: np.ndarray
    aliases: Mapping[str, str] | None

    @property
    def labels(self) -> np.ndarray:
        """The identities, as consecutive integers from 0."""
        return np.unique(self.identity_names, return_inverse=True)[1]

    @property
    def identity_count(self) -> int:
        return len(set(self.identity_names))

    def select_faces(self, mask: np.ndarray) -> FaceDataset:
        faces = [self.faces[index] for index in np.flatnonzero(mask)]
        fingerprints = self.image_fingerprints[mask]
        return FaceDataset(self.image_names[mask], self.identity_names[mask], faces, fingerprints, self.aliases)

    def encode_fingerprints(self) -> bytes:
        """Return the fingerprints to store in a model that is fitted on these faces."""
        names = [] if self.aliases is None else [self.aliases.get(name, name) for name in set(self.identity_names)]
        return overlap.encode_fingerprints(self.image_fingerprints, self.labels, names)

    def split_identities(self, rng: np.random.Generator) -> tuple[FaceDataset, FaceDataset]:
        """Return a training set and a held-out set with disjoint identities, sampled with `rng`.

        The held-out identity count is half of the total, limited to 100, and at least a fifth of the total.
        """
        identity_count = self.identity_count
        held_out_count = max(min(identity_count // 2, 100), identity_count // 5)
        is_held_out = rng.permutation(identity_count)[self.labels] < held_out_count
        return self.select_faces(~is_held_out), self.select_faces(is_held_out)

    def sample_scored_images(self) -> FaceDataset:
        """Return at most MAX_SCORED_IMAGES faces, with at most MAX_SCORED_IMAGES_PER_IDENTITY per identity."""
        mask = _compute_label_ranks(self.labels) < MAX_SCORED_IMAGES_PER_IDENTITY
        return self.select_faces(mask & (np.cumsum(mask) <= MAX_SCORED_IMAGES))

    def resize_faces(self, side_length: int) -> FaceDataset:
        faces = [cv2.resize(face, (side_length, side_length), interpolation=cv2.INTER_AREA) for face in self.faces]
        return replace(self, faces=faces)

    def compute_blobs(self, net: ModelDescription, blob_names: list[str]) -> Blobs:
        encoder = Encoder(net, blob_names, runtime.get_current_device())
        batches = []
        with tqdm(total=len(self.faces), desc="Embedding", unit="face", leave=False, disable=None) as progress:
            for start in range(0, len(self.faces), encoder.batch_size):
                faces = self.faces[start : start + encoder.batch_size]
                batches.append(encoder(faces))
                progress.update(len(faces))
        return {name: np.concatenate([batch[name] for batch in batches]) for name in blob_names}


@dataclass
class ExcludedImages:
    """The names of the images that a fit does not use, by reason. `missed` maps them to their dataset indices."""

    unsampled_count: int
    overlap_status: overlap.OverlapStatus | None  # None if there is no initial model
    unreadable: list[str] = field(default_factory=list)
    missed: dict[str, int] = field(default_factory=dict)
    duplicates: list[str] = field(default_factory=list)
    conflicting_labels: list[str] = field(default_factory=list)
    training_overlap: list[str] = field(default_factory=list)
    training_identity_count: int = 0

    def _group_paths_by_reason(self) -> dict[str, list[str]]:
        groups = {
            "unreadable": self.unreadable,
            "no face found": self.missed,
            "duplicate or near-duplicate": self.duplicates,
            "duplicate under several identities": self.conflicting_labels,
            "in the model's training data": self.training_overlap,
        }
        return {reason: sorted(names) for reason, names in groups.items() if names}

    def format_notes(self) -> list[str]:
        notes = [f"Not read, as a sample is sufficient: {self.unsampled_count:,}."] if self.unsampled_count else []
        for reason, names in self._group_paths_by_reason().items():
            notes.append(f"Excluded, {reason}: {len(names):,}, such as {names[0]}.")
        if self.overlap_status:
            notes.append(overlap.describe_overlap(self.overlap_status, self.training_identity_count))
        return notes

    def list_table_rows(self) -> list[list[str]]:
        groups = self._group_paths_by_reason()
        return [[name, reason] for reason, names in groups.items() for name in names[:MAX_LISTED_IMAGES]]


def open_image_directory(directory: Path, is_labelled: bool) -> ImageDataset:
    """Return the dataset of the images in `directory`. If `is_labelled` is false, each image is a separate identity."""
    if directory.is_file() and has_image_suffix(directory.name):
        raise InputError(f"{directory} is an image; expected a directory with one subdirectory per identity")
    if not is_labelled:
        return index_files(UNLABELLED_KIND, directory, directory, ((name, name) for name in walk_images(directory)))
    try:
        return open_dataset(directory)
    except InputError:
        if has_only_top_level_images(directory):
            remedy = "Move them into one subdirectory per identity, or pass --siamese to fit without labels"
            raise InputError(f"{directory} has images only at its top level. {remedy}") from None
        raise


def load_faces(
    source: ImageDataset,
    indices: list[int],
    cropper: FaceCropper,
    work_directory: Path,
    training_identities: overlap.TrainingIdentities | None,
) -> tuple[FaceDataset, ExcludedImages]:
    """Return the faces that `cropper` crops from the images `indices` of `source`, and the excluded images.

    Duplicates and images of `training_identities` are excluded.

    The crops are memory-mapped from an unnamed file on the file system of `work_directory`.
    """

    def inspect_image(_index: int, image: SourceImage, _face: CroppedFace) -> tuple[int, bool]:
        is_training_image = training_identities is not None and training_identities.has_image(image.pixels)
        return compute_image_fingerprint(image.pixels), is_training_image

    overlap_status = training_identities.status if training_identities else None
    excluded = ExcludedImages(len(source.identity_indices) - len(indices), overlap_status)
    fingerprints: dict[int, int] = {}  # by the index of every cropped image
    seen_identities = set()
    # The file has no name, so it cannot outlive the process. It is written before it is mapped, because a write
    # through a mapping reports a full disk as SIGBUS.
    with (
        tempfile.TemporaryFile(dir=work_directory) as file,
        closing(crop_faces(indices, source.load_image, cropper, inspect_image)) as results,
    ):
        for index, face, inspection in results:
            if face is None:
                excluded.unreadable.append(source.get_image_name(index))
                continue
            fingerprint, is_training_image = inspection
            if is_training_image:
                seen_identities.add(source.identity_labels[source.identity_indices[index]])
            if face.crop_method == "missed":
                excluded.missed[source.get_image_name(index)] = index
            else:
                file.write(face.pixels.tobytes())
                fingerprints[index] = fingerprint
        file.flush()
        size = cropper.preprocessing.stored_size
        shape = (len(fingerprints), size, size, 3)
        faces = list(np.asarray(np.memmap(file, np.uint8, "r", shape=shape))) if fingerprints else []
    is_labelled = source.kind != UNLABELLED_KIND
    dataset = FaceDataset(
        image_names=np.array([source.get_image_name(index) for index in fingerprints], object),
        identity_names=np.array(source.identity_labels, object)[source.identity_indices[list(fingerprints)]],
        faces=faces,
        image_fingerprints=np.array(list(fingerprints.values()), np.uint64),
        aliases=source.aliases if is_labelled else None,
    )
    if training_identities and is_labelled:
        seen_names = training_identities.find_names([*source.identity_labels, *source.aliases.values()])
        labels = source.identity_labels
        seen_identities |= {label for label in labels if seen_names & {label, source.aliases.get(label)}}
    is_seen = np.array([name in seen_identities for name in dataset.identity_names], bool)
    excluded.training_overlap = dataset.image_names[is_seen].tolist()
    excluded.training_identity_count = len(set(dataset.identity_names[is_seen]))
    dataset = dataset.select_faces(~is_seen)
    is_repeated, has_conflict = _find_duplicates(dataset, is_labelled)
    excluded.duplicates = dataset.image_names[is_repeated].tolist()
    excluded.conflicting_labels = dataset.image_names[has_conflict].tolist()
    return dataset.select_faces(~is_repeated & ~has_conflict), excluded


def select_listed_identities(source: ImageDataset, list_path: Path) -> ImageDataset:
    """Return the images of `source` whose identity the list at `list_path` has, by label or by name."""
    listed_labels = set(read_identity_labels(list_path))
    listed_names = set() if listed_labels else set(map(normalize_name, read_name_list(list_path))) - {""}
    is_listed = [
        parse_label(label) in listed_labels or normalize_name(source.aliases.get(label, label)) in listed_names
        for label in source.identity_labels
    ]
    if not any(is_listed):
        examples = ", ".join(source.identity_labels[:3])
        raise InputError(f"--identities {list_path} lists none of the identities in {source.path}, such as {examples}")
    indices = np.flatnonzero(np.array(is_listed)[source.identity_indices]).tolist()
    return replace(
        source,
        identity_indices=source.identity_indices[indices],
        get_image_name=lambda index: source.get_image_name(indices[index]),
        load_image=lambda index: source.load_image(indices[index]),
        notes=[*source.notes, f"identities listed in {list_path}: {sum(is_listed):,}"],
    )


def sample_images(source: ImageDataset, max_image_count: int, rng: np.random.Generator) -> list[int]:
    """Return the indices of at most `max_image_count` images, sampled round-robin over the identities."""
    if not len(source.identity_indices):
        raise InputError(f"{source.path} has no images; expected image files in it or in its subdirectories")
    indices = rng.permutation(len(source.identity_indices))
    labels = source.identity_indices[indices]
    rounds = _compute_label_ranks(labels) // IMAGES_PER_ROUND
    identity_order = rng.permutation(len(source.identity_labels))
    return indices[np.lexsort([identity_order[labels], rounds])][:max_image_count].tolist()


def _compute_label_ranks(labels: np.ndarray) -> np.ndarray:
    """Return, for every item of `labels`, the number of earlier items with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.intp)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _find_duplicates(dataset: FaceDataset, is_labelled: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the faces in `dataset` that duplicate an earlier face, and of duplicates with different labels.

    The second mask is all false unless `is_labelled` is true.

    The former would inflate the true-accept rate. The latter would be false accepts at any threshold.
    """
    faces = dataset.faces
    originals = np.arange(len(faces))
    descriptors = np.array([_compute_descriptor(face) for face in faces])
    for start in range(0, len(faces), DESCRIPTOR_BLOCK_SIZE):
        stop = start + DESCRIPTOR_BLOCK_SIZE
        cosines = np.tril(descriptors[start:stop] @ descriptors[:stop].T, start - 1)
        for row in np.flatnonzero(cosines.max(axis=1) >= MIN_DESCRIPTOR_COSINE):
            earlier, later = cosines[row].argmax(), start + row
            if is_duplicate(compute_thumbnails(faces[earlier])[0], compute_thumbnails(faces[later])[0]):
                originals[later] = originals[earlier]
    names = dataset.identity_names
    has_conflict = np.isin(originals, originals[names != names[originals]]) & is_labelled
    return (originals != np.arange(len(faces))) & ~has_conflict, has_conflict


def _compute_descriptor(face: np.ndarray) -> np.ndarray:
    """Return a low-resolution grey copy of `face`, as a centred unit vector."""
    grey = cv2.cvtColor(face, cv2.COLOR_BGR2GRAY).astype(np.float32)
    vector = cv2.resize(grey, (DESCRIPTOR_SIZE, DESCRIPTOR_SIZE), interpolation=cv2.INTER_AREA).reshape(1, -1)
    return normalize_rows(vector - vector.mean())[0]
