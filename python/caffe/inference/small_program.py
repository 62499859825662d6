"""Translation of a small net into steps for `cpu_kernels.interpreter`. Importing this module loads numba.

A PyTorch operator has an overhead of about 10 microseconds, in which the interpreter runs a net such as MTCNN's P-Net.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from caffe.blob import Shape
from caffe.cpu_kernels import LANE_COUNT
from caffe.cpu_kernels.interpreter import GROUP_SIZE, Opcode, Step, run_steps
from caffe.inference.kernels import specialize_layer
from caffe.inference.ops import (
    SHAPE_CACHE_SIZE,
    Op,
    OpGraph,
    fold_weights,
    is_convolution,
    is_inner_product,
    is_max_pool,
)
from caffe.layer_types.activation import ReLU
from caffe.layer_types.convolution import Convolution
from caffe.layer_types.pooling import Pooling


@dataclass(frozen=True)
class _Executable:
    """The arguments of `run_steps` for one set of input shapes, and the regions of the arena that hold flat blobs."""

    steps: np.ndarray
    indices: np.ndarray
    arena_size: int
    inputs: list[slice]
    outputs: list[slice]


class SmallProgram:
    """An executable `graph` for NumPy arrays, whose shapes `program.is_small_graph` must accept."""

    def __init__(self, graph: OpGraph) -> None:
        weights = {op: _pack_weights(op) for op in graph.ops if op.node.layer.blobs}
        self._weights = np.concatenate([np.empty(0, np.float32), *weights.values()])
        starts = dict(zip(weights, np.cumsum([0, *map(len, weights.values())]).tolist(), strict=False))
        self._get_executable = functools.lru_cache(SHAPE_CACHE_SIZE)(functools.partial(_assemble_steps, graph, starts))

    def __call__(
        self, inputs: Sequence[np.ndarray], input_shapes: tuple[Shape, ...]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Run the graph on the flat `inputs`, and return copies of them and the outputs, all flat and unaliased."""
        executable = self._get_executable(input_shapes)
        arena = np.empty(executable.arena_size, np.float32)
        input_copies = [arena[region] for region in executable.inputs]
        for input_copy, values in zip(input_copies, inputs, strict=True):
            input_copy[:] = values
        run_steps(executable.steps, executable.indices, self._weights, arena)
        return input_copies, [arena[region] for region in executable.outputs]


def _pack_weights(op: Op) -> np.ndarray:
    """Return the negative slopes, biases and weights of the convolution or inner product `op`; see `Step`."""
    weights, biases = fold_weights(op)
    slopes: float | np.ndarray = 1.0
    if op.activation:
        layer = op.activation.layer
        slopes = layer.negative_slope if isinstance(layer, ReLU) else layer.blobs[0].read().numpy()
    rows = np.zeros((_round_up(len(weights), LANE_COUNT), 2 + weights[0].numel()), np.float32)
    rows[: len(weights)] = np.column_stack([np.broadcast_to(slopes, len(weights)), biases, weights.flatten(1)])
    return rows.reshape(-1, LANE_COUNT, rows.shape[1]).transpose(0, 2, 1).ravel()


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _assemble_steps(graph: OpGraph, weight_starts: dict[Op, int], input_shapes: tuple[Shape, ...]) -> _Executable:
    assembler = _Assembler(input_shapes)
    blobs = {
        value_id: np.arange(region.start, region.stop).reshape(shape)
        for value_id, region, shape in zip(graph.inputs.values(), assembler.inputs, input_shapes, strict=True)
    }
    for op in graph.ops:
        blobs[op.outputs[0]] = assembler.add_op(op, blobs[op.inputs[0]], weight_starts.get(op, 0))
    outputs = [assembler.add_gather(blobs[value_id]) for value_id in graph.outputs.values()]
    steps, indices = np.array(assembler.steps, np.int64), np.concatenate(assembler.indices, dtype=np.int64)
    return _Executable(steps, indices, assembler.arena_size, assembler.inputs, outputs)


