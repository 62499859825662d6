"""Reading and writing a verifier's model directory, which holds only text and plain arrays."""

import hashlib
import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffe.core.graph import Graph
from caffe.core.weights import load_weights, write_weights
from caffe.errors import CaffeError
from caffe.formats.fingerprints import UNKNOWN_DATA, Fingerprints, merge_fingerprints, read_data_fingerprints
from caffe.formats.upgrade import read_net
from caffe.proto import caffe_pb2 as pb
from faceverify.config import SHIPPED_CASCADE, SHIPPED_LANDMARK_MODEL, Preprocessing, ReadoutConfig
from faceverify.errors import InputError
from faceverify.metric_learning.projection import Projection
from faceverify.models.builder import format_deploy_directives, format_prototxt
from faceverify.models.model_spec import ModelDescription
from faceverify.models.subnets import find_image_input
from faceverify.preprocessing.metadata import add_cascade_hash, encode_data_notes, read_supervision
from faceverify.storage.features import load_arrays, save_arrays
from faceverify.storage.hashing import compute_sha256
from faceverify.verifier.encoder import Readout
from faceverify.verifier.image_quality import MIN_PAIR_QUALITY, QualityModel, compute_pair_quality, get_min_sharpness
from faceverify.verifier.results import STANDARD_FARS, OperatingPoint, get_operating_point
from faceverify.verifier.thresholds import MAX_THRESHOLD, convert_to_fisher, interpolate_thresholds

FORMAT_VERSION = 2  # version 1 has no quality model
COMPACT_DIRECTORY = Path(__file__).parent.parent / "compact" / "model"
MANIFEST_FILE, DEPLOY_FILE, WEIGHTS_FILE = "verifier.json", "deploy.prototxt", "weights.caffemodel"
CASCADE_FILE, PROJECTION_FILE, FINGERPRINTS_FILE = "cascade.npz", "projection.npz", "projection_fingerprints.bin"
LANDMARK_DIRECTORY, LANDMARK_FILE = "landmark_model", "landmark_model.onnx"
QUALITY_FILE = "quality.npz"
OPTIONAL_FILES = (QUALITY_FILE, CASCADE_FILE, PROJECTION_FILE, FINGERPRINTS_FILE, LANDMARK_DIRECTORY, LANDMARK_FILE)
MODEL_FILES = (MANIFEST_FILE, DEPLOY_FILE, WEIGHTS_FILE, *OPTIONAL_FILES)


@dataclass(frozen=True, eq=False)
class VerifierModel:
    """The content of a model directory.

    `far` is the default false-accept rate, and `impostor_std` the standard deviation of artanh of the impostor scores.
    `projection_fingerprints` identify the images that the readout's projection was fitted on.
    Without a `quality_model`, quality is 0 or 1, by sharpness. `manifest_sha256` covers every file, and `model_id` all
    that determines embeddings and qualities. Both are empty until the model has been written and read.
    """

    net: ModelDescription
    readout: Readout
    operating_points: Sequence[OperatingPoint]
    far: float
    impostor_std: float
    metadata: dict[str, Any]
    projection_fingerprints: bytes = UNKNOWN_DATA
    quality_model: QualityModel | None = None
    manifest_sha256: str = ""
    model_id: str = ""

    @property
    def directory(self) -> Path:
        return self.net.deploy.parent

    def compute_qualities(self, embeddings: np.ndarray, sharpnesses: ArrayLike) -> np.ndarray:
        """Return the qualities of the faces that have `embeddings` and `sharpnesses`."""
        if self.quality_model:
            return self.quality_model.compute_qualities(embeddings)
        return np.greater_equal(sharpnesses, get_min_sharpness(self.net.preprocessing)).astype(np.float32)

    def get_threshold(self, far: ArrayLike, quality_a: ArrayLike = 1, quality_b: ArrayLike = 1) -> np.ndarray:
        """Return the result of `Verifier.get_threshold`."""
        fars = np.asarray(far, float)
        if not ((fars > 0) & (fars <= STANDARD_FARS[-1])).all():
            raise InputError(f"far must be a fraction above 0 and at most {STANDARD_FARS[-1]}, not {fars}")
        for name, qualities in ("quality_a", quality_a), ("quality_b", quality_b):
            if not np.all(np.greater_equal(qualities, 0) & np.less_equal(qualities, 1)):
                raise InputError(f"{name} must be from 0 to 1, not {qualities!s}")
        thresholds = interpolate_thresholds(self.operating_points, fars, self.impostor_std)
        pair_qualities = compute_pair_quality(quality_a, quality_b)
        if self.quality_model:
            raised = np.tanh(self.quality_model.raise_thresholds(convert_to_fisher(thresholds), pair_qualities))
            raised = np.maximum(raised.clip(max=MAX_THRESHOLD), thresholds)
            thresholds = np.where(pair_qualities < 1, raised, thresholds)  # exact for good pairs
        return np.where(pair_qualities >= MIN_PAIR_QUALITY, thresholds, np.inf)

    def is_confirmed(self, far: float) -> bool:
        """Return whether the calibration set was large enough to confirm the false-accept rate `far`."""
        return far >= STANDARD_FARS[0] and get_operating_point(self.operating_points, far).confirmed

    def read_fingerprints(self) -> Fingerprints:
        """Return the fingerprints of all the data that the embedding was fitted on."""
        projection_fingerprints = [self.projection_fingerprints] if self.readout.projection else []
        return merge_fingerprints(read_data_fingerprints(self.net.weights), projection_fingerprints)


