"""Kernel selection for fused operations, by device, dtype and input shape."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.blob import Shape
from caffe.core.node import Node
from caffe.cpu_kernels import LANE_COUNT
from caffe.cpu_kernels.thread_pool import can_run_kernels
from caffe.cpu_kernels.winograd_matrices import OUTPUT_TILE
from caffe.inference import onednn, ops, winograd
from caffe.inference.ops import Kernel, Op, cast_tensor, create_shape_dispatcher, fold_weights
from caffe.layer_types.base import Pass
from caffe.layer_types.convolution import Window, get_safe_window
from caffe.layer_types.shape import ShuffleChannel
from caffe.system.memory_format import to_channels_last
from caffe.system.runtime import CPU

# Below these sizes, the call overhead exceeds the saving of the faster kernel.
MIN_ONEDNN_MACS = 1 << 19
MIN_SLICED_POOL_SIZE = 1 << 15
MIN_POINTWISE_PIXELS = 12
# At these sizes, our compiled kernels gain by their lower call overhead. A smaller net would not repay loading numba.
SMALL_KERNEL_MACS = range(1 << 16, 1 << 24)


def create_kernel(op: Op, device: torch.device, dtype: torch.dtype) -> Kernel | None:
    """Return the kernel of `op` for `device` and `dtype`, or None if its layer type has no kernel.

    The weights are packed on the first call with each input shape.
    """
    layer = op.node.layer
    op_copy = copy.copy(op)  # avoids a reference cycle between `op` and its kernel
    if ops.is_convolution(layer):
        return _create_convolution(op_copy, device, dtype)
    if ops.is_inner_product(layer):
        return _create_inner_product(op_copy, device, dtype)
    if ops.is_max_pool(layer):
        return create_shape_dispatcher(functools.partial(_create_max_pool, op.node, device))
    if isinstance(layer, ShuffleChannel) and device.type == "cpu":
        return create_shape_dispatcher(functools.partial(_create_channel_shuffle, layer))
    return _create_affine([op.node, *op.affines]) if ops.is_affine(layer) else None


def specialize_layer(node: Node, shape: Shape) -> tuple[Any, Shape]:
    """Return a copy of the layer of `node` configured for the bottom `shape`, and its top shape."""
    layer = copy.copy(node.layer)
    return layer, layer.shapes([shape])[0]


def _create_convolution(op: Op, device: torch.device, dtype: torch.dtype) -> Kernel:
    kernels: dict[tuple[Callable[..., Kernel], Window], Kernel] = {}
    weight_shape = op.node.layer.blobs[0].shape

    def create_for_shape(shape: Shape) -> Kernel:
        layer, top = specialize_layer(op.node, shape)
        window, pad_bottom = get_safe_window(layer, shape, top)
        mac_count = math.prod(top) * math.prod(weight_shape[1:])
        is_single_image = (shape[0], dtype, device.type) == (1, torch.float32, "cpu")
        is_small = is_single_image and mac_count in SMALL_KERNEL_MACS and can_run_kernels()
        if is_small and _is_pointwise(weight_shape, window, top):
            factory = _create_pointwise_convolution
        elif is_small and _is_depthwise(weight_shape, window):
            factory = _create_depthwise_convolution
        elif (shape[0] <= 1 and mac_count < MIN_ONEDNN_MACS) or not onednn.is_available(device, dtype):
            factory = _create_torch_convolution
        elif winograd.supports_tiles(weight_shape, window, shape, dtype):
            factory = _create_tile_winograd_convolution
        elif winograd.is_row_convolution_profitable(weight_shape, window, shape, dtype):
            factory = _create_row_winograd_convolution
        else:
            factory = _create_packed_convolution
        if (factory, window) not in kernels:
            kernels[factory, window] = factory(op, window, dtype)
        convolve = kernels[factory, window]
        return lambda bottom: convolve(pad_bottom(bottom))

    return create_shape_dispatcher(create_for_shape)


def _create_torch_convolution(op: Op, window: Window, dtype: torch.dtype) -> Kernel:
    weights, bias = fold_weights(op)
    arguments = to_channels_last(weights.to(dtype)), bias.to(dtype), window.stride, window.pad, window.dilation
    return lambda bottom: F.conv2d(_convert_bottom(bottom, dtype), *arguments, window.groups)


def _create_packed_convolution(op: Op, window: Window, dtype: torch.dtype) -> Kernel:
    weights, bias = fold_weights(op)
    convolve = onednn.create_convolution(weights.to(dtype), bias.to(dtype), window)
    return lambda bottom: convolve(_convert_bottom(bottom, dtype))


def _is_pointwise(weight_shape: Shape, window: Window, top: Shape) -> bool:
    """Return whether `cpu_kernels.pointwise` supports `weight_shape`, `window` and the top shape `top`."""
    is_large_enough = weight_shape[0] >= window.groups * LANE_COUNT and math.prod(top[2:]) >= MIN_POINTWISE_PIXELS
    return (weight_shape[2:], window) == ((1, 1), Window(groups=window.groups)) and is_large_enough


def _is_depthwise(weight_shape: Shape, window: Window) -> bool:
    """Return whether `cpu_kernels.depthwise` supports `weight_shape` and `window`."""
    supported_window = Window(stride=(window.stride[0],) * 2, pad=(1, 1), groups=weight_shape[0])
    return (weight_shape[1:], window) == ((1, 3, 3), supported_window) and weight_shape[0] >= LANE_COUNT


def _create_depthwise_convolution(op: Op, window: Window, dtype: torch.dtype) -> Kernel:
    from caffe.cpu_kernels.depthwise import DepthwiseConvolution  # imports numba

    convolve = DepthwiseConvolution(*fold_weights(op), window.stride[0])
    return lambda bottom: convolve(_convert_bottom(bottom, dtype))


def _create_pointwise_convolution(op: Op, window: Window, dtype: torch.dtype) -> Kernel:
    from caffe.cpu_kernels.pointwise import PointwiseConvolution  # imports numba

    convolve = PointwiseConvolution(*fold_weights(op), window.groups)
    return lambda bottom: convolve(_convert_bottom(bottom, dtype))


def _create_tile_winograd_convolution(op: Op, window: Window, dtype: torch.dtype) -> Kernel:
    return _add_direct_fallback(winograd.create_tile_convolution(*fold_weights(op)), op, window, dtype)


def _create_row_winograd_convolution(op: Op, window: Window, dtype: torch.dtype) -> Kernel:
    convolve = winograd.create_row_convolution(*fold_weights(op), dtype)
    return _add_direct_fallback(convolve, op, window, dtype)


def _add_direct_fallback(winograd_kernel: Kernel, op: Op, window: Window, dtype: torch.dtype) -> Kernel:
    """Return `winograd_kernel`, replaced by direct convolution for a bottom that gives a NaN or an infinity."""
    get_direct_kernel = functools.cache(lambda: _create_packed_convolution(op, window, dtype))

    def convolve(bottom: Tensor) -> Tensor:
        top = winograd_kernel(cast_tensor(bottom, dtype))
        # The transforms propagate such a value to every row of its tile, so checking one row per tile suffices.
        return top if math.isfinite(top[:, :, ::OUTPUT_TILE].sum()) else get_direct_kernel()(bottom)

    return convolve


def _convert_bottom(bottom: Tensor, dtype: torch.dtype) -> Tensor:
    return to_channels_last(cast_tensor(bottom, dtype))


def _create_inner_product(op: Op, device: torch.device, dtype: torch.dtype) -> Kernel:
    get_parameters = functools.cache(lambda: [tensor.to(dtype) for tensor in fold_weights(op)])

    def create_for_shape(shape: Shape) -> Kernel:
        weights, bias = get_parameters()
        is_large = shape[0] * weights.numel() >= MIN_ONEDNN_MACS
        multiply = onednn.compute_inner_product if is_large and onednn.is_available(device, dtype) else F.linear
        return lambda bottom: multiply(cast_tensor(bottom.flatten(1), dtype), weights, bias)

    return create_shape_dispatcher(create_for_shape)


def _create_affine(nodes: list[Node]) -> Kernel:
    scale, shift = ops.compose_affine_layers(nodes)

    def apply_affine(bottom: Tensor) -> Tensor:
        shape = (-1, *[1] * (bottom.ndim - 2))
        return torch.addcmul(shift.view(shape), bottom, scale.view(shape))

    return apply_affine


def _create_channel_shuffle(layer: ShuffleChannel, shape: Shape) -> Kernel:
    """Return a gather along the rows of a channels-last matrix, which takes half the time of PyTorch's shuffle."""
    channels = torch.arange(shape[1], device=CPU).view(1, -1, 1)
    order = layer.forward([channels], [], Pass(CPU))[0].flatten()

    def shuffle_channels(bottom: Tensor) -> Tensor:
        pixels = bottom.movedim(1, -1)
        return pixels.flatten(0, -2).index_select(1, order).view(pixels.shape).movedim(-1, 1)

    return shuffle_channels


