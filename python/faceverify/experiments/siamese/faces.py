"""The cropping steps of the Siamese experiments. They do not depend on the seed, so all seeds share them."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from caffe.formats.database import FINGERPRINTS_FILE
from caffe.system.atomic_write import write_text
from caffe.system.parallel import map_in_processes
from faceverify.config import Preprocessing
from faceverify.datasets.identities import duplicates
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.datasets.pair_sets import sampling
from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.experiments.benchmarks import Benchmark
from faceverify.experiments.config import ALIGNED_SUBSET, CELEBA_SUBSETS, SiameseScale
from faceverify.experiments.cost import estimate_cropping
from faceverify.images import read_image
from faceverify.models.siamese_config import LARGE_CROP_SIZE
from faceverify.preparation.exclusion import Exclusion, FaceMatcher, KnownPhotos
from faceverify.preparation.hashing import hash_exclusion, hash_source
from faceverify.preprocessing import alignment
from faceverify.preprocessing.face_cropper import FaceCropper, hash_crop_constants
from faceverify.preprocessing.metadata import add_cascade_hash
from faceverify.siamese import face_store
from faceverify.siamese.face_store import FaceStore, ImageEntry, load_image_file, split_labelled_source, store_faces
from faceverify.storage.hashing import compute_cache_key, hash_constants, hash_files
from faceverify.storage.step_cache import Step, StepMetadata

HELD_OUT_IDENTITY_COUNT = 500
MIN_IMAGES_OF_THIRTY = 30  # per identity in the subset "thirty"; held-out identities have fewer
ESTIMATED_FACE_COUNTS = {"lfw": 7_701, "held_out": 2_500, "val": 19_867, "thirty": 70_000, "all": 175_000}
ESTIMATED_FACE_COUNTS[ALIGNED_SUBSET] = ESTIMATED_FACE_COUNTS["all"]
INDEX_FILE = "faces.json"
LARGE_DIRECTORY, SMALL_DIRECTORY = "large", "small"  # the crops at LARGE_CROP_SIZE, and at the nets' stored size


@dataclass(frozen=True)
class FaceSet:
    """A cropping step, with the face count that cost estimates assume."""

    step: Step
    estimated_count: int

    def load_store(self) -> FaceStore:
        """Return the FaceStore that the finished `step` wrote. Its entries load the crops of LARGE_CROP_SIZE."""
        directory = self.step.directory
        index = json.loads((directory / INDEX_FILE).read_bytes())
        entries = [
            ImageEntry(name, in_x, identity, partial(load_image_file, directory / LARGE_DIRECTORY / file_name))
            for file_name, (name, in_x, identity) in index["faces"].items()
        ]
        return FaceStore(entries, list(index["faces"]), index["metadata"], (directory / FINGERPRINTS_FILE).read_bytes())


@dataclass(frozen=True)
class Datasets:
    """The data of the Siamese experiments at `scale`. Identities in `exclude` are neither trained nor tuned on.

    `open_source` indexes CelebA's train and val partitions. `face_matcher` finds the identities of `exclude` by face.
    If `is_aligned`, all faces are aligned by the landmark detector instead of cropped by the scale's detector.
    """

    scale: SiameseScale
    celeba: Path
    lfw: Benchmark
    exclude: tuple[Path, ...]
    work_directory: Path
    open_source: Callable[[Path], ImageDataset] = open_dataset
    face_matcher: FaceMatcher | None = None
    is_aligned: bool = False

    def get_subset_datasets(self, subset: str) -> Datasets:
        """Return the data sets with the preprocessing of `subset`, a key of CELEBA_SUBSETS."""
        return self._aligned_datasets if subset == ALIGNED_SUBSET else self

    @cached_property
    def _aligned_datasets(self) -> Datasets:
        return self if self.is_aligned else replace(self, is_aligned=True)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        input_size = self.scale.shape.input_size
        overrides = {"detector": "landmarks", "align": True} if self.is_aligned else {"detector": self.scale.detector}
        return add_cascade_hash(Preprocessing.for_input(input_size).apply_overrides(overrides, input_size), None)

    @cached_property
    def alignment_hash(self) -> str | None:
        """A hash of the landmark model and of the alignment's constants, or None unless `is_aligned`."""
        if not self.is_aligned:
            return None
        return compute_cache_key(self._cropper.compute_landmark_model_sha256(), hash_constants(alignment))

    @cached_property
    def _cropper(self) -> FaceCropper:
        return FaceCropper(replace(self.preprocessing, stored_size=LARGE_CROP_SIZE))

    @cached_property
    def exclusion(self) -> Exclusion:
        return Exclusion.read([path.resolve() for path in self.exclude], self.face_matcher)

    @cached_property
    def celeba_hash(self) -> str:
        """A hash of CelebA's images, labels and partitions, and of the exclusion."""
        dataset = self.open_source(self.celeba)
        if dataset.partition_indices is None:
            raise InputError(f"{self.celeba} has no identity_CelebA.txt; the Siamese experiments require CelebA")
        training_names = list(map(dataset.get_image_name, np.flatnonzero(dataset.partition_indices == 0).tolist()))
        test_identities = sorted(dataset.test_identities)
        return compute_cache_key(hash_source(dataset), training_names, test_identities, hash_exclusion(self.exclusion))

    @cached_property
    def lfw_faces(self) -> FaceSet:
        """The face set of LFW, in the order of the images of its pair set."""
        return self._create_face_set("lfw", self.lfw.images_hash, self._crop_lfw)

    @cached_property
    def held_out_faces(self) -> FaceSet:
        """The face set for model selection: CelebA identities that are in no training set.

        The faces are in the order of `held_out_pairs.images`.
        """
        return self._create_face_set("held_out", self.celeba_hash, self._crop_held_out_faces)

    @property
    def held_out_pairs(self) -> PairSet:
        candidates = self.held_out_faces.load_store().metadata["candidates"]
        return sampling.sample_pair_set(candidates, np.random.default_rng(0))

    def create_training_faces(self, subset: str) -> FaceSet:
        """Return the faces of `subset`, a key of CELEBA_SUBSETS."""
        return self._create_face_set(subset, self.celeba_hash, partial(self._crop_training_set, subset))

    def _create_face_set(self, name: str, data_hash: str, crop_images: Callable[[Path], FaceStore]) -> FaceSet:
        max_faces = self.scale.max_faces if name in CELEBA_SUBSETS else None
        face_count = min(ESTIMATED_FACE_COUNTS[name], max_faces or sys.maxsize)
        step = Step(
            self.work_directory / "faces" / name,
            inputs={"data": data_hash, "max_faces": max_faces, "preprocessing": self.preprocessing.to_json()},
            outputs=(INDEX_FILE, FINGERPRINTS_FILE),
            write_outputs=partial(self._write_faces, crop_images),
            cost=estimate_cropping(face_count, LARGE_CROP_SIZE, 0 if name == "lfw" else face_count),
            get_dependencies=lambda: [hash_face_constants(), self.alignment_hash],
        )
        return FaceSet(step, face_count)

    def _write_faces(self, crop_images: Callable[[Path], FaceStore], directory: Path) -> StepMetadata:
        """Write the crops of `crop_images` to `directory` at both sizes, and return metadata with their hash.

        The index file also stores the hash, so that validating the step does not read the crops.
        """
        large_directory, small_directory = directory / LARGE_DIRECTORY, directory / SMALL_DIRECTORY
        store = crop_images(large_directory)
        small_directory.mkdir(exist_ok=True)
        cropper = face_store.PASSTHROUGH_CROPPER.with_stored_size(self.preprocessing.stored_size)

        def resize_face(name: str) -> None:
            face_store.write_face(small_directory / name, cropper(read_image(large_directory / name)).pixels)

        list(map_in_processes(resize_face, store.file_names))
        paths = [parent / name for parent in (large_directory, small_directory) for name in store.file_names]
        content_hash = compute_cache_key(hash_files(paths), [(entry.identity, entry.in_x) for entry in store.entries])
        entries = zip(store.file_names, store.entries, strict=True)
        faces = {file_name: (entry.name, entry.in_x, entry.identity) for file_name, entry in entries}
        index = {"faces": faces, "metadata": store.metadata, "content_hash": content_hash}
        write_text(directory / INDEX_FILE, json.dumps(index))
        (directory / FINGERPRINTS_FILE).write_bytes(store.fingerprints)
        return {"content_hash": content_hash}

    def _crop_lfw(self, directory: Path) -> FaceStore:
        (pairs,) = self.lfw.pair_sets
        paths = {image: self.lfw.image_paths[pairs.root + image] for image in pairs.images}
        entries = [ImageEntry(image, True, None, partial(load_image_file, path)) for image, path in paths.items()]
        store = self._store_faces(entries, directory, is_celeba=False)
        if names := store.metadata["skipped"]:
            raise InputError(f"{self.lfw.directory}: {len(names):,} test images are unreadable, such as {names[0]}")
        return store

    def _crop_held_out_faces(self, directory: Path) -> FaceStore:
        store = self._store_faces(self._held_out_entries, directory, is_celeba=True)
        indices_by_path = {f"{entry.identity}/{entry.name}": index for index, entry in enumerate(store.entries)}
        pairs = sampling.sample_pair_set(list(indices_by_path), np.random.default_rng(0))
        indices = [indices_by_path[image] for image in pairs.images]
        file_names = [store.file_names[index] for index in indices]
        return FaceStore([store.entries[index] for index in indices], file_names, {"candidates": list(indices_by_path)})

    def _crop_training_set(self, subset: str, directory: Path) -> FaceStore:
        partitions = ["val"] if subset == "val" else None
        min_images = MIN_IMAGES_OF_THIRTY if subset == "thirty" else 1
        entries = split_labelled_source(self.celeba, partitions, min_images, self.exclusion, np.random.default_rng(0))
        held_out_identities = {entry.identity for entry in self._held_out_entries}
        image_counts = Counter(str(entry.identity) for entry in entries if entry.identity not in held_out_identities)
        identities = np.random.default_rng(0).permutation(sorted(image_counts))
        cumulative_counts = np.cumsum([image_counts[identity] for identity in identities])
        selected_identities = set(identities[cumulative_counts <= (self.scale.max_faces or len(entries))])
        entries = [entry for entry in entries if entry.identity in selected_identities]
        return self._store_faces(entries, directory, is_celeba=True)

    @cached_property
    def _held_out_entries(self) -> list[ImageEntry]:
        rng = np.random.default_rng(0)
        entries = split_labelled_source(self.celeba, ["train"], 2, self.exclusion, rng)
        image_counts = Counter(str(entry.identity) for entry in entries)
        identities = sorted(identity for identity, count in image_counts.items() if count < MIN_IMAGES_OF_THIRTY)
        selected_identities = set(rng.permutation(identities)[:HELD_OUT_IDENTITY_COUNT])
        return [entry for entry in entries if entry.identity in selected_identities]

    def _store_faces(self, entries: list[ImageEntry], directory: Path, *, is_celeba: bool) -> FaceStore:
        if is_celeba:
            entries, _ = face_store.remove_face_matches(entries, self.exclusion)
        test_images = self._test_images if is_celeba else None
        return store_faces(entries, self._cropper, test_images, directory, is_split=is_celeba)

    @cached_property
    def _test_images(self) -> KnownPhotos | None:
        return KnownPhotos(self.exclusion.images) if self.exclusion.images else None


def hash_face_constants() -> list[str]:
    """Return hashes of the constants that select and crop the faces."""
    return [hash_crop_constants(), hash_constants(sys.modules[__name__], duplicates, face_store, sampling)]
