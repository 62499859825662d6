"""The compiled steps of Winograd convolution: tile transforms and matrix products. Importing this module compiles them.

An image batch is a dense float32 array (image, row, column, channel). A transformed array has the axes (point,
channel block, tile, lane): `point_stride` bytes per point, and LANE_COUNT channels per block. Each output element is
computed by one thread in a fixed order, so the results do not depend on the thread count.
"""

import enum
from typing import Any

import numpy as np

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
from caffe.cpu_kernels.winograd_matrices import (
    FILTER_TRANSFORM,
    INPUT_TILE,
    INPUT_TRANSFORM,
    OUTPUT_TILE,
    OUTPUT_TRANSFORM,
)
from caffe.system.jit import compile_callback

POINT_COUNT = INPUT_TILE**2
TILES_PER_PRODUCT_TASK = 16 * ROW_GROUP
TILES_PER_TRANSFORM_TASK = 12
TILE_BYTES = OUTPUT_TILE**2 * VECTOR_BYTES  # of one channel block
MIN_PREFETCH_DISTANCE = 4096  # bytes


class Transform(enum.IntEnum):
    """The first three map images to transformed arrays, and the others map transformed arrays to images."""

    INPUT = 0
    FILTER = enum.auto()
    OUTPUT_GRADIENT = enum.auto()
    OUTPUT = enum.auto()
    FILTER_GRADIENT = enum.auto()


_INVERSE_BUTTERFLIES = np.eye(INPUT_TILE)
_INVERSE_BUTTERFLIES[1:5, 1:5] = np.kron(np.eye(2), [[0.5, 0.5], [0.5, -0.5]])
_MATRICES = INPUT_TRANSFORM, FILTER_TRANSFORM, OUTPUT_TRANSFORM.T, OUTPUT_TRANSFORM, FILTER_TRANSFORM.T


def _multiply_matrix(emitter: Emitter, matrix: np.ndarray, vectors: list[Value]) -> list[Value]:
    """Return `matrix @ vectors`.

    The points 1 and 2 have opposite signs, as do 3 and 4. Their rows or columns therefore differ only in signs, and
    are computed from a sum and a difference.
    """
    builder = emitter.builder

    def combine_vectors(factors: np.ndarray, operands: list[Value]) -> Value:
        total = None
        for factor, operand in sorted(zip(factors.tolist(), operands, strict=True), key=lambda term: term[0] != 1):
            total = emitter.multiply_add(total, factor, operand) if factor else total
        return total

    def apply_butterflies(values: list[Value]) -> list[Value]:
        pairs = (emit(values[index], values[index + 1]) for index in (1, 3) for emit in (builder.fadd, builder.fsub))
        return [values[0], *pairs, values[5]]

    if len(matrix) == INPUT_TILE:
        return apply_butterflies([combine_vectors(row, vectors) for row in _INVERSE_BUTTERFLIES @ matrix])
    operands = apply_butterflies(vectors)
    return [combine_vectors(row, operands) for row in matrix @ _INVERSE_BUTTERFLIES]


@simd.define_instruction
def _transform_tile(
    emitter: Emitter, transform: Value, image: Value, top: Value, left: Value, height: Value, width: Value,
    pixel_stride: Value, points: Value, point_stride: Value, bias: Value,
) -> None:  # fmt: skip
    """Compute `matrix @ tile @ matrix.T` for one channel block, between `points` and the pixels from (`top`, `left`).

    A pixel outside the image reads as zero, and is not written. The vector at `bias` is added to written pixels.
    """
    builder = emitter.builder
    scratch = emitter.allocate_vector()  # stands in for the pixels outside the image

    def get_pixel_address(row: int, column: int) -> Value:
        return emitter.get_pixel_address(image, (top, row), (left, column), (height, width), pixel_stride, scratch)

    def get_point_address(row: int, column: int) -> Value:
        return emitter.offset_address(points, (row * INPUT_TILE + column, point_stride))

    for index, matrix in enumerate(_MATRICES):
        reads_image = index < Transform.OUTPUT
        get_source = get_pixel_address if reads_image else get_point_address
        get_target = get_point_address if reads_image else get_pixel_address
        indices = range(matrix.shape[1])
        with builder.if_then(builder.icmp_signed("==", transform, transform.type(index))):
            tile = ([emitter.load_vector(get_source(row, column)) for column in indices] for row in indices)
            rows = [_multiply_matrix(emitter, matrix, vectors) for vectors in tile]
            for column, vectors in enumerate(zip(*rows, strict=True)):
                for row, vector in enumerate(_multiply_matrix(emitter, matrix, list(vectors))):
                    result = vector if reads_image else builder.fadd(vector, emitter.load_vector(bias))
                    emitter.store_vector(get_target(row, column), result)


@simd.define_instruction
def _prefetch_tile(emitter: Emitter, address: Value) -> None:
    for offset in range(0, TILE_BYTES, VECTOR_BYTES):
        emitter.prefetch_vector(emitter.offset_address(address, (offset, 1)))


