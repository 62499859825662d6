"""The `caffe export` command."""

import argparse
from functools import partial
from pathlib import Path

from google.protobuf.message import DecodeError

from caffe.core.graph import Graph
from caffe.core.plan import find_required_nodes
from caffe.core.weights import load_weights
from caffe.errors import CaffeError
from caffe.export.onnx_file import require_onnx_libraries, to_onnx
from caffe.export.torch_net import resolve_output_names
from caffe.net import Net
from caffe.proto import caffe_pb2 as pb
from caffe.system.log import logger
from caffe.system.output_guard import check_output


def _is_previous_export(graph: Graph, path: Path) -> bool:
    """Return whether `path` is an ONNX model whose inputs and outputs are blobs of `graph`, with no added metadata."""
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return False
    names = {value.name for value in (*model.graph.input, *model.graph.output)}
    blob_names = {name for node in graph.nodes for name in node.tops}
    return bool(names) and names <= blob_names and not model.metadata_props


def run(args: argparse.Namespace) -> None:
    """Convert `args.model` and `args.weights` to the ONNX file `args.output`."""
    require_onnx_libraries()
    output = Path(args.output)
    if output.is_dir():
        raise CaffeError(f"-output {output} is a directory; expected a file path, such as net.onnx")
    graph = Graph.from_file(args.model, pb.TEST, args.level or 0, args.stage)
    check_output(output, partial(_is_previous_export, graph))
    blobs = resolve_output_names(graph, args.blobs)
    layer_names = {node.name for node in find_required_nodes(graph, blobs)}
    if missing_names := load_weights(graph, args.weights, layer_names).missing:
        raise CaffeError(f"{args.weights} has no weights for these layers of {args.model}: {', '.join(missing_names)}")
    to_onnx(Net(graph), output, blobs)
    logger.info(f"Wrote {output}, checked in ONNX Runtime. Outputs: {', '.join(blobs)}")