def _describe_stored_net(
    directory: Path, preprocessing: Preprocessing, blobs: Sequence[str], landmark_model: Path | None
) -> ModelDescription:
    """Return the description of the net in the model `directory`, with `preprocessing` and `landmark_model`.

    `blobs` are the readout's blob names, of which the last is the embedding.
    """
    directory = directory.absolute()
    return ModelDescription(
        deploy=directory / DEPLOY_FILE,
        weights=directory / WEIGHTS_FILE,
        image_input=find_image_input(read_net(directory / DEPLOY_FILE), blobs, directory / DEPLOY_FILE),
        preprocessing=preprocessing,
        readout=ReadoutConfig.for_cosine(*blobs),
        cascade=directory / CASCADE_FILE if preprocessing.detector == "npd" else None,
        landmark_model=landmark_model and landmark_model.absolute(),
        refine_boxes=True,
    )


def import_model(source: ModelDescription, directory: Path, fingerprints: Fingerprints = ()) -> ModelDescription:
    """Write the encoder of any Caffe face model `source`, its weights and its NPD cascade into the new `directory`.

    Non-empty `fingerprints` replace those of the weights. Returns the description of the written files.
    Raises CaffeError if the weights do not match the net.
    """
    directory.mkdir()
    cascade = None
    if source.preprocessing.detector == "npd":
        from faceverify.detection import load_cascade, save_cascade  # imports numba

        cascade = directory / CASCADE_FILE
        save_cascade(load_cascade(source.cascade or SHIPPED_CASCADE), cascade)
    preprocessing = add_cascade_hash(replace(source.preprocessing, rgb=False), cascade)  # the encoder applies `rgb`
    readout = ReadoutConfig.for_cosine(*source.readout.blobs)
    directives = format_deploy_directives(preprocessing, readout)
    (directory / DEPLOY_FILE).write_bytes(format_prototxt(source.build_encoder(), directives).encode())

    graph = Graph.from_file(directory / DEPLOY_FILE, pb.TEST)
    if missing := load_weights(graph, source.weights).missing:
        raise CaffeError(f"{source.weights} has no weights for these layers of the net: {', '.join(missing)}")
    graph.data_notes = encode_data_notes(preprocessing, read_supervision(source.weights))
    if fingerprints:
        graph.data_fingerprints = fingerprints
    write_weights(graph, directory / WEIGHTS_FILE, hdf5=False)
    landmark_model = source.landmark_model or SHIPPED_LANDMARK_MODEL if preprocessing.detector == "landmarks" else None
    return _describe_stored_net(directory, preprocessing, readout.blobs, landmark_model)


def write_model(model: VerifierModel, directory: Path) -> None:
    """Create `directory` and write the files of `model` into it. The write is not atomic; see `atomic_path`."""
    directory.mkdir()
    net = model.net
    for name, source in ((DEPLOY_FILE, net.deploy), (WEIGHTS_FILE, net.weights), (CASCADE_FILE, net.cascade)):
        if source:
            shutil.copyfile(source, directory / name)
    if net.landmark_model and net.landmark_model.is_dir():
        shutil.copytree(net.landmark_model, directory / LANDMARK_DIRECTORY)
    elif net.landmark_model:
        shutil.copyfile(net.landmark_model, directory / LANDMARK_FILE)
    if projection := model.readout.projection:
        save_arrays(directory / PROJECTION_FILE, mean=projection.mean, matrix=projection.matrix)
        (directory / FINGERPRINTS_FILE).write_bytes(model.projection_fingerprints)
    if model.quality_model:
        save_arrays(directory / QUALITY_FILE, **vars(model.quality_model))
    paths = sorted(filter(Path.is_file, directory.rglob("*")))
    manifest = {
        "format_version": FORMAT_VERSION,
        "sha256": {path.relative_to(directory).as_posix(): compute_sha256(path) for path in paths},
        "preprocessing": net.preprocessing.to_dict(),
        "blobs": dict(model.readout.blob_weights),
        "facts": model.metadata,
        "default_far": model.far,
        "spread": model.impostor_std,
        "operating_points": [asdict(point) for point in model.operating_points],
    }
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_model(directory: Path) -> VerifierModel:
    """Return the model in `directory`.

    Raises InputError if the directory is incomplete or modified, or its format version is above FORMAT_VERSION.
    """
    manifest_path = directory / MANIFEST_FILE
    if not manifest_path.is_file():
        cause = "it is a file" if directory.exists() else "no such directory"
        if directory.is_dir():
            cause = f"it has no {MANIFEST_FILE}"
        raise InputError(f"{directory} is not a verifier: {cause}. Create one with `faceverify fit`")
    try:
        return _parse_manifest(json.loads(manifest_path.read_text(encoding="utf-8-sig")), directory)
    except KeyError as error:
        raise InputError(f"{manifest_path} is corrupt: the key {error} is missing") from None
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{manifest_path} is corrupt: {error}") from None


