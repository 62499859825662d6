"""Building blocks of numba kernels that work on vectors of LANE_COUNT float32 values.

numba has no vector type, so they emit LLVM instructions, which LLVM maps to the registers of the host CPU. An address
is an integer, and a stride is in bytes. Nothing is bounds-checked.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from caffe.cpu_kernels import LANE_COUNT

FLOAT_BYTES = 4
VECTOR_BYTES = LANE_COUNT * FLOAT_BYTES
ROW_GROUP = 6  # rows of a matrix product that share each loaded vector; with AVX2, their sums fill 12 of 16 registers

type Value = Any  # an LLVM value, or a Python number where a constant is allowed

_define_intrinsic: Any = intrinsic  # its annotations do not remove the parameter `typing_context`
_INTEGER = ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_FUSABLE = ("contract",)  # allows a product and a sum to become one instruction
ZERO = _VECTOR([0.0] * LANE_COUNT)


class Emitter:
    """Appends instructions to the function of `builder`."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def offset_address(self, address: Value, *terms: tuple[Value, Value]) -> Value:
        """Return `address` plus the product of each (index, stride) pair in `terms`."""
        products = (self.builder.mul(_to_integer(index), _to_integer(stride)) for index, stride in terms)
        return functools.reduce(self.builder.add, products, address)

    def get_pixel_address(
        self, image: Value, row: tuple[Value, int], column: tuple[Value, int], size: tuple[Value, Value],
        pixel_stride: Value, fallback: Value,
    ) -> Value:  # fmt: skip
        """Return the address of a pixel of the row-major `image` of `size`, or `fallback` if it is outside.

        `row` and `column` are each a window's origin and an offset.
        """
        builder = self.builder
        y, x = (self.offset_address(origin, (offset, 1)) for origin, offset in (row, column))
        address = self.offset_address(image, (builder.mul(y, size[1]), pixel_stride), (x, pixel_stride))
        # LLVM would compile a `select` into branches, which are mispredicted on small images.
        signs = [builder.not_(y), builder.not_(x), builder.sub(y, size[0]), builder.sub(x, size[1])]
        mask = builder.ashr(functools.reduce(builder.and_, signs), _INTEGER(_INTEGER.width - 1))
        return builder.add(fallback, builder.and_(builder.sub(address, fallback), mask))

    def allocate_vector(self) -> Value:
        """Return the address of a vector of zeros on the stack."""
        with self.builder.goto_entry_block():
            pointer = self.builder.alloca(_VECTOR)
            self.builder.store(ZERO, pointer)
        return self.builder.ptrtoint(pointer, _INTEGER)

    def load_vector(self, address: Value) -> Value:
        return self.builder.load(self.builder.inttoptr(address, _VECTOR.as_pointer()), align=FLOAT_BYTES)

    def store_vector(self, address: Value, vector: Value) -> None:
        self.builder.store(vector, self.builder.inttoptr(address, _VECTOR.as_pointer()), align=FLOAT_BYTES)

    def prefetch_vector(self, address: Value) -> None:
        """Start loading the vector at `address` into the cache. The address need not be valid."""
        pointer = self.builder.inttoptr(address, ir.PointerType())
        options = [ir.IntType(32)(value) for value in (0, 2, 1)]  # a read, into the level-2 cache, of data
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in (pointer, *options)])
        function = self.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        self.builder.call(function, [pointer, *options])

    def broadcast_scalar(self, address: Value) -> Value:
        """Return a vector that has the float32 at `address` in every lane."""
        scalar = self.builder.load(self.builder.inttoptr(address, ir.FloatType().as_pointer()))
        vector = self.builder.insert_element(ZERO, scalar, _INTEGER(0))
        return self.builder.shuffle_vector(vector, ZERO, ir.VectorType(ir.IntType(32), LANE_COUNT)([0] * LANE_COUNT))

    def multiply_add(self, total: Value | None, factor: Value, vector: Value) -> Value:
        """Return `total` + `factor` * `vector`. None is an empty sum, and `factor` is a vector or a float."""
        if isinstance(factor, float):
            factor = _VECTOR([factor] * LANE_COUNT)
        product = self.builder.fmul(factor, vector, flags=_FUSABLE)
        return product if total is None else self.builder.fadd(total, product, flags=_FUSABLE)

    def accumulate_products(
        self, sums: list[Value], scalars: Value, row_stride: Value, step: int, vectors: Value, count: Value
    ) -> list[Value]:
        """Return `sums` after adding `count` outer products of a column of `scalars` and one of `vectors`.

        A column has one scalar per sum, `row_stride` apart, and consecutive columns are `step` apart.
        """

        def add_product(index: Value, totals: list[Value]) -> list[Value]:
            vector = self.load_vector(self.offset_address(vectors, (index, VECTOR_BYTES)))
            addresses = (self.offset_address(scalars, (index, step), (row, row_stride)) for row in range(len(totals)))
            return [
                self.multiply_add(total, self.broadcast_scalar(address), vector)
                for total, address in zip(totals, addresses, strict=True)
            ]

        return self.emit_loop(count, sums, add_product)

    def emit_loop(self, count: Value, state: list[Value], body: Callable[[Value, list[Value]], list[Value]]) -> Value:
        """Emit `state = body(index, state)` for each index below `count`, which is positive; return the last state."""
        builder = self.builder
        entry_block, loop_block, exit_block = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop_block)
        builder.position_at_end(loop_block)
        index, *variables = (builder.phi(value.type) for value in (_INTEGER(0), *state))
        next_state = body(index, variables)
        next_index = builder.add(index, _INTEGER(1))
        columns = [index, *variables], [_INTEGER(0), *state], [next_index, *next_state]
        for phi, first, following in zip(*columns, strict=True):
            phi.add_incoming(first, entry_block)
            phi.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", next_index, _to_integer(count)), loop_block, exit_block)
        builder.position_at_end(exit_block)
        return next_state


