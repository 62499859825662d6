"""A kernel that runs all layers of a small net in one call, on one thread.

Every blob is in one float32 `arena`, with its channels last and padded to a multiple of LANE_COUNT. A step finds its
inputs through `indices`: those of a convolution or pooling are at the sum of a window's origin and a tap's offset.
"""

import enum
from typing import NamedTuple

import numpy as np

from caffe.cpu_kernels import LANE_COUNT, simd
from caffe.cpu_kernels.simd import FLOAT_BYTES, VECTOR_BYTES, Emitter, Value
from caffe.system.jit import compile_kernel

GROUP_SIZE = 4  # windows that share each load of the weights
INDEX_BYTES = 8


class Opcode(enum.IntEnum):
    GATHER = 0  # copies the values at the origins; a negative origin gives 0
    CONVOLUTION = enum.auto()
    MAX_POOL = enum.auto()
    RECTIFIED_MAX_POOL = enum.auto()  # followed by a ReLU
    SOFTMAX = enum.auto()  # over the taps


class Step(NamedTuple):
    """A row of the `steps` of `run_steps`."""

    opcode: int
    top_start: int  # in `arena`
    origin_start: int  # in `indices`; the tap offsets follow the origins
    origin_count: int  # a multiple of GROUP_SIZE in a convolution
    tap_count: int = 0
    block_count: int = 0  # of LANE_COUNT output channels
    weight_start: int = 0  # a block has a vector of negative slopes, one of biases, and one of weights per tap


def _load_index(emitter: Emitter, indices: Value, position: Value) -> Value:
    address = emitter.offset_address(indices, (position, INDEX_BYTES))
    return emitter.builder.load(emitter.builder.inttoptr(address, indices.type.as_pointer()))


def _apply_leaky_relu(emitter: Emitter, vector: Value, slopes: Value) -> Value:
    """Return `vector` with its negative values multiplied by `slopes`. A slope of 0 gives 0, even for an infinity."""
    builder = emitter.builder
    scaled = builder.select(builder.fcmp_ordered("==", slopes, simd.ZERO), simd.ZERO, builder.fmul(vector, slopes))
    return builder.select(builder.fcmp_ordered("<", vector, simd.ZERO), scaled, vector)


@simd.define_instruction
def _convolve_group(
    emitter: Emitter, arena: Value, origins: Value, taps: Value, tap_count: Value, parameters: Value, top: Value,
    top_stride: Value,
) -> None:  # fmt: skip
    """Compute one block of output channels for GROUP_SIZE windows."""
    positions = [_load_index(emitter, origins, row) for row in range(GROUP_SIZE)]
    windows = [emitter.offset_address(arena, (position, FLOAT_BYTES)) for position in positions]

    def add_tap(tap: Value, sums: list[Value]) -> list[Value]:
        weights = emitter.load_vector(emitter.offset_address(parameters, (2, VECTOR_BYTES), (tap, VECTOR_BYTES)))
        offset = _load_index(emitter, taps, tap), FLOAT_BYTES
        values = (emitter.broadcast_scalar(emitter.offset_address(window, offset)) for window in windows)
        return [emitter.multiply_add(total, value, weights) for total, value in zip(sums, values, strict=True)]

    biases = emitter.load_vector(emitter.offset_address(parameters, (1, VECTOR_BYTES)))
    for row, total in enumerate(emitter.emit_loop(tap_count, [biases] * GROUP_SIZE, add_tap)):
        activation = _apply_leaky_relu(emitter, total, emitter.load_vector(parameters))
        emitter.store_vector(emitter.offset_address(top, (row, top_stride)), activation)


@simd.define_instruction
def _pool_window(emitter: Emitter, window: Value, taps: Value, tap_count: Value, has_relu: Value, top: Value) -> None:
    """Compute one block of channels of one window. As in PyTorch, the maximum of a NaN and a number is NaN."""
    builder = emitter.builder

    def include_tap(tap: Value, state: list[Value]) -> list[Value]:
        values = emitter.load_vector(emitter.offset_address(window, (_load_index(emitter, taps, tap), FLOAT_BYTES)))
        is_larger, is_nan = builder.fcmp_ordered(">", values, *state), builder.fcmp_unordered("uno", values, values)
        return [builder.select(builder.or_(is_larger, is_nan), values, *state)]

    starts_at_zero = builder.icmp_signed("!=", has_relu, has_relu.type(0))
    initial = builder.select(starts_at_zero, simd.ZERO, emitter.load_vector(window))
    emitter.store_vector(top, *emitter.emit_loop(tap_count, [initial], include_tap))


@compile_kernel(error_model="numpy", _nrt=False)
def run_steps(steps: np.ndarray, indices: np.ndarray, weights: np.ndarray, arena: np.ndarray) -> None:
    """Run `steps`, which has one `Step` per row, on `arena`. Nothing is bounds-checked."""
    arena_address = np.int64(arena.ctypes.data)
    for step in range(len(steps)):
        opcode, top_start, origin_start, origin_count, tap_count, block_count, weight_start = steps[step]
        origins, taps = indices[origin_start:], indices[origin_start + origin_count :]
        origins_address, taps_address = np.int64(origins.ctypes.data), np.int64(taps.ctypes.data)
        top, top_stride = arena[top_start:], block_count * VECTOR_BYTES
        top_address = np.int64(top.ctypes.data)
        if opcode == Opcode.GATHER:
            for index in range(origin_count):
                top[index] = arena[origins[index]] if origins[index] >= 0 else 0
        elif opcode == Opcode.CONVOLUTION:
            for block in range(block_count):
                parameters = np.int64(weights[weight_start:].ctypes.data) + block * (2 + tap_count) * VECTOR_BYTES
                for index in range(0, origin_count, GROUP_SIZE):
                    group = origins_address + index * INDEX_BYTES
                    target = top_address + index * top_stride + block * VECTOR_BYTES
                    _convolve_group((arena_address, group, taps_address, tap_count, parameters, target, top_stride))
        elif opcode == Opcode.MAX_POOL or opcode == Opcode.RECTIFIED_MAX_POOL:
            has_relu = np.int64(opcode == Opcode.RECTIFIED_MAX_POOL)
            for index in range(origin_count):
                for offset in range(0, top_stride, VECTOR_BYTES):
                    window = arena_address + origins[index] * FLOAT_BYTES + offset
                    target = top_address + index * top_stride + offset
                    _pool_window((window, taps_address, tap_count, has_relu, target))
        else:
            for index in range(origin_count):
                results = top[index * block_count * LANE_COUNT :]
                maximum = np.float32(-np.inf)
                for tap in range(tap_count):
                    maximum = max(maximum, arena[origins[index] + taps[tap]])
                total = 0.0
                for tap in range(tap_count):
                    results[tap] = np.exp(arena[origins[index] + taps[tap]] - maximum)
                    total += results[tap]
                for tap in range(tap_count):
                    results[tap] /= total
