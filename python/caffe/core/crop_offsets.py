"""The offsets of an AutoCrop layer, computed from the windows of the layers before it."""

from collections.abc import Iterator, Sequence

import numpy as np

from caffe.core.node import Node
from caffe.errors import CaffeError
from caffe.layer_types.activation import Pointwise
from caffe.layer_types.base import Layer, require
from caffe.layer_types.convolution import Convolution, Deconvolution
from caffe.layer_types.pooling import Pooling
from caffe.layer_types.shape import Crop

_REMEDY = "Set the offsets with crop_param { offset: ... }"
_COORDINATE_PRESERVING_TYPES = {  # in addition to the Pointwise layers
    "BN", "BatchNorm", "Bias", "Concat", "Dropout", "Eltwise", "Insanity", "LRN", "MVN", "PReLU", "ReLU", "Scale",
    "Slice", "Softmax", "Split",
}  # fmt: skip


def compute_crop_offsets(nodes: Sequence[Node], source: str, reference: str) -> list[int]:
    """Return the row and the column of the blob `source` that are aligned with the origin of the blob `reference`.

    `nodes` are the layers that precede the crop. As in the forks, only each layer's first bottom is followed. Raises
    CaffeError if the blobs cannot be aligned.
    """
    source_path, reference_path = (list(_iterate_producers(nodes, name)) for name in (source, reference))
    roots = [path[-1][0] for path in (source_path, reference_path)]
    require(roots[0] == roots[1], f"the bottoms derive from the blobs {roots}; expected a common input. {_REMEDY}")
    common_indices = {index for _, index in source_path} & {index for _, index in reference_path}
    (source_stride, source_origin), (reference_stride, reference_origin) = (
        _compute_grid([nodes[index].layer for _, index in reversed(path) if index not in common_indices])
        for path in (source_path, reference_path)
    )
    strides = f"{source_stride.tolist()} and {reference_stride.tolist()}"
    require(
        np.allclose(source_stride, reference_stride), f"the bottoms have the strides {strides}; expected equal ones"
    )
    offsets = (reference_origin - source_origin) / source_stride
    is_valid = np.allclose(offsets, offsets.round()) and offsets.round().min() >= 0
    require(is_valid, f"the crop offsets are {offsets.tolist()}; expected non-negative integers. {_REMEDY}")
    return offsets.round().astype(int).tolist()


def _iterate_producers(nodes: Sequence[Node], blob_name: str) -> Iterator[tuple[str, int]]:
    """Yield `blob_name` and its ancestors along the first bottoms, each with the index of its producer in `nodes`."""
    for index, node in reversed(list(enumerate(nodes))):
        if blob_name in node.tops:
            yield blob_name, index
            if not node.bottoms:
                return
            blob_name = node.bottoms[0]


def _compute_grid(layers: Sequence[Layer]) -> tuple[np.ndarray, np.ndarray]:
    """Return the stride and the first pixel's center after the chain `layers`, in pixels of the chain's input."""
    stride, origin = np.ones(2), np.zeros(2)
    for layer in layers:
        if isinstance(layer, Convolution | Pooling) and len(layer.stride) == 2:
            spans = layer.kernel if isinstance(layer, Pooling) else layer.spans
            window_center = (np.array(spans) - 1) / 2 - layer.pad
            if isinstance(layer, Deconvolution):
                stride = stride / layer.stride
                origin = origin - stride * window_center
            else:
                origin = origin + stride * window_center
                stride = stride * layer.stride
        elif isinstance(layer, Crop):
            origin = origin + stride * [layer.offsets.get(axis, 0) for axis in (2, 3)]
        elif not isinstance(layer, Pointwise) and layer.type not in _COORDINATE_PRESERVING_TYPES:
            raise CaffeError(f'the {layer.type} layer "{layer.spec.name}" has no coordinate map. {_REMEDY}')
    return stride, origin
