"""The description of a trained model: its preprocessing and its readout, from its files and the user's options."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from caffe.formats.prototxt import format_suggestion, read_directive
from caffe.formats.upgrade import read_net
from caffe.proto import caffe_pb2 as pb
from faceverify import config
from faceverify.config import ModelOptions, Preprocessing, ReadoutConfig
from faceverify.errors import InputError
from faceverify.models import subnets
from faceverify.models.pair_head import is_pair_net
from faceverify.preprocessing import metadata
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.storage.hashing import compute_sha256

VGG_FACE_MEAN = (93.594, 104.7624, 129.1863)  # Parkhi, Vedaldi and Zisserman's, in BGR order
EXPORT_NAME = "Verifier"  # the name of a net that `export` wrote
EXPORT_OUTPUT = "embedding"
EXPORT_DIRECTIVE = "faces"  # its comment line: a Preprocessing without mean and scale, which its layers apply

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelDescription:
    """The files and settings that are needed to run a model on images.

    `cascade` and `landmark_model` are the detectors' files; None means the bundled one. With `refine_boxes`, detected
    boxes are refined, as in a verifier. With `has_head`, the net scores pairs of embeddings itself.
    """

    deploy: Path
    weights: Path
    image_input: subnets.ImageInput
    preprocessing: Preprocessing
    readout: ReadoutConfig
    cascade: Path | None = None
    landmark_model: Path | None = None
    refine_boxes: bool = False
    has_head: bool = False

    @property
    def input_size(self) -> int:
        return self.image_input.size

    def create_cropper(self) -> FaceCropper:
        return FaceCropper(self.preprocessing, self.cascade, self.refine_boxes, self.landmark_model)

    def build_encoder(self) -> pb.NetParameter:
        """Return the net from one square BGR face to the readout's blobs. Its layers apply `preprocessing.rgb`."""
        net = read_net(self.deploy)
        adapter = subnets.build_input_adapter(self.image_input, self.preprocessing.rgb)
        layers = [layer for layer in subnets.find_required_layers(net, self.readout.blobs) if layer.type != "Input"]
        return pb.NetParameter(name=net.name, layer=[*adapter, *layers])

    @contextmanager
    def open_encoder(self) -> Iterator[Path]:
        """Yield the path of a prototxt of `build_encoder`, or `deploy` if its input is one square BGR image."""
        inputs = [top for layer in _read_net_leniently(self.deploy).layer if layer.type == "Input" for top in layer.top]
        image = self.image_input
        if len(inputs) == 1 and image.channels == 3 and image.height == image.width and not self.preprocessing.rgb:
            yield self.deploy
        else:
            with subnets.write_temporary_net(self.build_encoder(), f"encoder of {self.deploy.name}") as path:
                yield path

    def compute_cache_inputs(self) -> dict[str, Any]:
        """Return the JSON-serialisable cache key of the model's features: file hashes, preprocessing and readout."""
        return {
            "deploy_sha256": compute_sha256(self.deploy),
            "weights_sha256": compute_sha256(self.weights),
            "preprocessing": self.preprocessing.to_dict(),
            "readout": asdict(self.readout),
            "landmark_model_sha256": self.create_cropper().compute_landmark_model_sha256(),
        }


def describe_model(
    deploy: Path, weights: Path, options: ModelOptions | None = None, *, already_cropped: bool = False
) -> ModelDescription:
    """Combine the metadata in a model's files with the user's options, without loading its weights.

    Parameters
    ----------
    deploy, weights
        The deploy prototxt and the caffemodel.
    options
        Takes precedence over the files. Differences from the training preprocessing are logged as warnings.
    already_cropped
        The images are stored faces, so no detector runs.

    Returns
    -------
    ModelDescription

    Raises
    ------
    InputError
        If the mean, the scale or the embedding is unknown, or the net does not take one image.
    """
    options = options or ModelOptions()
    net = _read_net_leniently(deploy)
    for layer in net.layer:
        if layer.type.endswith("Data") and layer.type != "DummyData":
            raise InputError(f'{deploy} has the {layer.type} layer "{layer.name}"; expected a deploy net')
    export_directive = read_directive(deploy, EXPORT_DIRECTIVE) if net.name == EXPORT_NAME else None
    is_export = export_directive is not None
    is_described = is_export or read_directive(deploy, config.PREPROCESSING_DIRECTIVE) is not None
    overrides = dict(options.overrides)
    pixel_settings = {} if is_described else _choose_pixel_settings(net, deploy, overrides)
    readout = _choose_readout(net, deploy, options.blobs, is_export)
    image = subnets.find_image_input(net, readout.blobs, deploy)
    has_head = is_pair_net(net, deploy) and not options.blobs
    if export_directive is None:
        trained = replace(metadata.read_preprocessing(deploy, image.size, weights), **pixel_settings)
    else:
        trained = _parse_export_preprocessing(export_directive, image.size, deploy)
    description = ModelDescription(deploy, weights, image, trained, readout, has_head=has_head)
    if already_cropped:
        return replace(description, preprocessing=replace(trained, detector="none", face_crop="whole", align=False))

    has_crop_metadata = is_described or metadata.has_preprocessing_notes(weights)
    if not has_crop_metadata and (overrides.get("detector"), overrides.get("face_crop")) == ("none", "whole"):
        trained = replace(trained, stored_size=image.size)  # no border, so the net gets the full image
    inherited = trained  # an export crops as its verifier does
    if not is_export:
        # A fixed face box, like pre-aligned images, is a property of the training set and not of the model.
        inherited = replace(trained, face_crop="auto", detector="landmarks" if trained.align else trained.detector)
    settings = inherited.apply_overrides(overrides, image.size)
    cascade = options.cascade
    if settings.detector == "npd" and not cascade:
        cascade = metadata.find_cascade(trained, deploy)
    settings = metadata.add_cascade_hash(settings, cascade)
    if has_crop_metadata:
        _log_differences(trained, settings, overrides)
    elif not overrides.keys() & {"align", "detector", "margin"}:
        _log_note(f"{deploy} states no face crop, so faces are not aligned; pass --align if they were in training")
    description = replace(description, cascade=cascade, landmark_model=options.landmark_model)
    return replace(description, preprocessing=settings, refine_boxes=is_export)


