"""Layer fusion: a convolution or inner product absorbs the affine layers, sum and activation that follow it.

BatchNorm, Scale and Bias layers are composed into a per-channel affine map, which is folded into the weights.
"""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.blob import Blob, BlobList, Shape
from caffe.core.node import Node
from caffe.core.plan import create_steps, is_nonleaky_relu, is_reorderable_max_pool, prune_steps
from caffe.layer_types.activation import Dropout, Pointwise, PReLU, ReLU, ReLU6
from caffe.layer_types.affine_batch_norm import BN
from caffe.layer_types.base import Layer, Shapes
from caffe.layer_types.convolution import Convolution, Deconvolution
from caffe.layer_types.face import Normalize
from caffe.layer_types.inputs import Input
from caffe.layer_types.linear import InnerProduct
from caffe.layer_types.normalization import LRN, MVN, Axpy, BatchNorm, Bias, Scale, Softmax
from caffe.layer_types.pooling import Pooling
from caffe.layer_types.python import Python
from caffe.layer_types.reduction import Eltwise
from caffe.layer_types.resampling import Interp, Upsample
from caffe.layer_types.shape import Concat, Flatten, Flip, Permute, ShuffleChannel, Slice, Split

Kernel = Callable[[Tensor], Tensor]  # returns a newly allocated tensor
Values = dict[int, Tensor]

SHAPE_CACHE_SIZE = 64  # an image pyramid has about a dozen shapes

_SAMPLE_INDEPENDENT_TYPES = (
    *(Pointwise, ReLU, PReLU, Dropout, Pooling, Eltwise, Axpy, BatchNorm, LRN, MVN, Normalize),
    *(Flip, ShuffleChannel),
)


@dataclass(eq=False)
class Op:
    """A fused operation: the layer `node`, then `affines`, `residual_sum` and `activation`, in that order."""

    node: Node
    inputs: list[int]  # with `residual_sum`, the last is its other operand
    outputs: list[int]
    affines: list[Node] = field(default_factory=list)
    residual_sum: Node | None = None
    activation: Node | None = None
    kernel: Kernel | None = None  # computes `node` and `affines`; if None, the layer's `forward` runs

    def infer_shapes(self, inputs: list[Shape]) -> Shapes:
        tops = list(self.node.infer_top_shapes(inputs[:-1] if self.residual_sum else inputs))
        for node in filter(None, (*self.affines, self.activation)):
            node.infer_top_shapes(tops)
        return self.residual_sum.infer_top_shapes([*tops, inputs[-1]]) if self.residual_sum else tops

    def run(self, values: Values, dtype: torch.dtype) -> None:
        """Read the inputs from `values` by value ID, compute the outputs in `dtype`, and add them to `values`."""
        if self.kernel is None:
            bottoms = [values[value_id] for value_id in self.inputs]
            values.update(zip(self.outputs, self.node.run(bottoms, bottoms[0].device, dtype)[0], strict=True))
            return
        top = self.kernel(values[self.inputs[0]])
        if self.residual_sum:
            top.add_(values[self.inputs[1]])
        values[self.outputs[0]] = _apply_activation(top, self.activation.layer) if self.activation else top

    @property
    def is_sample_independent(self) -> bool:
        """Whether every output sample depends only on the same input sample. Requires a call of `infer_shapes`."""
        layer = self.node.layer
        if isinstance(layer, Scale | Bias | InnerProduct):
            return layer.axis > 0 and len(self.node.bottoms) == 1
        if isinstance(layer, Convolution | Concat | Slice | Softmax):
            return layer.axis > 0
        if isinstance(layer, Flatten):
            return layer.start_axis > 0
        if isinstance(layer, Permute):
            return layer.order[:1] == [0]
        if isinstance(layer, BN):
            return not layer.uses_batch_statistics
        if isinstance(layer, Interp | Upsample):  # unpooling checks its positions on the host, so it is not captured
            return len(self.node.bottoms) == 1
        return isinstance(layer, _SAMPLE_INDEPENDENT_TYPES)


