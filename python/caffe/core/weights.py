"""Loading, saving and sharing a net's weights by layer name."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from caffe.blob import Blob, Memory
from caffe.core.graph import Graph
from caffe.core.node import Node
from caffe.core.parameters import copy_stored_blob, match_stored_blobs
from caffe.errors import CaffeError, add_error_location
from caffe.formats.binary import require_binary_size
from caffe.formats.caffemodel import StoredBlob, read_caffemodel, read_data_notes, write_binary_model, write_hdf5_model
from caffe.formats.fingerprints import merge_fingerprints, read_data_fingerprints
from caffe.system.atomic_write import StrPath
from caffe.system.log import logger
from caffe.system.runtime import CPU


@dataclass(frozen=True)
class LoadReport:
    """The result of `load_weights`: the names of the loaded, missing and unused layers that have parameters."""

    loaded: list[str]
    missing: list[str]  # in the net but not in the file; their weights are unchanged
    unused: list[str]  # in the file but not in the net


def _index_nodes_by_name(graph: Graph) -> dict[str, Node]:
    return {node.name: node for node in reversed(graph.nodes)}  # for a duplicate name, Caffe uses the first


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def load_weights(graph: Graph, path: StrPath, layer_names: Container[str] | None = None) -> LoadReport:
    """Load the weights of `graph` from the caffemodel `path` by layer name, and return a LoadReport.

    `layer_names` restricts loading to those layers. If CaffeError is raised, `graph` is unchanged.
    """
    nodes = _index_nodes_by_name(graph)
    nodes = {name: node for name, node in nodes.items() if layer_names is None or name in layer_names}
    owned_blobs = {learnable.blob for learnable in graph.parameters.learnables}
    stored_layers = read_caffemodel(path, nodes)
    pairs, loaded = [], []
    for name, stored_blobs in stored_layers.items():
        if stored_blobs is not None:
            with add_error_location(f'{path}, layer "{name}"'):
                blobs = nodes[name].layer.blobs
                pairs += match_stored_blobs(nodes[name].layer, stored_blobs)
                if any(blob in owned_blobs and index not in stored_blobs for index, blob in enumerate(blobs)):
                    raise CaffeError(f"the stored layer has {len(stored_blobs)} parameters; expected {len(blobs)}")
            loaded.append(name)
    loaded_memories = {blob.values for blob, _ in pairs}
    unloaded = [node for node in graph.nodes if any(blob.values not in loaded_memories for blob in node.layer.blobs)]
    missing = [node.name for node in unloaded if node.name in nodes]
    report = LoadReport(loaded, missing, [name for name in stored_layers if name not in nodes])
    if missing and not loaded:
        raise CaffeError(
            f"{path} fits no layer of the net. Weights are matched by layer name: the file has "
            f"{_format_names(report.unused) or 'none'}, and the net has {_format_names(missing)}"
        )
    if loaded:
        # A deploy net whose weights are all replaced no longer depends on its earlier training data.
        is_replaced = graph.inputs and layer_names is None and not missing
        retained_fingerprints = () if is_replaced else graph.data_fingerprints
        graph.data_fingerprints = merge_fingerprints(retained_fingerprints, read_data_fingerprints(path))
    for blob, stored_blob in pairs:
        copy_stored_blob(blob, stored_blob)
    if graph.inputs:  # only a deploy net inherits the notes; a net with data layers has its own
        graph.data_notes = read_data_notes(path)
    logger.info(f"Loaded {len(loaded)} layers from {path}")
    for name in report.unused:
        logger.info(f"Ignoring source layer {name}")
    if missing:
        logger.warning(f"{path} has no weights for {_format_names(missing)}")
    return report


def share_weights(graph: Graph, source: Graph) -> None:
    """Make the layers of `graph` share parameter storage with the layers of the same name in `source`."""
    nodes = _index_nodes_by_name(graph)
    replacements: dict[Memory, Memory] = {}
    for source_node in source.nodes:
        if node := nodes.get(source_node.name):
            blobs, source_blobs = node.layer.blobs, source_node.layer.blobs
            if [blob.shape for blob in blobs] != [blob.shape for blob in source_blobs]:
                raise CaffeError(f"{node.location}: cannot share the parameters {source_blobs}; expected {blobs}")
            replacements |= {blob.values: shared.values for blob, shared in zip(blobs, source_blobs, strict=True)}
    for node in graph.nodes:
        for blob in node.layer.blobs:
            blob.values = replacements.get(blob.values, blob.values)
    graph.data_fingerprints = merge_fingerprints(graph.data_fingerprints, source.data_fingerprints)


def to_array(tensor: Tensor) -> np.ndarray:
    return tensor.to(CPU).float().contiguous().numpy()


def require_binary_model_size(graph: Graph, with_diff: bool, remedy: str) -> None:
    float_count = sum(blob.count for node in graph.nodes for blob in node.layer.blobs)  # shared parameters are repeated
    require_binary_size(2 * float_count if with_diff else float_count, "the caffemodel", remedy)


def require_distinct_names(graph: Graph) -> None:
    """Raise CaffeError if a layer of `graph` has parameters and the name of an earlier layer.

    Weights are stored by layer name, so the later layer's weights could not be loaded.
    """
    first_nodes = _index_nodes_by_name(graph)
    for node in graph.nodes:
        if node.layer.blobs and first_nodes[node.name] is not node:
            raise CaffeError(f"{node.location}: an earlier layer has this name; saving weights requires unique names")


def write_weights(graph: Graph, path: Path, hdf5: bool, with_diff: bool = False) -> None:
    """Write the parameters of `graph` to `path` as a binary or `hdf5` caffemodel, one layer at a time.

    `with_diff` also writes the diffs of the parameters.
    """
    owned_blobs = {learnable.blob for learnable in graph.parameters.learnables}

    def convert_blob(blob: Blob) -> StoredBlob:
        diff = to_array(blob.read_diff()) if with_diff else None
        return StoredBlob(to_array(blob.read()), diff, is_shared=blob not in owned_blobs)

    layers = ((node.layer.spec, list(map(convert_blob, node.layer.blobs))) for node in graph.nodes)
    if hdf5:
        require_distinct_names(graph)
        write_hdf5_model(path, layers, graph.data_notes, graph.data_fingerprints)
    else:
        require_binary_model_size(graph, with_diff, "use save_hdf5")
        write_binary_model(path, graph.name, layers, graph.data_notes, graph.data_fingerprints)
