"""Winograd convolution as a differentiable, traceable PyTorch operator. numba is imported on its first call."""

import math
from typing import Any

import torch
from torch import Tensor

from caffe.cpu_kernels import LANE_COUNT
from caffe.cpu_kernels.thread_pool import can_run_kernels
from caffe.cpu_kernels.winograd_matrices import FILTER_SIZE, OUTPUT_TILE, count_tiles
from caffe.system.memory_format import allocate_batch, to_channels_last

MIN_TILE_COUNT = 9  # with fewer tiles, reading the transformed weights takes longer than the products save
MIN_MACS = 8e6  # a smaller layer gains less than a fifth, because of the calls' overhead
MIN_TILE_COVERAGE = 0.5  # the fraction of the tiles' pixels that are inside the image


def is_winograd_profitable(bottom_shape: tuple[int, ...], weight_shape: tuple[int, ...]) -> bool:
    """Return whether the kernels support, and speed up, a float32 CPU convolution whose stride and pad are 1."""
    image_count, input_count, height, width = bottom_shape
    tile_count = count_tiles(bottom_shape)
    pixel_count = image_count * height * width
    return (
        weight_shape[1:] == (input_count, FILTER_SIZE, FILTER_SIZE)
        and math.gcd(*weight_shape[:2]) % LANE_COUNT == 0
        and tile_count >= MIN_TILE_COUNT
        and pixel_count >= MIN_TILE_COVERAGE * tile_count * OUTPUT_TILE**2
        and pixel_count * math.prod(weight_shape) >= MIN_MACS
        and can_run_kernels()
    )


def _convolve(bottom: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    from caffe.cpu_kernels import winograd

    return winograd.convolve(bottom, winograd.transform_filters(weights), bias)


def _compute_weight_gradient(bottom: Tensor, top_gradient: Tensor) -> Tensor:
    from caffe.cpu_kernels import winograd

    return winograd.compute_weight_gradient(bottom, top_gradient)


def _allocate_top(bottom: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return allocate_batch((bottom.shape[0], weights.shape[0], *bottom.shape[2:]), bottom)


def _allocate_weight_gradient(bottom: Tensor, top_gradient: Tensor) -> Tensor:
    return allocate_batch((top_gradient.shape[1], bottom.shape[1], FILTER_SIZE, FILTER_SIZE), bottom)


# `torch.library.custom_op` would import the compiler, which takes seconds.
_library = torch.library.Library("caffe", "FRAGMENT")
for _name, _kernel, _allocate in (
    ("winograd_convolution", _convolve, _allocate_top),
    ("winograd_weight_gradient", _compute_weight_gradient, _allocate_weight_gradient),
):
    _library.define(torch.library.infer_schema(_kernel, mutates_args=(), op_name=_name))
    _library.impl(_name, _kernel, "CPU")
    _library.impl(_name, _allocate, "Meta")


class WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, bottom: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(bottom, weights)
        return torch.ops.caffe.winograd_convolution(bottom, weights, bias)

    @staticmethod
    def backward(context: Any, top_gradient: Tensor) -> tuple[Tensor | None, ...]:
        bottom, weights = context.saved_tensors
        needs_bottom, needs_weights, needs_bias = context.needs_input_grad
        convolve, correlate = torch.ops.caffe.winograd_convolution, torch.ops.caffe.winograd_weight_gradient
        top_gradient = to_channels_last(top_gradient)
        return (
            convolve(top_gradient, weights.transpose(0, 1).flip(2, 3), None) if needs_bottom else None,
            correlate(bottom, top_gradient) if needs_weights else None,
            top_gradient.sum((0, 2, 3)) if needs_bias else None,
        )
