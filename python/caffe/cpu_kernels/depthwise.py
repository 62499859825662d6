"""Depthwise 3x3 convolution with less call overhead than oneDNN's. Importing this module compiles it."""

import itertools
from typing import Any

import torch
from torch import Tensor

from caffe.cpu_kernels import LANE_COUNT, simd
from caffe.cpu_kernels.simd import FLOAT_BYTES, Emitter, Value, claim_task, read_arguments
from caffe.cpu_kernels.thread_pool import run_on_threads
from caffe.system.jit import compile_callback

KERNEL_SIZE = 3


class DepthwiseConvolution:
    """A float32 convolution with pad 1, `stride`, `bias`, and one 3x3 filter of `weights` per channel.

    There must be at least LANE_COUNT channels; the last block of channels overlaps the one before.
    """

    def __init__(self, weights: Tensor, bias: Tensor, stride: int) -> None:
        # The rows are the bias, the taps, and zeros, which stand in for the pixels in the padding.
        self._parameters = torch.vstack([bias, weights.flatten(1).T, torch.zeros_like(bias)]).contiguous()
        self._stride = stride

    def __call__(self, bottom: Tensor) -> Tensor:
        """Return the top for the dense, channels-last `bottom` of one image."""
        _, channel_count, height, width = bottom.shape
        top_size = [(side - 1) // self._stride + 1 for side in (height, width)]
        top = bottom.new_empty(1, *top_size, channel_count).permute(0, 3, 1, 2)
        addresses = bottom.data_ptr(), self._parameters.data_ptr(), top.data_ptr()
        run_on_threads(_convolve_rows, *addresses, channel_count, height, width, *top_size, self._stride)
        return top


@simd.define_instruction
def _convolve_pixel(
    emitter: Emitter, image: Value, top: Value, left: Value, height: Value, width: Value, pixel_stride: Value,
    block_count: Value, parameters: Value, target: Value,
) -> None:  # fmt: skip
    """Compute all channels of the pixel at `target`, whose window starts at (`top`, `left`)."""
    builder = emitter.builder
    zeros = emitter.offset_address(parameters, (KERNEL_SIZE**2 + 1, pixel_stride))
    pixels = [
        emitter.get_pixel_address(image, (top, row), (left, column), (height, width), pixel_stride, zeros)
        for row, column in itertools.product(range(KERNEL_SIZE), repeat=2)
    ]
    last_offset = emitter.offset_address(pixel_stride, (-1, simd.VECTOR_BYTES))

    def convolve_block(block: Value, state: list[Value]) -> list[Value]:
        offset = builder.mul(block, block.type(simd.VECTOR_BYTES))
        offset = builder.select(builder.icmp_signed("<", offset, last_offset), offset, last_offset)
        total = emitter.load_vector(builder.add(parameters, offset))
        for tap, pixel in enumerate(pixels, 1):
            weights = emitter.load_vector(emitter.offset_address(parameters, (tap, pixel_stride), (offset, 1)))
            total = emitter.multiply_add(total, weights, emitter.load_vector(builder.add(pixel, offset)))
        emitter.store_vector(builder.add(target, offset), total)
        return state

    emitter.emit_loop(block_count, [], convolve_block)


@compile_callback
def _convolve_rows(shared_array: Any) -> None:
    bottom, parameters, top, channel_count, height, width, top_height, top_width, stride = read_arguments(
        shared_array, 9
    )
    pixel_stride, block_count = channel_count * FLOAT_BYTES, -(-channel_count // LANE_COUNT)
    while True:
        row = claim_task(shared_array)
        if row >= top_height:
            return
        for column in range(top_width):
            y, x = row * stride - 1, column * stride - 1
            target = top + (row * top_width + column) * pixel_stride
            _convolve_pixel((bottom, y, x, height, width, pixel_stride, block_count, parameters, target))