def _read_net_leniently(deploy: Path) -> pb.NetParameter:
    """Return the net in the prototxt `deploy`, ignoring unknown fields.

    The BVLC backend may be a fork that defines additional fields, and it reports invalid fields itself.
    """
    net = read_net(deploy, allow_unknown_fields=True)
    if not any(layer.input_param.shape for layer in net.layer):
        return read_net(deploy)  # raises an error that names a misspelt field or a solver's field
    return net


def _choose_readout(net: pb.NetParameter, deploy: Path, blobs: tuple[str, ...], is_export: bool) -> ReadoutConfig:
    blob_names = subnets.list_blobs(net)
    last_blobs = ", ".join(blob_names[-6:])
    directive = read_directive(deploy, config.READOUT_DIRECTIVE)
    if directive is None:
        readout = _infer_readout(net, deploy, is_export)
    else:
        try:
            readout = ReadoutConfig.from_json(directive)
        except InputError as error:
            raise InputError(f'{deploy}: in the line "# {config.READOUT_DIRECTIVE}:", {error}') from None
    if blobs:
        readout = (readout or ReadoutConfig.for_cosine(*blobs)).select_blobs(blobs)
    if readout is None:
        raise InputError(f"specify the embedding of {deploy} with --blob; its last blobs are {last_blobs}")
    for blob in readout.blobs:
        if blob not in blob_names:
            suggestion = format_suggestion(blob, blob_names)
            raise InputError(f'{deploy} has no blob "{blob}"; its last blobs are {last_blobs}.{suggestion}')
    return readout


def _infer_readout(net: pb.NetParameter, deploy: Path, is_export: bool) -> ReadoutConfig | None:
    """Return the readout of `net`, read from `deploy` without a readout directive, or None if it is ambiguous.

    `is_export` is whether `faceverify export` wrote the net.
    """
    if is_export:
        return ReadoutConfig.for_cosine(EXPORT_OUTPUT, crops=1)  # an export mirrors its input itself
    blobs = subnets.list_blobs(net)
    outputs = subnets.find_output_layers(net)
    if any(layer.type == "Softmax" and "fc7" in layer.bottom for layer in net.layer):
        return None  # fc7 holds class scores, as in nets converted from InsightFace
    if {"fc6", "fc7"}.issubset(blobs):
        if net.name == "Compact":
            return config.COMPACT_READOUT
        if net.name == "autoencoder" or is_pair_net(net, deploy):
            return ReadoutConfig.for_cosine("fc6", "fc7", crops=None)
        return ReadoutConfig()
    if "fc7" in blobs:
        return ReadoutConfig.for_cosine("fc7")
    if len(outputs) == 1 and all(layer.type != "Softmax" for layer in outputs.values()):
        return ReadoutConfig.for_cosine(*outputs)
    return None


def _parse_export_preprocessing(text: str, input_size: int, deploy: Path) -> Preprocessing:
    location = f'{deploy}: in the line "# {EXPORT_DIRECTIVE}:"'
    try:
        values = {**json.loads(text), "mean": [0, 0, 0], "scale": 1}
    except (ValueError, TypeError) as error:
        raise InputError(f"{location}, expected a JSON object ({error})") from None
    return metadata.parse_preprocessing(json.dumps(values), input_size, location)


def _choose_pixel_settings(net: pb.NetParameter, deploy: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the mean, scale and channel order in `overrides`, for a `net` without a preprocessing directive.

    VGG-Face has defaults. For any other net, a missing mean or scale raises InputError that names `deploy`, because
    incorrect values would reduce accuracy without an error.
    """
    pixels: dict[str, Any] = {name: overrides[name] for name in ("mean", "scale", "rgb") if name in overrides}
    if net.name.upper().startswith("VGG_FACE"):
        pixels = {"mean": VGG_FACE_MEAN, "scale": 1.0} | pixels
    if not pixels.keys() >= {"mean", "scale"}:
        example = "such as --mean 127.5 --scale 0.0078125 for SphereFace, with --rgb and --align if they apply"
        raise InputError(f"{deploy} has no preprocessing directive; pass --mean and --scale as in training, {example}")
    return pixels


def _log_differences(trained: Preprocessing, settings: Preprocessing, overrides: dict[str, Any]) -> None:
    if trained.face_crop != settings.face_crop and "face_crop" not in overrides:
        _log_note(f"the training set had --face-crop {trained.face_crop}; these images get auto by default")
    changed_fields = [name for name in overrides if name != "face_crop" and overrides[name] != getattr(trained, name)]
    if trained.cascade and settings.cascade not in (None, trained.cascade):
        changed_fields.append("cascade")
    if changed_fields:
        _log_note(f"the preprocessing differs from that of training; the options change {' and '.join(changed_fields)}")


def _log_note(text: str) -> None:
    logger.warning(f"Note: {text}.")
