"""3x3 convolution and its weight gradient with a quarter of the multiplications: Winograd's F(4x4, 3x3).

The tensors are float32 on the CPU, and must satisfy `convolution.is_winograd_profitable`. The stride and pad are 1.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from caffe.cpu_kernels import LANE_COUNT
from caffe.cpu_kernels import winograd_kernels as kernels
from caffe.cpu_kernels.call_sequences import Call, run_call_sequences
from caffe.cpu_kernels.simd import ROW_GROUP
from caffe.cpu_kernels.thread_pool import run_on_threads
from caffe.cpu_kernels.winograd_kernels import POINT_COUNT, TILES_PER_PRODUCT_TASK, Transform
from caffe.cpu_kernels.winograd_matrices import FILTER_SIZE, count_tiles
from caffe.system.memory_format import allocate_batch, to_channels_last

CACHE_ELEMENTS_PER_THREAD = 1 << 19  # for the transformed inputs and outputs of one chunk of tiles


class Points:
    """A transformed array for up to `tile_count` tiles of `channel_count` channels."""

    def __init__(self, channel_count: int, tile_count: int) -> None:
        self.channel_count = channel_count
        point_size = channel_count * tile_count + LANE_COUNT  # the padding maps a tile's points to different cache sets
        self.values = torch.empty(POINT_COUNT, point_size, dtype=torch.float32, device="cpu")
        self.layout = self.values.data_ptr(), self.values.stride(0) * self.values.element_size()

    def prepare_transform(self, transform: Transform, images: Tensor, tiles: range, bias: Tensor | None = None) -> Call:
        """Return a call that applies `transform` between this array and the `tiles` of the channels-last `images`.

        The transforms that write `images` require a dense `bias`. The tensors must outlive the call.
        """
        batch = images.data_ptr(), *images.shape[2:], self.channel_count // LANE_COUNT
        chunk = *self.layout, tiles.start, len(tiles)
        return kernels.transform_tiles, transform, *batch, *chunk, 0 if bias is None else bias.data_ptr()


class _Partition:
    """Consecutive tiles in chunks of at most about `capacity`, and the arrays that each chunk is transformed in."""

    def __init__(self, tiles: range, capacity: int, input_count: int, output_count: int) -> None:
        self.chunks = _split_tiles(tiles, math.ceil(len(tiles) / capacity))
        self.inputs = Points(input_count, max(map(len, self.chunks)))
        self.outputs = Points(output_count, max(map(len, self.chunks)))

    def prepare_product(self, kernel: Any, filters: Points, tile_count: int) -> Call:
        block_counts = self.inputs.channel_count // LANE_COUNT, self.outputs.channel_count // LANE_COUNT
        return kernel, *self.inputs.layout, *filters.layout, *self.outputs.layout, *block_counts, tile_count


def transform_filters(weights: Tensor) -> Points:
    """Return the transformed `weights`. The filters of each input channel are one tile."""
    output_count, input_count = weights.shape[:2]
    images = to_channels_last(weights.transpose(0, 1))
    filters = Points(output_count, input_count)
    run_on_threads(*filters.prepare_transform(Transform.FILTER, images, range(input_count)))
    return filters


def convolve(bottom: Tensor, filters: Points, bias: Tensor | None) -> Tensor:
    """Return the convolution of `bottom` with `filters`, a result of `transform_filters`, plus `bias`."""
    bottom = to_channels_last(bottom)
    bias = bottom.new_zeros(filters.channel_count) if bias is None else bias.contiguous()
    top = allocate_batch((len(bottom), filters.channel_count, *bottom.shape[2:]), bottom)

    def generate_calls(partition: _Partition) -> Iterator[Call]:
        for tiles in partition.chunks:
            yield partition.inputs.prepare_transform(Transform.INPUT, bottom, tiles)
            yield partition.prepare_product(kernels.apply_filters, filters, len(tiles))
            yield partition.outputs.prepare_transform(Transform.OUTPUT, top, tiles, bias)

    partitions = _create_partitions(bottom, filters.channel_count)
    run_call_sequences([list(generate_calls(partition)) for partition in partitions])
    return top


def compute_weight_gradient(bottom: Tensor, top_gradient: Tensor) -> Tensor:
    """Return the gradient of the weights. It is summed per partition, so its rounding depends on the thread count."""
    bottom, top_gradient = to_channels_last(bottom), to_channels_last(top_gradient)
    input_count, output_count = bottom.shape[1], top_gradient.shape[1]

    def generate_calls(partition: _Partition, totals: Points, gradient: Tensor) -> Iterator[Call]:
        for tiles in partition.chunks:
            yield partition.inputs.prepare_transform(Transform.INPUT, bottom, tiles)
            yield partition.outputs.prepare_transform(Transform.OUTPUT_GRADIENT, top_gradient, tiles)
            yield partition.prepare_product(kernels.accumulate_filter_gradients, totals, len(tiles))
        yield totals.prepare_transform(Transform.FILTER_GRADIENT, gradient, range(input_count), zero_bias)

    partitions = _create_partitions(bottom, output_count)
    zero_bias = bottom.new_zeros(output_count)
    shape = input_count, output_count, FILTER_SIZE, FILTER_SIZE
    gradients = [allocate_batch(shape, bottom) for _ in partitions]
    partition_totals = [Points(output_count, input_count) for _ in partitions]
    for totals in partition_totals:
        totals.values.zero_()
    run_call_sequences([list(calls) for calls in map(generate_calls, partitions, partition_totals, gradients)])
    return to_channels_last(functools.reduce(Tensor.add_, gradients).transpose(0, 1))


def _create_partitions(bottom: Tensor, output_count: int) -> list[_Partition]:
    """Return the tiles of `bottom` in one partition per thread, or in one partition that all threads share.

    Every partition reads all filters, so threads get their own only if its tiles are larger than the filters.
    """
    tile_count, input_count, thread_count = count_tiles(bottom.shape), bottom.shape[1], torch.get_num_threads()
    channel_count = input_count + output_count
    min_tile_count = max(input_count * output_count // channel_count, TILES_PER_PRODUCT_TASK)
    partition_count = thread_count if tile_count >= thread_count * min_tile_count else 1
    cache_size = CACHE_ELEMENTS_PER_THREAD * thread_count // partition_count
    capacity = max(cache_size // (POINT_COUNT * channel_count), TILES_PER_PRODUCT_TASK)
    tile_ranges = _split_tiles(range(tile_count), partition_count)
    return [_Partition(tiles, capacity, input_count, output_count) for tiles in tile_ranges]


def _split_tiles(tiles: range, part_count: int) -> list[range]:
    """Return `tiles` in `part_count` ranges of similar length. All but the last hold a multiple of ROW_GROUP tiles."""
    starts = [tiles[len(tiles) // ROW_GROUP * index // part_count * ROW_GROUP] for index in range(part_count)]
    return list(itertools.starmap(range, itertools.pairwise([*starts, tiles.stop])))
