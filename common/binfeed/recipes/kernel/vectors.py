"""The kernel's inner loops, written as portable LLVM code because numba does not vectorise them.

They take raw addresses and check nothing: callers leave room for whole vectors.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32
BLOCK = 16
WEIGHT_BITS = 22

_BYTE, _INT = ir.IntType(8), ir.IntType(32)


def _pointer(builder: Any, address: Any, step: Any, index: Any, to: Any) -> Any:
    index = step.type(index) if isinstance(index, int) else index
    return builder.inttoptr(builder.add(address, builder.mul(step, index)), to.as_pointer())


def _ints(values: list[int]) -> Any:
    return ir.Constant(ir.VectorType(_INT, len(values)), values)


def _weighted_sum(_: Any, target: Any, source: Any, stride: Any, weights: Any, taps: Any) -> Any:
    """LANES bytes at `target` = `taps` rows at `source`, `stride` apart, times the int32 `weights`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source, stride, weights, taps = arguments
        pixels, sums = ir.VectorType(_BYTE, LANES), ir.VectorType(_INT, LANES)
        zero, white = _ints([0] * LANES), _ints([255] * LANES)
        total = cgutils.alloca_once_value(builder, _ints([1 << (WEIGHT_BITS - 1)] * LANES))
        with cgutils.for_range(builder, taps) as loop:
            row = builder.load(_pointer(builder, source, stride, loop.index, pixels), align=1)
            weight = builder.load(_pointer(builder, weights, stride.type(4), loop.index, _INT))
            spread = builder.shuffle_vector(builder.insert_element(zero, weight, _INT(0)), zero, zero)
            product = builder.mul(builder.zext(row, sums), spread)
            builder.store(builder.add(builder.load(total), product), total)
        value = builder.ashr(builder.load(total), _ints([WEIGHT_BITS] * LANES))
        value = builder.select(builder.icmp_signed("<", value, zero), zero, value)
        value = builder.select(builder.icmp_signed(">", value, white), white, value)
        builder.store(builder.trunc(value, pixels), builder.inttoptr(target, pixels.as_pointer()), align=1)

    return types.void(*[types.intp] * 5), generate


def _transpose_block(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Transpose BLOCK x BLOCK bytes."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, target_stride, source, source_stride = arguments
        line, half = ir.VectorType(_BYTE, BLOCK), BLOCK // 2
        rows = [
            builder.load(_pointer(builder, source, source_stride, i, line), align=1) for i in range(BLOCK)
        ]
        zips = [_ints([first + i // 2 + i % 2 * BLOCK for i in range(BLOCK)]) for first in (0, half)]
        # Interleaving row i with row i + 8 rotates the bits of (row, column) by one. Four rounds swap them.
        for _ in range(4):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], z) for i in range(half) for z in zips]
        for i, row in enumerate(rows):
            builder.store(row, _pointer(builder, target, target_stride, i, line), align=1)

    return types.void(*[types.intp] * 4), generate


def _look_up(_: Any, target: Any, stride: Any, source: Any, count: Any, table: Any, first: Any) -> Any:
    """`count` values at `target`, `stride` apart = table[first + byte] for the bytes at `source`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, stride, source, count, array, first = arguments
        levels = builder.gep(context.make_array(table)(context, builder, array).data, [first])
        with cgutils.for_range(builder, count) as loop:
            pixel = builder.load(_pointer(builder, source, stride.type(1), loop.index, _BYTE))
            value = builder.load(builder.gep(levels, [builder.zext(pixel, stride.type)]))
            builder.store(value, _pointer(builder, target, stride, loop.index, value.type))

    return types.void(*[types.intp] * 4, table, types.intp), generate


look_up = intrinsic(_look_up)
weighted_sum = intrinsic(_weighted_sum)
transpose_block = intrinsic(_transpose_block)