def _to_integer(value: Value) -> Value:
    return _INTEGER(value) if isinstance(value, int) else value


def define_instruction(emit: Callable[..., None]) -> Any:
    """Return a function for numba kernels that runs the code that `emit(emitter, *arguments)` emits.

    The function takes one tuple of integers, which are the `arguments`.
    """
    argument_types = types.UniTuple(types.int64, len(inspect.signature(emit).parameters) - 1)

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Value]) -> Value:
        emit(Emitter(builder), *(builder.extract_value(values[0], index) for index in range(len(argument_types))))
        return context.get_dummy_value()

    return _define_intrinsic(lambda typing_context, arguments: (types.void(argument_types), generate_code))


@_define_intrinsic(prefer_literal=True)
def read_arguments(typing_context: Any, shared_array: Any, count: Any) -> Any:
    """Return the `count` arguments of `run_on_threads` as a tuple. `count` must be a literal."""
    result_type = types.UniTuple(types.int64, count.literal_value)

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Value]) -> Value:
        items = [builder.load(builder.gep(values[0], [_INTEGER(index + 1)])) for index in range(len(result_type))]
        return context.make_tuple(builder, result_type, items)

    return result_type(shared_array, count), generate_code


@_define_intrinsic
def claim_task(typing_context: Any, shared_array: Any) -> Any:
    """Return the next task index, counted from 0 over all threads of one `run_on_threads` call."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Value]) -> Value:
        return builder.atomic_rmw("add", values[0], _INTEGER(1), "monotonic")

    return types.int64(shared_array), generate_code


@_define_intrinsic
def call_callback(typing_context: Any, record: Any) -> Any:
    """Call the callback whose address is stored at `record`, with the integers after it as its shared array.

    Return whether there was a call: the address 0 stands for none.
    """

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Value]) -> Value:
        items = builder.inttoptr(values[0], _INTEGER.as_pointer())
        address = builder.load(items)
        is_set = builder.icmp_unsigned("!=", address, _INTEGER(0))
        with builder.if_then(is_set):
            callback = builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [items.type]).as_pointer())
            builder.call(callback, [builder.gep(items, [_INTEGER(1)])])
        return is_set

    return types.boolean(record), generate_code
