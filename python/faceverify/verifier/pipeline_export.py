"""Exporting the steps around the embedding net: the detector, all settings, and the program that runs them."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from caffe.export.onnx_file import to_onnx
from caffe.net import Net
from caffe.proto import caffe_pb2 as pb
from faceverify.config import MEAN_COLOR
from faceverify.detection.landmarks import LandmarkDetector, detector, encoding, faces, network, yunet
from faceverify.errors import InputError
from faceverify.preprocessing.alignment import scale_template
from faceverify.preprocessing.face_cropper import NPD_BOX_RATIO
from faceverify.verifier import face_selection, image_quality, standalone
from faceverify.verifier.model_directory import VerifierModel
from faceverify.verifier.thresholds import MAX_THRESHOLD

FORMAT_VERSION = 1
DETECTOR_FILE, SETTINGS_FILE, PROGRAM_FILE = "detector.onnx", "pipeline.json", "verify.py"
PIPELINE_FILES = (DETECTOR_FILE, SETTINGS_FILE, PROGRAM_FILE)
CHECK_SHAPE = (1, 3, 96, 224)  # not the traced shape
MAX_DETECTOR_ERROR = 1e-2


def has_exportable_pipeline(model: VerifierModel) -> bool:
    return model.net.preprocessing.detector == "landmarks" and model.net.preprocessing.align


def write_pipeline(model: VerifierModel, directory: Path, origin: str) -> None:
    """Write PIPELINE_FILES for `model` into `directory`. Each contains the text `origin`."""
    import onnx

    model_path = LandmarkDetector(model.net.landmark_model).model_path
    if model_path.is_dir():
        _export_detector_net(model_path, directory / DETECTOR_FILE)
    detector_model = onnx.load(directory / DETECTOR_FILE if model_path.is_dir() else model_path, format="protobuf")
    detector_model.metadata_props.add(key="origin", value=origin)
    onnx.save(detector_model, directory / DETECTOR_FILE)
    settings = {"format_version": FORMAT_VERSION, "origin": origin} | _build_settings(model, model_path)
    text = json.dumps(settings, default=lambda array: np.round(array.astype(float), 7).tolist())
    (directory / SETTINGS_FILE).write_text(text + "\n", encoding="utf-8")
    program = Path(standalone.__file__).read_text(encoding="utf-8")
    (directory / PROGRAM_FILE).write_text(f"# {origin}\n{program}", encoding="utf-8")


def _export_detector_net(model_directory: Path, path: Path) -> None:
    """Write the landmark net in `model_directory` to the ONNX file `path`, with a dynamic height and width."""
    import onnx

    deploy, weights = model_directory / encoding.DEPLOY_FILE_NAME, model_directory / encoding.WEIGHTS_FILE_NAME
    net = Net(str(deploy), pb.TEST, weights=str(weights))
    outputs = ["score", "geometry"]
    to_onnx(net, path, outputs)
    exported = onnx.load(path)
    del exported.graph.value_info[:]
    for value in (*exported.graph.input, *exported.graph.output):
        for dimension, name in zip(value.type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
            dimension.dim_param = f"{value.name}_{name}"
    onnx.save(exported, path)

    pixels = np.random.default_rng(0).standard_normal(CHECK_SHAPE, np.float32)
    net.blobs["data"].reshape(*CHECK_SHAPE)
    expected = net.forward(data=pixels)
    for name, actual in zip(outputs, standalone.open_session(path).run(outputs, {"data": pixels}), strict=True):
        if actual.shape != expected[name].shape or not np.allclose(actual, expected[name], atol=MAX_DETECTOR_ERROR):
            raise InputError(f"the exported detector's {name} differs from the net's at the input shape {CHECK_SHAPE}")


def _build_settings(model: VerifierModel, detector_path: Path) -> dict[str, Any]:
    is_yunet = not detector_path.is_dir()
    preprocessing = model.net.preprocessing
    quality: dict[str, Any] = {"min_pair_quality": image_quality.MIN_PAIR_QUALITY}
    if model.quality_model:
        quality |= {"min_novelty": image_quality.MIN_NOVELTY, **vars(model.quality_model)}
    else:
        quality["min_sharpness"] = image_quality.get_min_sharpness(preprocessing)
    return {
        "default_far": model.far,
        "thresholds": sorted((point.far, point.threshold) for point in model.operating_points),
        "max_threshold": MAX_THRESHOLD,
        "detector": {
            "is_yunet": is_yunet,
            "min_score": yunet.DEFAULT_MIN_SCORE if is_yunet else network.read_min_score(detector_path),
            **_get_constants(detector, "coarse_side fine_side side_multiple tight_crop_fraction tight_crop_side"),
            **_get_constants(faces, "padding_color max_overlap"),
            **_get_constants(encoding, "pixel_mean pixel_scale stride length_unit max_vote_distance"),
            **_get_constants(encoding, "refinement_face_size"),
            **_get_constants(network, "candidate_min_score refinement_side max_refinement_shift"),
        },
        "subject": {
            "box_ratio": NPD_BOX_RATIO,
            "min_relative_score": detector.MIN_RELATIVE_SCORE,
            **_get_constants(
                face_selection, "min_competitor_prominence competitor_distance_tolerance min_subject_fraction"
            ),
            **_get_constants(face_selection, "max_central_distance max_central_face_offset min_other_face_fraction"),
        },
        "alignment": {
            "template": scale_template(preprocessing.stored_size, (preprocessing.margin - 1) / 2),
            "stored_size": preprocessing.stored_size,
            "input_size": model.net.input_size,
            "fill_color": MEAN_COLOR,
        },
        "quality": quality,
    }


def _get_constants(module: object, names: str) -> dict[str, Any]:
    """Return the upper-case constants of `module` under their lower-case `names`, which spaces separate."""
    return {name: getattr(module, name.upper()) for name in names.split()}