@compile_callback
def transform_tiles(shared_array: Any) -> None:
    """Apply `transform` to `tile_count` tiles of the batch `images`, from `first_tile` in row-major order."""
    transform, images, height, width, block_count, points, point_stride, first_tile, tile_count, bias = read_arguments(
        shared_array, 10
    )
    column_count = -(-width // OUTPUT_TILE)
    tiles_per_image = -(-height // OUTPUT_TILE) * column_count
    pad = 1 if transform == Transform.INPUT else 0
    pixel_stride = block_count * VECTOR_BYTES
    while True:
        start = claim_task(shared_array) * TILES_PER_TRANSFORM_TASK
        if start >= tile_count:
            return
        for tile in range(start, min(start + TILES_PER_TRANSFORM_TASK, tile_count)):
            image_index, position = divmod(first_tile + tile, tiles_per_image)
            row, column = divmod(position, column_count)
            image = images + image_index * height * width * pixel_stride
            top, left = row * OUTPUT_TILE - pad, column * OUTPUT_TILE - pad
            # The hardware does not predict the accesses of a tile, so the next row of tiles is prefetched in order.
            upcoming = image + (top + INPUT_TILE) * width * pixel_stride + column * block_count * TILE_BYTES
            for block in range(block_count):
                _prefetch_tile((upcoming + block * TILE_BYTES + MIN_PREFETCH_DISTANCE,))
                offset = block * VECTOR_BYTES
                pixels = image + offset
                vectors = points + (block * tile_count + tile) * VECTOR_BYTES
                _transform_tile(
                    (transform, pixels, top, left, height, width, pixel_stride, vectors, point_stride, bias + offset)
                )


@simd.define_instruction
def _filter_row_group(
    emitter: Emitter, inputs: Value, block_stride: Value, block_count: Value, filters: Value, outputs: Value
) -> None:
    """Compute one channel block of `outputs` for ROW_GROUP tiles of `inputs`."""

    def add_block(block: Value, sums: list[Value]) -> list[Value]:
        scalars = emitter.offset_address(inputs, (block, block_stride))
        vectors = emitter.offset_address(filters, (block, LANE_COUNT * VECTOR_BYTES))
        return emitter.accumulate_products(sums, scalars, VECTOR_BYTES, FLOAT_BYTES, vectors, LANE_COUNT)

    for row, total in enumerate(emitter.emit_loop(block_count, [simd.ZERO] * ROW_GROUP, add_block)):
        emitter.store_vector(emitter.offset_address(outputs, (row, VECTOR_BYTES)), total)


@compile_callback
def apply_filters(shared_array: Any) -> None:
    """For each point, multiply `inputs` (tile, input channel) by `filters` (input channel, output channel).

    `tile_count` must be at least ROW_GROUP.
    """
    inputs, input_stride, filters, filter_stride, outputs, output_stride, input_blocks, output_blocks, tile_count = (
        read_arguments(shared_array, 9)
    )
    tasks_per_point = -(-tile_count // TILES_PER_PRODUCT_TASK)
    block_stride = tile_count * VECTOR_BYTES
    while True:
        task = claim_task(shared_array)
        if task >= POINT_COUNT * tasks_per_point:
            return
        point, start = task // tasks_per_point, task % tasks_per_point * TILES_PER_PRODUCT_TASK
        for block in range(output_blocks):
            block_filters = filters + point * filter_stride + block * input_blocks * LANE_COUNT * VECTOR_BYTES
            for tile in range(start, min(start + TILES_PER_PRODUCT_TASK, tile_count), ROW_GROUP):
                offset = min(tile, tile_count - ROW_GROUP) * VECTOR_BYTES  # the last group overlaps the one before
                source = inputs + point * input_stride + offset
                target = outputs + point * output_stride + block * block_stride + offset
                _filter_row_group((source, block_stride, input_blocks, block_filters, target))


@simd.define_instruction
def _correlate_blocks(emitter: Emitter, inputs: Value, gradients: Value, tile_count: Value, totals: Value) -> None:
    """Add the outer products of one channel block of `inputs` and one of `gradients`, over all tiles, to `totals`."""
    for rows in (range(6), range(6, 11), range(11, LANE_COUNT)):
        addresses = [emitter.offset_address(totals, (row, VECTOR_BYTES)) for row in rows]
        scalars = emitter.offset_address(inputs, (rows.start, FLOAT_BYTES))
        sums = [emitter.load_vector(address) for address in addresses]
        sums = emitter.accumulate_products(sums, scalars, FLOAT_BYTES, VECTOR_BYTES, gradients, tile_count)
        for address, total in zip(addresses, sums, strict=True):
            emitter.store_vector(address, total)


@compile_callback
def accumulate_filter_gradients(shared_array: Any) -> None:
    """For each point, add the product of the transposed `inputs` and the output `gradients` to `totals`."""
    inputs, input_stride, totals, total_stride, gradients, gradient_stride, input_blocks, output_blocks, tile_count = (
        read_arguments(shared_array, 9)
    )
    while True:
        point = claim_task(shared_array)
        if point >= POINT_COUNT:
            return
        for start in range(0, tile_count, TILES_PER_PRODUCT_TASK):
            for output_block in range(output_blocks):
                vectors = gradients + point * gradient_stride + (output_block * tile_count + start) * VECTOR_BYTES
                for input_block in range(input_blocks):
                    scalars = inputs + point * input_stride + (input_block * tile_count + start) * VECTOR_BYTES
                    offset = (output_block * input_blocks + input_block) * LANE_COUNT * VECTOR_BYTES
                    count = min(TILES_PER_PRODUCT_TASK, tile_count - start)
                    _correlate_blocks((scalars, vectors, count, totals + point * total_stride + offset))