def _parse_manifest(manifest: dict[str, Any], directory: Path) -> VerifierModel:
    version = manifest["format_version"]
    if version not in range(1, FORMAT_VERSION + 1):
        remedy = "upgrade faceverify" if version > FORMAT_VERSION else "fit it again"
        raise InputError(f"{directory} has format version {version}; expected 1 to {FORMAT_VERSION}: {remedy}")
    preprocessing = Preprocessing.from_json(json.dumps(manifest["preprocessing"]))
    checksums = manifest["sha256"]
    _check_files(directory, checksums, has_cascade=preprocessing.detector == "npd")
    projection = None
    if PROJECTION_FILE in checksums:
        projection = Projection(**load_arrays(directory / PROJECTION_FILE, ("mean", "matrix")))
    blob_weights = {name: float(weight) for name, weight in manifest["blobs"].items()}
    points = tuple(map(OperatingPoint.from_dict, manifest["operating_points"]))
    if not blob_weights or not all(map(math.isfinite, blob_weights.values())):
        raise ValueError(f"blobs is {blob_weights}; expected at least one blob, and finite weights")
    if invalid_thresholds := [point.threshold for point in points if not math.isfinite(point.threshold)]:
        raise ValueError(f"operating_points has the thresholds {invalid_thresholds}; expected finite numbers")
    if missing_fars := set(STANDARD_FARS) - {point.far for point in points}:
        raise ValueError(f"operating_points lacks the false-accept rates {sorted(missing_fars)}")
    landmark_names = {name.partition("/")[0] for name in checksums} & {LANDMARK_DIRECTORY, LANDMARK_FILE}
    landmark_model = _find_file(directory, min(landmark_names)) if landmark_names else None
    fingerprints = (directory / FINGERPRINTS_FILE).read_bytes() if FINGERPRINTS_FILE in checksums else UNKNOWN_DATA
    quality_model = None
    if QUALITY_FILE in checksums:
        arrays: dict[str, Any] = load_arrays(
            directory / QUALITY_FILE, tuple(field.name for field in fields(QualityModel))
        )
        quality_model = QualityModel(**{name: array[()] for name, array in arrays.items()})
    embedding_inputs = [checksums, manifest["preprocessing"], manifest["blobs"]]
    return VerifierModel(
        net=_describe_stored_net(directory, preprocessing, list(blob_weights), landmark_model),
        readout=Readout(blob_weights, projection),
        operating_points=points,
        far=float(manifest["default_far"]),
        impostor_std=float(manifest["spread"]),
        metadata=dict(manifest["facts"]),
        projection_fingerprints=fingerprints,
        quality_model=quality_model,
        model_id=hashlib.sha256(json.dumps(embedding_inputs, sort_keys=True).encode()).hexdigest(),
        manifest_sha256=hashlib.sha256(json.dumps(manifest).encode()).hexdigest(),
    )


def _find_file(directory: Path, name: str) -> Path:
    """Return the path of `name` in the model `directory`. The compact model shares the package's landmark model."""
    if name.partition("/")[0] == LANDMARK_DIRECTORY and not (directory / LANDMARK_DIRECTORY).exists():
        return SHIPPED_LANDMARK_MODEL / Path(name).relative_to(LANDMARK_DIRECTORY)
    return directory / name


def _check_files(directory: Path, checksums: dict[str, str], has_cascade: bool) -> None:
    required_names = [DEPLOY_FILE, WEIGHTS_FILE, CASCADE_FILE] if has_cascade else [DEPLOY_FILE, WEIGHTS_FILE]
    for name in dict.fromkeys([*required_names, *checksums]):
        path = _find_file(directory, name)
        if name.partition("/")[0] not in MODEL_FILES or ".." in name:
            raise ValueError(f"sha256 lists the unknown file {name!r}; expected one of {', '.join(MODEL_FILES)}")
        if not path.is_file():
            raise InputError(f"{path} is missing; copy the complete model directory")
        if compute_sha256(path) != checksums[name]:
            raise InputError(f"{path} is corrupt or was modified: its SHA-256 checksum is not {checksums[name]}")
    for prototxt in (directory / DEPLOY_FILE, *directory.glob(f"{LANDMARK_DIRECTORY}/*.prototxt")):
        reject_python_layers(prototxt)


def reject_python_layers(deploy: Path) -> None:
    for layer in read_net(deploy).layer:
        if layer.type == "Python":
            raise InputError(f'{deploy}: "{layer.name}" is a Python layer, which a verifier must not contain')