def _create_max_pool(node: Node, device: torch.device, shape: Shape) -> Kernel:
    layer, top = specialize_layer(node, shape)
    geometries = zip(shape[2:], top[2:], layer.kernel, layer.stride, layer.pad, strict=True)
    pool_rows, pool_columns = (_create_axis_max_pool(axis, *geometry) for axis, geometry in enumerate(geometries, 2))
    # PyTorch's pooling also computes the indices, and rejects large uint8 tensors.
    is_sliced = device.type == "cpu" and math.prod(shape) >= MIN_SLICED_POOL_SIZE
    context = Pass(device)

    def apply_max_pool(bottom: Tensor) -> Tensor:
        if is_sliced or bottom.dtype == torch.uint8:
            return pool_columns(pool_rows(bottom))
        return layer.forward([bottom], [], context)[0]

    return apply_max_pool


def _create_axis_max_pool(axis: int, length: int, window_count: int, kernel_size: int, stride: int, pad: int) -> Kernel:
    """Return a max-pooling kernel along `axis`, which reduces `length` elements to `window_count`.

    It computes the elementwise maximum of one strided slice per offset in `kernel_size`, with `stride` and `pad`.
    """
    full_slices, partial_slices = [], []  # an offset that falls in the padding covers only some windows
    leading_axes = (slice(None),) * axis
    for offset in range(-pad, kernel_size - pad):
        first, end = max(0, -(offset // stride)), min(window_count, (length - 1 - offset) // stride + 1)
        source = (*leading_axes, slice(offset + first * stride, offset + (end - 1) * stride + 1, stride))
        if (first, end) == (0, window_count):
            full_slices.append(source)
        elif first < end:
            partial_slices.append(((*leading_axes, slice(first, end)), source))

    def compute_maximum(bottom: Tensor) -> Tensor:
        if len(full_slices) > 1:
            top = torch.maximum(bottom[full_slices[0]], bottom[full_slices[1]])
        elif full_slices:
            top = bottom[full_slices[0]].clone()
        else:
            shape = (*bottom.shape[:axis], window_count, *bottom.shape[axis + 1 :])
            top = bottom.new_full(shape, -math.inf if bottom.is_floating_point() else 0)
        for source in full_slices[2:]:
            torch.maximum(top, bottom[source], out=top)
        for target, source in partial_slices:
            target_view = top[target]
            torch.maximum(target_view, bottom[source], out=target_view)
        return top

    return compute_maximum
