"""Batched feature extraction. An image's blobs are averaged over its crops (Eq. 1 of the CB-VGG paper)."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from faceverify.backends.base import Backend, Blobs, Network
from faceverify.config import Preprocessing, ReadoutConfig
from faceverify.datasets.identities.names import list_image_labels
from faceverify.datasets.identities.training_identities import TrainingIdentities
from faceverify.errors import InputError
from faceverify.images import SourceImage, read_image
from faceverify.models.model_spec import ModelDescription
from faceverify.preprocessing.crop_faces import CropStatistics, crop_faces
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.preprocessing.metadata import read_supervision
from faceverify.storage.features import Features
from faceverify.storage.hashing import compute_sha256
from faceverify.storage.provenance import hash_source_path

# (input pixels per batch, batches queued on the device, whether processes crop the faces). Threads would leave a GPU
# idle, because decoding and detection hold the GIL for longer than it needs for an image.
CPU_BATCHING = (1 << 21, 0, False)
GPU_BATCHING = (1 << 22, 2, True)
PREFETCH_BATCH_COUNT = 2  # with threads
CALIBRATION_STRIDE = 16  # int8 is calibrated on every 16th image
CALIBRATION_COUNT_RANGE = (32, 128)
EQUALIZATION_STRIDE = 4  # every 4th calibration face is added again after histogram equalisation

type ImageReader = Callable[[str], np.ndarray]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NetExtractor:
    """A feature extractor that runs the model `description` on `backend`, averaging the crops of each face."""

    description: ModelDescription
    crop_count: int
    precision: str
    backend: Backend

    @property
    def readout(self) -> ReadoutConfig:
        """The default configuration for scoring the features."""
        return self.description.readout

    @property
    def pair_head_paths(self) -> tuple[Path, Path] | None:
        """The paths of the deploy prototxt and caffemodel if the net has a pair-scoring head, else None."""
        return (self.description.deploy, self.description.weights) if self.description.has_head else None

    def __call__(self, source: Path, paths: list[str], image_reader: ImageReader | None = None) -> Features:
        """Return the features of the images at `paths`, which are under `source` or come from `image_reader`."""
        model = self.description
        blobs = self.readout.blobs
        cropper = model.create_cropper()
        with (
            model.open_encoder() as encoder,
            self.backend.open_network(encoder, model.weights, blobs, self.precision) as network,
            ThreadPoolExecutor(1) as pool,
        ):
            model_provenance = pool.submit(build_model_provenance, model, self.readout, self.backend.name)
            runtime_summary = f"on {network.device} in {network.precision} ({self.backend.name})"
            logger.info(f"Extracting {' and '.join(blobs)} from {len(paths):,} images {runtime_summary}")
            inputs = ExtractionInputs(source, paths, image_reader, TrainingIdentities.read(model.weights))
            features = _extract_features(network, cropper, inputs, self.crop_count)
        ordered_blobs = {name: features.blobs[name] for name in blobs}
        return replace(features, blobs=ordered_blobs, provenance=model_provenance.result() | features.provenance)


def build_model_provenance(model: ModelDescription, readout: ReadoutConfig, backend_name: str) -> dict[str, Any]:
    """Return the provenance entries of a features file that record `model`, `readout` and `backend_name`."""
    provenance: dict[str, Any] = {
        "model": str(model.deploy),
        "weights": str(model.weights),
        "weights_sha256": compute_sha256(model.weights),
        "weights_path_hash": hash_source_path(model.weights),
        "supervision": read_supervision(model.weights),
        "backend": backend_name,
        "readout": asdict(readout) | {"blobs": list(readout.blobs)},
    }
    if model.landmark_model:
        provenance["landmark_model"] = str(model.landmark_model.resolve())
    if model.refine_boxes:
        provenance["steady"] = True
    return provenance


class ExtractionInputs:
    """The images of one extraction, with their crop statistics and their overlap with `training_identities`.

    The images at `paths` are under `source`, or come from `image_reader`.
    """

    def __init__(
        self, source: Path, paths: list[str], image_reader: ImageReader | None, training_identities: TrainingIdentities
    ) -> None:
        self.source = source
        self.paths = paths
        self.statistics = CropStatistics()
        self._read = image_reader or (lambda path: read_image(source / path))
        self._training_identities = training_identities
        labels = list_image_labels(source, paths)
        training_names = training_identities.find_names({name for names in labels for name in names})
        self._in_training_set = np.array([not training_names.isdisjoint(names) for names in labels], bool)

    def load_image(self, index: int) -> SourceImage:
        """Return the image `paths[index]`, and record whether it is a training image. Thread-safe."""
        image = self.read_image(index)
        self.record_overlap(index, self.is_training_image(image))
        return image

    def read_image(self, index: int) -> SourceImage:
        return SourceImage(self._read(self.paths[index]))

    def is_training_image(self, image: SourceImage) -> bool:
        return self._training_identities.has_image(image.pixels)

    def record_overlap(self, index: int, is_training_image: bool) -> None:
        self._in_training_set[index] |= is_training_image

    def build_features(self, blobs: Blobs, preprocessing: Preprocessing, **provenance: Any) -> Features:
        """Return `blobs` as features, with the crop statistics and the overlap status added to `provenance`."""
        status = self._training_identities.status
        provenance |= {"images": str(self.source), "preprocessing": preprocessing.to_dict()}
        provenance |= self.statistics.to_dict() | {"training_overlap": status}
        in_training_set = None if status == "unknown" else self._in_training_set
        return Features(self.paths, blobs, provenance, in_training_set=in_training_set)


def _extract_features(network: Network, cropper: FaceCropper, inputs: ExtractionInputs, crop_count: int) -> Features:
    """Return the features that `network` computes for `inputs`, averaged over `crop_count` (1, 2 or 10) crops.

    Raises InputError for an unreadable image or a non-finite feature.
    """
    image_count = len(inputs.paths)
    batch_pixels, queue_length, use_processes = CPU_BATCHING if network.device == "cpu" else GPU_BATCHING
    batch_size = max(1, batch_pixels // (crop_count * network.input_size**2))

    def crop_images(indices: Sequence[int], **options: Any) -> Generator[tuple[int, Any, bool]]:
        def check_overlap(_index: int, image: SourceImage, _face: object) -> bool:
            return inputs.is_training_image(image)

        options |= {"skip_unreadable": False, "show_progress": False}
        return crop_faces(indices, inputs.read_image, cropper, check_overlap, **options)

    def submit_batch(batch: Sequence[tuple[int, Any, bool]]) -> Callable[[], Blobs]:
        for index, face, is_training_image in batch:
            inputs.statistics.add_face(inputs.paths[index], face)
            inputs.record_overlap(index, is_training_image)
        return network.submit_batch(np.stack([face.pixels for _, face, _ in batch]), crop_count, cropper.preprocessing)

    if network.precision == "int8":  # the first batch calibrates the quantisation ranges
        faces = [face.pixels for _, face, _ in crop_images(_select_calibration_indices(image_count))]
        network.submit_batch(_add_equalized_faces(faces), 1, cropper.preprocessing)()

    options = {} if use_processes else {"chunk_size": batch_size, "prefetch_count": PREFETCH_BATCH_COUNT}
    blobs: Blobs = {}
    with (
        closing(crop_images(range(image_count), use_processes=use_processes, **options)) as results,
        tqdm(total=image_count, desc="Extracting", unit="image", disable=None) as progress,
    ):
        batches = itertools.batched(results, batch_size, strict=False)
        pending_batches = _buffer_items(map(submit_batch, batches), queue_length)
        for start, wait_for_blobs in zip(range(0, image_count, batch_size), pending_batches, strict=True):
            for name, rows in wait_for_blobs().items():
                is_finite = np.isfinite(rows).all(axis=1)
                if not is_finite.all():
                    path = inputs.source / inputs.paths[start + is_finite.argmin()]
                    raise InputError(f"{name} is NaN or infinite for {path}; the weights may be from a diverged run")
                if name not in blobs:
                    blobs[name] = np.empty((image_count, rows.shape[1]), np.float32)
                blobs[name][start : start + batch_size] = rows
            progress.update(min(batch_size, image_count - start))
    runtime = {"input_size": network.input_size, "device": network.device, "precision": network.precision}
    return inputs.build_features(blobs, cropper.preprocessing, crops=crop_count, **runtime)


def _select_calibration_indices(image_count: int) -> list[int]:
    sample_count = min(image_count, np.clip(image_count // CALIBRATION_STRIDE, *CALIBRATION_COUNT_RANGE))
    return [index * image_count // sample_count for index in range(sample_count)]


def _add_equalized_faces(faces: list[np.ndarray]) -> np.ndarray:
    """Return an array of `faces` followed by histogram-equalised copies of every EQUALIZATION_STRIDE-th face.

    Quantisation ranges calibrated on only dark or low-contrast faces would clip the activations of other faces.
    """
    sample = faces[::EQUALIZATION_STRIDE]
    return np.stack(faces + [cv2.equalizeHist(face.reshape(len(face), -1)).reshape(face.shape) for face in sample])


def _buffer_items[T](items: Iterable[T], buffer_size: int) -> Iterator[T]:
    """Yield `items` in order, after reading up to `buffer_size` further items in advance."""
    buffer: deque[T] = deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > buffer_size:
            yield buffer.popleft()
    yield from buffer
