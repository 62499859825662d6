"""Cache-aware execution: operations with large activations run on small chunks of the batch, the rest on large ones."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from caffe.blob import Shape
from caffe.core.plan import is_nonleaky_relu
from caffe.inference.ops import SHAPE_CACHE_SIZE, Op, OpGraph, Values, is_convolution, is_inner_product, is_max_pool
from caffe.layer_types.activation import PReLU, ReLU
from caffe.layer_types.normalization import Softmax
from caffe.system.float32 import use_ieee_float32
from caffe.system.memory_format import allocate_batch

CACHE_BYTES_PER_THREAD = 1 << 22  # for an operation's bottoms and tops
CHUNK_RATIO = 4  # ratio of chunk sizes between stages; every stage boundary costs a copy
MACS_PER_CALL = 1 << 20  # multiply-accumulates that take one core as long as the overhead of a PyTorch operation
MACS_PER_ELEMENT = 16  # the equivalent cost of copying or pooling a value


@dataclass(frozen=True)
class _Stage:
    ops: list[tuple[Op, list[int]]]  # with the IDs of the values that can be freed afterwards
    input_ids: list[int]
    output_ids: list[int]
    chunk_size: int | None  # None for the entire batch


class Program:
    """An executable `graph` that accepts any input shapes compatible with its weights."""

    def __init__(self, graph: OpGraph, device: torch.device, dtype: torch.dtype) -> None:
        self._graph, self._device, self._dtype = graph, device, dtype
        cache_bytes = CACHE_BYTES_PER_THREAD * torch.get_num_threads()
        capacity = cache_bytes // dtype.itemsize if device.type == "cpu" else None
        self._get_stages = functools.lru_cache(SHAPE_CACHE_SIZE)(functools.partial(_plan_stages, graph, capacity))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the graph on `inputs`, and return its outputs; both are in the graph's order.

        `inputs` are not modified, but an output may alias an input.
        """
        values = dict(zip(self._graph.inputs.values(), inputs, strict=True))
        with use_ieee_float32(self._device):
            for stage in self._get_stages(*[tensor.shape for tensor in inputs]):
                if stage.chunk_size is None:
                    self._run_stage(stage, values)
                else:
                    self._run_in_chunks(stage, stage.chunk_size, values)
        return [values[value_id] for value_id in self._graph.outputs.values()]

    def _run_stage(self, stage: _Stage, values: Values) -> None:
        for op, last_uses in stage.ops:
            op.run(values, self._dtype)
            for value_id in last_uses:
                del values[value_id]

    def _run_in_chunks(self, stage: _Stage, chunk_size: int, values: Values) -> None:
        batch_size = len(values[stage.input_ids[0]])
        for start in range(0, batch_size, chunk_size):
            chunk = {value_id: values[value_id][start : start + chunk_size] for value_id in stage.input_ids}
            self._run_stage(stage, chunk)
            for value_id in stage.output_ids:
                if not start:
                    values[value_id] = allocate_batch((batch_size, *chunk[value_id].shape[1:]), chunk[value_id])
                values[value_id][start : start + chunk_size] = chunk[value_id]
        for _, last_uses in stage.ops:
            for value_id in last_uses:
                values.pop(value_id, None)


def is_small_graph(graph: OpGraph, input_shapes: Sequence[Shape]) -> bool:
    """Return whether `SmallProgram` supports `graph`, and is faster than `Program` for `input_shapes`."""
    cost = sum(map(math.prod, input_shapes)) * MACS_PER_ELEMENT
    max_cost = len(graph.ops) * MACS_PER_CALL
    if cost >= max_cost or not all(map(_is_interpretable, graph.ops)):
        return False
    shapes = _infer_value_shapes(graph, input_shapes)
    if not all(map(math.prod, shapes.values())):
        return False
    for op in graph.ops:
        batch_size, channel_count, *sizes = shapes[op.outputs[0]]
        layer = op.node.layer
        tap_count = layer.blobs[0].count // channel_count if layer.blobs else 0
        # The interpreter computes tiles of 4 positions and 16 channels.
        element_count = math.ceil(batch_size * math.prod(sizes) / 4) * 4 * math.ceil(channel_count / 16) * 16
        cost += element_count * (tap_count + MACS_PER_ELEMENT)
    return cost < max_cost


def _is_interpretable(op: Op) -> bool:
    layer = op.node.layer
    if is_max_pool(layer):
        return op.activation is None or is_nonleaky_relu(op.activation)
    if (is_convolution(layer) and layer.settings.group == 1) or is_inner_product(layer):
        return not op.residual_sum and (op.activation is None or type(op.activation.layer) in (ReLU, PReLU))
    return type(layer) is Softmax and layer.spec.softmax_param.axis == 1


def _infer_value_shapes(graph: OpGraph, input_shapes: Sequence[Shape]) -> dict[int, Shape]:
    shapes = dict(zip(graph.inputs.values(), map(tuple, input_shapes), strict=True))
    for op in graph.ops:
        shapes.update(zip(op.outputs, op.infer_shapes([shapes[value_id] for value_id in op.inputs]), strict=True))
    return shapes


def _plan_stages(graph: OpGraph, capacity: int | None, *input_shapes: Shape) -> list[_Stage]:
    """Validate `input_shapes`, and return the operations of `graph` grouped into stages of equal chunk size.

    `capacity` is the cache size in elements, or None to disable chunking.
    """
    shapes = _infer_value_shapes(graph, input_shapes)
    last_consumers: dict[int, Op | None] = {value_id: op for op in graph.ops for value_id in op.inputs}
    last_consumers.update(dict.fromkeys(graph.outputs.values()))

    stages = []
    chunking = dict(_assign_chunk_sizes(graph.ops, shapes, capacity))
    for chunk, group in itertools.groupby(graph.ops, chunking.get):
        ops = [(op, [value_id for value_id in set(op.inputs) if last_consumers[value_id] is op]) for op in group]
        produced_ids = {value_id for op, _ in ops for value_id in op.outputs}
        freed_ids = {value_id for _, last_uses in ops for value_id in last_uses}
        output_ids = produced_ids.intersection(last_consumers) - freed_ids
        input_ids = {value_id for op, _ in ops for value_id in op.inputs} - produced_ids
        stages.append(_Stage(ops, sorted(input_ids), sorted(output_ids), chunk[0] if chunk else None))
    return stages


def _assign_chunk_sizes(ops: list[Op], shapes: dict[int, Shape], capacity: int | None) -> Iterable[tuple[Op, Shape]]:
    """Yield (op, (chunk size, batch size)) for each of `ops` that runs in chunks, in reverse order.

    `shapes` maps value IDs to shapes, and `capacity` is the cache size in elements. An operation's chunk size is at
    most that of any later operation.
    """
    max_chunk_size = math.inf
    for op in reversed(ops):
        blob_shapes = [shapes[value_id] for value_id in op.inputs + op.outputs]
        is_batched = all(len(shape) > 1 and math.prod(shape) for shape in blob_shapes)
        if capacity and op.is_sample_independent and is_batched:
            # The weights are read once per chunk, so a chunk should not be smaller than they are.
            element_limit = max(capacity, 2 * sum(blob.count for blob in op.node.layer.blobs))
            sample_capacity = max(1, element_limit // sum(math.prod(shape[1:]) for shape in blob_shapes))
            max_chunk_size = min(max_chunk_size, CHUNK_RATIO ** int(math.log(sample_capacity + 0.5, CHUNK_RATIO)))
            batch_size = blob_shapes[0][0]
            if max_chunk_size < batch_size:
                yield op, (int(max_chunk_size), batch_size)
