"""1x1 convolution with less call overhead than oneDNN's, for mobile nets. Importing this module compiles it."""

from typing import Any

import torch
from torch import Tensor

from caffe.cpu_kernels import LANE_COUNT, simd
from caffe.cpu_kernels.simd import (
    FLOAT_BYTES,
    ROW_GROUP,
    VECTOR_BYTES,
    Emitter,
    Value,
    claim_task,
    read_arguments,
)
from caffe.cpu_kernels.thread_pool import run_on_threads
from caffe.system.jit import compile_callback
from caffe.system.memory_format import allocate_batch

PIXELS_PER_TASK = 32 * ROW_GROUP


class PointwiseConvolution:
    """A float32 1x1 convolution with `weights`, `bias` and `group_count` groups of at least LANE_COUNT outputs.

    Instead of being padded, the last block of a group's channels overlaps the one before, as do the last pixels.
    Overlapping tasks write the same values.
    """

    def __init__(self, weights: Tensor, bias: Tensor, group_count: int) -> None:
        self._output_count, tap_count = weights.shape[:2]
        group_size = self._output_count // group_count
        starts = torch.arange(0, group_size, LANE_COUNT).clamp(max=group_size - LANE_COUNT)
        channels = torch.arange(self._output_count).view(group_count, -1)[:, starts[:, None] + torch.arange(LANE_COUNT)]
        # The axes are (group, block, tap, lane), and the first tap is the bias.
        self._parameters = torch.column_stack([bias, weights.flatten(1)])[channels].mT.contiguous()
        self._sizes = tap_count, group_size, group_count

    def __call__(self, bottom: Tensor) -> Tensor:
        """Return the top for the dense, channels-last `bottom`, which has at least ROW_GROUP pixels."""
        image_count, _, height, width = bottom.shape
        top = allocate_batch((image_count, self._output_count, height, width), bottom)
        addresses = bottom.data_ptr(), self._parameters.data_ptr(), top.data_ptr()
        run_on_threads(_convolve_pixels, *addresses, image_count * height * width, *self._sizes)
        return top


@simd.define_instruction
def _convolve_row_group(
    emitter: Emitter, inputs: Value, input_stride: Value, parameters: Value, tap_count: Value, outputs: Value,
    output_stride: Value,
) -> None:  # fmt: skip
    """Compute one block of channels for ROW_GROUP pixels."""
    biases, weights = emitter.load_vector(parameters), emitter.offset_address(parameters, (1, VECTOR_BYTES))
    sums = emitter.accumulate_products([biases] * ROW_GROUP, inputs, input_stride, FLOAT_BYTES, weights, tap_count)
    for row, total in enumerate(sums):
        emitter.store_vector(emitter.offset_address(outputs, (row, output_stride)), total)


@compile_callback
def _convolve_pixels(shared_array: Any) -> None:
    bottom, parameters, top, pixel_count, tap_count, group_size, group_count = read_arguments(shared_array, 7)
    block_count = -(-group_size // LANE_COUNT)
    input_stride, output_stride = group_count * tap_count * FLOAT_BYTES, group_count * group_size * FLOAT_BYTES
    while True:
        chunk, block = divmod(claim_task(shared_array), group_count * block_count)
        start = chunk * PIXELS_PER_TASK
        if start >= pixel_count:
            return
        group, position = divmod(block, block_count)
        channel = group * group_size + min(position * LANE_COUNT, group_size - LANE_COUNT)
        block_parameters = parameters + block * (tap_count + 1) * VECTOR_BYTES
        for index in range(start, min(start + PIXELS_PER_TASK, pixel_count), ROW_GROUP):
            pixel = min(index, pixel_count - ROW_GROUP)
            inputs = bottom + pixel * input_stride + group * tap_count * FLOAT_BYTES
            outputs = top + pixel * output_stride + channel * FLOAT_BYTES
            _convolve_row_group((inputs, input_stride, block_parameters, tap_count, outputs, output_stride))