class _Assembler:
    """Collects steps. A blob is represented by an array of its shape, which holds each element's arena position."""

    def __init__(self, input_shapes: Sequence[Shape]) -> None:
        self.steps: list[Step] = []
        self.indices: list[np.ndarray] = []
        self.arena_size = 0
        self.inputs = [self.allocate_region(math.prod(shape)) for shape in input_shapes]

    def allocate_region(self, size: int) -> slice:
        start = self.arena_size
        self.arena_size += _round_up(size, LANE_COUNT)
        return slice(start, start + size)

    def add_gather(self, positions: np.ndarray) -> slice:
        """Add a step that copies the values at `positions` to a new region, and return the region."""
        region = self.allocate_region(positions.size)
        self.steps.append(Step(Opcode.GATHER, region.start, self._add_indices(positions), positions.size))
        return region

    def add_op(self, op: Op, bottom: np.ndarray, weight_start: int) -> np.ndarray:
        """Add the steps that compute `op` on `bottom`, and return its top."""
        layer, top_shape = specialize_layer(op.node, bottom.shape)
        if is_convolution(layer):
            opcode = Opcode.CONVOLUTION
            if np.any(padding := _compute_padding(layer, layer.spans, bottom.shape, top_shape)):
                bottom = self._copy_blob(np.pad(bottom, padding, constant_values=-1))
            origins = _get_window_origins(bottom, layer.stride, top_shape)
            window = bottom[0, :, : layer.spans[0] : layer.dilation[0], : layer.spans[1] : layer.dilation[1]]
        elif is_max_pool(layer):
            opcode = Opcode.RECTIFIED_MAX_POOL if op.activation else Opcode.MAX_POOL
            padding = _compute_padding(layer, layer.kernel, bottom.shape, top_shape)
            if np.any(padding) or bottom.flat[0] < self.inputs[-1].stop:  # the channels of an input are not last
                bottom = self._copy_blob(np.pad(bottom, padding, "edge"))
            origins = _get_window_origins(bottom, layer.stride, top_shape)
            window = bottom[0, 0, : layer.kernel[0], : layer.kernel[1]]
        elif is_inner_product(layer):
            opcode = Opcode.CONVOLUTION
            origins = bottom.reshape(len(bottom), -1)[:, 0]
            window = bottom[0]
        else:
            opcode = Opcode.SOFTMAX
            origins = bottom[:, 0]
            window = bottom[0].reshape(bottom.shape[1], -1)[:, 0]
        origins = np.resize(origins, _round_up(origins.size, GROUP_SIZE))
        block_count = math.ceil(top_shape[1] / LANE_COUNT)
        start = self.allocate_region(len(origins) * block_count * LANE_COUNT).start
        index_start = self._add_indices(origins, window - window.flat[0])
        self.steps.append(Step(opcode, start, index_start, len(origins), window.size, block_count, weight_start))
        return _get_channels_last_positions(start, top_shape)

    def _copy_blob(self, blob: np.ndarray) -> np.ndarray:
        """Add a step that copies `blob` to the channels-last layout, and return the copy."""
        channel_padding = [(0, 0), (0, -blob.shape[1] % LANE_COUNT), (0, 0), (0, 0)]
        region = self.add_gather(np.moveaxis(np.pad(blob, channel_padding, constant_values=-1), 1, -1))
        return _get_channels_last_positions(region.start, blob.shape)

    def _add_indices(self, *arrays: np.ndarray) -> int:
        start = sum(map(len, self.indices))
        self.indices += [array.ravel() for array in arrays]
        return start


def _compute_padding(layer: Convolution | Pooling, spans: Sequence[int], shape: Shape, top_shape: Shape) -> np.ndarray:
    """Return the `np.pad` widths with which a bottom of `shape` contains every window of `layer`, of size `spans`."""
    extents = (np.array(top_shape[2:]) - 1) * layer.stride + spans
    return np.array([(0, 0), (0, 0), *zip(layer.pad, np.maximum(extents - layer.pad - shape[2:], 0), strict=True)])


def _get_window_origins(bottom: np.ndarray, stride: Shape, top_shape: Shape) -> np.ndarray:
    return bottom[:, 0, :: stride[0], :: stride[1]][:, : top_shape[2], : top_shape[3]]


def _get_channels_last_positions(start: int, shape: Shape) -> np.ndarray:
    stored_shape = shape[0], *shape[2:], _round_up(shape[1], LANE_COUNT)
    positions = np.arange(start, start + math.prod(stored_shape)).reshape(stored_shape)
    return np.moveaxis(positions[..., : shape[1]], -1, 1)
