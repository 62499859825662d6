"""Feature extraction with a verifier, by the same code as `verify`."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from caffe.system.parallel import count_available_cores, map_in_threads
from faceverify.backends.feature_extractor import ExtractionInputs, ImageReader, build_model_provenance
from faceverify.config import ReadoutConfig
from faceverify.errors import InputError
from faceverify.preprocessing.crop_faces import CropStatistics
from faceverify.storage.features import Features
from faceverify.storage.provenance import hash_source_path
from faceverify.verifier import Sighting, Verifier
from faceverify.verifier.encoder import CROP_COUNT

EMBEDDING_BLOB = "embedding"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifierExtractor:
    """A feature extractor with the interface of NetExtractor, whose only blob is the embedding of `verifier`.

    `directory` is the verifier's model directory. An image with no detected face is centre-cropped.
    """

    verifier: Verifier
    directory: Path
    readout = ReadoutConfig.for_cosine(EMBEDDING_BLOB, crops=CROP_COUNT)
    pair_head_paths = None

    def __call__(self, source: Path, paths: list[str], image_reader: ImageReader | None = None) -> Features:
        verifier = self.verifier
        logger.info(f"Embedding {len(paths):,} images on {verifier.device} with the verifier {self.directory}")
        inputs = ExtractionInputs(source, paths, image_reader, verifier.training_identities)
        embeddings = []
        with closing(map_in_threads(inputs.load_image, range(len(paths)), count_available_cores())) as images:
            results = verifier.embed_images((image.pixels for image in images), on_no_face="center")
            for path, result in zip(tqdm(paths, "Extracting", unit="image", disable=None), results, strict=True):
                if isinstance(result, InputError):
                    raise InputError(f"{source / path}: {result}")
                _count_face(inputs.statistics, path, result.sighting)
                embeddings.append(result.embedding)
        net = verifier.model.net
        runtime = {"input_size": net.input_size, "device": str(verifier.device), "precision": "float32"}
        blobs = {EMBEDDING_BLOB: np.stack(embeddings)}
        features = inputs.build_features(blobs, net.preprocessing, crops=CROP_COUNT, **runtime)
        point = verifier.operating_point()
        source_hashes = {hash_source_path(path) for path in (source, *source.resolve().parents)}
        is_calibration_set = verifier.model.metadata.get("source_hash") in source_hashes
        point_record = {"far": point.far, "threshold": point.threshold, "is_calibration_set": is_calibration_set}
        provenance = build_model_provenance(net, self.readout, backend_name="engine")
        provenance |= {"verifier": str(self.directory), "operating_point": point_record}
        return replace(features, provenance=provenance | features.provenance)


def _count_face(statistics: CropStatistics, path: str, sighting: Sighting) -> None:
    crop_method = "fixed" if sighting.faces_found is None else "detected" if sighting.box else "missed"
    statistics.crop_method_counts[crop_method] += 1
    statistics.multiple_face_count += (sighting.faces_found or 0) > 1
    if crop_method == "missed":
        statistics.missed_names.append(path)
