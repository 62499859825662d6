"""Exporting a verifier as one net of stock Caffe layers, from a face's pixels to its embedding, and as ONNX."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from caffe.core.graph import Graph
from caffe.core.weights import load_weights
from caffe.errors import CaffeError
from caffe.export.onnx_file import require_onnx_libraries, to_onnx
from caffe.formats.upgrade import read_net
from caffe.net import Net
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import atomic_files
from caffe.system.log import suppress_info_logs
from caffe.system.output_guard import check_output
from faceverify.errors import InputError
from faceverify.models.builder import NetBuilder, build_input_layer, format_prototxt
from faceverify.models.model_spec import EXPORT_DIRECTIVE, EXPORT_NAME, EXPORT_OUTPUT
from faceverify.storage.provenance import hash_source_path
from faceverify.verifier.model_directory import VerifierModel
from faceverify.verifier.pipeline_export import PIPELINE_FILES, has_exportable_pipeline, write_pipeline
from faceverify.verifier.verifier import Verifier

EXPORT_INPUT = "face"
PROTOTXT_FILE, CAFFEMODEL_FILE, ONNX_FILE = "verifier.prototxt", "verifier.caffemodel", "verifier.onnx"
FILE_FORMATS = {PROTOTXT_FILE: "caffe", CAFFEMODEL_FILE: "caffe", ONNX_FILE: "onnx"}
SOURCE_PREFIX = "faceverify export of "  # in every file, before hashes of the model directory's path and content
LEGACY_MARKERS = (b"verifier/unit", b"unconfirmed_thresholds")  # in the files of releases that wrote no SOURCE_PREFIX
MAX_EMBEDDING_ERROR = 1e-3  # Euclidean distance to the verifier's embedding, which bounds the error of a score


def export_verifier(verifier: Verifier, output_directory: Path, formats: Sequence[str]) -> list[Path]:
    """Export a verifier, after checking that the exported net computes the same embeddings.

    Parameters
    ----------
    verifier
        The verifier to export.
    output_directory
        Receives the files. Only an earlier export of the same model directory is replaced.
    formats
        "caffe", "onnx" or both. For a verifier that aligns faces with a landmark detector, "onnx" includes the
        detector, all settings and a program that makes the verifier's decisions.

    Returns
    -------
    list of Path
        The files that were written.

    Raises
    ------
    InputError
        If the ONNX libraries are missing, `output_directory` is a file, or the embeddings differ.
    """
    if "onnx" in formats:
        try:
            require_onnx_libraries()
        except CaffeError as error:
            raise InputError(f"{error}; or pass --format caffe") from None
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file; --out must be a directory")
    model = verifier.model
    source_note = f"{SOURCE_PREFIX}{hash_source_path(model.directory)}"
    origin = f"{source_note} {model.manifest_sha256[:16]}"
    requested_names = [name for name, file_format in FILE_FORMATS.items() if file_format in formats]
    has_pipeline = "onnx" in formats and has_exportable_pipeline(model)
    if has_pipeline:
        requested_names += PIPELINE_FILES
    stale_names = []  # atomic_files deletes these, as they are not written again
    for name in (*FILE_FORMATS, *PIPELINE_FILES):
        path = output_directory / name
        if (
            name in PIPELINE_FILES
            and not has_pipeline
            and not (path.is_file() and _is_earlier_export(path, source_note))
        ):
            continue  # the user's own file
        check_output(path, partial(_is_earlier_export, source_note=source_note))
        if name not in requested_names and path.is_file() and origin.encode() not in path.read_bytes():
            stale_names.append(name)
    metadata = _build_metadata(model) | {"origin": origin}
    with suppress_info_logs(), atomic_files(output_directory, requested_names + stale_names) as directory:
        net = _create_net(model, metadata, directory / PROTOTXT_FILE)
        _check_embeddings(net, verifier)
        if "caffe" in formats:
            net.save(directory / CAFFEMODEL_FILE)
        else:
            (directory / PROTOTXT_FILE).unlink()
        if "onnx" in formats:
            to_onnx(net, directory / ONNX_FILE, [EXPORT_OUTPUT])
            _add_onnx_metadata(directory / ONNX_FILE, metadata)
        if has_pipeline:
            write_pipeline(model, directory, origin)
    return [output_directory / name for name in requested_names]


def _is_earlier_export(path: Path, source_note: str) -> bool:
    content = path.read_bytes()
    if SOURCE_PREFIX.encode() in content:
        return source_note.encode() in content
    return any(marker in content for marker in LEGACY_MARKERS)


def _create_net(model: VerifierModel, metadata: dict[str, str], prototxt_path: Path) -> Net:
    """Write the exported net of `model` to `prototxt_path`, and return it with its weights loaded.

    `metadata` is written as comment lines.
    """
    definition, added_weights = _build_net_definition(model)
    comments = "".join(f"# {name}: {text}\n" for name, text in metadata.items())
    prototxt_path.write_text(format_prototxt(definition, comments), encoding="utf-8")
    graph = Graph.from_file(prototxt_path, pb.TEST)
    load_weights(graph, model.net.weights, {node.name for node in graph.nodes} - added_weights.keys())
    graph.data_notes = metadata["origin"].encode()
    graph.data_fingerprints = model.read_fingerprints()
    net = Net(graph)
    for name, arrays in added_weights.items():
        for blob, array in zip(net.params[name], arrays, strict=True):
            blob.data[...] = array
    return net


def _build_net_definition(model: VerifierModel) -> tuple[pb.NetParameter, dict[str, list[np.ndarray]]]:
    """Return the net of `model` with normalisation, mirroring and readout layers added, and those layers' weights."""
    input_layer, *backbone = read_net(model.net.deploy).layer
    size = model.net.input_size
    preprocessing = model.net.preprocessing
    net = pb.NetParameter(name=EXPORT_NAME, layer=[build_input_layer(size, EXPORT_INPUT)])
    weights = {}
    prefix = "verifier/"
    while any(layer.name.startswith(prefix) for layer in backbone):  # the net may itself be an export
        prefix += "verifier/"

    def add_layer(name: str, layer_type: str, bottoms: list[str], top: str | None = None, **fields: object) -> str:
        return NetBuilder(net, is_training=False).add_layer(f"{prefix}{name}", layer_type, bottoms, top, **fields)

    def add_reshape(name: str, bottom: str, dims: list[int], top: str | None = None) -> str:
        return add_layer(name, "Reshape", [bottom], top, reshape_param={"shape": {"dim": dims}})

    pixels = add_layer("pixels", "Scale", [EXPORT_INPUT], scale_param={"bias_term": True})
    weights[pixels] = [np.full(3, preprocessing.scale), -preprocessing.scale * np.array(preprocessing.mean)]
    # Caffe has no mirroring layer, so multiply every image row by the reversed identity matrix.
    reversal = pb.InnerProductParameter(num_output=size, axis=3, bias_term=False)
    mirrored = add_layer("mirror", "InnerProduct", [pixels], inner_product_param=reversal)
    weights[mirrored] = [np.eye(size)[::-1]]
    both_views = add_layer("both", "Concat", [pixels, mirrored])
    add_reshape("views", both_views, [-1, 3, size, size], f"net/{input_layer.top[0]}")
    for layer in backbone:
        layer.bottom[:] = [f"net/{name}" for name in layer.bottom]
        layer.top[:] = [f"net/{name}" for name in layer.top]
    net.layer.extend(backbone)

    coefficients: dict[str, float] = {}
    for blob, weight in model.readout.blob_weights.items():
        flattened = add_layer(f"{blob}/flat", "Flatten", [f"net/{blob}"])
        width = Graph(net).blobs[flattened].shape[1]
        views = [f"{prefix}{blob}/{view}" for view in ("straight", "mirrored")]
        paired = add_reshape(f"{blob}/paired", flattened, [-1, 2 * width])
        net.layer.add(name=f"{prefix}{blob}/views", type="Slice", bottom=[paired], top=views)
        coefficients |= dict.fromkeys(views, weight / 2)
    top = add_layer("fused", "Eltwise", list(coefficients), eltwise_param={"coeff": coefficients.values()})
    if projection := model.readout.projection:
        top = add_layer("projected", "InnerProduct", [top], inner_product_param={"num_output": len(projection.matrix)})
        weights[top] = [projection.matrix, -projection.matrix.astype(float) @ projection.mean]
    squared_norm = add_layer("squared_length", "Reduction", [top], reduction_param={"operation": "SUMSQ", "axis": 1})
    inverse_norm = add_layer("factor", "Power", [squared_norm], power_param={"power": -0.5, "shift": 1e-30})
    add_layer("unit", "Scale", [top, inverse_norm], EXPORT_OUTPUT, scale_param={"axis": 0})
    return net, weights


