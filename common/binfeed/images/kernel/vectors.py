"""The kernel's inner loops, written as portable LLVM code because numba does not vectorise them.

They take raw addresses and check nothing: callers leave room for whole vectors.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from binfeed.images.kernel import BLOCK, LANES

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


def _look_up(_: Any, target: Any, stride: Any, source: Any, count: Any, table: Any, size: Any) -> Any:
    """`count` values of `size` bytes at `target`, `stride` apart = table[byte] for the bytes at `source`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, stride, source, count, table, size = arguments
        for known in (1, 2, 4):
            value = ir.IntType(8 * known)
            is_known = builder.icmp_signed("==", size, size.type(known))
            with builder.if_then(is_known), cgutils.for_range(builder, count) as loop:
                pixel = builder.load(_pointer(builder, source, size.type(1), loop.index, _BYTE))
                level = _pointer(builder, table, size.type(known), builder.zext(pixel, size.type), value)
                builder.store(builder.load(level), _pointer(builder, target, stride, loop.index, value))

    return types.void(*[types.intp] * 6), generate


def _int32_pointer(_: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _INT.as_pointer())

    return types.CPointer(types.int32)(types.intp), generate


int32_pointer = intrinsic(_int32_pointer)
look_up = intrinsic(_look_up)
weighted_sum = intrinsic(_weighted_sum)
transpose_block = intrinsic(_transpose_block)