def _apply_activation(top: Tensor, layer: Layer) -> Tensor:
    """Return `top` after the activation `layer`; all but PReLU modify `top` in place.

    oneDNN's fused ReLU is not used: it maps NaN to 0, so diverged weights would not be detected.
    """
    if isinstance(layer, ReLU):
        return F.leaky_relu_(top, layer.negative_slope) if layer.negative_slope else top.relu_()
    if isinstance(layer, ReLU6):
        return F.leaky_relu_(top, layer.negative_slope).clamp_(max=6) if layer.negative_slope else top.clamp_(0, 6)
    return top.prelu(cast_tensor(layer.blobs[0].read(), top.dtype))


def cast_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` converted to `dtype`, or `tensor` itself if it already has that dtype.

    This avoids a no-op `Tensor.to`, whose microsecond of overhead is measurable in a small net.
    """
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@dataclass(frozen=True)
class OpGraph:
    """Operations in execution order, with the value IDs of the input and output blobs."""

    ops: list[Op]
    inputs: dict[str, int]
    outputs: dict[str, int]


def is_pure(node: Node) -> bool:
    """Return whether the tops of `node` depend only on its bottoms and weights, with no side effects."""
    layer = node.layer
    if isinstance(layer, Python) or layer.is_loss or layer.label_bottoms or any(node.loss_weights):
        return False
    if isinstance(layer, BatchNorm):
        return layer.uses_stored_statistics
    if isinstance(layer, Dropout) and layer.is_random:
        return False
    return not layer.training and (bool(node.bottoms) or isinstance(layer, Input))


def freeze_node(node: Node, device: torch.device) -> Node:
    """Return a copy of `node` with its current weights on `device`, unaffected by later writes to its blobs."""
    layer = copy.copy(node.layer)
    layer.blobs = BlobList(Blob(blob.shape) for blob in node.layer.blobs)
    for frozen_blob, blob in zip(layer.blobs, node.layer.blobs, strict=True):
        frozen_blob.write(blob.read(device))
    return replace(node, layer=layer)


def is_convolution(layer: Layer) -> TypeGuard[Convolution]:
    """Return whether `layer` is a 2-D convolution with one bottom and the channels on axis 1."""
    if not isinstance(layer, Convolution) or isinstance(layer, Deconvolution):
        return False
    return (len(layer.spec.bottom), layer.settings.axis, len(layer.kernel)) == (1, 1, 2)


def is_inner_product(layer: Layer) -> bool:
    return isinstance(layer, InnerProduct) and layer.has_plain_weights and layer.settings.axis == 1


def is_max_pool(layer: Layer) -> TypeGuard[Pooling]:
    """Return whether `layer` is a max pooling with a fixed window size that commutes with ReLU."""
    return is_reorderable_max_pool(layer) and not layer.settings.global_pooling


def is_affine(layer: Layer) -> bool:
    """Return whether `layer` applies a per-channel scale or shift."""
    if isinstance(layer, BN):  # SegNet's variant gives its top four axes
        return not layer.uses_batch_statistics and layer.keeps_shape
    if isinstance(layer, Scale) and layer.bounds:
        return False
    if isinstance(layer, Scale | Bias):
        return (len(layer.spec.bottom), layer.settings.axis, layer.settings.num_axes) == (1, 1, 1)
    return isinstance(layer, BatchNorm)


def fuse_layers(nodes: Sequence[Node], outputs: Collection[str]) -> OpGraph:
    """Return the fused operations that compute the blobs `outputs`. All `nodes` must be pure."""
    steps, output_ids = create_steps(nodes, outputs)
    inputs = dict(pair for step in steps for pair in zip(step.node.external_tops, step.outputs, strict=False))
    ops = []
    aliases: dict[int, int] = {}
    for step in prune_steps(steps, set(output_ids.values())):
        bottoms = [aliases.get(value_id, value_id) for value_id in step.inputs]
        layer = step.node.layer
        if isinstance(layer, Split) or (isinstance(layer, Dropout) and layer.is_identity):
            aliases.update(dict.fromkeys(step.outputs, bottoms[0]))
        elif bottoms:
            ops.append(Op(step.node, bottoms, step.outputs))
    output_ids = {name: aliases.get(value_id, value_id) for name, value_id in output_ids.items()}
    return OpGraph(_fuse_ops(ops, count_consumers(ops, output_ids)), inputs, output_ids)


def count_consumers(ops: list[Op], output_ids: dict[str, int]) -> Counter[int]:
    """Count the uses of every value ID, as an input of `ops` or as one of `output_ids`."""
    return Counter([*output_ids.values(), *(value_id for op in ops for value_id in op.inputs)])


def _fuse_ops(ops: list[Op], consumer_counts: Counter[int]) -> list[Op]:
    fusable_ops: dict[int, Op] = {}  # by the ID of their output, which has one consumer
    fused_ops: dict[Op, None] = {}
    for op in ops:
        for producer in filter(None, map(fusable_ops.get, op.inputs)):
            if _try_fuse_consumer(producer, op):
                del fused_ops[producer]  # reinserted below, after the other operand of a sum is computed
                producer.outputs = op.outputs
                op = producer
                break
            if is_nonleaky_relu(producer.activation) and is_max_pool(op.node.layer):
                # ReLU and max pooling commute, and the pooled blob is smaller.
                op.activation, producer.activation = producer.activation, None
        fused_ops[op] = None
        if has_kernel(op.node.layer) and consumer_counts[op.outputs[0]] == 1:
            fusable_ops[op.outputs[0]] = op
    return list(fused_ops)


def has_kernel(layer: Layer) -> bool:
    return is_convolution(layer) or is_inner_product(layer) or is_max_pool(layer) or is_affine(layer)


def _try_fuse_consumer(op: Op, consumer: Op) -> bool:
    """Fuse `consumer` into `op` if possible, and return whether it was fused."""
    layer = consumer.node.layer
    if op.activation:
        return False
    if isinstance(layer, ReLU | ReLU6 | PReLU):
        op.activation = consumer.node
    elif op.residual_sum or is_max_pool(op.node.layer):
        return False
    elif is_affine(layer):
        op.affines.append(consumer.node)
    elif _is_unweighted_binary_sum(layer):
        op.residual_sum = consumer.node
        op.inputs += [value_id for value_id in consumer.inputs if value_id not in op.outputs]
    else:
        return False
    return True


def _is_unweighted_binary_sum(layer: Layer) -> bool:
    settings = layer.spec.eltwise_param
    is_unweighted_sum = settings.operation == settings.SUM and all(coeff == 1 for coeff in settings.coeff)
    return isinstance(layer, Eltwise) and len(layer.spec.bottom) == 2 and is_unweighted_sum


def compose_affine_layers(nodes: Sequence[Node]) -> tuple[Tensor, Tensor]:
    """Return the per-channel scale and shift that equal the affine layers `nodes` applied in order."""
    first_param = nodes[0].layer.blobs[0].read().flatten()
    scale, shift = torch.ones_like(first_param), torch.zeros_like(first_param)
    for node in nodes:
        layer = node.layer
        params = [blob.read() for blob in layer.blobs]
        if isinstance(layer, BatchNorm):
            normalizer = torch.where(params[2] == 0, 0, 1 / params[2])
            inverse_std = (params[1] * normalizer + layer.settings.eps).rsqrt()
            scale, shift = scale * inverse_std, (shift - params[0] * normalizer) * inverse_std
            if layer.is_nvidia:
                scale, shift = scale * params[3], shift * params[3] + params[4]
        elif isinstance(layer, BN):
            factor, offset = layer.fold_statistics([param.flatten() for param in params])
            scale, shift = scale * factor, shift * factor + offset
        elif isinstance(layer, Scale):
            scale, shift = scale * params[0], shift * params[0] + sum(params[1:])
        else:
            shift = shift + params[0]
    return scale, shift


def fold_weights(op: Op) -> tuple[Tensor, Tensor]:
    """Return the float32 weights (output axis first) and bias of `op`, with its affine layers folded in."""
    layer = op.node.layer
    weights, *biases = (blob.read() for blob in layer.blobs)
    if isinstance(layer, InnerProduct) and layer.settings.transpose:
        weights = weights.T.contiguous()
    bias = biases[0] if biases else weights.new_zeros(len(weights))
    if not op.affines:
        return weights, bias
    scale, shift = compose_affine_layers(op.affines)
    return weights * scale.view(-1, *[1] * (weights.ndim - 1)), bias * scale + shift


def create_shape_dispatcher(create_for_shape: Callable[[Shape], Kernel]) -> Kernel:
    """Return a kernel that calls `create_for_shape` once per input shape, and caches the result."""
    get_kernel = functools.lru_cache(SHAPE_CACHE_SIZE)(lambda shape: create_for_shape(tuple(shape)))
    return lambda bottom: get_kernel(bottom.shape)(bottom)