def _build_metadata(model: VerifierModel) -> dict[str, str]:
    """Return the metadata of the exported files: the input format, output format and thresholds of `model`."""
    preprocessing = model.net.preprocessing.to_dict()
    del preprocessing["mean"], preprocessing["scale"]  # the net's layers apply them

    def format_thresholds(confirmed: bool) -> str:
        points = [point for point in model.operating_points if point.confirmed == confirmed]
        return json.dumps({str(point.far): point.threshold for point in points})

    return {
        "input": f'"{EXPORT_INPUT}" is (n, 3, size, size), BGR, from 0 to 255: centre crops, as described by "faces"',
        "output": f'"{EXPORT_OUTPUT}" has unit-length rows; the score is their dot product; thresholds suit good faces',
        EXPORT_DIRECTIVE: json.dumps(preprocessing),
        "thresholds": format_thresholds(confirmed=True),
        "unconfirmed_thresholds": format_thresholds(confirmed=False),
    }


def _check_embeddings(net: Net, verifier: Verifier) -> None:
    faces = np.random.default_rng(0).integers(256, size=net.blobs[EXPORT_INPUT].data.shape, dtype=np.uint8)
    net.blobs[EXPORT_INPUT].data[...] = faces
    distance = np.linalg.norm(net.forward()[EXPORT_OUTPUT] - verifier.embed_faces(list(faces.transpose(0, 2, 3, 1))))
    if not distance <= MAX_EMBEDDING_ERROR:  # also true for NaN
        cause = f"the exported net's embedding differs from the verifier's by {distance:g}"
        raise InputError(f"{cause}; expected at most {MAX_EMBEDDING_ERROR:g}. No file was written")


def _add_onnx_metadata(path: Path, metadata: dict[str, str]) -> None:
    import onnx

    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
