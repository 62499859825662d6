"""Net diagrams, rendered by Graphviz."""

import copy
import shutil
import subprocess
from pathlib import Path

import pydot

from caffe.errors import CaffeError
from caffe.formats.upgrade import upgrade_net
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath, atomic_path

_COLORS = {"Convolution": "#FF5050", "Deconvolution": "#FF5050", "InnerProduct": "#CC33FF", "Pooling": "#FF9900"}
_OTHER_COLOR, _IN_PLACE_COLOR, _BLOB_COLOR = "#6495ED", "#90EE90", "#E0E0E0"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\0": ""})


def get_pydot_graph(
    caffe_net: pb.NetParameter, rankdir: str, label_edges: bool = True, phase: int | None = None
) -> pydot.Dot:
    """Return a pydot graph of the layers and blobs of `caffe_net` in `phase` (by default, all phases).

    `rankdir` is the layout direction: LR, RL, TB or BT. `label_edges` adds batch sizes and output counts.
    """
    graph = pydot.Dot(_quote_text(caffe_net.name or "Net"), graph_type="digraph", rankdir=_quote_text(rankdir))
    layers = [layer for layer in upgrade_net(copy.deepcopy(caffe_net)).layer if _is_in_phase(layer, phase)]
    # Names appear only in labels: as node IDs they could collide, or be parsed as ports or keywords.
    names = dict.fromkeys(name for layer in layers for name in (*layer.bottom, *layer.top))
    blob_ids = {name: f"blob{index}" for index, name in enumerate(names)}
    for name, blob_id in blob_ids.items():
        graph.add_node(_create_node(blob_id, name, "octagon", _BLOB_COLOR))
    for index, layer in enumerate(layers):
        layer_id = f"layer{index}"
        is_in_place = len(layer.top) == 1 and layer.top == layer.bottom
        color = _IN_PLACE_COLOR if is_in_place else _COLORS.get(layer.type, _OTHER_COLOR)
        text = (" " if rankdir in ("TB", "BT") else "\n").join(_describe_layer(layer))
        graph.add_node(_create_node(layer_id, text, "box", color))
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blob_ids[name], layer_id))
        edge_label = _quote_text(_format_edge_label(layer) if label_edges else "")
        for name in layer.top:
            graph.add_edge(pydot.Edge(layer_id, blob_ids[name], label=edge_label))
    return graph


def draw_net(caffe_net: pb.NetParameter, rankdir: str, ext: str = "png", phase: int | None = None) -> bytes:
    """Return the diagram of `caffe_net` in the Graphviz format `ext`.

    The format `raw` is DOT source, and does not require Graphviz. `rankdir` and `phase` are passed to
    `get_pydot_graph`.
    """
    source = get_pydot_graph(caffe_net, rankdir, phase=phase).to_string().encode()
    if ext == "raw":
        return source
    if not shutil.which("dot"):
        raise CaffeError(f"format {ext!r} requires Graphviz's `dot` on the PATH; install graphviz with apt or brew")
    process = subprocess.run(["dot", f"-T{ext}"], input=source, capture_output=True)
    if process.returncode:
        details = process.stderr.decode(errors="replace").strip()[:500]
        raise CaffeError(f"Graphviz's `dot -T{ext}` exited with status {process.returncode}: {details}")
    return process.stdout


def draw_net_to_file(
    caffe_net: pb.NetParameter, filename: StrPath, rankdir: str = "LR", phase: int | None = None
) -> None:
    """Write a diagram of a net.

    Parameters
    ----------
    caffe_net : NetParameter
    filename : str or Path
        The output path. Its suffix selects the format.
    rankdir : {"LR", "RL", "TB", "BT"}
        The layout direction.
    phase : int, optional
        `caffe.TRAIN` or `caffe.TEST`. By default all layers are drawn.

    Raises
    ------
    CaffeError
        If `filename` has no suffix, or Graphviz is missing or fails.
    """
    if not (suffix := Path(filename).suffix):
        raise CaffeError(f"{filename} needs a suffix that names the format, such as .png, .svg or .pdf")
    content = draw_net(caffe_net, rankdir, suffix[1:].lower(), phase)
    with atomic_path(filename) as temporary_path:
        temporary_path.write_bytes(content)


def _is_in_phase(layer: pb.LayerParameter, phase: int | None) -> bool:
    """Return whether `layer` is included in `phase` at some level and stage."""
    if phase is None:
        return True
    if layer.include:
        return any(rule.phase == phase or not rule.HasField("phase") for rule in layer.include)
    phase_rules = [rule for rule in layer.exclude if rule.HasField("phase") and len(rule.ListFields()) == 1]
    return all(rule.phase != phase for rule in phase_rules)


def _quote_text(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def _create_node(identifier: str, text: str, shape: str, color: str) -> pydot.Node:
    return pydot.Node(identifier, label=_quote_text(text), shape=shape, style="filled", fillcolor=color)


def _describe_layer(layer: pb.LayerParameter) -> list[str]:
    if layer.type in ("Convolution", "Deconvolution"):
        return [layer.name, f"({layer.type})", *_describe_window(layer.convolution_param)]
    if layer.type == "Pooling":
        settings = layer.pooling_param
        pooling_type = f"({settings.PoolMethod.Name(settings.pool)} Pooling)"
        return [layer.name, pooling_type, *(["global"] if settings.global_pooling else _describe_window(settings))]
    return [layer.name, f"({layer.type})"]


def _describe_window(settings: pb.ConvolutionParameter | pb.PoolingParameter) -> list[str]:
    lines = []
    for field, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        axis_values = [getattr(settings, f"{field.removesuffix('_size')}_{axis}") for axis in "hw"]
        value = axis_values if any(axis_values) else getattr(settings, field) or default
        sizes = [value] if isinstance(value, int) else value
        lines.append(f"{field.replace('_', ' ')}: {'x'.join(map(str, sizes))}")
    return lines


def _format_edge_label(layer: pb.LayerParameter) -> str:
    if layer.type == "Data":
        return f"Batch {layer.data_param.batch_size}"
    return str(layer.convolution_param.num_output or layer.inner_product_param.num_output or "")
